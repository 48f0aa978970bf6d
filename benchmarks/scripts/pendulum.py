"""A double pendulum by Runge-Kutta steps: arrays of four numbers."""

import numpy as np


def slope(state):
    first, second, spin, other_spin = state
    sine, cosine = np.sin(first - second), np.cos(first - second)
    pushes = -(other_spin**2) * sine - 19.6 * np.sin(first), spin**2 * sine - 9.8 * np.sin(second)
    turns = np.array([pushes[0] - cosine * pushes[1], 2 * pushes[1] - cosine * pushes[0]]) / (2 - cosine**2)
    return np.array([spin, other_spin, turns[0], turns[1]])


state, dt = np.array([2.0, 2.0, 0.0, 0.0]), 0.001
for _ in range(20_000):
    a = slope(state)
    b = slope(state + dt / 2 * a)
    c = slope(state + dt / 2 * b)
    state = state + dt / 6 * (a + 2 * b + 2 * c + slope(state + dt * c))
print(state)

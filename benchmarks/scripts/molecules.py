"""Lennard-Jones molecules in a periodic box, by velocity Verlet."""

import numpy as np

rng = np.random.default_rng(2)
box, dt = 8.0, 0.002
positions = (np.indices((6, 6, 6)).reshape(3, -1).T + 0.5).copy() * box / 6
velocities = rng.normal(size=positions.shape)


def forces(positions):
    gaps = positions[:, None, :] - positions[None, :, :]
    gaps -= box * np.round(gaps / box)
    squares = np.sum(gaps**2, axis=2)
    np.fill_diagonal(squares, np.inf)
    sixth = 1 / (squares * squares * squares)
    return np.sum((24 * sixth * (2 * sixth - 1) / squares)[:, :, None] * gaps, axis=1)


force = forces(positions)
for _ in range(300):
    velocities += 0.5 * dt * force
    positions = (positions + dt * velocities) % box
    force = forces(positions)
    velocities += 0.5 * dt * force
print(0.5 * np.sum(velocities**2))

"""A barrier option under stochastic volatility, by Monte Carlo."""

import numpy as np

rng = np.random.default_rng(6)
paths, dt = 100_000, 1 / 250
price, variance, is_alive = np.full(paths, 100.0), np.full(paths, 0.04), np.ones(paths, bool)
for _ in range(250):
    first, second = rng.standard_normal((2, paths))
    spread = np.sqrt(variance * dt)
    price = price * np.exp((0.02 - 0.5 * variance) * dt + spread * first)
    variance = np.maximum(variance + 1.5 * (0.04 - variance) * dt + 0.3 * spread * (0.6 * second - 0.8 * first), 0)
    is_alive &= price > 80
print(np.mean(np.where(is_alive, np.maximum(price - 100, 0), 0)))

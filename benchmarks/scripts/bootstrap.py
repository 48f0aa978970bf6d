"""Bootstrap intervals for a correlation, and for a ratio of spreads."""

import numpy as np

rng = np.random.default_rng(5)
x = rng.gamma(2.0, size=20_000)
y = 0.4 * x + rng.normal(size=len(x))
estimates = []
for _ in range(2500):
    rows = rng.integers(0, len(x), len(x))
    a, b = x[rows], y[rows]
    estimates.append((np.mean((a - a.mean()) * (b - b.mean())) / (a.std() * b.std()), a.std() / b.std()))
print(np.percentile(estimates, [2.5, 97.5], axis=0))

"""The programs that are timed. `xp` is NumPy, or a module with its names."""

import numpy as np


def chain(xp, a, b, c):
    return xp.sqrt(a * a + b * b) * c + (a - b) / (c + 2.0) - 0.5 * a


def polynomial(xp, a, b, c):
    return (((0.3 * a - 1.2) * a + b) * a - 0.7) * a + c * b


def piecewise(xp, a, b, c):
    return xp.where((a > b) & (c < 1.2), (a - b) * c, xp.maximum(a, c) / (b + 1.0))


def _normal_cdf(xp, d):
    k = 1.0 / (1.0 + 0.2316419 * xp.abs(d))
    poly = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
    tail = 0.3989422804014327 * xp.exp(-0.5 * d * d) * poly
    return xp.where(d > 0, 1.0 - tail, tail)


def black_scholes(xp, spot, strike, years):
    spread = 0.3 * xp.sqrt(years)
    d1 = (xp.log(spot / strike) + 0.065 * years) / spread
    return spot * _normal_cdf(xp, d1) - strike * xp.exp(-0.02 * years) * _normal_cdf(xp, d1 - spread)


def squared_error(xp, a, b, c):
    return ((a - b) ** 2 * c).sum()


def kmeans_totals(xp, points, centres):
    """One Lloyd step's per-cluster coordinate sums and counts."""
    k = centres.shape[0]
    label = ((centres * centres).sum(axis=1) - 2.0 * (points @ centres.T)).argmin(axis=1)
    member = (label[:, None] == np.arange(k)).astype(points.dtype)
    return member.T @ points, member.sum(axis=0)


def heat_interior(u):
    return 0.2 * (u[1:-1, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1] + u[:-2, 1:-1])


def mlp_loss_sum(xp, params, x, onehot):
    w1, b1, w2, b2 = params
    logits = xp.tanh(x @ w1 + b1) @ w2 + b2
    return (xp.log(xp.exp(logits).sum(axis=1)) - (logits * onehot).sum(axis=1)).sum()


def vectors(n):
    rng = np.random.default_rng(0)
    return [rng.random(n) + 0.5 for _ in range(3)]


def kmeans_data():
    points = np.random.default_rng(0).random((1_000_000, 8), dtype=np.float32)
    return points, points[:16].copy()


def heat_data():
    return np.random.default_rng(0).random((2048, 2048))


def mlp_data(batch=2048):
    rng = np.random.default_rng(0)
    shapes = [(784, 256), (256,), (256, 10), (10,)]
    params = [0.03 * rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
    onehot = np.eye(10, dtype=np.float32)[rng.integers(10, size=batch)]
    return params, rng.random((batch, 784), dtype=np.float32), onehot

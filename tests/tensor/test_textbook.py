"""Textbook programs, written for NumPy, give NumPy's bits on each device with only ``np`` changed."""

import numpy
import pytest

import parallel_device as pdev

PROGRAMS = []


def program(*shapes, replicated=False):
    """Register a program that takes random arrays. One that branches on its data needs the same on every device."""

    def register(function):
        PROGRAMS.append(pytest.param(function, shapes, replicated, id=function.__name__))
        return function

    return register


@program((130, 140))
def jacobi(np, source):
    u = np.zeros(source.shape)
    u[0, :] = 1.0
    for _ in range(10):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] + source[1:-1, 1:-1])
    return u


@program((200, 200))
def red_black_relaxation(np, u):
    for _ in range(3):
        for i, j in [(1, 1), (2, 2), (1, 2), (2, 1)]:
            centre = u[i:-1:2, j:-1:2]
            around = (
                u[i - 1 : -2 : 2, j:-1:2] + u[i + 1 :: 2, j:-1:2] + u[i:-1:2, j - 1 : -2 : 2] + u[i:-1:2, j + 1 :: 2]
            )
            centre += 1.5 * (around / 4 - centre)
    return u


@program((7, 7))
def lu_with_pivoting(np, a):
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        a[[k, p]] = a[[p, k]]
        order[k], order[p] = order[p], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.tril(a, -1) + np.eye(n), np.triu(a), order


@program((9, 5))
def gram_schmidt(np, a):
    m, n = a.shape
    q, r = np.empty((m, n)), np.zeros((n, n))
    for j in range(n):
        v = a[:, j]
        for i in range(j):
            r[i, j] = q[:, i] @ v
            v -= r[i, j] * q[:, i]
        r[j, j] = np.linalg.norm(v)
        q[:, j] = v / r[j, j]
    return q, r, a


@program((6, 6))
def cholesky(np, m):
    a = m @ m.T + np.identity(6)
    lower = np.zeros_like(a)
    for i in range(6):
        for j in range(i + 1):
            rest = a[i, j] - np.dot(lower[i, :j], lower[j, :j])
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


@program((12, 3), (12, 3), (12,))
def n_body(np, position, velocity, mass):
    for _ in range(5):
        offset = position[np.newaxis, :, :] - position[:, np.newaxis, :]
        distance = np.sqrt((offset**2).sum(axis=-1))
        np.fill_diagonal(distance, np.inf)
        velocity += 0.01 * np.einsum("ijk,ij,j->ik", offset, distance**-3, mass)
        position += 0.01 * velocity
    return position, 0.5 * np.sum(mass * np.sum(velocity**2, axis=1))


@program((2,))
def mandelbrot(np, shift):
    y, x = np.ogrid[-1.2:1.2:40j, -2:0.8:50j]
    c = x + shift[0] / 9 + 1j * (y + shift[1] / 9)
    z, count, alive = np.zeros_like(c), np.zeros(c.shape, dtype=int), np.full(c.shape, True)
    for i in range(15):
        z[alive] = z[alive] ** 2 + c[alive]
        alive[np.abs(z) > 2] = False
        count[alive] = i
    return count


@program((2, 3, 8, 8), (4, 3, 3, 3), (4,))
def convolution_layer(np, images, kernels, bias):
    padded = np.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)))
    out = np.zeros((2, 4, 8, 8))
    for i in range(3):
        for j in range(3):
            out += np.tensordot(padded[:, :, i : i + 8, j : j + 8], kernels[:, :, i, j], (1, 1)).transpose(0, 3, 1, 2)
    out = np.maximum(out + bias[:, None, None] - 6, 0)
    return out.reshape(2, 4, 4, 2, 4, 2).max(axis=(3, 5))


@program((7,), (6,))
def edit_distance(np, first, second):
    a, b = (first * 3).astype(int), (second * 3).astype(int)
    d = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    d[:, 0], d[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i, x in enumerate(a, 1):
        for j, y in enumerate(b, 1):
            d[i, j] = np.min([d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + (x != y)])
    return d[-1, -1]


@program((6,), (6,))
def knapsack(np, sizes, values):
    best = np.zeros(21)
    for weight, value in zip(1 + (sizes * 8).astype(int), values):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return best


@program((9, 9))
def floyd_warshall(np, d):
    d[d > 0.6] = np.inf
    d[np.diag_indices(9)] = 0
    for k in range(9):
        np.minimum(d, d[:, k, None] + d[k], out=d)
    return d


@program((4, 4), (9, 4))
def viterbi(np, transition, emission):
    score, back = np.log(emission[0]), np.zeros((9, 4), int)
    for t in range(1, 9):
        candidates = score[:, None] + np.log(transition)
        back[t] = candidates.argmax(axis=0)
        score = candidates.max(axis=0) + np.log(emission[t])
    path = [score.argmax()]
    for t in range(8, 0, -1):
        path.append(back[t, path[-1]])
    return np.array(path[::-1])


@program((60, 2))
def k_means(np, points):
    centres = points[:3].copy()
    for _ in range(4):
        labels = np.argmin(np.linalg.norm(points[:, None] - centres, axis=2), axis=1)
        for k in range(3):
            centres[k] = points[labels == k].mean(axis=0)
    return centres, np.bincount(labels, minlength=3)


@program((16, 16))
def game_of_life(np, noise):
    board = (noise < 0.4).astype(np.uint8)
    for _ in range(5):
        around = sum(np.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - board
        board[:] = (around == 3) | ((board == 1) & (around == 2))
    return board


@program((64,))
def spectral_burgers(np, u):
    k = 2 * np.pi * np.fft.rfftfreq(u.size, 1 / u.size)
    for _ in range(4):
        spectrum = np.fft.rfft(u) - 1e-3j * k * np.fft.rfft(u * u / 2)
        spectrum[len(k) * 2 // 3 :] = 0
        u = np.fft.irfft(spectrum * np.exp(-1e-4 * k**2), n=u.size)
    return u


@program((30, 4), (30,))
def softmax_regression(np, x, noise):
    y, w = (noise * 3).astype(int), np.zeros((4, 3))
    for _ in range(5):
        logits = x.dot(w)
        p = np.exp(logits - logits.max(axis=1, keepdims=True))
        p /= p.sum(axis=1, keepdims=True)
        loss = -np.log(p[range(len(y)), y]).mean()
        p[np.arange(len(y)), y] -= 1
        w -= 0.1 * x.T @ p
    return w, loss


@program((8, 8), (8,), replicated=True)
def conjugate_gradients(np, m, b):
    a = m.T @ m + np.eye(8)
    x, r = np.zeros(8), b.copy()
    p, old = r.copy(), r @ r
    while np.sqrt(old) > 1e-9:
        step = old / (p @ a @ p)
        x += step * p
        r -= step * (a @ p)
        new = r @ r
        p, old = r + new / old * p, new
    return x


@program(replicated=True)
def sieve(np):
    is_prime = np.ones(200, dtype=bool)
    is_prime[:2] = False
    for n in np.arange(2, 15):
        if is_prime[n]:
            is_prime[n * n :: n] = False
    return np.nonzero(is_prime)[0]


@program((12,), replicated=True)
def insertion_sort(np, a):
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key
    return a


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize(("function", "shapes", "replicated"), PROGRAMS)
def test_program(dev, function, shapes, replicated):
    generators = [numpy.random.default_rng(0 if replicated else seed) for seed in range(len(dev))]
    inputs = [tuple(rng.random(shape) for shape in shapes) for rng in generators]
    results = as_tuple(function(dev.numpy, *(dev.replicate(inputs[0]) if replicated else dev.pack(inputs))))
    assert all(isinstance(result, pdev.ParallelTensor) for result in results)
    for components, arrays in zip(dev.unpack(results), inputs):
        for component, expected in zip(components, as_tuple(function(numpy, *arrays)), strict=True):
            numpy.testing.assert_array_equal(component, expected, strict=True)

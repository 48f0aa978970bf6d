"""Taking a function's derivatives, and checking them against central differences."""

import numpy as np

import parallel_device as pdev

N = "n"
"""In a shape: a length that differs between devices, where the placement allows it."""
STEP = 1e-6


def grad(function, x, **options):
    with pdev.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x, **options)


def jvp(function, x, tangent):
    with pdev.ForwardAccumulator(x, tangent) as accumulator:
        y = function(x)
    return accumulator.jvp(y)


def leaves(y):
    return [each for each in (y if isinstance(y, tuple | list) else [y]) if each.dtype.kind == "f"]


def total(x):
    return x.sum() if x.is_replicated else pdev.all_reduce(x.sum())


def loss(y):
    """Curved, and different in each entry, so that a misplaced upstream gradient shows."""
    terms = []
    for each in leaves(y):
        phases = [np.random.default_rng(i).normal(size=shape) for i, shape in enumerate(each.shapes)]
        terms.append(total(np.sin(each + (phases[0] if each.is_replicated else each.device.pack(phases)))))
    return sum(terms)


def gradient(function, xs):
    with pdev.GradientTape() as tape:
        tape.watch(xs)
        y = function(*xs)
        target = loss(y)
    return y, target, tape.gradient(target, xs, unconnected="zero")


def assert_slopes(found, above, below, what):
    for tensor, high, low in zip(found, above, below, strict=True):
        assert tensor.is_replicated == high.is_replicated, what
        for got, a, b in zip(*components(tensor, high, low)):
            assert got.shape == a.shape, what
            np.testing.assert_allclose(got, (a - b) / (2 * STEP), rtol=1e-5, atol=1e-6, err_msg=what)


def components(*tensors):
    return [tensor.device.unpack(tensor) for tensor in tensors]


def check(dev, function, shapes, replicated, lengths=(3, 2, 4)):
    """Reverse mode, reverse over reverse, and forward mode, at a random point and along a random direction."""
    rng = np.random.default_rng(7)
    if any(flag and N in shape for flag, shape in zip(replicated, shapes)):
        lengths = [3] * len(dev)

    def draw(shape, is_replicated):
        arrays = [rng.uniform(0.2, 0.9, [n if each == N else each for each in shape]) for n in lengths[: len(dev)]]
        return dev.replicate(arrays[0]) if is_replicated else dev.pack(arrays)

    xs = list(map(draw, shapes, replicated))
    directions = [each - 0.5 for each in map(draw, shapes, replicated)]
    above, below = (gradient(function, [x + step * v for x, v in zip(xs, directions)]) for step in (STEP, -STEP))

    with pdev.GradientTape() as outer:
        outer.watch(xs)
        _, _, grads = gradient(function, xs)
        slope = sum(total(grad * v) for grad, v in zip(grads, directions))
    assert [(g.shapes, g.dtype, g.is_replicated) for g in grads] == [(x.shapes, x.dtype, x.is_replicated) for x in xs]
    assert_slopes([slope], [above[1]], [below[1]], f"first order, replicated={replicated}")
    second = outer.gradient(slope, xs, unconnected="zero")
    assert_slopes(second, above[2], below[2], f"second order, replicated={replicated}")

    with pdev.ForwardAccumulator(xs, directions) as accumulator:
        ys = leaves(function(*xs))
    tangents = [np.zeros_like(y) if tangent is None else tangent for y, tangent in zip(ys, accumulator.jvp(ys))]
    assert_slopes(tangents, leaves(above[0]), leaves(below[0]), f"forward mode, replicated={replicated}")

"""Every gradient rule against finite differences. Each case names the rule that it must reach."""

import functools
import operator

import numpy as np
import pytest
from differences import N, check

import parallel_device as pdev
from parallel_device._autodiff import collectives, shaping
from parallel_device._autodiff.nesting import match_replication
from parallel_device._autodiff.products import DECOMPOSED
from parallel_device._autodiff.pullbacks import BUILT_IN
from parallel_device._collectives import adjoints
from parallel_device._collectives import arithmetic as kinds
from parallel_device._collectives.global_reduce import GlobalReduce
from parallel_device._ops import callables, views
from parallel_device._ops.callables import Cast, Method
from parallel_device._ops.views import read_through, write_through
from parallel_device._sharding import moves

la, M, V, S, Q, T = np.linalg, (N, 3), (3,), (), (3, 3), (N, 2, 3)
MASK, HOST = np.array([True, False, True]), np.arange(1.0, 10).reshape(3, 3) / 7
windows = np.lib.stride_tricks.sliding_window_view


def each(names, *shapes, module=np):
    return [(function := operator.attrgetter(name)(module), function, *shapes) for name in names.split()]


def given(function, *shapes, **options):
    return function, functools.partial(function, **options), *shapes


def after(write):
    """The function whose result is a copy of its first argument, once `write` has changed it."""

    def function(x, *rest):
        write(x := x.copy("K"), *rest)
        return x

    return function


def put(key):
    return after(lambda x, value: operator.setitem(x, key, value))


def definite(a):
    return a + 3 * np.eye(3)


def with_nan(x):
    return np.where(MASK, x, np.nan)


def unknown(x):
    """Its shape is not known until it has run."""
    return x[x > 0.5]


def stale_view(x, value):
    view = (x := x.copy())[:, 1:].T
    x[0] = value
    return view * view


def partly_a_view(x, value):
    """On a device with one row, `flat` is a view. On the others it is a copy."""
    x = x.copy()
    flat = x[1:, :2].ravel()
    flat[:2] *= value[:2]
    x[-1] *= value
    return x, flat


REDUCTIONS = [np.sum, np.mean, np.prod, np.var, np.std, np.min, np.max, np.amin, np.amax, np.nanmin, np.nanmax]
FOLDS = ["sum", "mean", "prod", "min", "max"]

CASES = [
    *each("negative positive conjugate square sqrt cbrt reciprocal exp exp2 expm1 log log2 log10 log1p", M),
    *each("sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh deg2rad radians", M),
    *each("floor ceil trunc rint sign spacing round around fix modf frexp", M),
    *each("add subtract multiply divide power float_power logaddexp logaddexp2 arctan2 hypot", M, V),
    *each("maximum minimum fmax fmin floor_divide remainder fmod nextafter divmod", M, V),
    *[(f, lambda x, f=f: f(x - 0.5), M) for f in (np.absolute, np.fabs, np.cbrt)],
    *[(f, lambda x, f=f: f(x / 50), M) for f in (np.rad2deg, np.degrees)],
    *[(f, lambda a, b, f=f: f(a - 0.5, b - 1), M, V) for f in (np.copysign, np.remainder, np.fmod, np.arctan2)],
    (np.arccosh, lambda x: np.arccosh(x + 1), M),
    (np.heaviside, lambda a, b: np.heaviside(a * MASK, b), M, V),
    (np.ldexp, lambda x: np.ldexp(x, [1, -2, 0]), M),
    (np.where, lambda a, b: np.where(a > 0.5, a, b), M, V),
    (np.multiply, lambda x: x * x, M),
    (np.multiply, np.multiply, (N, 1), (2, 1, 3)),
    (np.multiply, lambda a, b: np.multiply(a, b, where=MASK), M, S),
    (np.power, lambda x: (x**3, x**0, 2.0**x, (x - 1) ** np.array([0, 1, 2], np.uint8), 0.0**x), M),
    (np.power, lambda x: (40 * x) ** np.array([0, 0, 0], np.uint8) * x, M),
    (np.arctan2, lambda x: np.arctan2(x, np.array([100, 20, -30], np.int8)), M),
    (callables.scalar_power, lambda a, b: a.sum() ** b.mean(), V, V),
    (np.nan_to_num, lambda x: np.nan_to_num(with_nan(x)), M),
    (np.clip, lambda x, low: np.clip(x, low / 2, 0.7), M, V),
    (np.clip, lambda x, high: (x.clip(max=high), np.clip(x, min=0.5), x.clip()), M, V),
    # Reductions.
    *[(f, f, M) for f in REDUCTIONS],
    *[given(f, T, axis=(0, -1), keepdims=True) for f in REDUCTIONS[:7]],
    *[(f, lambda x, f=f: f(x, 0), M) for f in REDUCTIONS[:7]],
    *[given(f, M, axis=1, where=MASK) for f in REDUCTIONS[:5]],
    *[(f, f, S) for f in REDUCTIONS[:3]],
    given(np.max, M, axis=1, where=MASK, initial=0.5),
    given(np.prod, M, initial=3.0),
    given(np.mean, M, where=np.True_),
    (np.prod, lambda x: np.prod(x * MASK, 1), M),
    (np.var, lambda x: (np.var(x, 0, ddof=1), np.var(x, correction=1)), M),
    (np.mean, lambda x: unknown(x).mean(), M),
    *each("add.reduce multiply.reduce minimum.reduce maximum.reduce add.accumulate multiply.accumulate", M),
    *each("cumsum cumprod ptp average diff", M),
    *[given(f, T, axis=-1) for f in (np.cumsum, np.cumprod, np.ptp, np.add.reduce, np.multiply.accumulate)],
    *[(f, lambda x, f=f: f(with_nan(x), axis=1), M) for f in (np.nansum, np.nanmean, np.nanmax)],
    (np.average, lambda x, w: np.average(x, 1, w), M, V),
    (np.average, lambda x, w: np.average(x, weights=w), M, M),
    (np.average, lambda x: np.average(x, axis=1, weights=[1, 2, 3]), M),
    (np.average, lambda x, w: np.average(x, axis=(2, 1), weights=w), (N, 2, 2), (2, 2)),
    given(np.diff, (N, 4), n=2),
    # Indexing and shapes.
    (operator.getitem, lambda x: (x[1], x[::-1, None, 1:], x[..., 0], x[-1, -1]), M),
    (operator.getitem, lambda x: (x[[0, 0, 1]], x[:, MASK], x[[0, 1], [2, 2]], unknown(x)), M),
    (operator.getitem, lambda x: (x[x[:, 0].argmax()], x[: x.device.device_ids + 1]), M),
    (operator.getitem, lambda x: (*np.split(x, [1], 1), *np.array_split(x, 2), *np.unstack(x, axis=1)), M),
    (shaping.scattered, lambda x: x[[1, 1]], M),
    (np.take, lambda x: (np.take(x, [0, 5, 5]), x.take([4, 0], axis=1, mode="wrap")), M),
    (np.take_along_axis, lambda x: np.take_along_axis(x, x.argsort(1)[:, [0, 0]], 1), M),
    *each("ravel transpose matrix_transpose flip fliplr flipud rot90 tril triu diagonal diagflat copy real", M),
    *each("fft.fftshift fft.ifftshift sort linalg.diagonal linalg.matrix_transpose trace linalg.trace", M),
    *each("atleast_1d atleast_2d atleast_3d", S),
    *[(f, lambda x, f=f: f(x) + x, M) for f in (np.zeros_like, np.ones_like, np.imag)],
    (np.full_like, lambda x, value: np.full_like(x, fill_value=value), M, S),
    (np.diag, np.diag, (N,)),
    (np.reshape, lambda x: (x.reshape(-1, 1), x.T.reshape(-1), x.reshape(3, -1, order="F")), M),
    (np.ravel, lambda x: (x.ravel("F"), np.ravel(x, order=None)), M),
    (Method("flatten"), lambda x: (x.flatten(), x.flatten("F")), M),
    (Method("copy"), lambda x: x.copy("F"), M),
    (Method("astype"), lambda x: x.astype(float, order="F"), M),
    (Cast, lambda x: x.astype(np.longdouble).astype(float), M),
    (callables.identity, lambda x: x.T.reshape(-1), M),
    (views.contiguous, lambda x: x.device.numpy.ascontiguousarray(x.T), M),
    given(np.squeeze, (N, 1), axis=1),
    given(np.expand_dims, M, axis=(0, 2)),
    given(np.broadcast_to, (3, 1), shape=(2, 3, 2)),
    (np.broadcast_to, lambda a, b: (*np.broadcast_arrays(a, b), *np.meshgrid(b, b)), M, V),
    given(np.transpose, T, axes=(-1, 0, 1)),
    given(np.moveaxis, T, source=0, destination=-1),
    given(np.swapaxes, T, axis1=0, axis2=2),
    given(np.rollaxis, T, axis=2),
    given(np.flip, T, axis=(0, 2)),
    given(np.roll, M, shift=(1, -1), axis=(0, 1)),
    given(np.tile, M, reps=(2, 1, 2)),
    given(np.repeat, M, repeats=[2, 0, 1], axis=1),
    given(np.resize, M, new_shape=(4, 4)),
    given(np.delete, M, obj=1, axis=0),
    given(windows, M, window_shape=2, axis=1),
    given(np.sort, M, axis=None),
    given(np.sort, M, axis=0),
    *[given(np.pad, M, pad_width=(1, 3), mode=mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
    given(np.pad, M, pad_width=1, constant_values=2.0),
    *[(f, lambda a, b, f=f: f([a, b, a]), M, M) for f in (np.hstack, np.vstack, np.dstack, np.column_stack)],
    (np.block, lambda a, b: np.block([[a, b], [b, a]]), M, M),
    (np.concatenate, lambda a, b: np.concatenate([a, HOST, b, a]), M, Q),
    (np.concatenate, lambda a, b: (np.concatenate((a, [1.0, 2.0], b), axis=None), np.concatenate(a.T)), M, V),
    (np.stack, lambda a, b: (np.stack([a, b], -1), np.stack([a[0, 0], 2.0]), np.stack(a.T, 1)), M, M),
    (np.append, lambda a, b: (np.append(a, b), np.append(a, values=b), np.append(a, values=HOST)), M, V),
    (np.insert, lambda a, b: (np.insert(a, 1, b, 0), np.insert(a, obj=1, values=2.0)), M, V),
    (np.compress, lambda x: (x.compress(MASK, 1), np.compress(MASK, a=x, axis=1)), M),
    (np.choose, lambda a, b: (np.choose([0, 1, 2], [a, b, 2.0]), np.choose([0, 1, 0], choices=[a, b])), M, V),
    (callables.pick, lambda x: x.device.pack([pdev.all_reduce(x) * (i + 1) for i in range(len(x.device))]), V),
    (operator.getitem, lambda x: x.device.shard(x.device.replicate(pdev.all_reduce(x))), Q),
    # Products and linalg.
    *[(np.matmul, np.matmul, *pair) for pair in [(M, Q), (M, V), (V, Q), (V, V), (T, Q), (V, (N, 3, 2))]],
    (np.matmul, np.matmul, (1, 2, 3), (N, 3, 2)),
    (np.matmul, lambda x: (x @ x, HOST @ x, x @ [1.0, 2.0, 3.0]), Q),
    *[(np.dot, np.dot, *pair) for pair in [(M, V), (M, S), (M, (2, 3, 2))]],
    (np.dot, lambda x: (x.dot(x), np.dot(2.0, x), np.dot([1, 2, 3], x), np.dot(HOST, b=x)), Q),
    *each("inner outer vecdot linalg.vecdot linalg.matmul matvec add.outer subtract.outer multiply.outer", M, V),
    *each("vdot linalg.outer", V, V),
    *each("tensordot linalg.tensordot", T, (2, 3, 2)),
    (np.inner, np.inner, M, S),
    (np.outer, lambda x: (np.outer(x, 2.0), np.outer(2.0, x)), V),
    (np.vecmat, np.vecmat, M, Q),
    given(np.tensordot, T, Q, axes=([2], [0])),
    given(np.tensordot, M, V, axes=np.int64(1)),
    given(np.tensordot, M, V, axes=0),
    *[
        (np.einsum, functools.partial(np.einsum, subscripts), *shapes)
        for subscripts, *shapes in [
            ("ij,jk->ki", M, Q),
            ("...j,jk", T, Q),
            ("ij->", M),
            ("ii", Q),
            ("ij,kk,j->i", M, Q, V),
            ("ij,ij->j", M, (1, 3)),
            ("...,...", M, S),
            ("ij,j->i", (N, 1), V),
        ]
    ],
    (np.einsum, lambda x: np.einsum(x, [0, 1], 2.0, [], [1]), M),
    (views.einsum_view, lambda x: (np.einsum("ii->i", x), np.einsum("ji", x)), Q),
    *each("norm vector_norm matrix_norm", M, module=la),
    *[given(la.norm, M, ord=order, axis=1) for order in (0, 1, 2, 3, -1, np.inf, -np.inf)],
    given(la.vector_norm, T, ord=3, axis=(0, 2), keepdims=True),
    (la.norm, la.norm, T),
    *[(f, lambda a, f=f: f(definite(a)), (N, 3, 3)) for f in (la.inv, la.cholesky, la.slogdet)],
    (la.det, la.det, (N, 3, 3)),
    (la.cholesky, lambda a: la.cholesky(definite(a), upper=True), Q),
    (la.solve, lambda a, b: la.solve(definite(a), b), (N, 3, 3), V),
    (la.solve, lambda a, b: la.solve(definite(a), b=b), Q, (N, 3, 2)),
    # Writes and views.
    *[(Cast, put(key), M, V) for key in (0, ..., slice(1, None))],
    (Cast, put((0, 1)), M, S),
    (Cast, stale_view, M, V),
    (Cast, after(lambda x: operator.setitem(x, slice(1, None), x[:-1])), M),
    (Cast, after(lambda x, v: operator.setitem(x.T[1:][::-1], (0, slice(2)), v[:2])), M, V),
    (Cast, lambda x, v: after(lambda y: y.T.reshape(-1, copy=False)[1:3].fill(v))(x.copy("F")), M, S),
    *[(operator.setitem, put(key), M, S) for key in ([0, 0], (slice(None), MASK))],
    (operator.setitem, put([1, 1]), M, (2, 3)),
    (operator.setitem, after(lambda x, v: operator.setitem(x, x > 0.5, v)), M, S),
    (np.multiply, after(operator.imul), M, V),
    (np.multiply, after(lambda x: operator.imul(x, x)), M),
    (np.multiply, after(lambda x, v: operator.imul(x[1], v)), M, V),
    (np.exp, after(lambda x, v: np.exp(v, out=x, where=MASK)), M, V),
    (np.divmod, after(lambda x, v: np.divmod(v, 0.13, out=(None, x))), M, V),
    (np.matmul, after(operator.imatmul), M, Q),
    (np.sum, after(lambda x, q: np.sum(q, 0, out=x[0])), M, Q),
    (np.clip, after(lambda x: np.clip(x, 0.4, 0.7, out=x)), M),
    *[(f, after(lambda x, v, f=f: f(x, [0, 0], v)), M, V) for f in (np.add.at, np.subtract.at)],
    (Method("sort"), after(lambda x: x.sort(axis=0)), M),
    (callables.set_flat, after(lambda x, v: operator.setitem(x.flat, [4, 0, 2], v)), M, V),
    (np.put, after(lambda x, v: np.put(x, ind=[4, 0, 4], v=v)), M, V),
    *[(f, after(lambda x, v, f=f: f(x, x > 0.5, v)), M, V) for f in (np.putmask, np.place)],
    (np.put_along_axis, after(lambda x, v: np.put_along_axis(x, x.argmax(1)[:, None], v, 1)), M, S),
    (np.copyto, after(lambda x, v: np.copyto(x, v, where=MASK)), M, V),
    (np.fill_diagonal, after(np.fill_diagonal), M, S),
]

UNEVEN_CASES = [
    (write_through, partly_a_view, M, V),
    (operator.pow, lambda x: unknown(x) ** 3, M),
]
"""They reach their rules only when the devices differ, or while a shape is unknown."""


def crossing(x):
    """Rows go to several devices, or to none, and one device gets nothing."""
    last = x.shapes[2][0]
    return moves.send(x, [[(2, 0, last), (0, 0, 1), (2, 1, 2)], [], [(2, last - 1, last)]])


COLLECTIVE_CASES = [
    *[(kinds.AllReduce, functools.partial(pdev.all_reduce, op=op), V) for op in FOLDS],
    *[(kinds.ReduceScatter, functools.partial(pdev.reduce_scatter, op=op, axis=-1), (2, 4)) for op in FOLDS],
    (kinds.AllReduce, lambda a, b: pdev.all_reduce([a * b, b]), V, S),
    *[(kinds.AllGather, pdev.all_gather, shape) for shape in (M, S)],
    (kinds.AllGather, lambda x: pdev.all_gather(x.T, -1), M),
    *[(kinds.Broadcast, functools.partial(pdev.broadcast, root=root), M) for root in (0, 2)],
    (shaping.kept_if, pdev.broadcast, M),
    *[(key, lambda x: pdev.all_to_all(x, 1, 0), (N, 4)) for key in (kinds.AllToAll, adjoints.AllToAllAdjoint)],
    (kinds.AllToAll, lambda x: pdev.all_to_all(x, 0, -2), M),
    (kinds.Permute, lambda x: pdev.collective_permute(x, [(0, 1), (1, 2), (2, 0)]), M),
    (adjoints.PermuteAdjoint, lambda x: pdev.collective_permute(x, [(0, 1), (0, 0)]), M),
    *[
        (kinds.Halo, lambda x, mode=mode: pdev.halo(x, 3, mode=mode), M)
        for mode in ("edge", "wrap", "reflect", "symmetric")
    ],
    (adjoints.HaloAdjoint, lambda x: pdev.halo(x.T, 1, -1, constant_values=(1.0, 2.0)), M),
    *[(key, crossing, M) for key in (kinds.Move, adjoints.MoveAdjoint)],
]
GLOBAL_CASES = [
    (GlobalReduce, functools.partial(pdev.global_reduce, op=op, **options), shape)
    for op in [*FOLDS, "var", "std"]
    for shape, options in [(M, {}), (M, {"axis": 0, "keepdims": True}), (M, {"axis": -1}), (S, {})]
] + [(GlobalReduce, lambda x: pdev.global_reduce(x.T, "var", 1, shard_axis=1), M)]


def cases(table):
    rows = [(key, function, shapes) for key, function, *shapes in table]
    return pytest.mark.parametrize("key, function, shapes", rows, ids=[callables.name_of(row[0]) for row in rows])


@pytest.fixture(scope="module")
def two():
    with pdev.ParallelDevice(2) as device:
        yield device


@pytest.fixture(scope="module")
def three():
    with pdev.ParallelDevice(3) as device:
        yield device


@pytest.fixture
def reached(key, monkeypatch):
    """Fails the test unless the rule for `key` was used."""
    table = next(table for table in (BUILT_IN, DECOMPOSED, collectives.DERIVATIVES) if key in table)
    rule, calls = table[key], []

    @functools.wraps(rule)
    def spy(*args, **kwargs):
        calls.append(True)
        return rule(*args, **kwargs)

    monkeypatch.setitem(table, key, spy)
    yield
    assert calls


def test_every_rule_has_a_case():
    tested = {row[0] for row in CASES + UNEVEN_CASES + COLLECTIVE_CASES + GLOBAL_CASES}
    tested.add(read_through)  # Only recordings have it, so its case is in the back ends' conformance suite.
    tested.add(match_replication)  # Only nested devices have it, so its case is among their second-order tests.
    assert tested == {*BUILT_IN, *DECOMPOSED, *collectives.DERIVATIVES}


@cases(CASES)
def test_rule(two, function, shapes, reached):
    rest = len(shapes) - 1
    for replicated in sorted({(first, *[others] * rest) for first in (False, True) for others in (False, True)}):
        check(two, function, shapes, replicated)


@cases(UNEVEN_CASES)
def test_rule_for_components_that_differ(two, function, shapes, reached):
    check(two, function, shapes, [False] * len(shapes))


@cases(COLLECTIVE_CASES)
def test_collective(three, function, shapes, reached):
    check(three, function, shapes, [True] * len(shapes))
    for lengths in [(3, 2, 4), (1, 0, 4)]:
        check(three, function, shapes, [False] * len(shapes), lengths)


@cases(GLOBAL_CASES)
def test_global_reduce(three, function, shapes, reached):
    check(three, function, shapes, [False], (1, 0, 3))


@pytest.mark.parametrize("lengths", [(2, 0), (1, 3)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: np.tanh(x @ w + w[0]).sum(0),
        lambda x, w: np.einsum("ij,jk->k", x, w) + np.dot(x, w).prod(0),
        lambda x, w: np.concatenate([x, w]).cumprod(0) + np.cumprod(x, 0).sum(),
        lambda x, w: (x[:, None] @ w)[:, 0, [0, 0]] * x[:, :1],
        lambda x, w: np.sort(np.tile(x * w[0], 2), 1).max(1),
        after(lambda x, w: operator.imul(x[:, 1:], w[0, 1:])),
    ],
)
def test_empty_shards_and_shards_of_one_row(two, function, lengths):
    check(two, function, [M, Q], [False, True], lengths)

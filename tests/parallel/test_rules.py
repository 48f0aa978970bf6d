"""Divided maps, moves, selections, lookups and products, against NumPy."""

import operator
import warnings

import numpy as np
import pytest
from scipy import special

from parallel_device._compiler.launch.engine import Engine
from parallel_device._ir.layout import normalized
from parallel_device._ir.template import substitute
from parallel_device._ops.callables import Cast, Method
from parallel_device._parallel import call_in_parallel
from parallel_device._parallel.copies import copied
from parallel_device._runtime.thread_pool import ThreadPool

RNG = np.random.default_rng(0)
X = RNG.normal(size=(701, 403))
X.flags.writeable = False
LAYOUTS = {
    "fortran": np.asfortranarray(X),
    "strided": np.repeat(X, 2, 1)[:, ::2],
    "reversed": X[::-1, ::-1],
    "swapped": X.astype(">f8"),
    "broadcast": np.broadcast_to(X[0], X.shape),
    "single": X.astype("f4"),
}
NAMES = {
    "np": np,
    "special": special,
    "get": operator.getitem,
    "put": operator.setitem,
    "Cast": Cast,
    "Method": Method,
    "v": X.reshape(-1),
    "rows": RNG.integers(-701, 701, 2000),
    "n": RNG.integers(0, 400, X.shape),
    "grid": np.linspace(-2, 2, 50),
    "tall": RNG.normal(size=(60_001, 15)),
    "stack": RNG.normal(size=(2001, 6, 6)) + 6 * np.eye(6),
}

EXACT = """
np.exp, x
np.arctan2, x, x[0]
np.multiply, x + 1j, x[:, :1] - 2j
np.add, x, 1, dtype="f4"
np.power, abs(x), 0.5
np.log, np.where(n == 399, 0, abs(x)) * np.where(n == 398, -1, 1)
np.divmod, n, 7
np.frexp, x
special.erf, x
Cast(np.dtype("c16")), x
np.where, x > 0, x, 0
np.clip, x, 0, None
np.round, x, 2
np.round, x * (1 + 2j), 1
np.nan_to_num, np.where(x > 1, np.nan, x), nan=3
np.isclose, x, 0.5, atol=0.1
np.sinc, x
np.i0, x
np.angle, x + 1j
np.copy, x
Method("copy"), x, "F"
Method("copy"), x.reshape(701, 13, 31).transpose(1, 2, 0), "K"
Method("flatten"), x, "F"
np.ones, (701, 403), order="F"
np.ones, 300_000, np.int64
np.full, (701, 403), 7, "u8"
np.zeros_like, x
np.full_like, x, 2.5
np.tile, x, (2, 1, 2)
np.repeat, x, 3, 0
np.repeat, x[:50], 17
get, x, (x > 0,)
get, x, (x > 99,)
get, x, (x[:, 0] > 0,)
get, x, (x[:, 0] > 0, slice(1, None))
get, x, (rows,)
get, x, (n, n[0])
get, x[:, 0], (n,)
np.take, x, n
np.take, x, n[:2], 1
np.take, v.reshape(1, -1), n * 999, axis=1, mode="clip"
np.take_along_axis, x, n, 1
np.take_along_axis, x, n, 0
np.compress, x[:, 0] > 0, x, 0
np.compress, x[0] > -1, x, 1
np.nonzero, x > 1
np.nonzero, n
np.nonzero, np.where(x > 1, np.nan, x * 0).reshape(701, 13, 31)
np.argwhere, x > 1
np.flatnonzero, n
np.histogram, x, 50
np.histogram, n, 7, density=True
np.histogram, x, 9, (-1, 1)
np.histogram, x, grid
np.histogram, n / 10, 399
np.histogram2d, v, v[::-1], (5, 7)
np.histogram2d, v, n.ravel(), 2
np.bincount, n.ravel().astype("u2"), minlength=500
np.searchsorted, grid, x, "right"
np.digitize, x, grid[::-1]
np.interp, x, grid, grid**2, left=9
np.isin, n, rows[:100]
np.convolve, n.ravel(), rows[:4]
np.convolve, rows[:6], n.ravel(), "same"
np.correlate, n.ravel(), rows[:5], "same"
np.correlate, n.ravel(), rows[:30]
np.matmul, n, n[:403, :20]
np.dot, n.ravel(), n.ravel()
np.einsum, "ij,ij->i", x, x
np.einsum, "ij,jk", x, x[:403, :5].copy()
np.einsum, "bij,bjk->bik", stack, stack
"""
INDEX_MAPS = """
np.concatenate, [x, n[:5], x[:0], x]
np.concatenate, [x, x[:, :3]], axis=-1
np.concatenate, [x, v], None
np.stack, [x, x], 1
np.stack, [x, x], -1
np.vstack, [v, v]
np.hstack, [v, v]
np.hstack, [x, x]
np.dstack, [x, x]
np.column_stack, [v, v]
np.append, x, x, 0
np.roll, x, 5
np.roll, x, (1, -404), (0, 1)
np.roll, x, 0, 1
np.pad, x, 1
np.pad, x, ((0, 2), (3, 0)), constant_values=4
np.pad, x, (2, 3), "edge"
np.pad, x, (2, 3), "wrap"
np.pad, x, (0, 3), "reflect"
np.pad, x, [[2], [3]], "symmetric"
np.diff, x, 2, 0
np.outer, x[0], x[:, 0]
"""
ROUNDED = """
np.matmul, tall.T, tall
np.matmul, tall.T, tall[:, 0]
np.matmul, tall, tall[0]
np.dot, x, x[:403, :50]
np.matmul, x[:30], x.T
np.inner, x, x[:50]
np.vdot, tall, tall
np.vdot, x + 1j, x - 2j
np.tensordot, x.reshape(701, 13, 31), x[:40].reshape(40, 13, 31), ([1, 2], [1, 2])
np.matmul, x[:700].reshape(20, 35, 403), x[:403, :50]
np.convolve, v, grid, "same"
np.linalg.solve, stack, stack
np.linalg.inv, stack
np.linalg.slogdet, stack
np.linalg.eigh, stack
np.linalg.svd, stack
"""
REFUSED = """
np.add, x, x[1:]
np.take, v, n + v.size - 399
get, x, (n + 302,)
get, x, (x[1:, 0] > 0,)
np.concatenate, [x, x[:, 1:]]
np.histogram, np.where(n == 5, np.nan, x)
np.bincount, n.ravel().astype("i2") - 1
np.searchsorted, rows, x
np.linalg.inv, stack * (np.arange(2001) < 2000)[:, None, None]
np.matmul, x, x
Cast(np.dtype("f8")), x + 1j
"""


@pytest.fixture(scope="module", params=[2, 3, 8])
def team(request):
    team = ThreadPool(request.param, lambda shape, dtype: np.full(shape, 77, dtype))
    yield team
    team.close()


def parse(source, x=X):
    def call(function, *args, **kwargs):
        return function, args, kwargs

    return eval(f"call({source})", NAMES | {"x": x, "call": call})


def divide(team, function, *args, **kwargs):
    team.jobs_before = team.shared_jobs
    return call_in_parallel(team, function, args, kwargs)


def with_warnings(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*args, **kwargs), [(each.category, str(each.message)) for each in caught]


def assert_same(got, wanted, is_exact=True):
    assert type(got) is type(wanted)
    for own, other in zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]:
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        assert normalized(own.shape, own.strides) == normalized(other.shape, other.strides)
        if is_exact:
            is_equal = own.tobytes() == other.tobytes()
            assert is_equal
        else:
            assert abs(own - other).max() <= 1000 * np.finfo(own.dtype).eps * abs(other).max()


def check(team, source, x):
    """Whether the call was divided, having compared it with NumPy's."""
    function, args, kwargs = parse(source, x)
    got, warned = with_warnings(divide, team, function, *args, **kwargs)
    if got is NotImplemented:
        assert not warned
        return False
    wanted, expected = with_warnings(function, *args, **kwargs)
    assert_same(got, wanted, source in EXACT.splitlines())
    assert warned == expected
    return team.shared_jobs > team.jobs_before


CALLS = [*EXACT.strip().splitlines(), *ROUNDED.strip().splitlines()]


@pytest.mark.parametrize("source", CALLS)
def test_a_call_is_divided_and_gives_what_numpy_does(team, source):
    assert check(team, source, X)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_awkward_layouts_give_what_numpy_does(team, layout):
    calls = [source for source in CALLS if "x" in compile(f"f({source})", "", "eval").co_names]
    share = calls[[2, 3, 8].index(team.size) :: 3]
    assert sum(check(team, source, LAYOUTS[layout]) for source in share) >= len(share) // 3
    assert_same(copied(team, LAYOUTS[layout]), LAYOUTS[layout].copy("K"))


@pytest.mark.parametrize("source", REFUSED.strip().splitlines())
def test_faulty_calls_are_left_to_numpy(team, source):
    function, args, kwargs = parse(source)
    assert with_warnings(divide, team, function, *args, **kwargs) == (NotImplemented, [])


@pytest.mark.parametrize(
    "source",
    [
        "np.divide, x, n, out=x",
        "np.sqrt, x, out=(x,), where=x > 0",
        "Cast(x.dtype), n[0], out=x",
        "put, x, (x > 0,), np.float64(3)",
        "put, x, (x > 0,), -x[x > 0]",
        "put, x, (x[:, 0] > 0,), v[:403]",
        "np.copyto, x, 2.0, where=x[0] > 0",
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_writes(team, source, order):
    got, wanted = X.copy(order), X.copy(order)
    function, args, kwargs = parse(source, got)
    warned = with_warnings(divide, team, function, *args, **kwargs)[1]
    function, args, kwargs = parse(source, wanted)
    assert warned == with_warnings(function, *args, **kwargs)[1]
    assert team.shared_jobs > team.jobs_before
    assert_same(got, wanted)


def test_a_write_that_overlaps_its_source_is_left_to_numpy(team):
    x = X.copy()
    assert divide(team, np.add, x[1:], 1, out=x[:-1]) is NotImplemented
    assert divide(team, np.copyto, x[1:], x[:-1]) is NotImplemented
    assert divide(team, np.add, x, 1, out=X) is NotImplemented
    assert_same(x, X)


def test_a_fault_is_raised_as_errstate_asks(team):
    with (
        np.errstate(divide="raise"),
        pytest.raises(FloatingPointError, match=r"^divide by zero encountered in divide$"),
    ):
        divide(team, np.divide, X, NAMES["n"])


def test_a_gram_matrix_is_exactly_symmetric(team):
    gram = divide(team, np.matmul, NAMES["tall"].T, NAMES["tall"])
    assert (gram == gram.T).all()
    assert divide(team, np.matmul, X, X.T) is NotImplemented


@pytest.mark.parametrize("function", [np.fmax, np.fmin])
@pytest.mark.parametrize("dtype", ["f4", "f8", ">f8"])
def test_only_zeros_of_opposite_signs_leave_an_extremum_to_numpy(team, function, dtype):
    x = np.where(X > 0, X, 0).astype(dtype)
    for args in [(-0.0, x), (-x, 0), (x, -x[0]), (NAMES["n"], -x)]:
        assert divide(team, function, *args) is NotImplemented
    assert divide(team, function, x, -1e-60, dtype="f4") is NotImplemented
    for args in [(0.0, x), (-x, -0.0), (-x, 1), (-x, -x[0]), (-x, x + 1)]:
        assert_same(divide(team, function, *args), function(*args))


def on_device(dev, function, args, kwargs):
    """The result of a call on replicated tensors, and whether a kernel made it."""
    launches, launch = [], Engine.launch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "launch", lambda *args: launches.append(args[1]) or launch(*args))
        args = substitute(args, lambda leaf: dev.replicate(leaf, copy=False) if type(leaf) is np.ndarray else leaf)
        return dev.unpack(function(*args, **kwargs))[0], bool(launches)


@pytest.mark.parametrize("source", INDEX_MAPS.strip().splitlines())
def test_a_large_index_map_alone_is_a_kernel(dev, source):
    function, args, kwargs = parse(source)
    got, is_kernel = on_device(dev, function, args, kwargs)
    assert_same(got, function(*args, **kwargs))
    assert is_kernel
    for layout in LAYOUTS.values():
        function, args, kwargs = parse(source, layout)
        assert_same(on_device(dev, function, args, kwargs)[0], function(*args, **kwargs))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("orders", ["FF", "FC", "CF"])
def test_an_empty_part_has_its_say_in_the_order_of_a_join(dev, orders, axis):
    full, empty = X.copy(orders[0]), X.copy(orders[1])[(slice(None),) * axis + (slice(0),)]
    for parts in ([full, empty], [empty, full, full], [full, empty.copy(orders[1])]):
        assert_same(on_device(dev, np.concatenate, (parts, axis), {})[0], np.concatenate(parts, axis))

"""A tensor's metadata, its conversions, what waits, and how it meets other libraries."""

import array
import collections
import enum
import importlib.util
import io
import math
import operator
import pickle
import warnings

import numpy as np
import pytest
from support import assert_components, occupied, run_script

import parallel_device as pdev


def grids():
    return [np.arange(24.0).reshape(4, 6) % 7 + np.eye(4, 6), np.arange(18.0).reshape(3, 6) ** 2 + 1]


def expressions(text):
    return [each for line in text.strip().splitlines() for each in line.split("; ")]


def test_metadata_of_uneven_components(dev):
    x = dev.pack(grids())
    assert (x.device, x.dtype, x.ndim, x.shapes, x.shape) == (dev, np.float64, 2, ((4, 6), (3, 6)), (None, 6))
    assert (x.size, x.nbytes, np.size(x), np.size(x, 1), len(x.T), x.strides) == (None, None, None, 6, 6, (48, 8))
    for question in (len, list):
        with pytest.raises(ValueError, match="shapes"):
            question(x)
    for question in (len, iter):
        with pytest.raises(TypeError):
            question(x.sum())


def test_components_of_different_ranks(dev):
    x = dev.pack([np.ones(2), np.ones((1, 3))])
    for name in ("shape", "ndim"):
        with pytest.raises(ValueError, match="ranks"):
            getattr(x, name)
    assert_components((x + 1).sum(axis=-1), 4.0, [6.0])
    assert_components(x[0], 1.0, np.ones(3))
    assert_components(x.flat[1], 1.0, 1.0)


def test_replication_follows_from_how_a_tensor_was_made(dev):
    same, packed = dev.replicate(np.ones(3)), dev.pack([np.ones(3)] * 2)
    assert all(
        each.is_replicated for each in (same * np.ones(3), same[1:], np.unique(same), np.linalg.qr(same[None]).Q)
    )
    assert not any(each.is_replicated for each in (packed, same + packed, same[dev.device_ids], np.zeros_like(packed)))
    assert not same[dev.device_ids[()] :].is_replicated
    assert not np.roll(same, dev.device_ids).is_replicated
    assert not np.histogram(same, dev.device_ids + 1)[0].is_replicated
    assert not dev.numpy.zeros(dev.device_ids).is_replicated


CONVERSIONS = [
    *(float, int, bool, complex, round, hash, operator.index, math.trunc, math.floor, np.asarray),
    *(lambda x: x.item(), lambda x: x.tolist(), lambda x: f"{x:.2f}", lambda x: "abcdefgh"[x], lambda x: 6 in x[None]),
    *(lambda x: np.arange(9)[x], lambda x: np.save(io.BytesIO(), x), lambda x: np.from_dlpack(x[None])),
]


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_conversions_need_a_replicated_tensor(dev, convert):
    assert convert(dev.replicate(np.arange(4)).sum()) == convert(6 if convert is math.trunc else np.int64(6))
    with pytest.raises(pdev.NotReplicatedError, match=r"gather.*unpack.*all_reduce.*replicate"):
        convert(dev.shard(np.arange(4)).sum())


@pytest.mark.parametrize("convert", [float, int, bool, hash, operator.index, lambda x: f"{x:.2f}"])
def test_an_array_is_not_a_number(dev, convert):
    with pytest.raises((TypeError, ValueError)) as expected:
        convert(np.ones(2))
    with pytest.raises(expected.type):
        convert(dev.replicate(np.ones(2)))


def test_asarray_is_read_only_and_array_is_a_copy(dev):
    x = dev.replicate(np.ones(2))
    assert not np.asarray(x).flags.writeable
    np.array(x)[0] = 5
    assert x.tolist() == [1, 1]


def test_repr_and_str(dev):
    assert (
        repr(dev.shard(np.arange(4)))
        == "ParallelTensor(dtype=int64,\n  cpu:0, shape (2,): [0 1]\n  cpu:1, shape (2,): [2 3]\n)"
    )
    assert f"{dev.replicate(np.arange(2))}" == "[0 1]"
    failed = dev.replicate(np.arange(2))[dev.device_ids * 9]
    assert "cpu:1" in repr(failed)
    assert "IndexError" in str(failed)
    with pytest.raises(IndexError):  # Showing it did not report it.
        dev.wait()


def test_wait_and_is_ready(dev):
    x = dev.shard(np.ones(4))
    with occupied(dev):
        y = x + 1
        assert not y.is_ready()
        with pytest.raises(pdev.DeadlineExceededError):
            y.wait(0)
    assert y.wait() is y
    assert y.is_ready()


KNOWN = """
x + 1; 2**x; x**2; x.sum() ** 2; 1 < x; x == 3; ~(x > 1); divmod(x, 2); divmod(2, x + 1); np.modf(x); x.T * 2
x[1]; x[1:, ::2]; x[..., None]; x[[0, 1]]; x[:, [0, 1]]; x[[0], :, None]; x[None, [[0], [1]], [1, 2]]; x[..., [1]]
x[:, [True, False] * 3]; x[x[:, 0].argmax()]; x[:, x[0].argsort()]; x[[0], None, [1]]; x[[]]; x[1, 2]
x.sum(0); x.mean(); x.std(1, ddof=1); x.argmax(1); np.median(x, 0); x.cumsum(); np.add.reduce(x); x.any()
np.add.accumulate(x); np.add.outer(x, x); x @ x.T; [1, 2] @ x[:2]; np.dot(x, x[0]); np.einsum("ij,kj", x, x)
x.astype("f4"); x.astype(int, order="F"); np.where(x > 1, x, 0); x.clip(1, 2); x.clip(1); x.round(1); x.copy()
x.T; x.reshape(-1, 2); x.T.ravel(); x.flatten(); np.expand_dims(x, 0); np.flip(x); np.split(x, 2, 1); x.squeeze()
np.concatenate([x, x]); np.stack([x, x], 1); np.vstack([x, np.ones(6)]); np.pad(x, 1); np.tile(x, 2); np.roll(x, 1)
np.hstack([x[0], 1.0]); np.append(x, 1); np.concatenate([[0], x[0]]); np.array([x[0, 0], 1]); x.repeat(2, 0)
np.sort(x); x.argsort(); np.diff(x); np.diff(x, 2); x.take([0, 1], 1); np.outer(x, x); np.zeros_like(x); np.triu(x)
np.partition(x, 1); np.searchsorted(x[0], x); np.isin(x, x[0]); np.percentile(x, 30, 0); np.cross(x[:, :3], x[0, 3:])
np.diag(x[0]); np.diag(x); np.sum(x, axis=0, keepdims=True); np.meshgrid(x[0], x[:, 0]); np.ix_(x[0].argsort())
np.linalg.norm(x, axis=0); np.linalg.svd(x); np.linalg.qr(x); np.linalg.pinv(x); np.linalg.matrix_rank(x)
np.linalg.solve(x @ x.T, x); np.linalg.inv(x @ x.T); np.linalg.eigh(x @ x.T); np.linalg.slogdet(x @ x.T)
np.linalg.cholesky(x @ x.T); np.linalg.matrix_power(x @ x.T, 2); np.linalg.multi_dot([x, x.T, x]); np.linalg.cond(x)
np.fft.fft(x); np.fft.fft(x, 9, 0); np.fft.rfft(x); np.fft.rfft(x, axis=0); np.fft.irfft(x); np.fft.irfft(x, 7)
np.fft.rfft2(x); np.fft.irfftn(x); np.fft.fftn(x, (5, 5), (0, 1)); np.fft.hfft(x); np.fft.ihfft(x); np.fft.fftshift(x)
np.full((2, 6), x[0]); np.ones((2, 3), order="F") * x.max(); np.asarray(x, "f4")
"""


def parts(result):
    return list(result) if isinstance(result, tuple | list) else [result]


@pytest.mark.parametrize("source", expressions(KNOWN))
def test_does_not_wait_and_knows_its_shape(dev, source):
    expected = [parts(eval(source, {"np": np, "x": grid})) for grid in grids()]
    placed = dev.pack(grids())
    with occupied(dev) as blocker:
        results = parts(eval(source, {"np": dev.numpy, "x": placed * 1}))
        assert all(result._known_spec() for result in results)
        for result, *wanted in zip(results, *expected, strict=True):
            assert (result.shapes, result.dtype) == (tuple(each.shape for each in wanted), wanted[0].dtype)
        assert not blocker.done()
    for result, *wanted in zip(results, *expected):
        assert_components(result, *wanted)


@pytest.mark.parametrize(
    "source",
    expressions("""
x[x > 3]; x[x > 3][1:] * 2; x[x > 3].sum() ** 2; np.unique(x); np.nonzero(x); np.where(x > 3); np.histogram(x)
np.unique(x, return_counts=True); np.linalg.lstsq(x.T, x[0]); np.linalg.eig(x @ x.T); np.convolve(x[0], x[1])
x[x > 3].astype(int); x[x > 3].reshape(-1, 1).T; x[x[x > 3].argmin() % 2]; x[x > 3] ** 2; x[x > 3] @ x[x > 3]
"""),
)
def test_does_not_wait_though_its_shape_depends_on_data(dev, source):
    expected = [parts(eval(source, {"np": np, "x": grid})) for grid in grids()]
    placed = dev.pack(grids())
    with occupied(dev) as blocker:
        results = parts(eval(source, {"np": np, "x": placed * 1}))
        assert not blocker.done()
    for result, *wanted in zip(results, *expected, strict=True):
        assert result.shapes == tuple(map(np.shape, wanted))
        assert_components(result, *wanted)


@pytest.mark.parametrize(
    "source",
    expressions("""
x + np.ones(5); x + x.T; x & 1; x + "a"; x.astype("u1") + 300; -(x > 1); np.where(x > 1, x, np.ones(5)); x @ x; x @ 2
x[3]; x[0, 0, 0]; x[[3]]; x[[-4]]; x[1.0]; x[[0.5]]; x[x]; x[:1.5]; x[::0]; x[..., ...]; x[[0, 1], [0, 1, 2]]; x["a"]
x[np.ones(5, bool)]; x[x.T > 1]; x[{}]; x.sum(2); x.sum((0, 0)); x[:0].max(); x[:0].argmin(0); x.sum(nonsense=1)
x.astype("nonsense"); x.astype(int, casting="safe"); x.reshape(5); x.reshape(); x.transpose(0); x.squeeze(1)
np.concatenate([x, x.T]); np.stack([x, x[1:]]); np.split(x, 4, 1); np.split(x, 0 - 1); np.dsplit(x, 1); x[0].mT
np.broadcast_to(x, (2, 2)); np.dot(x, x); np.unstack(x.sum()); np.meshgrid(x, indexing="no"); x.T.view("u1")
np.einsum(x, [0, 99]); np.fft.rfft(x, 0); np.fft.irfft(x[:, :1]); np.ix_(x)
np.zeros(-1); np.array(x.T, int, copy=False)
np.fft.rfft(x * 1j); np.linalg.multi_dot([x, x]); np.hstack([x, 1])
"""),
)
def test_shape_and_dtype_errors_are_raised_at_the_call(dev, source):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as expected:
        eval(source, {"np": np, "x": grids()[1]})
    placed = dev.pack(grids())
    with occupied(dev) as blocker:
        with pytest.raises(expected.type):
            eval(source, {"np": dev.numpy, "x": placed * 1})
        assert not blocker.done()


OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne".split()
Level = enum.IntEnum("Level", "LOW HIGH")
SCALARS = [2, -1, 300, 2**63, 0.5, 2.0, 1j, True, np.float32(2), np.int8(2), np.array(2), [2], Level.HIGH, None, "a"]


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "c8", "m8[s]"])
@pytest.mark.parametrize("pick", [lambda x: x, lambda x: x[1]], ids=["array", "scalar"])
def test_operators_promote_as_in_numpy(dev, dtype, pick):
    host = np.array([1, 2, 3]).astype(dtype)
    x, host, wrong = pick(dev.replicate(host)), pick(host), []

    def outcome(function, *args):
        try:
            result = np.asarray(function(*args))
        except (TypeError, ValueError, OverflowError):
            return "refused"
        return "refused" if result.dtype.hasobject else (result.dtype, result.shape, str(result.tolist()))

    with warnings.catch_warnings(action="ignore"):
        for name in OPERATORS:
            function = getattr(operator, name)
            for other in SCALARS if host.ndim else SCALARS[:-4]:  # Python itself repeats a sequence by a scalar.
                for ours, theirs in [((x, other), (host, other)), ((other, x), (other, host))]:
                    if outcome(function, *ours) != outcome(function, *theirs):
                        wrong.append((name, theirs, outcome(function, *ours), outcome(function, *theirs)))
    assert not wrong


def test_a_sequence_times_a_scalar_is_repeated(dev):
    n = dev.replicate(np.ones(2, int)).sum()
    assert ([0] * n, n * (1, 2), "-" * n) == ([0, 0], (1, 2, 1, 2), "--")
    assert_components([1, 2] * n[...], [2, 4], [2, 4])
    with pytest.raises(pdev.NotReplicatedError):
        [0] * dev.shard(np.ones(2, int)).sum()


def test_an_operand_can_opt_out_of_operators(dev):
    class Unit:
        __array_ufunc__ = None
        __rmul__ = __rmatmul__ = __rpow__ = __eq__ = lambda self, other: "mine"

    x = dev.shard(np.ones(4))
    assert [x * Unit(), x @ Unit(), x ** Unit(), x == Unit()] == ["mine"] * 4


def test_a_string_scalar_has_room_for_its_text(dev):
    words, xp = dev.shard(np.array(["a", "bcd", "ef", "g"])), dev.numpy
    assert words[0].dtype == "U3"
    box = xp.zeros_like(words)
    box[1] = words[0]
    box[0] = xp.array(words[1])
    assert_components(box, ["bcd", "a"], ["g", "ef"])
    assert_components(words[0] + words[1], "abcd", "efg")
    assert dev.gather(words[0]).tolist() == ["a", "ef"]


def test_text_decides_the_unit_of_a_date(dev):
    dates = dev.shard(np.array(["2024-03-01", "2025-04-02"])).astype("M8")
    assert dates.dtype == "M8[D]"


def test_result_dtypes_that_differ_between_devices(dev):
    with pytest.raises(TypeError, match=r"float64.*complex128"):
        np.emath.sqrt(dev.shard(np.array([1.0, -1.0]))).wait()


@pytest.mark.parametrize("size", [4, 2**18])
def test_errstate_applies_as_it_stood_at_dispatch(dev, size):
    x = dev.shard(np.zeros(size))
    with occupied(dev):
        with np.errstate(divide="raise"):
            strict = 1 / x + 1
        with np.errstate(divide="ignore"):
            lax = 1 / x + 1
    with pytest.raises(FloatingPointError):
        strict.wait()
    assert np.isinf(dev.gather(lax)).all()


@pytest.mark.parametrize(
    "source",
    expressions("""
x + np.ma.array([1.0], mask=[True]); x + np.array([None]); x.astype(object); x + foreign; x[foreign]; pickle.dumps(x)
np.concatenate([x, foreign]); x.view(np.matrix); type(x)(); np.zeros(2, object, like=x); x.sum(dtype=object, axis=0)
"""),
)
def test_what_a_tensor_cannot_hold_is_refused(dev, source):
    with pdev.ParallelDevice(2) as other, pytest.raises(TypeError):
        names = {"x": dev.pack(grids()), "foreign": other.replicate(np.array([0]))}
        eval(source, {"np": np, "pickle": pickle, **names}).wait()


def test_awkward_host_operands(dev, tmp_path):
    row = np.arange(6.0)
    mapped = np.memmap(tmp_path / "row", float, "w+", shape=6)
    mapped[:] = row
    unaligned = np.frombuffer(b"\0" + row.tobytes(), offset=1)
    Row = collections.namedtuple("Row", "a b c d e f")
    hosts = [
        row.tolist(),
        tuple(row),
        range(6),
        Row(*row),
        np.repeat(row, 2)[::2],
        row.astype(">f8"),
        mapped,
        unaligned,
    ]
    for host in [*hosts, array.array("d", row), memoryview(row), collections.deque(row), row.flat]:
        x = dev.pack(grids())
        assert_components(x * host, *(grid * row for grid in grids()))
        assert_components(np.dot(x, host), *(grid @ row for grid in grids()))
        x[1] = host
        assert_components(x[1], row, row)


BIG_ENDIAN = """
x * 2 + x; x.sum(); x[::2].copy(); np.sort(x); x.astype('f4'); np.cross(x[:3], x[1:4]); x.take(1); x[x.argmax()]
np.resize(x, 4); np.block(x); x[1]
"""


@pytest.mark.parametrize("size", [6, 2**17])
@pytest.mark.parametrize("source", expressions(BIG_ENDIAN))
def test_big_endian_components(dev, source, size):
    arrays = [np.arange(size + extra, dtype=">f8") for extra in range(2)]
    result, expected = (
        eval(source, {"np": np, "x": dev.pack(arrays)}),
        [eval(source, {"np": np, "x": x}) for x in arrays],
    )
    assert result.dtype == expected[0].dtype
    assert_components(result, *expected)


def test_a_mutable_argument_is_snapshotted(dev):
    x, queue, bins = dev.shard(np.ones(4)), collections.deque([1.0, 2.0]), [0, 2]
    with occupied(dev):
        results = [np.dot(x, queue), np.digitize(x, bins), np.convolve(x, queue)]
        queue[0] = bins[1] = 0.5
    for result, expected in zip(results, [3, [1, 1], [1, 3, 2]]):
        assert_components(result, expected, expected)


def test_einops(dev):
    einops = pytest.importorskip("einops.array_api")
    arrays = [np.arange(24.0).reshape(2, 3, 4) + index for index in range(2)]
    for call in [
        lambda x: einops.rearrange(x, "a b (c d) -> (b d) a c", d=2),
        lambda x: einops.reduce(x, "a b c -> c a", "mean"),
        lambda x: einops.repeat(x, "a b c -> a (n b) c", n=2),
        lambda x: einops.rearrange([x, x], "n a b c -> a (n b c)"),
        lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "a * c"), "a * c")[1],
    ]:
        assert_components(call(dev.replicate(arrays[0])), call(arrays[0]), call(arrays[0]))
        assert_components(pdev.op(call)(dev.pack(arrays)), *map(call, arrays))
        with pytest.raises(pdev.NotReplicatedError):
            call(dev.pack(arrays))


def test_dlpack_exports_a_copy_unless_told_not_to(dev):
    x = dev.replicate(np.arange(3.0))
    assert not np.shares_memory(np.from_dlpack(x), np.asarray(x))
    assert np.shares_memory(np.from_dlpack(x, copy=False), np.asarray(x))
    assert np.from_dlpack(x.astype(">f8")[::-1]).tolist() == [2, 1, 0]


LIBRARIES = {
    "torch": """
        import torch as library
        make, take = library.tensor, library.from_dlpack
        """,
    "jax": """
        import jax.numpy as library
        make, take = library.array, library.from_dlpack
        """,
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_dlpack_both_ways(name):
    if importlib.util.find_spec(name) is None:  # Importing it here would start its threads in this process.
        pytest.skip(f"{name} is not installed")
    finished = run_script(
        LIBRARIES[name]
        + """
        with pdev.ParallelDevice(2) as dev:
            theirs = make([[1.0, 2.0], [3.0, 4.0]])
            x = dev.replicate(theirs)
            assert x.dtype == np.float32
            assert dev.gather(dev.shard(theirs.T) + theirs[0]).tolist() == [[2, 5], [3, 6]]
            assert dev.gather(dev.pack([theirs[0], theirs[1]])).tolist() == [1, 2, 3, 4]
            x[0] = theirs[1]
            back = take((x + dev.numpy.from_dlpack(theirs)).T[::-1])
            assert type(back) is type(theirs) and back.tolist() == [[6, 8], [4, 6]]
            exported = take(x)
            exported += 1
            assert x.tolist() == [[3, 4], [3, 4]]
        """
    )
    assert finished.returncode == 0, finished.stderr


def test_the_repr_of_a_large_sharded_tensor_fetches_nothing(dev, monkeypatch):
    x = dev.shard(np.zeros((2001, 3))).wait()
    monkeypatch.setattr(type(dev._dispatcher.backend), "read", None)
    assert repr(x) == "ParallelTensor(dtype=float64,\n  cpu:0, shape (1001, 3)\n  cpu:1, shape (1000, 3)\n)"

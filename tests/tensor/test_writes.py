"""Writes and views."""

import tracemalloc
import weakref

import numpy as np
import pytest
from support import assert_components, occupied, tracing_memory

import parallel_device as pdev


def grids():
    return [np.arange(24.0).reshape(4, 6), 100 - np.arange(18.0).reshape(3, 6)]


def lines(text):
    return text.strip().splitlines()


def assert_runs_as_in_numpy(dev, program, arrays=None):
    """Every array that the program names ends as NumPy's does."""
    arrays = grids() if arrays is None else arrays
    names = {"np": dev.numpy, "x": dev.pack(arrays), "i": dev.device_ids[()]}
    hosts = [{"np": np, "x": array, "i": np.int64(index)} for index, array in enumerate(arrays)]
    for each in (names, *hosts):
        exec(program, each)
    for name, value in hosts[0].items():
        if isinstance(value, np.ndarray | np.generic):
            assert_components(names[name], *(host[name] for host in hosts))


PROGRAMS = """
y = x; early = x + 0; x += 1; x[0] = 5
v = x[1:]; w = v.T[::2]; w *= 2; x[2] = -1
v = x.reshape(-1); v[::5] = 0; c = x.T.reshape(-1); c[:] = 1
x[1:] = x[:-1]; x[:, ::-1] = x; x[:-1] += x[1:]
j = np.argmax(x[x > 3]) % 2; v = x[j]; v[:] = 0
s = x[0, 0]; t = s; s += 1; x[0, 0] = 9
s = x[0, 0, ...]; t = s; s += 1
s = x.sum(); t = s; s **= 2; s //= 3; u = t[...]; u += 1; w = t[None]; w[0] = 0
x = x.reshape(-1, 2, 3); v = x[1:2:1, ...]; x[1, 1, 1] = 7; x[0, 1, 1] = 8; w = x[0:1:1, ...]
x[0], x[1] = x[1], x[0]
x[0, 0], x[1, 1] = x[1, 1], x[0, 0]
v = x[0]; x.shape = -1, 2; x[0] = 7; v[5] = 1
v = x[1:]; v.shape = (-1,); v[0] = 7
x[x > 90] = 0; x[x < 3] += 1; x[[0, 0], [1, 1]] += 1
x[i] = 3; x[:, i] = x[:, 5]; x[i, i] = -1; x[i:, : i + 2] *= 2
v = x[i]; v += 1; x[:, 0] = 0
v = x[i:]; w = v[::2]; x += 1; w[0] = 0
v = x[i][1:]; w = v[i:]; w[...] = 0
s = x[i, i]; x[...] = 0
j = np.array(i); v = x[j]; j += 1; x[...] = 0
v = x[[i]]; v += 1
c = x[x > 3]; v = c.reshape(-1, 1); v[0] = 0; c[1] = -1
c = x[x > 3]; v = c[1:]; w = v[1:]; c += 1; w[0] = 0
c = x[:, [1, 0]]; v = c.T.ravel(); w = c.ravel(); c += 1; v[0] = -1; w[1] = -2
j = np.argmin(x[x > 3][:2]); v = x[j]; v[:] = 0
j = np.unique(x.astype(int) % 2); v = x[j]; v[:] = 0
v = x; [v := v[::-1] for _ in range(70)]; v[0] = -1; x[1] = -2
x[0] = [1, 2, 3, 4, 5, 6]; x[1, :2] = [x[0, 5], 2]; x[2] = range(6); x[:, 0] = True; x[0] = np.ones((1, 1, 1))
x[()] = 1; x[...] += 1; x[None] *= 2; x[[]] = 3; x[True] = 4; x[False] = 5; x[np.int8(1)] = 6
x = x.astype("u1"); x[0] = 2.9; x[1] = np.int64(3); x += 200; x[2, 0] = "7"
np.add(x, 1, x); np.sqrt(x, out=(x,)); y = np.negative(x, out=x); y[0] = 0
np.add(x[0], 1, out=x); np.add(1, 2, out=x[1]); np.multiply([1, 2, 3, 4, 5, 6], 2, out=x[2])
np.add(x, 1, out=x, where=x > 5); np.add(x, 1, out=x, where=[True, False] * 3); np.add(x, 1, out=x, where=True)
q, r = np.divmod(x, 4, out=(x, x.copy())); np.modf(x / 3, x[::-1], r)
np.add.at(x, ([0, 0, 1], [1, 1, 2]), [1, 2, 3]); np.negative.at(x, 0)
np.maximum.at(x[0], i, 50); np.add.at(x, x > 9, 1)
np.add.reduce(x, 0, out=x[0]); np.add.accumulate(x, 1, out=x); np.multiply.outer(x[:, 0], x[0], out=x)
x @= np.eye(6)[::-1]; x **= 2; x **= 0.5; x **= 3; x %= 7
x = x.astype(int); x <<= 2; x >>= 1; x |= 1; x &= 29; x ^= 6; x //= 2
z = x * 1j; z.real = x; z.imag[0] = 2; v = z.view(float); v[:, 0] = -1
np.einsum("ii->i", x[:3, :3])[:] = 0; np.moveaxis(x, 0, 1)[5] = 1; np.split(x, 2, 1)[1][0] = 2
for row in x.T: row -= row[0]
x.flat[[1, 2]] = 0; x.flat[i] = 5; x.T.flat[:3] = [1, 2]; x.flat[x.ravel() > 20] = -1; x.flat[[i, 7]] = 3
x = x.T.copy().T; held = x[0] * 1; x[0] = 1; v = x.T.reshape(-1); v[1] = -1
r = np.zeros(3, [("a", "i4"), ("b", "f8")]); r["b"] = x[0, :3]; r[0] = (1, 2.5); r[["a"]][1] = (4,)
r = np.zeros(3, [("a", "i4"), ("b", "f8")]); r[1:] = [(5, 6)] * 2
r = np.zeros(3, [("a", "i4"), ("b", "f8", 2)]); v = r["b"]; v[1] = x[0, :2]
y = np.asarray(x); y[0] = 0; c = np.array(x); c[1] = 0; d = np.ascontiguousarray(x.T); d[2] = 0
v = np.trim_zeros(x[0]); v += 1; w = np.real_if_close(x); w[1] = 0
import copy; c, d = copy.copy(x), copy.deepcopy(x); c[0] = 0; d[1] = 0
"""


@pytest.mark.parametrize("program", lines(PROGRAMS))
@pytest.mark.parametrize("is_small", [True, False], ids=["on the caller", "on the workers"])
def test_program_ends_as_in_numpy(dev, program, is_small, tmp_path):
    if is_small:
        assert_runs_as_in_numpy(dev, program)
    else:
        with dev.profile(tmp_path / "trace.json"):  # Profiled ops all go to the workers.
            assert_runs_as_in_numpy(dev, program)


MIXED = """
v = x.ravel(); v[1] = -1
v = x.ravel(); x += 1
v = x.reshape(-1); w = v[2:]; w *= 2; x[0] = 7; w[0] = 3
v = x.ravel(); u = x.ravel(); v += 1; u *= 2
v = x.ravel(); w = v.reshape(-1, 6).T; w[0] = -1; y = v + 0
v = x.ravel(); v[:6] = x[1]; x[2] = v[:6]
v = x.ravel(); x[0] = 5; v += v[::-1]; np.add(v[:6], 1, out=x[1])
"""


@pytest.mark.parametrize("program", lines(MIXED))
def test_a_view_on_one_device_and_a_copy_on_the_other(dev, program):
    first, second = grids()
    assert_runs_as_in_numpy(dev, program, [first, np.asfortranarray(second)])


REFUSED = """
x[9] = 1
x[0, 0, 0] = 1
x[[0, 3]] = 1
x[[0, 1], [0, 1, 2]] = 1
x[np.ones(5, bool)] = 1
x[1.5] = 1
x[0] = np.ones(5)
x[[0, 1]] = np.ones((3, 6))
x[0] = "text"
x[0] = 1j
x[0, 0] = [1, 2]
x[0, 0] = x[0, :2]
x += 1j
x += np.ones((2, 1, 6))
x += np.ones(5)
x &= 1
x @= np.ones((6, 2))
x @= np.ones(6)
x.view(int)[0] = 2**70
x.view("u1")[0] += 300
np.add(x, 1, out=x[0])
np.add(x, 1, out=x, where=x)
np.sum(x, 0, out=x[0, :3])
np.add.at(x, 9, 1)
np.add.at(x, [9], 1)
np.add.at(x, [0, 1], np.ones(5))
np.bitwise_and.at(x, 0, 1)
np.copyto(x, 1j)
np.copyto(x, np.ones(5))
np.copyto(x, 1, where=x)
np.copyto(x, 1, where=np.ones(5, bool))
np.put(x, [0, 99], 1)
np.put(x, 0, 1, mode="nonsense")
np.putmask(x, [True, False], 1)
np.place(x, [True, False], 1)
np.fill_diagonal(x[0], 1)
x.sort(axis=2)
x.partition(9)
x.fill([1, 2])
x.flat[99] = 1
x.shape = (5, 5)
x.T.shape = (-1,)
x.imag = 1
x.imag[0] = 1
x.diagonal()[0] = 1
np.broadcast_to(x[0], (2, 6))[0] = 1
np.lib.stride_tricks.sliding_window_view(x, 2, 1)[1:][0] = 1
x.sum()[0] = 1
x.sum().shape = (1,)
np.add(1, 2, out=x.sum())
del x[0]
x.flags.writeable = False; x[1:][0] = 1
x.flags.writeable = False; x[1:].flags.writeable = True
"""


@pytest.mark.parametrize("statement", lines(REFUSED))
def test_a_bad_write_is_refused_at_the_call_and_changes_nothing(dev, statement):
    with pytest.raises((ValueError, TypeError, IndexError, AttributeError, OverflowError)) as expected:
        exec(statement, {"np": np, "x": grids()[1]})
    x = dev.pack(grids())
    with occupied(dev) as blocker:
        with pytest.raises(expected.type):
            exec(statement, {"np": np, "x": x})
        assert not blocker.done()
    assert_components(x, *grids())


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="NumPy only warned of it")
def test_one_element_takes_only_a_scalar(dev):
    x = dev.pack(grids())
    for value in (x[0, :1], np.ones(1)):
        with pytest.raises(ValueError, match="sequence"):
            x[0, 0] = value


def test_writes_that_cannot_be_done_as_numpy_does_them_are_refused(dev):
    records = dev.numpy.zeros(3, [("a", "i4"), ("b", "f8", 2)])
    with pytest.raises(TypeError, match="scalar"):
        records[2]["a"] = 5
    with pytest.raises(ValueError, match="read-only"):
        records[2]["b"][0] = 5
    x = dev.pack([np.ones((2, 2)), np.ones((2, 2), order="F")])
    with pytest.raises(ValueError, match="view on some devices"):
        np.divmod(x[0], 4, out=(x.ravel()[:2], x[1]))
    with pytest.raises(ValueError, match="read-only"):
        np.add(1, 2, out=x.flat)


def test_a_write_that_fails_later_fails_the_tensor_and_its_views(dev):
    x = dev.pack(grids())
    view, earlier = x[1:], x + 0
    x[dev.pack([[0], [9]])] = 1
    for tensor in (x, view, x.T):
        with pytest.raises(IndexError):
            tensor.wait()
    assert_components(earlier, *grids())


def test_what_was_read_never_changes(dev):
    x = dev.replicate(np.zeros(4))
    reads = [*dev.unpack(x), np.asarray(x), np.asarray(x[1:]), np.from_dlpack(x, copy=False)]
    x += 1
    assert not any(read.any() for read in reads)
    assert_components(x, np.ones(4), np.ones(4))


def test_borrowed_memory_is_never_written(dev):
    host = np.zeros(6)
    x = dev.shard(host, copy=False)
    x[1:] += 1
    assert not host.any()
    assert_components(x, [0, 1, 1], [0, 1, 1])


def test_host_values_and_indices_are_snapshotted(dev):
    x, index, value, mask = dev.replicate(np.zeros(4)), [0], np.ones(1), np.array([False, False, True, False])
    with occupied(dev):
        x[index] = value
        np.add(x, 2, out=x, where=mask)
        x.flat[index] += value
        index[0], value[0], mask[:] = 3, 9, True
    assert_components(x, [2, 0, 2, 0], [2, 0, 2, 0])


@pytest.mark.parametrize(
    "statement",
    ["v[0] = i", "v[i] = 1", "v[i:] = 1", "v[np.arange(3) == i] = 1", "v += i", "np.add(v, 1, out=v, where=i > 0)"],
)
def test_writing_what_is_not_replicated_clears_replication(dev, statement):
    x = dev.replicate(np.zeros(4))
    v, other, earlier = x[1:], x[:1], x + 1
    v[0] = 2
    assert x.is_replicated
    exec(statement, {"np": np, "v": v, "i": dev.device_ids[()]})
    assert [each.is_replicated for each in (x, v, other, earlier)] == [False, False, False, True]


@pytest.mark.parametrize(
    "statement",
    [
        "h[:] = x",
        "h += x",
        "np.add(x, 0, out=h)",
        "np.copyto(h, x)",
        "np.add.at(h, [0, 1], x)",
        "x.take([0, 1], out=h)",
    ],
)
def test_only_a_replicated_tensor_can_be_written_into_a_host_array(dev, statement):
    host = np.zeros(2)
    with pytest.raises(pdev.NotReplicatedError):
        exec(statement, {"np": np, "h": host, "x": dev.shard(np.ones(4))})
    assert not host.any()
    exec(statement, {"np": np, "h": host, "x": dev.replicate(np.ones(2))})
    assert host.all()


def test_outputs_that_where_skips_are_zero(dev):
    y = np.add(dev.shard(np.ones(4)), 1, where=[True, False], out=None)
    assert_components(y, [2, 0], [2, 0])


def test_base(dev):
    x = dev.pack(grids())
    x[1:].T.base[0] = 0
    assert x.base is None
    assert_components(x[0], np.zeros(6), np.zeros(6))


def test_selecting_in_a_loop_does_not_keep_earlier_arrays(dev):
    x = dev.shard(np.ones(100))
    first = weakref.ref(dev.unpack(x)[0].base)
    for _ in range(4):
        with occupied(dev):
            x = x[np.flatnonzero(x)]
        dev.wait()
    assert first() is None


def peak_of(dev, action):
    dev.wait()
    with tracing_memory():
        action()
        dev.wait()
        return tracemalloc.get_traced_memory()[1]


@pytest.mark.parametrize("fusion", ["auto", "off"])
@pytest.mark.parametrize(
    "statement",
    [
        "x[k] = k",
        "x[k] += x[k + 1]",
        "v[k] = x[k + 9]",
        "x[k : k + 2] = x[k + 2 : k + 4]",
        "x[[k, 9]] = 1",
        "x[i] = 1",
        "x[i + k] += 1",
        "x.flat[k] = 1",
        "np.add.at(x, [k], 1)",
        "x += 1",
        "x[k] = float(k) + dev.gather(x[0]).sum()",
    ],
)
def test_a_write_allocates_nothing_of_the_size_of_its_target(statement, fusion):
    with pdev.ParallelDevice(2, fusion=fusion) as dev:
        x = dev.shard(np.zeros(2**22))
        x[0] = 1  # The first write may part it from its snapshot.
        names = {"np": np, "dev": dev, "x": x, "v": x[1:], "i": dev.device_ids[()]}
        assert peak_of(dev, lambda: exec(f"for k in range(10): {statement}", names)) < x.nbytes / 2


@pytest.mark.parametrize("fusion", ["blocked", "off"])
def test_a_stencil_needs_no_more_memory_than_in_numpy(fusion):
    with pdev.ParallelDevice(1, fusion=fusion) as dev:
        host = np.ones(2**20)

        def sweep():
            u = dev.shard(host)  # Counted, since a write may let its buffer go for another.
            for _ in range(5):
                u[1:-1] = u[2:] + u[:-2]

        assert peak_of(dev, sweep) < 2.5 * host.nbytes


@pytest.mark.parametrize("part", ["real", "imag"])
def test_writing_one_part_of_complex_numbers_keeps_the_other(part):
    host = np.arange(2**18) * (1 + 2j)
    with pdev.ParallelDevice(2) as dev:
        for place in (dev.shard, dev.replicate):
            x = place(host) + 0
            earlier = dev.unpack(x)  # So that the write needs new memory.
            view = getattr(x, part)
            view[...] = view * 0 + 5
            for got, before in zip(dev.unpack(x), earlier):
                expected = before.copy()
                setattr(expected, part, 5)
                np.testing.assert_array_equal(got, expected)

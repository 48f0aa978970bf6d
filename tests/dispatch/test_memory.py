"""Memory that the library holds stays in proportion to the program's, and gives way when an allocation fails."""

import errno
import io
import mmap
import operator
import sys
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import IS_FREE_THREADED, occupied, run_script, tracing_memory

import parallel_device as pdev
import parallel_device.numpy as xp
from parallel_device._dispatch.dispatcher import Dispatcher
from parallel_device._numpy.random.routines import retrying_draw
from parallel_device._ops.dummy_arrays import dummy_array
from parallel_device._ops.retry import is_repeatable
from parallel_device._runtime.buffer_pool import BufferPool

BYTE = np.dtype(np.uint8)
TOO_MANY = 2**58
HOST = np.ones(3)

UNDER_A_LIMIT = """
    import resource
    import parallel_device.numpy as xp
    from parallel_device._runtime.buffer_pool import BufferPool

    def address_space():
        return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

    count, path = 2**23, PATH
    host = np.arange(float(count))
    np.save(path, host)
    drawn = np.random.default_rng(0).normal(size=count)[-1]
    x, ours = xp.array(host), xp.random.default_rng(0)
    dev = x.device
    sharded, plain, backwards = dev.shard(host), dev.replicate(host), x[::-1]
    dev.run(np.sort, x), (x + 1).wait()  # Every thread starts.
    pool = BufferPool(2**29)  # No idle worker empties this one.

    def overlapping_write():
        np.add(x, backwards, out=x)
        return x.max()

    cases = {
        "kernel": (lambda: (x * 2)[-1], 2 * host[-1]),
        "call": (lambda: xp.cumsum(x)[-1], host.sum()),
        "sharded": (lambda: dev.gather(np.cumsum(sharded)[1])[0], 1),
        "operand": (lambda: (plain == host).all(), True),
        "placement": (lambda: dev.replicate(host)[-1], host[-1]),
        "gather": (lambda: dev.gather(sharded)[-1], host[-1]),
        "export": (lambda: np.array(plain)[-1], host[-1]),
        "creation": (lambda: xp.arange(float(count))[-1], host[-1]),
        "conversion": (lambda: xp.array(host)[-1], host[-1]),
        "load": (lambda: xp.load(path)[-1], host[-1]),
        "draw": (lambda: ours.normal(size=count)[-1], drawn),
        "view": (lambda: x[7::3].flags.c_contiguous, False),
        "write": (overlapping_write, host[-1]),
    }
    unlimited = resource.getrlimit(resource.RLIMIT_AS)
    for name, (case, expected) in cases.items():
        dev._dispatcher.backend.engine.rest()
        buffers = [pool.allocate((count,), host.dtype) for _ in range(4)]
        resource.setrlimit(resource.RLIMIT_AS, (address_space() + 2**24, unlimited[1]))
        del buffers
        try:
            assert float(case()) == expected
        except Exception as error:
            print(name, repr(error))
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
        if pool.free_bytes:
            print(name, "never ran out of memory")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="This needs Linux's limit on address space.")
@pytest.mark.skipif(IS_FREE_THREADED, reason="There the limit does not make every one of these allocations fail.")
def test_any_pool_in_the_process_gives_way_on_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # Or a thread's heap would have address space in reserve.
    result = run_script(UNDER_A_LIMIT.replace("PATH", repr(str(tmp_path / "chunk.npy"))))
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@pytest.fixture
def failure():
    with pytest.raises(MemoryError) as caught:
        np.empty(TOO_MANY)
    return caught.value


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (lambda: None, (), {}),
        (np.frompyfunc(abs, 1, 1), (HOST,), {}),
        (np.apply_along_axis, (len, 0, HOST), {}),
        (np.sort, (HOST.astype(object),), {}),
        (np.fromiter, (iter([1]), float), {}),
        (np.load, (io.BytesIO(),), {}),
        (np.load, (__file__,), {"allow_pickle": True}),
        (np.loadtxt, ("not a regular file",), {}),
        (np.save, ("file", HOST), {}),
        (np.add.at, (HOST, [0], 1), {}),
        (np.put, (HOST, [0], 1), {}),
        (np.cumsum, (HOST, 0, None, HOST), {}),
        (np.median, (HOST,), {"overwrite_input": True}),
        (np.nan_to_num, (HOST,), {"copy": False}),
        (np.random.permutation, (3,), {}),
    ],
)
def test_a_call_that_may_have_had_an_effect_is_not_repeated(failure, function, args, kwargs):
    assert not is_repeatable(failure, function, args, kwargs)


@pytest.mark.parametrize(("function", "args"), [(np.add, (HOST, 1, HOST)), (operator.setitem, (HOST, slice(2), 1))])
def test_a_write_is_repeated_only_if_it_failed_to_make_an_array(failure, function, args):
    assert is_repeatable(failure, function, args, {}, writes=True)
    assert not is_repeatable(MemoryError(), function, args, {}, writes=True)
    with np.errstate(call=print):
        assert not is_repeatable(failure, function, args, {}, writes=True)


def test_a_function_that_runs_out_of_memory_runs_once_and_empties_the_pools():
    calls, pool = [], BufferPool(2**22)
    pool.allocate((2**20,), BYTE)
    assert pool.free_bytes == 2**20
    with pdev.ParallelDevice(1) as dev, pytest.raises(MemoryError):
        dev.run(lambda: calls.append(1) or np.empty(TOO_MANY))
    assert (calls, pool.free_bytes) == ([1], 0)


def test_a_draw_that_has_advanced_its_generator_is_not_repeated():
    ours, numpys = np.random.default_rng(0), np.random.default_rng(0)
    rows = np.broadcast_to(1.0, (4, 2**48))  # It draws the indices, and then cannot copy the rows.
    with pytest.raises(MemoryError):
        retrying_draw(ours.permutation, rows)
    with pytest.raises(MemoryError):
        numpys.permutation(rows)
    assert ours.bit_generator.state == numpys.bit_generator.state != np.random.default_rng(0).bit_generator.state


def test_the_pool_keeps_no_more_free_memory_than_has_been_in_use():
    pool = BufferPool(2**29)
    for megabytes in range(16, 64, 4):
        pool.allocate((megabytes << 20,), BYTE)
    assert 60 << 20 <= pool.free_bytes <= 120 << 20


def test_the_pool_keeps_what_each_turn_of_a_loop_uses():
    pool = BufferPool(2**29)
    turn = [pool.allocate((2**25,), BYTE) for _ in range(6)]
    del turn
    pool.allocate((2**20,), BYTE)
    assert pool.free_bytes == 6 * 2**25 + 2**20


CHUNKS = {
    "drawn": lambda dev, path, host: xp.random.default_rng(0).random(len(host)),
    "loaded": lambda dev, path, host: xp.load(path),
    "operand": lambda dev, path, host: host,
    "sharded": lambda dev, path, host: dev.shard(host),
    "borrowed": lambda dev, path, host: dev.shard(host.copy(), copy=False),
}


@pytest.mark.parametrize("count", [2**20, 2**21])
@pytest.mark.parametrize("source", CHUNKS)
def test_a_loop_over_chunks_holds_few_of_them(source, count, tmp_path, monkeypatch):
    monkeypatch.setattr(Dispatcher, "flush_if_silent", lambda self, seen: 0)  # As if the caller never paused.
    host = np.random.default_rng(0).random(count)
    np.save(path := tmp_path / "chunk.npy", host)
    dev, expected = xp.ones(1).device, np.zeros(count)
    is_sharded = source in ("sharded", "borrowed")
    total = (dev.shard if is_sharded else dev.replicate)(expected) + 0
    with tracing_memory(), warnings.catch_warnings(action="default"):
        for _ in range(24):
            total = total + CHUNKS[source](dev, path, host)
        total.wait()
        peak = tracemalloc.get_traced_memory()[1]
    for _ in range(24):
        expected += host
    assert_array_equal(dev.gather(total), expected)
    assert peak < 2**26 + 6 * host.nbytes


def test_dropped_chunks_never_make_an_op_wait_for_a_function(dev):
    with occupied(dev) as pending:
        sums = [dev.replicate(np.ones(2**21)).sum() for _ in range(6)]
        assert not pending.done()
    assert list(map(float, sums)) == [2**21] * 6


@pytest.mark.parametrize(
    ("limit", "keeps", "is_cut"), [(2**30, False, True), (2**30, True, False), (None, False, False)]
)
def test_only_dropped_chunks_under_a_limit_end_a_window(limit, keeps, is_cut, monkeypatch):
    monkeypatch.setattr(Dispatcher, "flush_if_silent", lambda self, seen: 0)
    with pdev.ParallelDevice(2, in_flight_bytes=limit) as dev:
        kept, total = [], 0
        for _ in range(6):
            chunk = dev.replicate(np.ones(2**21))
            kept += [chunk] * keeps
            total = total + chunk
        assert (dev.stats()["ops_in_flight"] < 6) == is_cut


def test_views_of_a_component_that_is_larger_than_memory(dev, monkeypatch):
    real = mmap.mmap

    def refusing(descriptor, size, **options):
        if descriptor == -1:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return real(descriptor, size, **options)

    host = np.arange(1009.0 * 1013).reshape(1009, 1013)
    monkeypatch.setattr(mmap, "mmap", refusing)
    x = dev.replicate(host)
    assert x.flags.c_contiguous
    assert_array_equal(x.T[::-2, 5:] + 1, host.T[::-2, 5:] + 1)
    assert float(x[1000, 1000]) == host[1000, 1000]


def test_a_layout_of_a_terabyte_can_be_asked_about_and_is_not_kept():
    array = dummy_array((2**20, 2**17), np.dtype(float), (2**20, 8))
    assert array[-1, -1] == 0
    assert array.flags.writeable
    mapping = weakref.ref(array.base)
    del array
    assert mapping() is None

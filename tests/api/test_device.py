"""Opening a device, placing data on it, its limits, and closing it."""

import collections
import gc
import os
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PATIENCE, assert_components, occupied, run_script

import parallel_device as pdev
from parallel_device._runtime import cores

LARGE = 2**17


@pytest.mark.parametrize(
    ("given", "names"),
    [(1, "cpu:0"), (np.int8(3), "cpu:0 cpu:1 cpu:2"), ("cpu:1", "cpu:1"), ([" CPU:0 ", "cpu:0"], "cpu:0 cpu:0")],
)
def test_each_slot_has_a_name_and_a_worker(given, names):
    with pdev.ParallelDevice(given) as dev:
        assert dev.devices == tuple(names.split())
        assert all(name in repr(dev) for name in dev.devices)
        assert_components(dev.device_ids, *np.arange(len(dev)))
        threads = {int(each) for each in dev.unpack(dev.run(threading.get_native_id))}
        assert len(threads - {threading.get_native_id()}) == len(dev)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"devices": bad}, ValueError) for bad in (0, -1, [], "", "tpu:0", "cpu:-1", 1025, ["cpu:0"] * 1025)]
    + [({"devices": bad}, TypeError) for bad in (True, 2.0, [0])]
    + [
        ({"fusion": "fast"}, ValueError),
        ({"in_flight_limit": 0}, ValueError),
        ({"in_flight_limit": 1.5}, TypeError),
        ({"in_flight_bytes": -1}, ValueError),
        ({"collective_timeout": float("nan")}, ValueError),
        ({"collective_timeout": "1"}, TypeError),
    ],
)
def test_bad_arguments_start_no_threads(arguments, error):
    before = set(threading.enumerate())
    with pytest.raises(error):
        pdev.ParallelDevice(**arguments)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("affinity", "quota", "count"), [(6, float("inf"), 6), (6, 2.5, 3), (2, 4, 2), (6, 0.1, 1)])
def test_the_default_is_one_device_per_usable_core(monkeypatch, affinity, quota, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
    monkeypatch.setattr(cores, "quota_cores", lambda: quota)
    with pdev.ParallelDevice() as dev:
        assert len(dev) == count


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, float("inf")),
        ({"cpu.max": "max 100000"}, float("inf")),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"self": "0::/a/b", "a/b/cpu.max": "400000 100000", "a/cpu.max": "200000 100000"}, 2),
        ({"self": "0::/a b", "a b/cpu.max": "400000 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (
            {"self": "3:cpu,cpuacct:/job", "cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ({"cpu.max": "100000 0"}, float("inf")),
    ],
)
def test_container_quota(tmp_path, files, quota):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota_cores(tmp_path, tmp_path / "self") == quota


def test_pack_takes_uneven_shapes_and_lists_unequal_dtypes(dev):
    assert_components(dev.pack([np.ones(2), np.zeros((3, 1))]), np.ones(2), np.zeros((3, 1)))
    assert_components(dev.pack([np.ones(2, ">f8"), np.ones(1, "<f8")]), np.ones(2), np.ones(1))
    with pytest.raises(TypeError, match=r"float32.*int64"):
        dev.pack([np.float32(1), np.int64(1)])
    with pytest.raises(ValueError, match="got 3 for 2"):
        dev.pack([1, 2, 3])
    with pytest.raises(ValueError, match="same tree"):
        dev.pack([{"a": 1}, {"b": 1}])
    with pytest.raises(TypeError, match="sequence"):
        dev.pack({"a": 1, "b": 2})


@pytest.mark.parametrize("shape", [(7, 2), (1, 5), (0, 3)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_shard_is_array_split_and_gather_undoes_it(shape, axis):
    host = np.arange(np.prod(shape), dtype="i2").reshape(shape)
    with pdev.ParallelDevice(3) as dev:
        x = dev.shard(host, axis)
        assert_components(x, *np.array_split(host, 3, axis))
        assert_array_equal(dev.gather(x, axis), host, strict=True)


def test_placement_refuses_what_it_cannot_split_or_join(dev):
    with pytest.raises(ValueError, match="replicate"):
        dev.shard(3.0)
    with pytest.raises(np.exceptions.AxisError):
        dev.shard(np.ones(3), axis=1)
    with pytest.raises(ValueError, match="gather"):
        dev.gather(dev.pack([np.ones((1, 2)), np.ones((1, 3))]))
    with pytest.raises(TypeError, match="ndarray"):
        dev.unpack(np.ones(2))


def test_unpacked_arrays_never_change_and_gathered_ones_are_the_callers(dev):
    x, same = dev.shard(np.arange(4.0)), dev.replicate(np.arange(2.0))
    parts, whole, one = dev.unpack(x), dev.gather(x), dev.gather(same)
    assert not any(part.flags.writeable for part in parts)
    whole[:] = one[:] = -1
    x += 10
    assert_array_equal(parts, [[0, 1], [2, 3]])
    assert_components(x, [10, 11], [12, 13])
    assert_array_equal(dev.gather(same), [0, 1])
    assert_array_equal(dev.gather(dev.device_ids), [0, 1])


def test_trees_keep_their_structure(dev):
    Pair = collections.namedtuple("Pair", "left right")
    placed = dev.shard({"z": Pair(np.arange(2), None), "a": [[1, 2], [3, 4]], "m": [np.arange(4)]})
    assert list(placed) == ["z", "a", "m"]
    assert placed["z"].right is None
    assert_components(placed["a"], [[1, 2]], [[3, 4]])
    first, second = dev.unpack(placed)
    assert_array_equal(second["m"][0], [2, 3])
    back = dev.gather(dev.pack([first, second]))
    assert type(back["z"]) is Pair
    assert_array_equal(back["a"], [[1, 2], [3, 4]])
    mixed = dev.gather((dev.replicate(5), placed["z"].left))
    assert (mixed[0].tolist(), mixed[1].tolist()) == (5, [0, 1])
    assert dev.unpack({}) == [{}, {}]


def test_host_data_is_snapshotted_wherever_it_is_handed_over(dev):
    host, index, record = np.arange(4.0), np.array([1, 0]), np.ones(1, "f8,f8")
    with occupied(dev):
        x = dev.shard(host)
        results = [x, dev.replicate(host), dev.pack([host, host]), x + host[:2], x[index]]
        pending = dev.start(lambda array, scalar: array + scalar[0], host, record[0])
        host[:] = index[:] = record[:] = 0
    expected = [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3] * 2, [0, 2, 2, 4], [1, 0, 3, 2], [1, 2, 3, 4] * 2]
    assert [dev.gather(each).tolist() for each in [*results, pending.join()]] == expected


def test_snapshots_are_dense_in_order_k(dev):
    host = np.asfortranarray(np.ones((6, 8)))[::2, ::2]
    assert all(part.flags.f_contiguous for part in dev.unpack(dev.replicate(host)))


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("how", ["shard", "replicate", "pack"])
def test_borrowed_memory_is_never_written(dev, tmp_path, how, size):
    host = np.memmap(tmp_path / "data", "f8", "w+", shape=size)
    x = getattr(dev, how)([host, host] if how == "pack" else host, copy=False)
    assert all(np.shares_memory(part, host) for part in dev.unpack(x))
    x += 1
    assert dev.gather(x).all()
    assert not host.any()


def test_placement_accepts_only_replicated_tensors(dev):
    same = dev.replicate(np.arange(3))
    sharded, again, packed = dev.shard(same), dev.replicate(same), dev.pack([same, np.arange(2)])
    same += 1
    assert_components(sharded, [0, 1], [2])
    assert_components(again, [0, 1, 2], [0, 1, 2])
    assert_components(packed, [0, 1, 2], [0, 1])
    with pytest.raises(pdev.NotReplicatedError):
        dev.replicate(sharded)


@pytest.mark.parametrize("use", ["shard", "replicate", "pack", "add", "run"])
def test_objects_masks_and_foreign_tensors_are_refused(dev, use):
    calls = {"pack": lambda x: dev.pack([x, x]), "add": dev.device_ids.__add__, "run": lambda x: dev.run(len, x)}
    with pdev.ParallelDevice(2) as other:
        for bad in (np.array([None, 1]), np.ma.array([1, 2], mask=[0, 1]), other.replicate([1, 2])):
            with pytest.raises(TypeError):
                (calls.get(use) or getattr(dev, use))(bad)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda dev, x: x.sum() / x.shape[0], r"x\.shapes"),
        (lambda dev, x: pdev.Variable(x).assign_sub(None), "unconnected"),
        (lambda dev, x: x.reshape(x.shape[0], -1), "-1 in reshape"),
        (lambda dev, x: np.broadcast_to(x[:1], shape=x.shape), "differs between devices"),
        (lambda dev, x: dev.numpy.ones(x.shape), "zeros_like"),
        (lambda dev, x: dev.default_rng(0).normal(size=x.shape), "like=x"),
        (lambda dev, x: dev.default_rng(0).normal(np.zeros(3), size=x.shape), "like=x"),
        (lambda dev, x: float(x.mean()), "global_reduce"),
        (lambda dev, x: dev.gather(x.T), "axis along which"),
        (lambda dev, x: dev.shard([(1, 2), (3, 4)]), r"np\.array"),
        (lambda dev, x: dev.shard(np.ones((4, 2)), np.ones(4)), "tuple of them"),
    ],
)
def test_common_mistakes_are_told_the_remedy(dev, mistake, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        mistake(dev, dev.shard(np.ones((5, 3))))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_limits_are_refused_without_using_memory():
    result = run_script("""
        import itertools, resource
        dev = pdev.ParallelDevice(2)
        deep_list, deep_dict, twice = [1.0], {}, []
        for _ in range(100_000):
            deep_list, deep_dict = [deep_list], {"a": deep_dict}
        twice += [twice, twice]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
        calls = [(pdev.ParallelDevice, each) for each in (10**12, itertools.repeat("cpu:0"))]
        calls += [(dev.pack, itertools.repeat(1.0))]
        uses = dev.replicate, dev.shard, dev.gather, pdev.all_reduce, lambda tree: dev.run(len, tree)
        calls += itertools.product(uses, (deep_list, deep_dict, twice))
        calls += [(dev.run, lambda: twice)]
        for function, argument in calls:
            try:
                function(argument)
            except ValueError as error:
                print("levels deep" in str(error) or "devices" in str(error))
    """)
    assert result.stdout.split() == ["True"] * 19, result.stderr


def test_reading_waits_for_that_tensor_only(dev):
    early = dev.shard(np.ones(LARGE)) * 2
    with occupied(dev):
        late = early + 1
        assert dev.gather(early).sum() == 2 * LARGE
        assert not late.is_ready()


def test_without_async_ops_finish_or_raise_but_start_does_not_wait():
    with pdev.ParallelDevice(2, is_async=False) as dev:
        x = dev.shard(np.ones(LARGE))
        assert (x + 1).is_ready()
        for tensor in (x, x[:2]):
            with pytest.raises(FloatingPointError), np.errstate(divide="raise"):
                tensor / 0
        with occupied(dev) as pending:
            assert not pending.done()


def dispatch_in_thread(dev, function):
    """A thread that has called `function`, and is now waiting for its turn."""
    thread = threading.Thread(target=function)
    thread.start()
    while thread.is_alive() and not dev._dispatcher.changed:
        thread.join(0.001)
    return thread


@pytest.mark.parametrize("limit", [{"in_flight_limit": 2}, {"in_flight_bytes": 800}])
def test_dispatch_waits_at_a_limit_and_placement_does_not(limit):
    with pdev.ParallelDevice(2, **limit) as dev:
        results = []
        with occupied(dev):
            x = dev.replicate(np.ones(100))
            y = x + np.ones(100)
            thread = dispatch_in_thread(dev, lambda: results.append(y + 1))
            assert dev.shard(np.ones(1000)).is_ready()
            assert not results
        thread.join(PATIENCE)
        assert_array_equal(results[0], np.full(100, 3.0))


def test_one_op_is_always_admitted_and_live_tensors_are_not_charged():
    with pdev.ParallelDevice(2, in_flight_bytes=1, in_flight_limit=None) as dev:
        x = dev.replicate(np.ones(LARGE))
        assert float((x + np.ones(LARGE)).sum()) == 2 * LARGE
        with occupied(dev) as pending:
            results = [x[:1] + x[:1] for _ in range(1100)]
            assert not pending.done()
        assert_array_equal(results[-1], [2])


def test_host_operands_are_charged_beside_a_live_tensor_that_exceeds_the_limit():
    with pdev.ParallelDevice(2, in_flight_bytes=800) as dev:
        x, results = dev.replicate(np.ones(1000)), []
        with occupied(dev):
            thread = dispatch_in_thread(dev, lambda: results.extend(x + np.ones(1) for _ in range(150)))
            assert dev.stats()["ops_in_flight"] in (101, 102)
        thread.join(PATIENCE)
        assert_array_equal(results[-1], np.full(1000, 2.0))


def test_closing_releases_a_caller_that_waits_its_turn():
    def refused():
        with pytest.raises(pdev.DeviceClosedError) as caught:
            dev.start(int)
        errors.append(caught.value)

    dev, errors = pdev.ParallelDevice(2, in_flight_limit=1), []
    with occupied(dev):
        thread = dispatch_in_thread(dev, refused)
        closer = threading.Thread(target=dev.close)
        closer.start()
        thread.join(PATIENCE)
        assert errors
    closer.join()


def test_held_back_work_starts_by_itself(dev):
    y = dev.shard(np.ones(LARGE)) + 1
    for _ in range(PATIENCE * 1000):
        if y.is_ready():
            break
        threading.Event().wait(0.001)
    assert y.is_ready()


@pytest.mark.parametrize("size", [2, LARGE])
@pytest.mark.parametrize("fails", [False, True])
def test_a_finished_op_holds_none_of_its_arguments(dev, size, fails):
    host = np.ones(size)
    alive = weakref.ref(host)
    x = dev.replicate(host, copy=False)
    results = [x[np.array([size if fails else 0]) + dev.device_ids * 0], dev.start(lambda a: a[size * fails] + 1, x)]
    assert dev.wait_status().ok is not fails
    del host, x
    gc.collect()
    assert alive() is None, results


def test_a_closed_device_refuses_ops_and_can_be_read():
    before = set(threading.enumerate())
    with pdev.ParallelDevice(2) as dev:
        x = dev.shard(np.ones(4))
        y = x + 1
        large = dev.shard(np.ones(LARGE)) + 1
    dev.close()
    assert set(threading.enumerate()) <= before
    assert large.is_ready()
    assert_components(y, [2, 2], [2, 2])
    for call in (lambda: x + 1, lambda: dev.replicate(1), lambda: dev.pack([1, 2]), lambda: dev.start(int)):
        with pytest.raises(pdev.DeviceClosedError):
            call()
    assert dev.wait_status().ok


def test_closing_fails_a_pending_put_and_raises_like_wait():
    dev = pdev.ParallelDevice(2)
    queue = dev.queue("full", 1)
    dev.start(lambda: [queue.put(1.0) for _ in range(2)])
    with pytest.raises(pdev.QueueClosedError):
        dev.close()
    dev.close()


def test_an_exception_in_the_body_cancels_and_propagates():
    def until_cancelled():
        while True:
            pdev.check_cancelled()
            threading.Event().wait(0.001)

    with pytest.raises(KeyError) as caught, pdev.ParallelDevice(2) as dev:
        failed = dev.start(lambda: 1 / 0)
        dev.run(int)
        pending = dev.start(until_cancelled)
        raise KeyError("body")
    assert failed.done()
    assert "ZeroDivisionError" in caught.value.__notes__[0]
    with pytest.raises(pdev.CancelledError):
        pending.join()

"""Users' functions on every device."""

import contextvars
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev


def test_each_device_runs_its_own_control_flow(dev):
    def collatz(number):
        number, steps = int(number), 0
        while number != 1:
            number, steps = 3 * number + 1 if number % 2 else number // 2, steps + 1
        return steps, pdev.device_index(), pdev.device_count()

    steps, index, count = dev.run(collatz, dev.pack([6, 27]))
    assert_components(steps, 8, 111)
    assert_components(index, 0, 1)
    assert_components(count, 2, 2)
    assert not count.is_replicated
    assert int(pdev.broadcast(count)) == 2


def test_arguments_arrive_read_only_in_their_trees_and_every_keyword_goes_to_fn(dev):
    token = object()

    def check(tree, **keywords):
        assert list(keywords) == ["timeout", "self", "fn"]
        assert keywords["self"] is token
        for array in (tree["x"][0], tree["host"], keywords["fn"]):
            assert type(array) is np.ndarray
            with pytest.raises(ValueError, match="read-only"):
                array[...] = 0
        return tree["x"][0] + tree["host"] + keywords["timeout"]

    tree = {"x": [dev.shard(np.arange(4))], "host": np.ones(2, int)}
    assert_components(dev.run(check, tree, timeout=10, self=token, fn=dev.device_ids), [11, 12], [13, 14])


def test_context_variables_are_those_at_dispatch(dev):
    variable = contextvars.ContextVar("variable", default=0)
    with occupied(dev):
        variable.set(1)
        pending = dev.start(lambda: (variable.get(), variable.set(5))[0])
        variable.set(2)
    assert_components(pending.join(), 1, 1)
    assert_components(dev.run(variable.get), 2, 2)


def test_any_number_may_be_pending_and_none_has_to_be_joined(dev):
    seen = [], []
    with occupied(dev):
        pending = [dev.start(lambda n: seen[pdev.device_index()].append(n), number) for number in range(50)]
        assert not any(each.done() for each in pending)
        assert "unfinished" in repr(pending[0])
    assert pending[-1].join() is None
    assert all(each.done() for each in pending)
    assert seen == (list(range(50)), list(range(50)))
    assert [each.step_id - pending[0].step_id for each in pending] == list(range(50))


def test_join_packs_the_tree_once(dev):
    pending = dev.start(lambda: {"b": [1.5, None], "a": (np.ones(pdev.device_index()), np.float32(2), True)})
    with ThreadPoolExecutor(4) as pool:
        result, *others = pool.map(lambda _: pending.join(), range(4))
    assert all(other["a"][0] is result["a"][0] for other in others)
    assert list(result) == ["b", "a"]
    assert result["b"][1] is None
    assert_components(result["b"][0], np.float64(1.5), np.float64(1.5))
    assert result["a"][0].shapes == ((0,), (1,))
    assert [each.dtype for each in result["a"]] == [np.float64, np.float32, np.bool_]


@pytest.mark.parametrize("expose", [lambda a: a, lambda a: a[:], lambda a: np.asarray(memoryview(a)), np.ravel])
def test_results_that_fn_can_still_reach_are_snapshotted(dev, expose):
    kept = np.zeros(3)
    result = dev.run(lambda: expose(kept))
    kept += 1
    result += 5
    assert_components(result, [5, 5, 5], [5, 5, 5])
    assert kept.tolist() == [1, 1, 1]


def test_results_alias_neither_each_other_nor_arguments(dev):
    x, stash = dev.shard(np.zeros(4)), []
    same, first, second = dev.run(lambda a: stash.append(a) or (a, *[a + 0] * 2), x)
    x += 1
    same += 2
    first += 3
    assert [dev.gather(each)[0] for each in (x, same, first, second)] == [1, 2, 3, 0]
    assert not np.any(stash)


@pytest.mark.parametrize("leaf", ["text", object(), {1}, np.array([None]), np.ma.array([1]), 2**80])
def test_other_leaves_are_refused(dev, leaf):
    with pytest.raises(TypeError):
        dev.run(lambda: [leaf])


@pytest.mark.parametrize(
    ("results", "error"),
    [((1, None), ValueError), (((1,), [1]), ValueError), (({"a": 1}, {"b": 1}), ValueError), ((1, 1.0), TypeError)],
)
def test_results_that_differ_between_devices_fail_even_if_not_joined(dev, results, error):
    dev.start(lambda: results[pdev.device_index()])
    with pytest.raises(error, match=r"cpu:0.*cpu:1"):
        dev.wait()


def test_cancel_stops_an_op_that_has_not_started_and_no_other(dev):
    ran = []
    with occupied(dev):
        doomed, spared = dev.start(lambda: ran.append(1)), dev.start(lambda: 7)
        doomed.cancel()
    with pytest.raises(pdev.CancelledError):
        doomed.join()
    dev.wait()
    spared.cancel()
    assert_components(spared.join(), 7, 7)
    assert not ran


def test_check_cancelled_raises_once_the_op_is_cancelled(dev):
    started, cancelled, seen = threading.Barrier(3), threading.Event(), []

    def function():
        pdev.check_cancelled()
        started.wait(PATIENCE)
        cancelled.wait(PATIENCE)
        with pytest.raises(pdev.CancelledError):
            pdev.check_cancelled()
        seen.append(pdev.device_index())

    pending = dev.start(function)
    started.wait(PATIENCE)
    pending.cancel()
    cancelled.set()
    with pytest.raises(pdev.CancelledError):
        pending.join()
    assert len(seen) == 2


def test_op_does_not_wait_and_is_a_plain_call_without_tensors(dev):
    @pdev.op(outputs=2)
    def spread(array, *, by):
        """Both ways."""
        return array - by, array + by

    with occupied(dev):
        low, high = spread(np.ones(1), by=dev.device_ids)
        assert not low.is_ready()
    assert_components(low, [1], [0])
    assert_components(high, [1], [2])
    assert (spread(3, by=1), spread.__name__, spread.__doc__) == ((2, 4), "spread", "Both ways.")
    assert not pdev.op(functools.partial(np.add, 1))(dev.replicate(1)).is_replicated


@pytest.mark.parametrize(
    ("outputs", "result"),
    [(1, (1,)), (1, None), (2, 1), (2, (1, 2, 3)), (2, {"b": 1, "a": 2}), (2, (None, (1, 2))), (2, ((1,), 2))],
)
def test_op_checks_the_number_of_results(dev, outputs, result):
    pdev.op(lambda _: result, outputs=outputs)(dev.device_ids)
    with pytest.raises(ValueError, match=f"outputs={outputs}"):
        dev.wait()


def test_misuse_is_refused_at_the_call(dev):
    with pytest.raises(TypeError, match="function"):
        dev.start(3)
    with pytest.raises(TypeError, match="function"):
        pdev.op(3)
    with pytest.raises(ValueError, match="at least 1"):
        pdev.op(len, outputs=0)
    for inside_only in (pdev.device_index, pdev.device_count, pdev.check_cancelled):
        with pytest.raises(RuntimeError, match="inside a function"):
            inside_only()


@pytest.mark.parametrize(
    "use",
    [
        lambda dev, x, pending: x + 1,
        lambda dev, x, pending: float(x),
        lambda dev, x, pending: x.wait(),
        lambda dev, x, pending: pending.join(),
        lambda dev, x, pending: dev.gather(x),
        lambda dev, x, pending: dev.start(int),
        lambda dev, x, pending: dev.wait(),
        lambda dev, x, pending: dev.close(),
    ],
)
def test_a_worker_cannot_use_its_own_device(dev, use):
    x, pending = dev.replicate(1.0), dev.start(int)
    pending.join()
    x + 1
    with pytest.raises(RuntimeError, match="own workers"):
        dev.run(lambda: use(dev, x, pending))
    assert float(x + 1) == 2


def test_a_worker_can_use_another_device(dev):
    with pdev.ParallelDevice(3) as other:
        assert_components(dev.run(lambda: other.gather(other.run(pdev.device_index))), [0, 1, 2], [0, 1, 2])


@pytest.mark.parametrize("container", [list, tuple])
def test_trees_may_be_deep_up_to_a_limit(dev, container):
    def nested(depth):
        return functools.reduce(lambda tree, _: container([tree]), range(depth), np.ones(2))

    result = dev.run(lambda tree: tree, dev.shard(nested(200)))
    for _ in range(200):
        (result,) = result
    assert_components(result, [1], [1])
    with pytest.raises(ValueError, match="levels deep"):
        dev.shard(nested(2000))

import contextlib
import threading

import numpy as np
import pytest
from collective_cases import DEFINITIONS, DTYPES, FOLDS, GLOBAL_OPS, Case, random_array, random_case
from numpy.testing import assert_allclose, assert_array_equal
from support import PATIENCE, assert_components, occupied, run_script

import parallel_device as pdev
from parallel_device._runtime.rendezvous import LocalGroup

LARGE = 10_000
"""This many float64 values are too many to travel with the first rendezvous."""


@pytest.fixture(scope="module")
def devices():
    with contextlib.ExitStack() as stack:
        yield {count: stack.enter_context(pdev.ParallelDevice(count)) for count in range(1, 10)}


def when_idle(dev, case):
    result = case.call(dev.pack(case.components, copy=False))
    promised = [(shape, result.dtype) for shape in result.shapes]
    parts = dev.unpack(result)
    assert [(part.shape, part.dtype) for part in parts] == promised
    return parts


def when_queued(dev, case):
    x = dev.pack(case.components, copy=False)
    with occupied(dev):
        result = case.call(x)
        promised = [(shape, result.dtype) for shape in result.shapes]
        assert not result.is_ready()
    parts = dev.unpack(result)
    assert [(part.shape, part.dtype) for part in parts] == promised
    return parts


def of_unknown_shape(dev, case):
    x = pdev.op(lambda a: a)(dev.pack(case.components))
    return dev.unpack(case.call(x))


def in_a_function(dev, case):
    return dev.unpack(dev.run(lambda: case.call(case.components[pdev.device_index()])))


WAYS = [when_idle, when_queued, of_unknown_shape, in_a_function]


@pytest.mark.parametrize("is_large", [False, True], ids=["small", "large"])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_collective_matches_its_definition(devices, name, is_large):
    for seed in range(27 if is_large else 108):
        dev = devices[seed % 9 + 1]
        case = random_case(np.random.default_rng(seed), name, len(dev), is_large=is_large)
        before = [c.copy() for c in case.components]
        for way in WAYS:
            case.check(way(dev, case))
        assert all(map(np.array_equal, case.components, before))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_reduction_of_every_dtype(devices, dtype):
    rng = np.random.default_rng(0)
    for count in (1, 3):
        for op, length in [(op, length) for op in FOLDS for length in (5, 2**16 // dtype.itemsize + 1)]:
            case = Case("all_reduce", [random_array(rng, (length,), dtype) for _ in range(count)], {"op": op})
            case.check(when_idle(devices[count], case))
        for op in GLOBAL_OPS:
            case = Case("global_reduce", [random_array(rng, (n, 2), dtype) for n in (4, 0, 1)[:count]], {"op": op})
            case.check(when_idle(devices[count], case))


@pytest.mark.parametrize("length", [3, LARGE])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "broadcast"])
def test_results_have_the_native_byte_order(dev, name, way, length):
    arrays = [np.arange(index, length + index, dtype=">f8") for index in range(2)]
    Case(name, [array.astype(float) for array in arrays], {}).check(way(dev, Case(name, arrays, {})))


@pytest.mark.parametrize("length", [3, LARGE])
def test_durations_reduce(dev, length):
    arrays = [np.arange(length).astype("m8[s]") * factor for factor in (1, 3)]
    for op in ("sum", "mean", "max"):
        assert_array_equal(pdev.all_reduce(dev.pack(arrays), op), getattr(np, op)(arrays, axis=0), strict=True)
        assert_array_equal(pdev.global_reduce(dev.pack(arrays), op), getattr(np, op)(arrays), strict=True)


def test_a_tree_costs_one_rendezvous(dev, monkeypatch):
    tags, share = [], LocalGroup.share
    monkeypatch.setattr(LocalGroup, "share", lambda self, tag, *rest: tags.append(tag) or share(self, tag, *rest))
    tree = {"a": [dev.device_ids + step for step in range(30)], "b": (dev.shard(np.arange(4.0)), None)}
    with occupied(dev):
        result = pdev.all_reduce(tree)
    assert [int(leaf) for leaf in result["a"]] == [2 * step + 1 for step in range(30)]
    assert (result["b"][0].tolist(), result["b"][1]) == ([2.0, 4.0], None)
    assert len(tags) == len(dev)
    assert dev.run(pdev.all_reduce, tree)["b"][0].shapes == ((2,), (2,))
    assert len(tags) == 2 * len(dev)


def test_a_tree_may_mix_small_large_and_host_leaves(dev):
    small, large, host = pdev.all_reduce([dev.device_ids, dev.shard(np.ones(2 * LARGE)), np.arange(2)])
    assert (int(small), host.tolist()) == (1, [0, 2])
    assert_array_equal(large, np.full(LARGE, 2.0))
    assert pdev.all_reduce({"nothing": None}) == {"nothing": None}


def test_dicts_need_not_be_filled_in_one_order(dev):
    result = dev.run(lambda: pdev.all_reduce({"a": 1, "b": 10} if pdev.device_index() else {"b": 20, "a": 2}))
    assert_components(result["a"], 3, 3)
    assert_components(result["b"], 30, 30)


@pytest.mark.parametrize("length", [3, LARGE])
@pytest.mark.parametrize("collective", [pdev.all_reduce, pdev.all_gather, pdev.broadcast])
def test_cpus_share_a_replicated_result_until_it_is_written(dev, collective, length):
    x = dev.pack([np.ones(length), np.full(length, 2.0)])
    result = collective(x)
    assert result.is_replicated
    assert np.shares_memory(*dev.unpack(result))
    before = dev.gather(result)
    result += dev.device_ids
    assert_components(result, before, before + 1)
    assert_components(x, np.ones(length), np.full(length, 2.0))


@pytest.mark.parametrize("length", [3, LARGE])
def test_writing_the_input_leaves_the_result_alone(dev, length):
    with occupied(dev):
        x = dev.pack([np.ones(length), np.full(length, 2.0)]) * 1
        swapped = pdev.collective_permute(x, [(0, 1), (1, 0)])
        x[:] = 0
    assert_components(swapped, np.full(length, 2.0), np.ones(length))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_in_a_function_arguments_and_results_are_private(devices, name, is_large):
    def scribble(case):
        own = case.components[pdev.device_index()].copy()
        result = case.call(own)
        own[...] = 77
        pdev.barrier()
        kept = result.copy()
        pdev.barrier()
        if np.ndim(result):
            result[...] = pdev.device_index() % 2
            pdev.barrier()
            assert (result == pdev.device_index() % 2).all()
        return kept

    for seed in range(4):
        case = random_case(np.random.default_rng(seed), name, 3, is_large=is_large, dtypes=[np.dtype(float)])
        case.check(devices[3].unpack(devices[3].run(lambda case=case: scribble(case))))


@pytest.mark.parametrize("count", [1, 2, 7])
def test_variance_survives_a_large_offset(devices, count):
    data = 1e9 + np.random.default_rng(0).normal(size=(1001, 3))
    x = devices[count].shard(data)
    assert_allclose(pdev.global_reduce(x, "var"), (data - 1e9).var(), rtol=1e-12)
    assert_allclose(pdev.global_reduce(x, "std", 0), (data - 1e9).std(0), rtol=1e-12)


def test_a_constant_has_no_negative_variance(devices):
    for value in np.random.default_rng(0).uniform(0, 1e9, 8):
        spread = pdev.global_reduce(devices[1].shard(np.full((300_007, 2), value)), "std", 0)
        assert_allclose(spread, 0, atol=1e-9 * value)


@pytest.mark.parametrize("op", GLOBAL_OPS)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_global_reduce_of_values_that_are_not_finite(devices, op, special):
    data = np.array([[1.0, 2], [special, 0], [3, special], [special, 4]])
    for axis in (None, 0):
        case = Case("global_reduce", np.array_split(data, 5), {"op": op, "axis": axis})
        with np.errstate(invalid="ignore"):
            case.check(when_idle(devices[5], case))


def test_global_reduce_counts_a_replicated_value_once(dev):
    x = dev.replicate(np.arange(4))
    totals = pdev.global_reduce([x, dev.shard(np.arange(4)), np.arange(4)], "sum")
    assert [int(total) for total in totals] == [6, 6, 6]
    with pdev.ParallelDevice(1) as other:
        assert_components(other.run(lambda: int(pdev.global_reduce(x, "sum"))), 6)


@pytest.mark.parametrize(("axis", "is_replicated"), [(None, True), (0, True), (1, False), (-2, True), (-1, False)])
def test_global_reduce_is_replicated_only_over_the_shard_axis(dev, axis, is_replicated):
    x = dev.shard(np.ones((4, 3)))
    assert pdev.global_reduce(x, "sum", axis).is_replicated is is_replicated
    with occupied(dev) if (axis or 0) >= 0 else contextlib.nullcontext():
        assert pdev.global_reduce(pdev.op(np.negative)(x), "sum", axis).is_replicated is is_replicated


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (pdev.all_reduce, ValueError, r"\(2, 3\) on cpu:0, \(1, 3\) on cpu:1"),
        (pdev.reduce_scatter, ValueError, "same shape"),
        (lambda x: pdev.all_gather(x, 1), ValueError, "differ only on axis 1"),
        (lambda x: pdev.all_gather(x, 2), np.exceptions.AxisError, "out of bounds"),
        (lambda x: pdev.all_gather(x, 0.5), TypeError, "integer"),
        (lambda x: pdev.all_to_all(x, 0, 1), ValueError, "differ only on axis 1"),
        (lambda x: pdev.all_reduce(x, "median"), ValueError, "sum, prod"),
        (lambda x: pdev.broadcast(x, 2), ValueError, "from 0 to 1: got 2"),
        (lambda x: pdev.collective_permute(x, [(0, 1), (1, 1)]), ValueError, "0 and 1 send to 1"),
        (lambda x: pdev.collective_permute(x, [(0, 2)]), ValueError, "target"),
        (lambda x: pdev.halo(x, -1), ValueError, "width"),
        (lambda x: pdev.halo(x, 1, mode="median"), ValueError, "constant, edge"),
        (lambda x: pdev.halo(x, 1, constant_values=[1, 2, 3]), ValueError, "pair"),
        (lambda x: pdev.halo(x[:0], 1, mode="wrap"), ValueError, "empty axis"),
        (lambda x: pdev.global_reduce(x[:0], "min"), ValueError, "no entries"),
        (lambda x: pdev.global_reduce(x, "argmax", (0, 1)), TypeError, "tuple"),
        (lambda x: pdev.global_reduce(x, "sum", shard_axis=1), ValueError, "differ only on axis 1"),
    ],
)
def test_bad_calls_are_refused_on_the_host_and_in_functions(dev, call, kind, message):
    x = dev.shard(np.ones((3, 3)))
    with pytest.raises(kind, match=message):
        call(x)
    with pytest.raises(kind, match=message):
        dev.run(call, x)
    assert int(pdev.all_reduce(dev.device_ids)) == 1


def test_every_device_gets_a_whole_error_even_with_tblib_installed():
    result = run_script("""
        import tblib.pickling_support
        tblib.pickling_support.install()
        def attempt(part):
            try:
                pdev.all_gather(part, 2)
            except np.exceptions.AxisError as error:
                return "out of bounds" in str(error)
        with pdev.ParallelDevice(3) as dev:
            print(dev.gather(dev.run(attempt, np.ones(2))).sum())
    """)
    assert result.stdout == "3\n", result.stderr


def test_an_error_that_cannot_be_copied_still_reaches_every_device(dev):
    class Overflow(ArithmeticError):
        def __init__(self, kind, flag):
            super().__init__(kind)

        def __copy__(self):
            raise TypeError("cannot be copied")

    def handler(kind, flag):
        raise Overflow(kind, flag)

    def attempt():
        with np.errstate(over="call", call=handler), pytest.raises(Overflow):
            pdev.all_reduce(np.full(4, 1e308))
        return True

    assert dev.unpack(dev.start(attempt).join(PATIENCE)) == [True, True]


def test_calls_in_the_wrong_place_are_refused(dev):
    with pytest.raises(TypeError, match="takes tensors"):
        pdev.all_reduce(np.ones(2))
    with pytest.raises(RuntimeError, match="inside a function"):
        pdev.barrier()
    with pdev.ParallelDevice(2) as other, pytest.raises(TypeError, match="ParallelDevice"):
        pdev.all_reduce([dev.device_ids, other.device_ids])


@pytest.mark.parametrize(
    ("first", "second", "kind", "message"),
    [
        (lambda: pdev.all_reduce(1), lambda: pdev.all_reduce(1.0), TypeError, "int64 on cpu:0, float64 on cpu:1"),
        (lambda: pdev.all_reduce([1]), lambda: pdev.all_reduce([1, 2]), ValueError, "same tree"),
        (lambda: pdev.all_gather(1), lambda: pdev.all_gather(np.ones(1, int)), ValueError, r"\(\) on cpu:0"),
        (lambda: pdev.all_reduce(1), pdev.barrier, pdev.CollectiveMismatchError, "cpu:1 called barrier"),
        (lambda: pdev.broadcast(1), lambda: pdev.broadcast(1, 1), pdev.CollectiveMismatchError, "cpu:1 .*root=1"),
        (pdev.barrier, lambda: None, pdev.CollectiveMismatchError, "cpu:1 returned"),
    ],
)
def test_devices_that_disagree_are_told_who_did_what(dev, first, second, kind, message):
    with pytest.raises(kind, match=message):
        dev.run(lambda: (first, second)[pdev.device_index()]())
    assert_components(dev.run(lambda: pdev.all_reduce(1)), 2, 2)


def test_catching_a_mismatch_does_not_put_the_devices_back_in_step(dev):
    def persist():
        with contextlib.suppress(pdev.CollectiveMismatchError):
            pdev.broadcast(1, pdev.device_index())
        pdev.barrier()

    with pytest.raises(pdev.CollectiveMismatchError, match="broadcast"):
        dev.run(persist)


def test_a_device_that_retries_half_way_cannot_complete_its_peers_collective(dev):
    results = []

    def retry():
        data = np.ones(LARGE)
        data[-1] = 1e308  # Only the device that adds the last slice overflows.
        try:
            with np.errstate(over="raise"):
                results.append(pdev.all_reduce(data))
        except FloatingPointError:
            pdev.all_reduce(np.ones(LARGE))

    with pytest.raises(pdev.CollectiveMismatchError):
        dev.run(retry)
    assert results == []


def test_a_deadline_names_who_is_missing():
    gave_up = threading.Event()

    def dawdle():
        if pdev.device_index() == 1:
            gave_up.wait(PATIENCE)
        try:
            pdev.barrier()
        finally:
            gave_up.set()

    with pdev.ParallelDevice(2, collective_timeout=0.05) as dev:
        with pytest.raises(pdev.DeadlineExceededError, match=r"^cpu:1 did not reach barrier\(\) within .* 0.05 s"):
            dev.run(dawdle)
        assert int(pdev.all_reduce(dev.device_ids)) == 1


def test_a_failed_input_fails_the_collective(dev):
    x = pdev.op(lambda i: np.ones(LARGE) * (1 // int(i)))(dev.device_ids)
    with pytest.raises(ZeroDivisionError):
        pdev.all_reduce(x).wait()


def test_leaving_the_device_on_an_exception_releases_a_collective():
    released = threading.Event()

    def wait_alone():
        if pdev.device_index():
            released.wait(PATIENCE)
        try:
            pdev.barrier()
        finally:
            released.set()

    with pytest.raises(KeyError), pdev.ParallelDevice(2) as dev:
        pending = dev.start(wait_alone)
        raise KeyError
    with pytest.raises(pdev.CancelledError):
        pending.join(PATIENCE)


STAGES = [
    pdev.all_reduce,
    pdev.all_gather,
    pdev.broadcast,
    pdev.reduce_scatter,
    lambda x: pdev.all_to_all(x, 0, 0),
    lambda x: pdev.collective_permute(x, [(0, 1)]),
    lambda x: pdev.halo(x, 1),
    lambda x: pdev.global_reduce(x, "var"),
    lambda x: pdev.barrier(),
]


def faulty_program(stages, fault, culprit, moment, error, reached, cancelled):
    for position, (stage, length) in enumerate(stages):
        if (pdev.device_index(), position) == (culprit, moment):
            if fault == "exception":
                raise error
            if fault == "return":
                return
            if fault == "other":
                pdev.all_reduce(np.ones(length), "max")
            reached.set()
            cancelled.wait(PATIENCE)
        STAGES[stage](np.ones(length))


@pytest.mark.parametrize("seed", range(4))
def test_no_fault_hangs_or_hides_its_cause(devices, seed):
    rng = np.random.default_rng(seed)
    for _ in range(500):
        dev = devices[rng.integers(2, 6)]
        stages = [(rng.integers(len(STAGES)), rng.choice([3, 3, 3, LARGE])) for _ in range(rng.integers(1, 5))]
        fault = rng.choice(["exception", "return", "other", "cancel"])
        culprit, moment = rng.integers(len(dev)), rng.integers(len(stages))
        error, reached, cancelled = LookupError("injected"), threading.Event(), threading.Event()
        pending = dev.start(faulty_program, stages, fault, culprit, moment, error, reached, cancelled)
        afterwards = pdev.all_reduce(dev.device_ids)
        if fault == "cancel":
            assert reached.wait(PATIENCE)
            pending.cancel()
            cancelled.set()
        kind, message = {
            "exception": (LookupError, f"Raised on cpu:{culprit} "),
            "return": (pdev.CollectiveMismatchError, f"cpu:{culprit} returned"),
            "other": (pdev.CollectiveMismatchError, rf"cpu:{culprit} called all_reduce\(op='max'\)"),
            "cancel": (pdev.CancelledError, "cancelled"),
        }[fault]
        with pytest.raises(kind, match=message) as caught:
            pending.join(PATIENCE)
        assert fault != "exception" or caught.value is error
        assert int(afterwards.wait(PATIENCE)) == sum(range(len(dev)))
        assert dev.wait_status(PATIENCE).ok

"""``function``: what is recorded, what a replay reads and writes, and what is refused."""

import dataclasses
import gc
import operator
import threading
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev
from parallel_device._tracing.function import MOST_RECORDINGS

DATA = np.arange(1.0, 9.0)


def both_ways(program):
    """`program` takes a decorator, and gives lists. Tracing must not change them."""
    assert program(pdev.function) == program(lambda fn: fn)


def test_each_part_of_the_signature_makes_a_new_recording(dev):
    traced, square = pdev.function(lambda x, *rest, **named: x * 2), dev.replicate(np.eye(2))
    arrays = [square, square.T, square[0], square.astype("f4"), dev.pack([np.eye(2)] * 2), dev.shard(np.eye(3))]
    others = [1, 1.0, True, 0.0, -0.0, float("nan"), np.float32(1), "1", None, (1,), [1], {"a": 1}, square, square + 0]
    calls = [*[(each,) for each in arrays], *[(square, each) for each in others]]
    with warnings.catch_warnings(action="ignore"):
        for count, call in enumerate(calls, 1):
            traced(*call), traced(*call)
            assert traced.traces == count
        traced(square, float("nan"))
        with np.errstate(over="raise"):
            traced(square)
    assert traced.traces == len(calls) + 1


@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_slices_at_other_offsets_share_a_recording(dev, place):
    def program(wrap):
        x, y = getattr(dev, place)(np.arange(24.0)), getattr(dev, place)(np.zeros(24))

        @wrap
        def step(source, target):
            target += source * 2
            return source.sum()

        sums = [dev.unpack(step(x[at : at + 3], y[at + 1 : at + 4])) for at in range(8)]
        assert getattr(step, "traces", 1) == 1
        return sums, [each.tolist() for each in dev.unpack(y)]

    both_ways(program)


def test_an_unhashable_argument_is_named(dev):
    with pytest.raises(TypeError, match="options is not"):
        pdev.function(lambda x, options: x)(dev.replicate(DATA), {1})


def test_host_arrays_are_inputs_as_arguments_and_frozen_otherwise(dev):
    given, frozen = DATA.copy(), DATA.copy()
    traced = pdev.function(lambda x, host: x + host * frozen)
    with occupied(dev):
        first = traced(dev.replicate(1.0), given)
        given += 1
        frozen[:] = 0
        second = traced(dev.replicate(1.0), given)
    assert (first.tolist(), second.tolist()) == ((1 + DATA * DATA).tolist(), (1 + given * DATA).tolist())
    assert traced.traces == 1
    with pytest.raises(ValueError, match="read-only"):
        pdev.function(lambda host: host.fill(0))(given)


def test_each_instance_has_its_own_recordings_which_do_not_keep_it_alive(dev):
    @dataclasses.dataclass
    class Counter:
        total: pdev.ParallelTensor

        @pdev.function
        def add(self, x):
            self.total += x
            return self.total * 1

    one, other = Counter(dev.replicate(0.0)), Counter(dev.replicate(10.0))
    assert [float(each.add(dev.replicate(1.0))) for each in (one, other, one, other)] == [1, 11, 2, 12]
    assert (one.add.traces, Counter.add.traces) == (1, 2)
    watch = weakref.ref(one)
    del one
    gc.collect()
    assert watch() is None


def test_what_is_reached_is_read_afresh_and_written(dev):
    def program(wrap):
        plain, variable, log = dev.replicate(DATA), pdev.Variable(dev.replicate(DATA)), []
        tail = plain[4:]

        @wrap
        def step():
            tail[...] += variable[:4]
            variable.assign_add(plain)
            return plain.sum(), tail, variable

        for turn in range(3):
            total, view, same = step()
            view[0] = turn
            variable.assign(same / 2)
            log += [float(total), plain.tolist(), variable.tolist(), type(same)]
        return log

    both_ways(program)


def test_a_reached_tensor_that_stops_being_replicated_is_recorded_anew(dev):
    reached = dev.numpy.zeros(2)
    traced = pdev.function(lambda: reached + 1)
    assert traced().is_replicated
    reached += dev.shard(DATA[:4])
    assert_components(traced(), [2, 3], [4, 5])


def test_a_tensor_that_escapes_cannot_be_used(dev):
    kept = []
    pdev.function(lambda x: kept.append(x + 1))(dev.replicate(DATA))
    uses = [lambda x: x + 1, np.sum, dev.gather, lambda x: x.tolist(), lambda x: x.fill(0), pdev.all_reduce]
    uses += [
        pdev.function(np.negative),
        lambda x: pdev.function(lambda: x + 1)(),
        lambda x: x[1:].copy(),
        pdev.Variable,
    ]
    for use in uses:
        with pytest.raises(pdev.TracingError, match="no value outside"):
            use(kept[0])
    dev.wait()


@pytest.mark.parametrize(
    "read",
    [
        *[lambda x: bool(x[0] > 0), lambda x: float(x.sum()), np.asarray, lambda x: x.tolist(), lambda x: x.wait()],
        *[lambda x: x[x > 2].shape, lambda x: len(np.unique(x)), lambda x: x.device.gather(x)],
        lambda x: x.device.run(np.negative, x),
    ],
)
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_read_is_refused_and_changes_nothing(dev, read, is_argument):
    x, reached = dev.replicate(DATA), dev.replicate(DATA)

    @pdev.function
    def traced(x):
        x += 1
        read(x if is_argument else reached)

    for _ in range(2):
        with pytest.raises(pdev.TracingError, match=r"test_function\.py:\d+") as caught:
            traced(x)
    assert isinstance(caught.value, TypeError)
    assert isinstance(caught.value, pdev.ParallelDeviceError)
    assert (traced.traces, x.tolist()) == (0, DATA.tolist())


def test_the_shape_of_an_argument_cannot_be_set(dev):
    with pytest.raises(pdev.TracingError, match="reshape"):
        pdev.function(lambda x: setattr(x, "shape", (2, 4)))(dev.replicate(DATA))


def test_errstate_holds_inside_and_outside(dev):
    @pdev.function
    def traced(x):
        with np.errstate(divide="ignore"):
            quiet = 1 / x
        return quiet, np.sqrt(x)

    with np.errstate(all="raise"):
        assert traced(dev.replicate([0.0]))[0].tolist() == [np.inf]
        with pytest.raises(FloatingPointError, match="sqrt") as caught:
            traced(dev.replicate([-1.0]))[1].wait()
    line = traced.__wrapped__.__code__.co_firstlineno + 4
    assert f"sqrt, recorded at {__file__}:{line}" in " ".join(caught.value.__notes__)
    with pytest.warns(RuntimeWarning, match="sqrt"):
        traced(dev.replicate([-1.0]))[1].wait()


def test_a_dead_result_still_raises_and_a_repeated_one_is_its_own_array(dev):
    @pdev.function
    def traced(x, index):
        x[index], x * 2
        return x + 1, x + 1, x

    x = dev.replicate(DATA)
    first, second, same = traced(x, np.array([1]))
    first[...] = 0
    assert (second.tolist(), same is x) == ((DATA + 1).tolist(), True)
    with pytest.raises(IndexError):
        traced(x, np.array([99]))[0].wait()


@pytest.mark.parametrize("options", [{}, {"is_async": False}, {"prompt_errors": True}], ids=str)
@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_a_failed_replay_leaves_variables_at_their_last_good_value(options, place):
    with pdev.ParallelDevice(2, **options) as dev:
        weights, table = pdev.Variable(dev.replicate(DATA)), dev.replicate(DATA)

        @pdev.function
        def step(index):
            weights.assign_add(1.0)
            return table[index]

        good, bad = (getattr(dev, place)(np.array([0, last])) for last in (1, 99))
        step(good)
        with pytest.raises(IndexError):
            result = step(bad)
            assert not options, "The error must come at the call."
            result.wait()
        assert_array_equal(weights, DATA + 1)
        step(good)
        assert_array_equal(weights, DATA + 2)


def test_a_cancelled_replay_leaves_variables_at_their_last_good_value(dev):
    weights = pdev.Variable(dev.replicate(DATA))
    step = pdev.function(lambda: weights.assign_add(1.0) * 1)
    step().wait()
    with occupied(dev):
        result = step()
        dev._dispatcher.cancel()
    with pytest.raises(pdev.CancelledError):
        result.wait()
    dev.wait_status()
    assert_array_equal(step(), DATA + 2)


@pdev.custom_gradient
def steep(x):
    return x * 2, lambda upstream: upstream * 7


def _taped(loss, x):
    with pdev.GradientTape() as tape:
        tape.watch(x)
        total = loss(x)
    return tape.gradient(total, x)


def _forward(loss, x):
    with pdev.ForwardAccumulator(x, np.ones_like(x)) as accumulator:
        total = loss(x)
    return accumulator.jvp(total)


LOSSES = {
    "plain": lambda x: (np.tanh(x[1:]) * x[:-1]).sum(),
    "custom": lambda x: (steep(x) * x).sum(),
    "reduced": lambda x: pdev.all_reduce((x**3).mean()),
    "gathered": lambda x: (pdev.all_gather(x) ** 2).sum(),
    "no shape rule": lambda x: pdev.all_reduce(np.trace(np.outer(x, x)) * 2),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("derive", [_taped, _forward])
@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_gradients_inside_and_outside(dev, loss, derive, place):
    inside, inner = pdev.function(lambda x: derive(loss, x)), pdev.function(loss)
    for scale in (1, 2):
        x = getattr(dev, place)(DATA / scale)
        expected = dev.unpack(derive(loss, x))
        inner(x)
        assert_components(inside(x), *expected)
        assert_components(derive(inner, x), *expected)


def test_a_tape_that_watches_nothing_that_is_read_gets_a_replay(dev):
    calls, x = [], dev.replicate(DATA)
    traced = pdev.function(lambda x: calls.append(0) or x * 2)
    assert_array_equal(_taped(lambda y: (traced(x) * traced(x) * y).sum(), x + 0), DATA**2 * 4)
    assert calls == [0]


def test_ops_collectives_and_other_traced_functions_mix(dev):
    def program(wrap):
        shifted = pdev.op(lambda x: pdev.all_reduce(x) + pdev.device_index())
        inner = wrap(lambda x: pdev.all_gather(shifted(x)) * 2)
        outer = wrap(lambda x: (inner(x + 1).sum() + pdev.broadcast(x), pdev.halo(x, 1), shifted(inner(x))))
        return [[part.tolist() for each in outer(dev.shard(DATA * k)) for part in dev.unpack(each)] for k in (1, 2)]

    both_ways(program)


def test_recordings_are_bounded_and_a_changing_argument_is_named_once(dev):
    traced, x = pdev.function(lambda x, rate: x * rate), dev.replicate(DATA)
    with pytest.warns(UserWarning, match="What changes is rate") as caught:
        for rate in range(MOST_RECORDINGS + 1):
            traced(x, rate)
    assert [each.filename for each in caught] == [__file__]
    traced(x, MOST_RECORDINGS), traced(x, 0)
    assert traced.traces == MOST_RECORDINGS + 2


def test_other_threads_use_the_device_while_one_records(dev):
    shared, seen = dev.replicate(DATA), []

    def meanwhile():
        shared[...] += 1
        seen.extend([float(shared.sum()), pdev.function(lambda: shared * 2)().tolist()])

    @pdev.function
    def traced():
        shared[...] *= 2
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join(PATIENCE)

    traced()
    assert seen == [44, (DATA * 2 + 2).tolist()]
    assert_array_equal(shared, DATA * 2 + 2)


def test_threads_share_a_function(dev):
    traced, found = pdev.function(lambda x: pdev.all_reduce(x.sum())), {}

    def call(number):
        found[number] = [float(traced(dev.shard(np.full(2 + turn % 3, number)))) for turn in range(12)]

    threads = [threading.Thread(target=call, args=(number,)) for number in range(3)]
    [thread.start() for thread in threads], [thread.join(PATIENCE) for thread in threads]
    assert found == {number: [number * (2 + turn % 3) for turn in range(12)] for number in range(3)}


def test_a_recording_keeps_neither_its_device_nor_its_arguments():
    traced, dev = pdev.function(lambda x: pdev.op(np.negative)(x[1:] + DATA[1:])), pdev.ParallelDevice(2)
    x = dev.replicate(DATA)
    traced(x).wait()
    watches = [weakref.ref(each) for each in (dev, x, x._ref.get())]
    del dev, x
    gc.collect()
    assert [watch() for watch in watches] == [None] * 3
    with pdev.ParallelDevice(3) as other:
        assert traced(other.replicate(DATA)).device is other


def test_arguments_are_seen_to_share_memory(dev):
    traced, x = pdev.function(lambda a, b: np.may_share_memory(a, b)), dev.replicate(DATA)
    assert traced(x[1:], (x + 1)[1:]) is False
    with pytest.raises(pdev.TracingError):
        traced(x[1:], x[:-1])


@pytest.mark.parametrize(
    "pick",
    [
        lambda a, i: (a, a[i]),
        lambda a, i: (a, a[i - 1, :, 1:].T),
        lambda a, i: (a, a[1:][i][i]),
        lambda a, i: (a, operator.iadd(a[i], 1)),
        lambda a, i: (b := a * 2, b[i]),
        lambda a, i: (a, a[np.flatnonzero(a[:, 0, 0] > i)]),
    ],
)
def test_a_returned_row_shares_memory_as_in_numpy(dev, pick):
    traced = pdev.function(pick)
    for index in (0, 1):
        data, indices = np.arange(24.0).reshape(3, 2, 4), np.array([index])
        found, expected = traced(dev.replicate(data), dev.replicate(indices)[0]), pick(data, indices[0])
        for whole, row in (found, expected):
            row += 100
            whole *= 2
        assert [each.tolist() for each in found] == [each.tolist() for each in expected]
    assert traced.traces == 1

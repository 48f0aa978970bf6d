"""``while_loop`` gives what the loop in Python gives."""

import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PATIENCE

import parallel_device as pdev

DATA = np.arange(1.0, 9.0)


def in_python(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def repeated(loop, turns, body, *state):
    return loop(lambda state: state[0] < turns, lambda state: (state[0] + 1, *body(*state[1:])), (0, *state))[1:]


def in_place(loop, turns, x, y):
    def body(x, y):
        x[1:] += y[:-1]
        return x, y

    ends = repeated(loop, turns, body, x, y)
    ends[1][0] = -1
    return ends


def rotating(loop, turns, x, y):
    def body(old, new, spare):
        new[1:-1] = (old[2:] + old[:-2]) / 3
        return new, spare, old

    return repeated(loop, turns, body, x, y, x * 2)


def writing_what_it_reaches(loop, turns, x, y):
    def body(x):
        y[::2] += x[::2]
        return (x + y,)

    return repeated(loop, turns, body, x)


def assigning(loop, turns, x, y):
    weights = pdev.Variable(y)
    return weights, *repeated(loop, turns, lambda x: (x + weights.assign_add(x),), x)


def nested(loop, turns, x, y):
    double = pdev.function(lambda x: x * 2 + y)
    return repeated(loop, turns, lambda x: repeated(loop, 2, lambda x: (double(x) - pdev.all_reduce(x),), x), x)


def in_a_function(loop, turns, x, y):
    def whole(x):
        return *in_place(loop, turns, x, y), *map(np.copy, rotating(loop, turns, x, y))

    call = whole if loop is in_python else pdev.function(whole)
    return *call(x), *call(x)


def with_an_op(loop, turns, x, y):
    halve = pdev.op(lambda x: x / 2 + pdev.device_index())
    return repeated(loop, turns, lambda x: (halve(x) + y,), x + x.device.pack([0.0, 0.0]))


def with_gradients(loop, turns, x, y):
    return repeated(loop, turns, lambda x: (x - 0.1 * pdev.value_and_grad(lambda x: ((x - y) ** 2).sum())(x)[1],), x)


def drawing(loop, turns, x, y):
    rng = x.device.default_rng(0)
    return *repeated(loop, turns, lambda x: (x + rng.random(like=x),), x + x.device.pack([0.0, 0.0])), rng.random(2)


def on_views(loop, turns, x, y):
    def body(staying, replaced):
        staying += 1
        return staying, replaced * staying

    return repeated(loop, turns, body, x[::2], y[::-2])


def by_rows(loop, turns, x, y):
    reached = np.outer(x, y)

    def body(state):
        turn, matrix = state
        row, other = matrix[turn], reached[turn]
        matrix[:, turn] /= 2
        matrix[3 - turn] += row
        other -= row
        return turn + 1, matrix

    return reached, *loop(lambda state: state[0] < turns, body, (0, np.outer(y, x)))[1:]


PROGRAMS = [by_rows, in_place, rotating, writing_what_it_reaches, assigning, nested, in_a_function]


@pytest.mark.parametrize("program", [*PROGRAMS, with_an_op, with_gradients, drawing, on_views])
@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_agrees_with_the_loop_in_python(dev, program, place):
    def outcome(loop, turns):
        x, y = getattr(dev, place)(DATA), getattr(dev, place)(DATA / 7)
        return [part.tolist() for each in (*program(loop, turns, x, y), x, y) for part in dev.unpack(each)]

    for turns in (0, 1, 2, 4):
        assert outcome(pdev.while_loop, turns) == outcome(in_python, turns)


def test_it_is_traced_once_and_stops_at_max_iterations(dev):
    calls = []
    for most in (0, 3):
        ends = pdev.while_loop(
            lambda n: calls.append("?") or True, lambda n: calls.append("+") or n + 1, 0, max_iterations=most
        )
        assert (int(ends), ends.device) == (most, dev)
    assert calls == ["?", "+"] * 2
    with pytest.raises(ValueError, match="-1"):
        pdev.while_loop(bool, abs, 0, max_iterations=-1)


@pytest.mark.parametrize(
    "change", [lambda x: x[1:], lambda x: x.astype("f4"), lambda x: x + x.device.shard(np.ones(16)), np.diagflat]
)
def test_a_leaf_that_changes_is_named(dev, change):
    with pytest.raises(TypeError, match=r"state\['x'\]"):
        pdev.while_loop(lambda _: True, lambda state: {"x": change(state["x"])}, {"x": dev.replicate(DATA)}).get(
            "x"
        ).wait()


def test_bad_conditions_and_trees_are_refused(dev):
    x = dev.replicate(DATA)
    with pytest.raises(TypeError, match="scalar"):
        pdev.while_loop(lambda x: x > 0, np.negative, x)
    with pytest.raises(TypeError, match="structure"):
        pdev.while_loop(lambda x: x[0] > 0, lambda x: (x, x), x)
    with pytest.raises(pdev.TracingError):
        pdev.while_loop(lambda x: float(x[0]) > 0, np.negative, x)


def test_under_a_tape_it_runs_in_python(dev):
    def power(x):
        return pdev.while_loop(lambda y: y < 10, lambda y: y * x, 1.0)

    def squared(x):
        return pdev.while_loop(lambda y: y < 10, lambda y: y * y, x)

    assert [float(pdev.value_and_grad(each)(dev.replicate(2.0))[1]) for each in (power, squared)] == [32, 32]


@pytest.mark.parametrize("options", [{}, {"is_async": False}, {"prompt_errors": True}], ids=str)
def test_a_failure_leaves_variables_as_they_were(options):
    with pdev.ParallelDevice(2, **options) as dev:
        total, table = pdev.Variable(dev.replicate(0.0)), dev.replicate(DATA)

        def body(n):
            total.assign_add(table[n])
            return n + 1

        with pytest.raises(IndexError) as caught:
            pdev.while_loop(lambda n: n < 20, body, 0).wait()
        assert f"recorded at {__file__}" in " ".join(caught.value.__notes__)
        assert float(total) == 0


@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_cancelling_ends_it(dev, place):
    total = pdev.Variable(dev.replicate(0.0))
    end = pdev.while_loop(lambda _: True, lambda x: x + total.assign_add(1.0), getattr(dev, place)(DATA))
    with pytest.raises(pdev.DeadlineExceededError):
        end.wait(timeout=0.02)
    dev._dispatcher.cancel()
    with pytest.raises(pdev.CancelledError):
        end.wait(timeout=PATIENCE)
    assert float(total) == 0


@pytest.mark.parametrize("is_in_a_function", [False, True])
def test_ctrl_c_ends_it(dev, is_in_a_function):
    def endless(x):
        return pdev.while_loop(lambda _: True, lambda x: x + 1, x)

    x = dev.replicate(DATA)
    end = (pdev.function(endless) if is_in_a_function else endless)(x)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        end.wait(timeout=PATIENCE)
    with pytest.raises(pdev.CancelledError):
        end.wait(timeout=PATIENCE)
    assert_array_equal(x + 1, DATA + 1)

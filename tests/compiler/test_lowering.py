"""Lowering, on forms alone: how many passes a program takes, what they store, and where they end."""

import itertools
import math

import numpy as np
import pytest
from fallbacks import watching_fallbacks
from programs import record

from parallel_device._compiler.kernel import Kernel, Write
from parallel_device._compiler.passes.lower import MOST_EXPRS, lower
from parallel_device._compiler.passes.tiles import extent_of
from parallel_device._ir.metadata import ArrayMeta, dense_meta
from parallel_device._thresholds import thresholds

F8 = np.dtype(float)
LONG, GRID, SMALL = dense_meta((10**6,), F8), dense_meta((1000, 600), F8), dense_meta((9,), F8)
COLUMNS = ArrayMeta((1000, 600), F8, (8, 8000))


def lowered(function, *forms, **options):
    program, inputs, _ = record(function, *forms)
    schedule = lower(program, tuple(each if isinstance(each, ArrayMeta) else type(each) for each in inputs), **options)
    covered = [line for stage in schedule for line in (stage.nodes if isinstance(stage, Kernel) else [stage])]
    assert sorted(covered) == list(range(len(program.nodes)))
    return schedule


def passes(function, *forms, **options):
    return [stage.nodes if isinstance(stage, Kernel) else stage for stage in lowered(function, *forms, **options)]


def test_a_formula_is_one_pass_that_stores_only_what_is_wanted():
    (kernel,) = lowered(lambda a, b: [square := a * a, np.exp(square + b) * 2], LONG, LONG)
    assert (kernel.nodes, kernel.reads, kernel.stores) == ((0, 1, 2, 3), (~0, ~1, ~2), (0, 3))
    assert (kernel.shape, kernel.reason) == (LONG.shape, "the program ends")


def test_equal_programs_are_lowered_once_whatever_their_scalars():
    assert lowered(lambda a: [a[1:] * 2.0 + a[:-1]], LONG) is lowered(lambda a: [a[1:] * 3.5 + a[:-1]], LONG)


def test_a_result_that_a_later_stage_reads_is_stored():
    first, product, second = lowered(lambda a, v: [np.matmul(b := a * 2 + 1, v), b * b], GRID, dense_meta((600,), F8))
    assert (first.stores, product, second.reads) == ((1,), 2, (1,))


def test_small_lines_run_by_themselves_and_ahead_of_a_kernel():
    assert passes(lambda s: [s * 2 + 1], dense_meta((thresholds.kernel - 1,), F8)) == [0, 1]
    assert passes(lambda a, s: [a * 2 + np.sum(s + 1)], LONG, SMALL) == [1, 2, (0, 3)]
    assert passes(lambda a: [(b := a * 2)[:5] + 1, b + 1], LONG) == [(0,), 1, (2,)]


@pytest.mark.parametrize(
    ("function", "stages", "reason"),
    [
        (lambda a: [a * 2, a[1:] * 2], [(0,), (1,)], "another shape"),
        (lambda a: [(a * 2)[::2] + a[::2]], [(0,), (1,)], "view of a result"),
        (lambda a: [np.sort(a * 2) + 1], [(0,), 1, (2,)], "neither"),
        (lambda a: [np.nonzero(a * 2) * 2, a + 1], [(0,), 1, 2, (3,)], "not known"),
        (lambda a: [np.power(a.astype(int), 2)], [(0,), 1], "other results"),
        (lambda a: [(a * 1j).astype(float)], [(0,), 1], "other results"),
        (lambda a: [np.power(a * 2, a[:, :1])], [(0,), 1], "other results"),
        (lambda a: [np.clip(a * 2, a[:, :1], 1)], [(0,), 1], "other results"),
        (lambda a: [np.fmax(a * 2, a)], [(0,), 1], "other results"),
        (lambda a: [np.sum(a * 2, axis=0)], [(0,), 1], "other results"),
        (lambda a: [np.sum(a[:, 1:] * 2)], [(0,), 1], "other results"),
        (lambda a: [np.sum(a.transpose() * 2)], [(0,), 1], "other results"),
        (lambda a: [np.sum(a * 2), a + 1], [(0, 1), (2,)], "ends in a reduction"),
    ],
)
def test_where_a_kernel_ends(function, stages, reason):
    assert passes(function, GRID) == stages
    assert reason in lowered(function, GRID)[0].reason


def test_an_op_that_will_raise_runs_by_itself():
    with watching_fallbacks() as fallbacks:
        assert passes(lambda a: [(a * 2 + a[1:]) * 2], GRID) == [(0,), 1, 2]
    assert "could not be broadcast" in fallbacks.hidden()[0]


def test_a_long_formula_is_cut():
    def function(a):
        for _ in range(MOST_EXPRS + 2):
            a = a * a
        return [a]

    assert [len(lines) for lines in passes(function, LONG)] == [MOST_EXPRS, 2]


def test_an_input_of_unknown_layout_is_left_to_numpy():
    assert passes(lambda a: [a * 2], ArrayMeta(GRID.shape, F8, None)) == [0]


@pytest.mark.parametrize(
    ("function", "options", "joining"),
    [(np.sum, {}, "pairwise"), (np.mean, {}, "pairwise"), (np.max, {}, "any order"), (np.argmin, {"axis": 1}, "rows")],
)
def test_a_reduction_shares_the_pass_and_its_operand_is_not_stored(function, options, joining):
    (kernel,) = lowered(lambda a: [function(a * a + 1, **options)], GRID)
    assert (kernel.stores, kernel.reduction.joining) == ((2,), joining)


INSIDE = (range(1, LONG.shape[0] - 1),)


def smooth(u, v):
    u[1:-1] = 0.5 * (v[2:] + v[:-2])
    return [u]


def test_a_write_shares_the_pass():
    (kernel,) = lowered(smooth, LONG, LONG)
    ((_, target),) = kernel.outputs
    assert (kernel.stores, kernel.write, target.offset) == ((2,), Write(~0, True, region=INSIDE), 8)
    assert [load.offset for load in kernel.loads[:2]] == [16, 0]
    assert set(kernel.reads) == {~0, ~1, ~2}


def test_a_base_that_is_read_later_is_not_given_up():
    def function(u, v):
        before = type(u)(u.recorder, u.home.copy())
        return [*smooth(u, v), before + 1]

    assert lowered(function, LONG, LONG)[0].write == Write(~0, False, region=INSIDE)


def test_a_write_that_would_spoil_a_replay_or_raise_runs_by_itself():
    assert passes(lambda u: smooth(u, u), LONG) == [(0, 1, 2)]  # A new buffer costs only its two ends.
    assert passes(lambda u: [np.add(u[1::2] * 2, 1, out=u[::2])], LONG) == [(0,), (1,)]
    assert passes(lambda k, a: [np.add(a * 2, 1, out=k)], dense_meta(LONG.shape, np.dtype(int)), LONG) == [(0,), 1]
    assert passes(lambda u, a, b: [np.add(a * 2, b, out=u)], LONG, LONG, SMALL) == [(0,), 1]


def test_maps_only():
    assert passes(smooth, LONG, LONG, elementwise_only=True) == [(0, 1), 2]
    assert passes(lambda a: [np.sum(a * a + 1)], LONG, elementwise_only=True) == [(0, 1), 2]


@pytest.mark.parametrize(
    ("function", "form", "lengths", "strides"),
    [
        (lambda a: [a * 2], GRID, (600000,), (8,)),
        (lambda a: [a * 2], COLUMNS, (600000,), (8,)),
        (lambda a: [a[:, ::2] * 2], GRID, (300000,), (16,)),
        (lambda a: [a[1:] * 2], COLUMNS, (600, 999), (8000, 8)),
        (lambda a: [a[0] * a], dense_meta((50, 40, 30), F8), (50, 1200), (0, 8)),
    ],
)
def test_loops_follow_memory_and_merge(function, form, lengths, strides):
    (kernel,) = lowered(function, form)
    assert (kernel.lengths, kernel.loads[0].strides) == (lengths, strides)


@pytest.mark.parametrize("shape", [(10**6,), (5000, 301), (3, 10**6 + 1), (2, 3, 10**5)])
@pytest.mark.parametrize("end", [lambda b: b, np.sum, lambda b: np.max(b, axis=-1)])
def test_tiles_cover_the_loops_in_order(shape, end):
    kernel = lowered(lambda a: [end(a[..., 1:] * 2)], dense_meta(shape, F8))[0]
    sizes = [math.prod(extent_of(tile)) for tile in kernel.tiles]
    starts = [np.ravel_multi_index([start for start, _ in tile], kernel.lengths) for tile in kernel.tiles]
    assert [*starts, math.prod(kernel.shape)] == [0, *itertools.accumulate(sizes)]
    assert max(sizes) <= 2 * thresholds.tile

"""Random programs of arithmetic, views, writes and reads give NumPy's bits on every device."""

import contextlib
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from paths import forced, open_with_threads
from support import occupied

import parallel_device as pdev

COLUMNS = 8
# Rows on each device. In elements, ops leave the caller's thread above 2**13 or 2**16 on all devices together,
# fuse from 2**14 on one device, and run in blocks of 2**15.
ROWS = [
    (8, 8),
    (5, 3, 0),
    (1, 2),
    (512, 512),
    (513, 512),
    (4096, 4096),
    (4097, 4096),
    (2047, 2048, 4098),
    (0, 8200),
    (8193, 1),
    (9000, 9000),
]
# For whole arrays when the thresholds are lowered.
FEW_ROWS = [0, 1, 3, 8, 17, 64, 100]
DTYPES = ["f8", "f8", "f4", "i8", "i4", "u1", "?", "c16", "f2"]

# Every statement is run on tensors and on NumPy's arrays. `x`, `y` and `z` broadcast together.
ARITHMETIC = """
x + y; x - y; x * y; x / y; x // 3; x * 2; 1.5 - x; x + np.float32(2); -x; abs(x); x ** 2; x < y; x == y; x & y
np.sqrt(abs(x)); np.where(x > y, y, z); x * y + z; (x - y) * (x + z) / 4; np.clip(x, 1, 5); np.minimum(x, 3)
x.astype("f4"); x.astype("f8") * y; x.copy(); x.copy("F"); x + np.arange(8)
x.sum(); (x * y).sum(); (x + y).sum(axis=0); (x * 2).mean(axis=-1); (x - y).max(axis=-1, keepdims=True); x.cumsum(0)
x[..., [2, 0, 2]]; x[y > 2]; np.concatenate([x, y])
"""
VIEWS = """
x[1:]; x[:-1]; x[::-1]; x[::2]; x[..., 1:]; x[..., ::-1]; x[..., :1]; x[..., 3]; x[0]; x[-1:]; x[None]; x[...]
x.T; x.ravel(); x.ravel("K"); x.reshape(-1); x.reshape(-1, 8); x.reshape(-1, 4, order="F"); x[:, :4].reshape(-1)
x.real; x.imag; np.flip(x); x.diagonal(); x[1:][::2].T; x.squeeze()
"""
WRITES = """
x += y; x -= y * z; x *= 2; x /= y; x[...] = y; x[...] = y * z + x; x[1:] = x[:-1]; x[:-1] += x[1:]; x[::-1] = x
x[1:-1] = (x[2:] + x[:-2]) * 0.5; x[::2] = y[::2]; x[..., 0] = 7; x[0] = y[-1]; x[..., [1, 0]] = y[..., :2]
x[y > z] = 1; np.multiply(y, z, out=x); np.add(y, 1, x, where=z > 2); np.copyto(x, y, where=y < z); x.fill(3)
np.add.at(x, (..., [0, 0, 2]), 1); x.sort(kind="stable"); x.T[...] = y.T; x.flat[::3] = 2; x.shape = -1, 8
"""


def statements(text):
    return st.sampled_from([each for line in text.strip().splitlines() for each in line.split("; ")])


picks = st.tuples(*[st.integers(0, 5)] * 3)


class Name(NamedTuple):
    tensor: pdev.ParallelTensor
    arrays: list


def bits(array):
    """Its bytes, with every NaN alike."""
    array = np.array(array, order="C").reshape(-1)
    if array.dtype.kind in "fc":
        array = array.view(array.real.dtype)
        array[np.isnan(array)] = np.nan
    return array.tobytes()


def assert_same_bits(components, arrays):
    assert [(each.shape, each.dtype) for each in components] == [(each.shape, each.dtype) for each in arrays]
    is_same = list(map(bits, components)) == list(map(bits, arrays))  # Apart, or pytest would diff megabytes.
    assert is_same, f"{components} != {arrays}"


def scratch(array):
    copy = array.copy("K")
    if isinstance(copy, np.ndarray):
        copy.flags.writeable = array.flags.writeable
    return copy


def fits(other, name):
    with contextlib.suppress(ValueError):
        return all(np.broadcast_shapes(a.shape, b.shape) == b.shape for a, b in zip(other.arrays, name.arrays))
    return False


class Programs(RuleBasedStateMachine):
    def __init__(self, fusion, whole_on=None, is_tiny=False):
        """With `whole_on`, every tensor is replicated on that many devices."""
        super().__init__()
        self.whole_on, self.is_tiny = whole_on, is_tiny
        self.fusion = fusion
        self.names, self.reads = [], []
        self.cleanup, self.blockade = contextlib.ExitStack(), contextlib.ExitStack()
        self.is_blocked = False
        self.may_wait = False
        """Some shape or layout is not known in advance, so a write may wait and an error may come late."""

    @initialize(rows=st.sampled_from(ROWS), dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 2), block=st.booleans())
    def open(self, rows, dtypes, block):
        self.cleanup.enter_context(np.errstate(all="ignore"))
        if self.whole_on:
            rows = [FEW_ROWS[-1 - ROWS.index(rows) % len(FEW_ROWS)] if self.is_tiny else sum(rows)] * self.whole_on
        self.dev = self.cleanup.enter_context(open_with_threads(len(rows), fusion=self.fusion))
        self.rows, self.rng = rows, np.random.default_rng(0)
        for dtype in ("f8", *dtypes):
            self.place(dtype, "C")
        if block:
            self.block()

    @rule(dtype=st.sampled_from(DTYPES), order=st.sampled_from("CFR"))
    def place(self, dtype, order):
        if order == "R":
            row = (self.rng.random(COLUMNS) * 9).astype(dtype)
            self.names.append(Name(self.dev.replicate(row), [row.copy() for _ in self.rows]))
        elif self.whole_on:
            array = (self.rng.random((self.rows[0], COLUMNS)) * 9).astype(dtype, order)
            self.names.append(Name(self.dev.replicate(array), [array.copy("K") for _ in self.rows]))
        else:
            arrays = [(self.rng.random((rows, COLUMNS)) * 9).astype(dtype, order) for rows in self.rows]
            self.names.append(Name(self.dev.pack(arrays), arrays))

    def choose(self, pick):
        """The tensors, and each device's arrays, for `x`, `y` and `z`. Recent names are the likeliest."""
        x = self.names[-1 - pick[0] % len(self.names)]
        others = [name for name in self.names if fits(name, x)]
        chosen = dict(zip("xyz", [x, *(others[-1 - each % len(others)] for each in pick[1:])]))
        arrays = [{key: name.arrays[index] for key, name in chosen.items()} for index in range(len(self.rows))]
        return {key: name.tensor for key, name in chosen.items()}, arrays

    @rule(source=statements(ARITHMETIC), pick=picks)
    def compute(self, source, pick):
        tensors, arrays = self.choose(pick)
        try:
            expected = [eval(source, {"np": np}, each) for each in arrays]
        except (ValueError, TypeError, IndexError):
            return
        if len({each.ndim for each in expected}) > 1 or max(each.size for each in expected) > 2**18:
            return
        # NumPy may return the very same array, whose shape a write could then set under both names.
        expected = [each.view() if isinstance(each, np.ndarray) else each for each in expected]
        if self.may_wait:
            self.unblock()
        tensor = eval(source, {"np": np}, tensors)
        spec = tensor._ref.get().spec
        self.may_wait |= spec is None or not spec.laid_out
        self.names.append(Name(tensor, expected))

    @rule(source=statements(VIEWS), pick=picks)
    def view(self, source, pick):
        self.compute(source, pick)

    @rule(source=statements(WRITES), pick=picks)
    def write(self, source, pick):
        tensors, arrays = self.choose(pick)
        if any(isinstance(each["x"], np.generic) for each in arrays):
            return
        if len({each["x"].flags.writeable for each in arrays}) > 1:
            return  # An empty component, which NumPy would take for a read-only view, goes along with the copies.
        if self.may_wait:
            self.unblock()
        try:
            for each in arrays:
                trial = {key: scratch(array) for key, array in each.items()}
                exec(source, {"np": np}, trial | ({"x": each["x"].view()} if "shape" in source else {}))
        except (ValueError, TypeError, IndexError, AttributeError):
            if not self.may_wait and "[y > z]" not in source:
                with pytest.raises((ValueError, TypeError, IndexError, AttributeError)):
                    exec(source, {"np": np}, tensors)
            return
        if not all(each["x"].flags.writeable for each in arrays) and "shape" not in source:
            return  # NumPy's ufunc.at overlooks the flag.
        exec(source, {"np": np}, tensors)
        for each in arrays:
            exec(source, {"np": np}, each)

    @rule(sources=st.tuples(statements(VIEWS), statements(WRITES)), pick=picks)
    def write_through_a_new_view(self, sources, pick):
        self.view(sources[0], pick)
        self.write(sources[1], (0, *pick[1:]))

    @rule(pick=picks)
    def drop(self, pick):
        if len(self.names) > 1:
            del self.names[-1 - pick[0] % len(self.names)]

    @rule()
    def block(self):
        if not self.is_blocked:
            self.blockade.enter_context(occupied(self.dev))
            self.is_blocked = True

    def unblock(self):
        self.blockade.close()
        self.is_blocked = False

    @rule(pick=picks, keep=st.booleans())
    def read(self, pick, keep):
        self.unblock()
        name = self.names[-1 - pick[0] % len(self.names)]
        components = self.dev.unpack(name.tensor)
        assert_same_bits(components, name.arrays)
        if keep:
            self.reads.append((components, [array.copy() for array in name.arrays]))

    def teardown(self):
        with self.cleanup:
            self.unblock()
            for name in self.names:
                assert name.tensor.shapes == tuple(array.shape for array in name.arrays)
                assert_same_bits(self.dev.unpack(name.tensor), name.arrays)
                if name.tensor.is_replicated:
                    assert len(set(map(bits, name.arrays))) == 1
            for components, arrays in self.reads:
                assert_same_bits(components, arrays)


@pytest.mark.parametrize(
    ("fusion", "steps", "whole_on"),
    [
        *[("auto", 30, None), ("blocked", 31, None), ("off", 32, None)],
        *[("auto", 33, 1), ("auto", 34, 2), ("blocked", 35, 3), ("auto", 29, 8)],
    ],
)
def test_random_programs(fusion, steps, whole_on):
    explore(lambda: Programs(fusion, whole_on), 15 if whole_on else 30, steps)


@pytest.mark.parametrize(
    ("path", "count", "steps"),
    [("queued", 1, 30), ("parallel", 2, 31), ("parallel", 8, 32), ("fused", 3, 33), ("compiled", 2, 20)],
)
def test_random_programs_on_whole_arrays_above_each_threshold(path, count, steps):
    with forced(path):
        explore(lambda: Programs("auto", count, is_tiny=True), 8 if path == "compiled" else 15, steps)


def explore(machine, examples, steps):
    options = settings(
        max_examples=examples,
        stateful_step_count=steps,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings(action="ignore"):
        run_state_machine_as_test(machine, settings=options)

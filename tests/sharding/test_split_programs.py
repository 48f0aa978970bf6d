"""The differential fuzzer's programs, with every array split."""

import os
import re
import warnings

import numpy as np
import pytest
from array_programs import Run, Writer, bits, write_program
from splitting import LAYOUTS, split, splitting_device, splitting_from

import parallel_device.numpy

PROGRAMS, FIRST = map(int, os.environ.get("SOAK_PROGRAMS", "12:0").split(":"))
SHAPES = [(7,), (5, 4), (2, 9), (1, 3), (4, 3, 2)]
ROUNDED = ("sum(", "mean(", "var(", "std(")


class SplitWriter(Writer):
    """No host array shares a split array's memory, so it moves data where the other takes an alias."""

    def add(self, line):
        """Between overlapping vectors of different steps, NumPy's assignment reads what it has just written."""
        is_vector = len(self.shape) == 1 and re.fullmatch(r"\S+\[\.\.\.\] = [bvt]\d\S*", line)
        if is_vector and (self.run.execute(f"a0 = {line.replace(' = ', '; a1 = ')}") is None):
            target, value = self.run.names.pop("a0"), self.run.names.pop("a1")
            line += ".copy()" * (target.strides != value.strides)
        super().add(line)

    def use_of_an_alias(self):
        choice, x, other, kept = self.rng.choice, self.whole(), self.whole(), f"k{len(self.lines)}"
        rows = [self.rng.randrange(-self.shape[0], self.shape[0]) for _ in range(self.rng.randrange(1, 9))]
        index = choice([f"{rows}", f"np.array({rows})", f"np.array({rows}), ..., None", "..., [0, -1, 0]"])
        axis, mode = choice([0, -1]), choice(["constant", "edge", "wrap", "reflect"])
        return choice(
            [
                f"{kept} = {x}[{index}]",
                f"{x}[{index}] = {other}[{index}]",
                f"np.add.at({x}, np.array({rows}), 1)",
                f"{kept} = {x}[{other}.real.reshape({self.shape[0]}, -1)[:, 0] > 2]",
                f"{kept} = np.concatenate([{x}, h0, {other}], {axis})",
                f"{kept} = np.stack([{x}, {other}], {axis})",
                f"{kept} = np.pad({x}, {choice([1, (0, 2), 6])}, '{mode}')",
                f"{kept} = np.diff({x}, {choice([1, 2])}, {axis})",
                f"{kept} = {x}.reshape({self.shape[::-1]})",
                f"{kept} = {x}[{choice(['0', '-1', '..., 0', self.element() + ', ...'])}]",
                f"{kept} = np.maximum.accumulate({x}.real, {axis})",
            ]
        )


def variables_of(dev, module, lines, seed):
    run, errors = Run(module), []
    for number, line in enumerate(lines):
        errors.append(run.execute(line))
        if module is not np and "= np.array(data(" in line:
            layout = list(LAYOUTS)[(seed + number) % len(LAYOUTS)]
            run.names[line[:2]] = split(dev, np.asarray(run.names[line[:2]]), layout)
    return errors, run.variables()


def check(dev, seed):
    lines = write_program(seed, SHAPES[seed % len(SHAPES)], 45, SplitWriter)
    with warnings.catch_warnings(action="ignore"), splitting_from([8, 64, 2**23][seed % 3]):
        (errors, variables), (wanted_errors, wanted) = [
            variables_of(dev, m, lines, seed) for m in (parallel_device.numpy, np)
        ]
        try:
            for line, error, expected in zip(lines, errors, wanted_errors):
                assert error is expected, f"raised {error}, not {expected}: {line}"
            for name, value in wanted.items():
                assert isinstance(variables[name], np.generic) == isinstance(value, np.generic), name
                got, value = np.asarray(variables[name]), np.asarray(value)
                assert (got.shape, got.dtype) == (value.shape, value.dtype), name
                is_rounded = any(f"{name} = np." in line and word in line for line in lines for word in ROUNDED)
                if is_rounded and value.dtype.kind in "fc":
                    tolerance = float(np.finfo(value.dtype).eps) ** 0.4
                    np.testing.assert_allclose(got, value, tolerance, tolerance, err_msg=name)
                else:
                    assert np.array_equal(bits(got), bits(value)), f"{name} is {got}, not {value}"
        except AssertionError as error:
            error.add_note("\n".join([f"Seed {seed}:", *lines]))
            raise


@pytest.mark.parametrize(
    ("device", "share"), [("separate 2", 1), ("separate 3", 1), pytest.param("dask 3", 4, marks=pytest.mark.slow)]
)
def test_random_programs(device, share):
    with splitting_device(device) as dev:
        for seed in range(FIRST, FIRST + PROGRAMS // share):
            check(dev, 7 * seed + len(dev))


def test_a_complex_product_with_a_reversed_operand_has_numpys_bits():
    x, y = np.random.default_rng(0).normal(size=(2, 7, 2)).astype("f4").view("c8")[..., 0]
    with splitting_device("separate 3") as dev, splitting_from(8):
        product = split(dev, x, next(iter(LAYOUTS))) * split(dev, y, next(iter(LAYOUTS)))[::-1]
        assert np.array_equal(bits(np.asarray(product)), bits(x * y[::-1]))

"""Seeded random programs on whole arrays, as lines of Python that run under NumPy and under the one import alike."""

import math
import random
import warnings

import numpy

import parallel_device as pdev
import parallel_device.numpy

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128".split()
UNARY = """negative positive absolute sqrt square reciprocal exp log log1p sin tanh arctan floor rint sign isnan
isfinite logical_not invert conjugate""".split()
BINARY = """add subtract multiply divide maximum minimum fmax hypot arctan2 power floor_divide remainder less equal
logical_and logical_xor bitwise_xor""".split()
CALLS = "sum sum mean var std max min any cumsum argmax sort flip".split()
VIEWS = "T ravel() reshape(-1) reshape(-1,1) swapaxes(0,-1) real squeeze() view()".split()
UPDATES = "+ + - * * / // % ** & | ^ << >>".split()
OPERATORS = [*UPDATES, "<", ">=", "==", "!="]
NUMBERS = """0 1 2 2 3 -1 7 0.5 0.5 2.0 -1.0 -0.0 1.5 0.1 True False 1j (2-0.5j) 127 128 255 256 -129 70000 2**31
2**53+1 2**63 -2**63 2**64 16777217 1e-50 7e4 1e39 1e308 numpy.inf numpy.nan numpy.float64(0.1) numpy.float64(2)
numpy.float64(1e300) numpy.float32(0.5) numpy.float16(3) numpy.int8(-3) numpy.uint8(200) numpy.int64(2)
numpy.int64(300) numpy.uint64(2**63) numpy.True_ numpy.complex64(1+2j) numpy.array(2.5)""".split()


def data(seed, shape, dtype):
    """Small values of both signs, a few of which are zero."""
    rng = numpy.random.default_rng(seed)
    values = rng.uniform(-4, 9, shape) * (rng.random(shape) > 0.02)
    if dtype == "bool":
        return values > 2
    if "complex" in dtype:
        values = values + 1j * rng.uniform(-2, 2, shape)
    return (abs(values) if dtype.startswith("u") else values).astype(dtype)


class Run:
    """The variables of a program, with `np` as one of the two modules."""

    def __init__(self, np):
        self.names = {"np": np, "numpy": numpy, "data": data}

    def execute(self, line):
        """The type of the line's exception, or `None`."""
        try:
            exec(line, self.names)
        except (TypeError, ValueError, ZeroDivisionError, OverflowError, IndexError, FloatingPointError) as error:
            return type(error)
        return None

    def variables(self):
        return {name: value for name, value in self.names.items() if name[-1].isdigit()}


class Writer:
    """Writes a program. Its `v` variables have one shape, its `b` variables are larger, and `h` is on the host.

    Its `s` variables are NumPy's aliases of the others.

    Each line makes one new array at most, since NumPy would reuse the memory and the layout of a large temporary.
    """

    def __init__(self, seed, shape, dtypes, is_tame):
        self.rng, self.shape, self.dtypes, self.is_tame = random.Random(seed), shape, dtypes, is_tame
        self.run, self.lines, self.views = Run(numpy), [], []
        self.larger = (2 * shape[0] + 2, *[length + 2 for length in shape[1:]])
        for name in ("v0", "v1", "v2"):
            self.add(f"{name} = np.array({self.data(shape)})")
        for name in ("b0", "b1"):
            self.add(f"{name} = np.array({self.data(self.larger)})")
        self.add(f"t0 = np.array({self.data(shape[::-1])})")
        self.add(f"h0 = {self.data(shape)}")

    def data(self, shape):
        return f"data({self.rng.randrange(99)}, {shape}, '{self.rng.choice(self.dtypes)}')"

    def add(self, line):
        """Most lines that NumPy refuses are left out.

        So is every integer power that breaks off in place, after which NumPy writes back an uninitialised buffer.
        """
        error = self.run.execute(line)
        is_undefined = error is ValueError and ("**=" in line or ("power" in line and "out=" in line))
        if error is None or (self.rng.random() < 0.3 and not is_undefined):
            self.lines.append(line)

    def variable(self):
        return self.rng.choice([name for name in self.run.names if name[0] == "v"])

    def window(self):
        cuts = []
        for axis, length in enumerate(self.shape):
            start = self.rng.randrange(3)
            cuts.append(f"{start}:{start + length}")
            if axis == 0 and self.rng.random() < 0.2:
                cuts[0] = f"{start}:{start + 2 * length}:2"
            elif not self.is_tame and self.rng.random() < 0.1:
                cuts[-1] = f"{start + length}:{start or 0}:-1" if start < 2 else f"{length - 1}::-1"
        return f"b{self.rng.randrange(2)}[{', '.join(cuts)}]"

    def whole(self):
        """An array of the program's shape, which can be written."""
        odds = self.rng.random()
        if odds < 0.1 and not self.is_tame:
            return self.rng.choice(["t0.T[...]", f"{self.variable()}[::-1]", f"{self.variable()}[..., ::-1]"])
        return self.window() if odds < 0.35 else self.variable()

    def element(self):
        return ", ".join(str(self.rng.randrange(-length, length)) for length in self.shape)

    def number(self):
        return f"({self.rng.choice(NUMBERS[:14] if self.rng.random() < 0.5 else NUMBERS)})"

    def operand(self):
        odds = self.rng.random()
        if odds < 0.3:
            return self.number()
        if odds < 0.42:
            cut = self.rng.choice(["0", "-1:", "..., :1", "..., -1, None", f"{self.element()}, ...", self.element()])
            return f"{self.whole()}[{cut}]"
        return "h0" if odds < 0.46 else self.whole()

    def pair(self):
        return self.rng.sample([self.whole(), self.operand()], 2)

    def expression(self):
        choice, (first, second) = self.rng.choice, self.pair()
        return choice(
            [
                *[f"{first} {choice(OPERATORS)} {second}"] * 4,
                *[f"np.{choice(UNARY)}({self.whole()})"] * 2,
                f"np.{choice(BINARY)}({first}, {second})",
                f"{self.whole()}.astype('{choice(self.dtypes)}')",
                f"{self.whole()} ** {self.number()}",
                f"np.roll({self.whole()}, {self.rng.randrange(-3, 70)}, {choice([0, -1])})",
                f"np.where({self.whole()}, {self.operand()}, {self.operand()})",
                f"np.clip({self.whole()}, {self.operand()}, {choice([self.operand(), self.number(), 'None'])})",
            ]
        )

    def use_of_an_alias(self):
        """Takes, writes, reads or drops one."""
        choice, names = self.rng.choice, [name for name in self.run.names if name[0] == "s"]
        taken = choice(["numpy.asarray({})", "numpy.asarray(memoryview({}))", "numpy.from_dlpack({})"])
        taken = taken.format(self.whole())
        alias = choice([*names, taken])
        return choice(
            [
                *[f"s{self.rng.randrange(3)} = {taken}"] * 2,
                f"{alias}[{self.element()}] = {self.number()}",
                f"{alias}[...] = {self.operand()}",
                f"numpy.add({alias}, {self.whole()}, out={alias})",
                f"{self.variable()}[...] = {alias}",
                f"k{len(self.lines)} = {self.whole()} * {alias}",
                f"h{len(self.lines)} = {alias}.copy()",
                *[f"del {name}" for name in names * 2],
            ]
        )

    def statement(self):
        choice, new, kept = self.rng.choice, f"v{self.rng.randrange(7)}", len(self.lines)
        first, second = self.pair()
        mask = f"m0 = {self.whole()} != {self.whole()}" if self.rng.random() < 0.2 else f"m0 = {self.whole()} > 2"
        rare = [
            f"{new} = {self.whole()}[...]",
            f"{new} = {self.whole()}.copy()",
            f"{new} = np.array({self.data(self.shape)})",
            f"{self.whole()}[{self.element()}] = {self.number()}",
            f"{self.variable()}[{self.element()}] = {self.whole()}[{self.element()}]",
            f"e{kept} = {self.variable()}[{self.element()}]",
            f"{mask}; {self.whole()}[m0] = {self.number()}",
            f"{mask}; {self.whole()}[m0] {choice(UPDATES)}= {self.number()}",
            f"{mask}; np.copyto({self.whole()}, {self.operand()}, where=m0)",
            f"{mask}; k{kept} = {self.whole()}[m0]; {self.whole()}[m0] = k{kept}",
            f"a0 = {self.whole()}; a0[1:] {choice(['', '+', '*'])}= a0[:-1]",
            f"{self.whole()}[0] = {self.whole()}[-1]",
            f"h0[...] = {self.data(self.shape)}",
            f"k{kept} = {self.expression()}",
            f"k{kept} = np.{choice(CALLS)}({self.whole()}, axis={choice([None, 0, -1])})",
            f"k{kept} = {self.whole()}.{choice(VIEWS)}; k{kept}[1::2] {choice(['', '+'])}= {self.number()}",
            f"{new} = {self.whole()}.{choice(VIEWS)}.reshape({self.shape})",
            f"{self.whole()}[[0, -1]] = {self.number()}",
            f"{self.whole()}.fill({self.number()})",
            f"with np.errstate(all='{choice(['ignore', 'warn'])}'): {new} = {self.expression()}",
            self.expression(),
        ]
        return choice(
            [
                *[f"{new} = {self.expression()}"] * 5,
                f"{self.whole()} {choice(UPDATES)}= {self.operand()}",
                f"{self.whole()}[...] = {self.operand()}",
                choice([f"np.{choice(BINARY)}({first}, {second}, ", f"np.{choice(UNARY)}({self.whole()}, "])
                + f"out={self.whole()})",
                *self.rng.sample(rare, 4),
                self.use_of_an_alias(),
            ]
        )


def write_program(seed, shape, length, kind=Writer):
    """The lines of a program. Half of them keep to a few dtypes and to forward strides, so that more ops fuse."""
    rng = random.Random(seed)
    dtypes = rng.choice([DTYPES, ["float64"], ["float64", "float32"], rng.sample(DTYPES, 2), rng.sample(DTYPES, 3)])
    with warnings.catch_warnings(action="ignore"):
        writer = kind(seed, shape, dtypes, rng.random() < 0.5)
        while len(writer.lines) < length:
            writer.add(writer.statement())
    return writer.lines


def outcome(np, lines):
    """The exception of each line, the variables at the end, and the set of warnings."""
    run = Run(np)
    with warnings.catch_warnings(record=True, action="default") as caught:
        errors = [run.execute(line) for line in lines]
        if np is not numpy:
            pdev.default_device().wait()
    return errors, run.variables(), {(each.category, str(each.message)) for each in caught}


def bits(array):
    """The bytes of each element, with every NaN the same."""
    array = numpy.array(array, order="C", ndmin=1)
    if array.dtype.kind in "fc":
        parts = array.view(array.real.dtype)
        parts[numpy.isnan(parts)] = numpy.nan
    return array.view(numpy.uint8).reshape(array.size, array.itemsize)


def assert_same(got, wanted, name="the result"):
    """Equal in class, dtype, shape, layout and bits."""
    if not isinstance(wanted, numpy.ndarray):
        assert type(got) is type(wanted), f"{name} is a {type(got)}, not a {type(wanted)}"
    elif name[0] not in "hs":
        assert type(got) is pdev.Array, f"{name} is a {type(got)}"
    if not isinstance(wanted, numpy.ndarray):
        got, wanted = numpy.asarray(got), numpy.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name} is {got.dtype}, not {wanted.dtype}"
    strides = [[step for step, length in zip(each.strides, each.shape) if length > 1] for each in (got, wanted)]
    is_alike = strides[0] == strides[1] or not wanted.size  # NumPy calls an empty array's strides arbitrary.
    assert is_alike, f"{name} has strides {got.strides}, not {wanted.strides}"
    if not numpy.array_equal(bits(got), bits(wanted)):
        wrong = numpy.flatnonzero((bits(got) != bits(wanted)).any(axis=1))
        raise AssertionError(
            f"{name} differs in {len(wrong)} of {math.prod(got.shape)} elements. "
            f"At {wrong[0]} it is {got.flat[wrong[0]]!r}, not {wanted.flat[wrong[0]]!r}"
        )


def check_program(lines):
    """A program does on the default device just what it does in NumPy."""
    errors, variables, warned = outcome(parallel_device.numpy, lines)
    wanted_errors, wanted_variables, wanted_warnings = outcome(numpy, lines)
    try:
        for line, error, wanted in zip(lines, errors, wanted_errors):
            assert error is wanted, f"raised {error}, not {wanted}: {line}"
        for name, wanted in wanted_variables.items():
            assert_same(variables[name], wanted, name)
        assert warned == wanted_warnings, f"warned {warned - wanted_warnings}, and missed {wanted_warnings - warned}"
    except AssertionError as error:
        error.add_note("\n".join(lines))
        raise

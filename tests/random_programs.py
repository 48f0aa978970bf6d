"""Seeded random programs, as text with one statement a line, and what NumPy makes of them.

Each line holds one op, so every temporary has a name. Lines are tried on NumPy as they are drawn, and those that
it refuses are dropped.
"""

import contextlib
import functools
import random
import warnings

import numpy as np

INTEGERS = "int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "longdouble", "complex64", "complex128"]
USUAL_DTYPES = DTYPES + 12 * ["float64"] + 8 * ["float32"]
SHAPES = [(1031,), (257,), (67, 3), (131, 2), (33, 26), (19, 37), (5, 301), (16, 32), (11, 13, 3), (3, 7, 41)]
SHAPES += [(9, 1, 35), (4, 3, 5, 7)]
UNARY = "negative positive absolute square sqrt reciprocal floor ceil trunc rint sign signbit isnan isinf isfinite"
UNARY += " invert logical_not conjugate exp log tanh sin"
BINARY = "maximum minimum fmax fmin copysign logical_and logical_or logical_xor hypot"
OPERATORS = 4 * ["+", "-", "*"] + "/ / // % ** & | ^ << >>".split()
COMPARISONS = "< <= > >= == !=".split()
SCALARS = "2 3 -1 0 1 0.5 0.1 -1.5 2.0 -0.0 True np.float32(0.3) np.float64(1.7) np.int8(3)".split()
EDGE_SCALARS = "np.nan np.inf -np.inf 1e300 1e-300 300".split()
REDUCTIONS = "sum prod min max argmin argmax mean var std".split()
REDUCTIONS = 2 * [*REDUCTIONS, "any", "all", "linalg.norm", "sum"] + [f"nan{name}" for name in REDUCTIONS]
ERRSTATES = [f"all={mode!r}" for mode in ("ignore", "ignore", "warn", "raise", "call")]
ERRSTATES += [
    f"all='ignore', {flag}={mode!r}" for flag in ("divide", "over", "under", "invalid") for mode in ("warn", "raise")
]
LARGEST = 20_000


def data(seed, shape, dtype, edges="none", order="C"):
    """Random values. `edges` adds signed zeros ("zeros"), NaNs too ("nans"), or all the dtype's extremes ("all")."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < rng.choice([0.02, 0.5, 0.98]), order=order)
    if dtype.kind in "iu":
        values, special = rng.integers(1, 12, shape), [0]
        if edges == "all":
            special += [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        values = rng.uniform(0.5, 1.5, shape) * rng.choice([1, -1 if seed % 2 else 1], shape)
        values = values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values
        special, info = [0.0, -0.0] if edges == "zeros" else [0.0, -0.0, np.nan], np.finfo(dtype)
        if edges == "all":
            special += [np.inf, -np.inf, info.max, info.smallest_subnormal]
    is_special = rng.random(shape) < (0 if edges == "none" else rng.choice([0.004, 0.05, 0.4]))
    values = np.where(is_special, rng.choice(np.array(special, dtype), shape), values.astype(dtype))
    return np.asarray(values, order=order)


@contextlib.contextmanager
def listening(heard):
    """Adds the block's warnings and floating-point callbacks, from any thread, to the set `heard`."""
    with warnings.catch_warnings(record=True) as caught, np.errstate(call=lambda kind, _: heard.add(f"call: {kind}")):
        warnings.simplefilter("always")
        try:
            yield
        finally:
            heard.update(f"{each.category.__name__}: {each.message}" for each in caught)


def namespace(**functions):
    """What a program can name."""
    return {"np": np, "data": data, "windows": np.lib.stride_tricks.sliding_window_view, **functions}


def variables(names):
    return {name: value for name, value in names.items() if name[0] == "v" and name[1:].isdigit()}


class Oracle:
    """Runs lines on NumPy, once for each device."""

    def __init__(self, count):
        self.heard = set()
        self.errors = set()
        self.reads = [[] for _ in range(count)]
        self.devices = [
            namespace(
                whole=lambda array: array,
                sharded=lambda *arrays, index=index: arrays[index],
                read=lambda array, index=index: self.reads[index].append(np.array(array)),
                halo=functools.partial(self._halo, index),
            )
            for index in range(count)
        ]

    def run(self, line):
        """Floating-point errors go to `errors`, one for each device that has one. Others are raised."""
        with listening(self.heard):
            for names in self.devices:
                try:
                    exec(line, names)
                except FloatingPointError as error:
                    self.errors.add(str(error))

    def _halo(self, index, array, width, mode):
        name = next(name for name, value in variables(self.devices[index]).items() if value is array)
        parts = [names[name] for names in self.devices]
        padded = np.pad(np.concatenate(parts), [(width, width)] + [(0, 0)] * (array.ndim - 1), mode)
        start = sum(map(len, parts[:index]))
        return padded[start : start + len(array) + 2 * width].copy()


class _Refused(Exception):
    """The line that was drawn does not suit its operands."""


class _Raised(Exception):
    """The last line raised a floating-point error, which ends the program."""


class _Writer:
    """Each kind of statement is a method, which adds a line or a few."""

    def __init__(self, seed, shards):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.shards, self.oracle, self.lines, self.count = shards, Oracle(shards or 1), [], 0
        # A flag that is reported has its kernel replayed by NumPy, which tests no generated code.
        self.is_clean = self.chance(0.7)
        self.errstate = self.pick([None, None, *ERRSTATES] + ([] if self.is_clean else 8 * ["all='raise'"]))
        self.edges = self.pick(["none", "none", "zeros", "nans"] if self.is_clean else ["zeros", "nans", "all", "all"])
        self.shape, self.dtype = self.pick(SHAPES), self.pick(USUAL_DTYPES)
        self.is_uneven = self.chance(0.5)

    def chance(self, share):
        return self.random.random() < share

    @property
    def values(self):
        return variables(self.oracle.devices[0])

    def add(self, line):
        self.oracle.run(line)
        self.lines.append(line)

    def attempt(self, statement, trial):
        """Add `statement`, unless NumPy refuses `trial`, an expression that does the same and changes nothing."""
        errstate = self.pick(ERRSTATES) if self.chance(0.1) else self.errstate
        heard, is_ignored = set(), errstate == "all='ignore'"
        try:
            with listening(heard), np.errstate(all="ignore" if is_ignored else "warn"):
                results = [eval(trial, names) for names in self.oracle.devices]
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise _Refused from error
        sizes = [np.size(result) for result in results]
        if (heard and self.is_clean) or not 0 < min(sizes) <= max(sizes) <= LARGEST:
            raise _Refused
        self.add(f"with np.errstate({errstate}): {statement}" if errstate else statement)
        if self.oracle.errors:
            raise _Raised

    def new_name(self):
        self.count += 1
        return f"v{self.count}"

    def let(self, expression):
        name = self.new_name()
        try:
            self.attempt(f"{name} = {expression}", expression)
        except _Raised:
            self.lines.append(f"{self.new_name()} = {name} != 0")  # So the error comes from inside a kernel.
            raise
        return name

    def operand(self, least_rank=0):
        """A name, most often a recent one, so that ops form chains."""
        names = [name for name, value in self.values.items() if value.ndim >= least_rank]
        if not names:
            raise _Refused
        return self.pick(names[-2:] if self.chance(0.6) else names)

    def partner(self, name):
        """A scalar, or a name whose shape broadcasts with that of `name`."""
        if self.chance(0.3):
            return self.pick(SCALARS if self.is_clean else SCALARS + EDGE_SCALARS)
        shape = self.values[name].shape[::-1]
        fitting = [
            other
            for other, value in self.values.items()
            if all(a == b or 1 in (a, b) for a, b in zip(shape, value.shape[::-1]))
        ]
        return self.pick(fitting)

    def axis(self, name):
        rank = self.values[name].ndim
        return self.random.randrange(-rank, rank)

    def mask(self, name):
        return self.let(f"{name} {self.pick(COMPARISONS)} {self.partner(name)}")

    def shifted(self, name):
        """The index of an interior, and those of two neighbours."""
        cuts = [["1:-1", "2:", ":-2"] if length > 3 else [":"] * 3 for length in self.values[name].shape]
        return [", ".join(cut[0] for cut in cuts), *(", ".join(map(self.pick, cuts)) for _ in range(2))]

    def source(self, is_full=False):
        shape = list(self.shape)
        if not is_full:
            shape = [1 if self.chance(0.3) else length for length in shape][self.pick([0, 0, 1]) :]
        dtype = self.dtype if self.chance(0.75) else self.pick(USUAL_DTYPES)
        order, has_rows = self.pick("CCCF"), len(shape) == len(self.shape) and shape[0] > 1
        is_sharded, arrays = self.shards and has_rows, []
        for index in range(self.shards if is_sharded else 1):
            own = (shape[0] + index, *shape[1:]) if is_sharded and self.is_uneven else tuple(shape)
            arrays.append(f"data({self.random.randrange(1000)}, {own}, {dtype!r}, {self.edges!r}, {order!r})")
        self.add(f"{self.new_name()} = {'sharded' if is_sharded else 'whole'}({', '.join(arrays)})")

    def unary(self):
        self.let(f"np.{self.pick(UNARY.split())}({self.operand()})")

    def binary(self, name=None):
        name = name or self.operand()
        a, b = self.random.sample([name, self.partner(name)], 2)
        if self.chance(0.2):
            return self.let(f"np.{self.pick(BINARY.split())}({a}, {b})")
        return self.let(f"({a}) {self.pick(OPERATORS)} {b}" if a[0] == "-" else f"{a} {self.pick(OPERATORS)} {b}")

    def hazard(self):
        """An op that is likely to raise a flag."""
        hazards = ["np.log({})", "1 / {}", "{} // 0", "{} * 1e308", "{} * 1e-308", "{0} - {0}"]
        self.binary(self.let(self.pick(hazards).format(self.operand())))

    def cast(self):
        name, dtype = self.operand(), self.pick(USUAL_DTYPES)
        if self.values[name].dtype.kind in "fc" and dtype in INTEGERS:
            # C leaves the cast undefined for values that do not fit, and NumPy's loops disagree on them.
            name = self.let(f"abs({name})")
            name = self.let(f"np.fmin({name}, 100)")
        self.let(f"{name}.astype({dtype!r})")

    def where(self):
        name = self.operand()
        self.let(f"np.where({self.mask(name)}, {self.partner(name)}, {name})")

    def clip(self):
        name = self.operand()
        low, high = self.pick([("0", "1"), ("-0.5", "None"), ("None", "2"), (self.partner(name), self.partner(name))])
        self.let(f"np.clip({name}, {low}, {high})")

    def reduce(self):
        name = self.operand(1)
        rank = self.values[name].ndim
        several = tuple(self.random.sample(range(rank), self.random.randint(1, rank)))
        axis, keepdims = self.pick([None, -1, -1, 0, self.axis(name), several]), self.chance(0.6)
        results = []
        for function in self.random.sample(REDUCTIONS, self.pick([1, 1, 2, 3])):
            extra = ", ddof=1" if function.endswith(("var", "std")) and self.chance(0.3) else ""
            results.append(self.let(f"np.{function}({name}, axis={axis}, keepdims={keepdims}{extra})"))
        for result in results:
            if self.chance(0.7):
                name = self.let(f"{name if keepdims or self.chance(0.5) else result} {self.pick('-+*/')} {result}")

    def view(self):
        name = self.operand(1)
        shape = self.values[name].shape
        cuts = [self.pick([":", ":", "1:", ":-1", "::2", "::-1", "1::3", "0", "-1", "None, :"]) for _ in shape]
        order = tuple(self.random.sample(range(len(shape)), len(shape)))
        views = 3 * [f"[{', '.join(cuts)}]"] + [".T", f".transpose({order})", ".reshape(-1)", "[..., None]", ".real"]
        self.binary(self.let(name + self.pick([*views, f".reshape(-1, {shape[-1]})"])))

    def move(self):
        name = self.operand(1)
        axis, rank = self.axis(name), self.values[name].ndim
        widths = self.pick([1, 2, [(self.pick([0, 1, 3]), self.pick([0, 1, 2])) for _ in range(rank)]])
        moves = [
            f"np.roll({name}, {self.pick([1, -1, 2, -5, 40])}, {self.pick([axis, axis, None])})",
            f"np.roll({name}, (1, -2), (0, -1))",
            f"np.pad({name}, {widths}, {self.pick(['constant', 'edge', 'wrap', 'reflect', 'symmetric'])!r})",
            f"np.pad({name}, {widths}, constant_values={self.pick(SCALARS)})",
            f"np.diff({name}, {self.pick([1, 1, 2])}, {axis})",
            f"np.diff({name}, axis={axis}, prepend=0)",
            f"windows({name}, {self.pick([2, 3, 5])}, {axis})",
        ]
        self.pick([self.binary, self.binary, lambda moved: self.let(f"{moved}.sum(-1)")])(self.let(self.pick(moves)))

    def join(self):
        name = self.operand(1)
        other = self.binary(name)
        self.binary(self.let(f"np.{self.pick(['concatenate', 'stack'])}([{name}, {other}], {self.axis(name)})"))

    def outer(self):
        a, b = (self.let(f"{self.let(f'{self.operand(1)}.ravel()')}[:{self.pick([3, 17, 41])}]") for _ in range(2))
        self.binary(self.let(f"np.{self.pick(['outer', 'outer', 'subtract.outer'])}({a}, {b})"))

    def halo(self):
        name = self.operand(1)
        # A halo's layout is its own affair unless the shards are in C order, and a later sum would depend on it.
        parts = [names[name] for names in self.oracle.devices]
        if not self.shards or not all(part.flags.c_contiguous for part in parts):
            raise _Refused
        wide = self.let(f"halo({name}, 1, {self.pick(['constant', 'edge', 'wrap', 'reflect'])!r})")
        self.binary(self.let(f"{wide}[2:] + {wide}[:-2]"))

    def stencil(self):
        name = self.let(f"{self.operand(1)} * {self.pick(['1', '0.5'])}")
        _, left, right = self.shifted(name)
        self.let(f"{name}[{left}] - {name}[{right}]")

    def write(self, name, statement):
        """`statement` has a place for the name of its target."""
        if not all(names[name].flags.writeable for names in self.oracle.devices):
            raise _Refused
        on_copy = f"exec({statement.format('target')!r}, globals(), dict(target={name}.copy()))"
        self.attempt(statement.format(name), on_copy)

    def update(self):
        name = self.operand(1)
        value, operator = self.pick([self.partner, self.binary])(name), self.pick(OPERATORS)
        self.write(name, self.pick(3 * [f"{{}} {operator}= {value}"] + [f"np.multiply({value}, 2, out={{}})"]))

    def masked_write(self):
        name = self.operand(1)
        mask, value, scalar = self.mask(name), self.partner(name), self.pick(SCALARS)
        writes = [f"{{}}[{mask}] = {scalar}", f"{{}}[{mask}] *= {scalar}", f"np.copyto({{}}, {value}, where={mask})"]
        self.write(name, self.pick([*writes, f"np.add({name}, {value}, out={{}}, where={mask})"]))

    def stencil_write(self):
        name = self.operand(1)
        middle, left, right = self.shifted(name)
        value = f"{name}[{left}]"
        if self.chance(0.8):
            value = self.let(f"{value} + {name}[{right}]")
            value = self.let(f"{value} * 0.25") if self.values[name].dtype.kind in "fc" else value
        target = name if self.chance(0.7) else self.operand(1)
        self.write(target, f"{{}}[{middle}] {self.pick(['=', '=', '+=', '-='])} {value}")

    def formula(self):
        """Many ops, whose results keep their names."""
        terms = [self.operand(1)]
        for _ in range(self.pick([5, 12, 45])):
            with contextlib.suppress(_Refused):
                scaled = self.let(f"{terms[-1]} * {self.random.uniform(0.1, 0.5):.3f}")
                other = self.pick(terms) if self.chance(0.7) else self.partner(scaled)
                terms.append(self.let(f"{scaled} {self.pick('++-*')} {other}"))

    def read(self):
        self.add(f"read({self.operand()})")

    def forget(self, names):
        if dead := [name for name in names if self.chance(0.7)]:
            self.add(f"del {', '.join(dead)}")

    def program(self, is_long):
        maps = [self.unary, self.binary, self.binary, self.cast, self.where, self.clip]
        maps += [] if self.is_clean else 4 * [self.hazard]
        families = [
            [self.reduce] * 2,
            [self.view, self.move, self.move, self.move, self.join, self.outer, self.halo, self.stencil],
            [self.update, self.update, self.masked_write, self.stencil_write],
        ]
        chosen = self.random.sample(families, 3 if is_long else self.pick([1, 2, 3]))
        self.source(is_full=True)
        for _ in range(self.pick([1, 2])):
            self.source(is_full=self.chance(0.5))
        sources, wanted = self.count, 30 if is_long else self.random.randint(3, 8)
        with contextlib.suppress(_Raised):
            while wanted:
                rare = self.chance(0.08)
                with contextlib.suppress(_Refused):
                    self.pick([self.formula, self.read] if rare else self.pick([maps, *chosen]))()
                    wanted -= 1
                    if self.chance(0.4):
                        self.forget(list(self.values)[sources:-1])
        return "\n".join(self.lines)


def random_program(seed, shards=0, is_long=False):
    """The text of a program on whole arrays, or on arrays in that many shards. A long one has all families."""
    return _Writer(seed, shards).program(is_long)

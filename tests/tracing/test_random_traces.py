"""The state machine's statements, in random programs, give NumPy's bits when replayed and when looped."""

import random
import warnings

import numpy as np
import pytest
from paths import forced, open_with_threads
from tensor.test_state_machine import ARITHMETIC, VIEWS, WRITES, assert_same_bits

import parallel_device as pdev

DTYPES = ["f8", "f8", "f8", "f4", "i8", "u1", "c16"]
# How the arguments `a`, `b` and `c` are made from the arrays `p`, `q` and `r`. `g` is not passed, but reached.
APART = [
    "p, q, r[:, ::-1], s",
    "p, q, r, s",
    "p[::-1], q, r[:, ::-1], s",
    "p[1:], q[:-1], r[1:], s[1:]",
    "p[:-1], q[1:], r[1:], s[1:]",
]
SHARING = ["p, p, r, s", "p, p[::-1], q, s", "p[1:], p[:-1], q[1:], s[1:]", "p[:-1], p[1:], q[1:], s[1:]", "s, q, r, s"]


def _statements(text):
    # What a mask selects has no shape until it is computed, and the shape of an argument cannot be set.
    found = [each for line in text.strip().splitlines() for each in line.split("; ")]
    return [each for each in found if each not in ("x[y > 2]", "x.shape = -1, 8")]


EXPRESSIONS, UPDATES = _statements(ARITHMETIC) + _statements(VIEWS), _statements(WRITES)


def run(program, names):
    """The names, and then the value of each expression."""
    names = list(names)
    for source, picks in program:
        scope = {key: names[pick] for key, pick in zip("xyz", picks)}
        if source in UPDATES:
            exec(source, {"np": np}, scope)
        else:
            names.append(eval(source, {"np": np}, scope))
    return names


def fresh(seed, rows, dtypes, order):
    """For each device, the arrays `p`, `q`, `r` and `s`."""
    rng = np.random.default_rng(seed)
    return [[(rng.random((each, 8)) * 9).astype(dtype, order) for dtype in dtypes] for each in rows]


def arguments(layout, bases):
    return eval(layout, dict(zip("pqrs", bases)))


def written(choose, samples):
    """A program that NumPy accepts on every list of arrays that `samples()` gives."""
    program, count = [], 4
    while len(program) < 10:
        source = choose.choice(UPDATES if choose.random() < 0.4 else EXPRESSIONS)
        step = source, [choose.randrange(count) for _ in "xyz"]
        try:
            results = [run([*program, step], names) for names in samples()]
        except (ValueError, TypeError, IndexError, AttributeError):
            continue
        targets = [names[step[1][0]] for names in results]
        if source in UPDATES and not all(isinstance(x, np.ndarray) and x.flags.writeable for x in targets):
            continue
        if len({names[-1].ndim for names in results}) == 1:
            program, count = [*program, step], len(results[0])
    return program


class Case:
    def __init__(self, dev, seed, is_whole, layouts):
        self.dev, self.is_whole, choose = dev, is_whole, random.Random(seed)
        self.form = (
            [9] if is_whole else choose.choice([(8, 8), (5, 3)]),
            choose.choices(DTYPES, k=4),
            choose.choice("CCF"),
        )
        self.layouts = choose.choices(layouts, k=2)
        self.program = written(
            choose, lambda: [arguments(each, bases) for each in self.layouts for bases in fresh(0, *self.form)]
        )
        self.reached = self.place(fresh(0, *self.form))[3]

    def place(self, hosts):
        return [self.dev.replicate(parts[0]) if self.is_whole else self.dev.pack(parts) for parts in zip(*hosts)]

    def data(self, seed):
        hosts = fresh(seed, *self.form)
        *tensors, last = self.place(hosts)
        self.reached[...] = last
        return hosts, [*tensors, self.reached]

    def check(self, tensors, expected):
        for tensor, *arrays in zip(tensors, *expected, strict=True):
            try:
                assert_same_bits(self.dev.unpack(tensor)[: len(arrays)], arrays)
            except AssertionError as error:
                error.add_note(f"{self.layouts} {self.form} {self.program}")
                raise


def replayed(case):
    for layout in case.layouts:
        reached = arguments(layout, case.data(0)[1])[3]
        traced = pdev.function(lambda *given, reached=reached: run(case.program, [*given, reached]))
        for seed in range(3):
            hosts, tensors = case.data(seed)
            results = traced(*arguments(layout, tensors)[:3])
            expected = [run(case.program, arguments(layout, bases)) for bases in hosts]
            case.check([*tensors, *results], [[*bases, *names] for bases, names in zip(hosts, expected)])
            for names in (results, *expected):  # The results share memory as NumPy's do.
                for each in [names[0], *names[4:]]:
                    if each.ndim and each.flags.writeable:
                        each[...] = each == 0
            case.check([*tensors, *results], [[*bases, *names] for bases, names in zip(hosts, expected)])
        assert traced.traces == 1


def switched(case):
    """One function meets both layouts in turn."""
    traced = pdev.function(lambda *given: run(case.program, given))
    for seed, layout in enumerate(case.layouts * 2):
        hosts, tensors = case.data(seed)
        results = traced(*arguments(layout, tensors))
        case.check([*tensors, *results], [[*bases, *run(case.program, arguments(layout, bases))] for bases in hosts])


def looped(case):
    """Each turn also keeps the last result, and swaps two leaves if they are alike."""
    (hosts, tensors), layout = case.data(1), case.layouts[0]
    swaps = case.form[1][0] == case.form[1][1] and layout.startswith("p, q,")

    def loop(repeat, bases):
        *given, reached = arguments(layout, bases)

        def body(state):
            turn, a, b, c, _ = state
            last = run(case.program, [a, b, c, reached])[-1].copy()
            return (turn + 1, b, a, c, last) if swaps else (turn + 1, a, b, c, last)

        last = run(case.program, [each.copy("K") for each in (*given, reached)])[-1].copy()
        return [*bases, *repeat(lambda state: state[0] < 3, body, (np.int64(0), *given, last))]

    case.check(loop(pdev.while_loop, tensors), [loop(in_python, bases) for bases in hosts])


def in_python(condition, body, state):
    while condition(state):
        state = body(state)
    return state


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("path", ["eager", "fused"])
@pytest.mark.parametrize(
    ("check", "layouts"), [(replayed, APART + SHARING), (switched, APART + SHARING), (looped, APART)]
)
def test_random_programs(check, layouts, path, is_whole):
    with forced(path), open_with_threads(2) as dev, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        for seed in range(8):
            check(Case(dev, f"{check.__name__} {path} {is_whole} {seed}", is_whole, layouts))

"""Floating-point flags: collecting NumPy's, and having NumPy report those of a write that cannot be replayed."""

import functools
import itertools

import numpy as np

from .._ops.record import op_of
from .._program.types import Array, DType
from .kernel import Node

_NAMES = {"divide by zero": "divide", "overflow": "over", "underflow": "under", "invalid value": "invalid"}
_ROUNDING = (np.add, np.subtract, np.multiply, np.divide, np.reciprocal, np.square, np.sqrt)

DIVISIONS = {"divide": (1.0, 0.0), "over": (1e300, 1e-300), "under": (1e-300, 1e300), "invalid": (0.0, 0.0)}
"""For each flag, as ``np.errstate`` names it: two doubles whose quotient raises it."""


def collecting(flags: set[str]) -> np.errstate:
    """A context in which NumPy adds to `flags` in place of warning."""
    return np.errstate(all="call", call=lambda name, _: flags.add(_NAMES[name]))


def is_silent(node: Node, sources: list[DType | type]) -> bool:
    """Whether a map of arguments with these dtypes raises no flag, whatever their values."""
    if node.term is None or (node.function in _ROUNDING and node.loop[-1].kind in "fc"):
        return False
    conversions = zip([*sources, node.loop[-1]], [*node.loop[:-1], node.dtype])
    return all(np.can_cast(np.dtype(source), target) for source, target in conversions)


def _extremes(dtype: DType) -> Array:
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max, -1 if dtype.kind == "i" else 2], dtype)
    info = np.finfo(dtype)
    return np.array([0, 1, -1, 0.3, 3, info.max, -info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan], dtype)


def _apply(node: Node, cases: list[tuple[np.generic, ...]]) -> None:
    operands = [np.array(column, dtype) for column, dtype in zip(zip(*cases), node.loop)]
    (op_of(node.function).into or node.function)(*operands, out=np.empty(len(cases), node.dtype))


@functools.lru_cache(maxsize=64)
def _witnesses(node: Node) -> dict[frozenset[str], tuple[np.generic, ...]]:
    """Arguments for a map, by the flags that they raise."""
    found = {}
    for case in itertools.product(*map(_extremes, node.loop[:-1])):
        with collecting(flags := set[str]()):
            _apply(node, [case])
        found[frozenset(flags)] = case
    return found


def echo(node: Node, flags: set[str]) -> None:
    """Raise or warn as NumPy does when a map sets these flags, by running it on a few numbers that set them."""
    cases = {raised: case for raised, case in _witnesses(node).items() if raised and raised <= flags}
    if cases:
        _apply(node, list(cases.values()))
    for flag in sorted(flags.difference(*cases)):  # The right report under another name is better than none.
        np.divide(*DIVISIONS[flag])

"""The record of an op: all that is known of one function. A function with no record still runs."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._program.spec import Form
from .._program.types import Args, DType, Function, Kwargs
from .terms import Term

ShapeRule = Callable[[Function, Args, Kwargs], list[Form] | None]
"""From a call on forms to the forms of its results, or `None` if they cannot be told. Raises what NumPy would."""


class Kind(enum.Enum):
    MAP = enum.auto()
    """Each entry of its one result depends only on the matching entries of its operands."""
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    VIEW = enum.auto()
    """It gives a view of its first argument, at least for some layouts."""
    WRITE = enum.auto()
    """It writes its first argument."""
    OTHER = enum.auto()
    """It gives new arrays, and has no effects."""
    UNKNOWN = enum.auto()
    """It is not NumPy's, so it may do anything."""


@dataclass(frozen=True)
class Op:
    kind: Kind = Kind.OTHER
    infer: ShapeRule | None = None
    has_several_results: bool = False
    """It may return a tuple, whose structure does not depend on the data."""
    formula: Mapping[str, Term] | None = None
    """A map's compiled form, by the kinds of dtype that it holds for, such as ``"iu"``."""
    loop: Callable[[Sequence[DType | type], DType], tuple[DType, ...]] | None = None
    """For a map that is no ufunc: from its operands' dtypes and its result's, what each operand is converted to."""
    into: Function | None = None
    """For a map that takes no ``out``: the same call with one."""
    fold: np.ufunc | None = None
    """The ufunc that a reduction folds its entries with, if that is all it does."""


_records: dict[object, Op] = {}


def op_of(function: object) -> Op:
    """The record of a function."""
    return _records.get(function) or _records.get(type(function)) or Op()


def define(op: Op, *functions: object) -> None:
    """Make `op` the record of some functions. A class stands for all its instances."""
    _records.update(dict.fromkeys(functions, op))

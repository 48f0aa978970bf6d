"""Folds: reductions of C-ordered arrays that machine code makes in NumPy's order, as frozen data."""

import enum
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ops.record import op_of
from .._program.layout import dense_strides
from .._program.program import Instruction, Line
from .._program.spec import Form
from .._program.types import DType, Shape
from .forms import Seen
from .kernel import Access, Node, is_primitive

_SHORT = 32
"""Up to this length, a loop is compiled for its very length."""
_LONG_SEARCH = 128
"""From this length, NumPy searches a row with whole vectors."""
_WIDEST = 2**14
"""Bytes. A longer result is better cut into columns than passed from thread to thread."""
_SEARCHES: dict[object, np.ufunc] = {np.argmin: np.minimum, np.argmax: np.maximum}


class Word(enum.IntEnum):
    """The block of arguments of a fold's machine code. The length of each loop follows."""

    FIRST = 0
    END = 1
    """A tile's bounds along the outermost loop."""
    SOURCE = 2
    VALUES = 3
    """For a search these are integers, and the best value has the greatest."""
    PLACES = 4
    TURN = 5
    """The address of the `FIRST` of the tile that may go next."""


class FoldSignature(NamedTuple):
    """All that a fold's machine code depends on."""

    ufunc: np.ufunc
    is_search: bool
    """It finds where the first extreme value is."""
    source: DType
    dtype: DType
    """What it accumulates in."""
    loops: tuple[tuple[bool, int | None], ...]
    """Whether each is reduced, and its length if that is short. Reduced loops and others alternate."""

    @property
    def is_total(self) -> bool:
        """Each tile gives a partial result."""
        return len(self.loops) == 1

    @property
    def takes_turns(self) -> bool:
        """NumPy adds row after row, so each tile goes on from the result of the one before."""
        return self.loops[0][0] and not self.is_total

    @property
    def values(self) -> DType:
        return np.dtype(f"i{self.source.itemsize}") if self.is_search else self.dtype

    @property
    def step(self) -> Node:
        """The map that takes one more entry into a result."""
        return Node(self.ufunc, (), (self.dtype,) * 3, self.dtype)


class Fold(NamedTuple):
    signature: FoldSignature
    lengths: Shape
    source: Access
    """Its only stride is that of the outermost loop."""
    register: int
    form: Form

    @property
    def is_pairwise(self) -> bool:
        return self.signature.is_total and self.signature.ufunc is np.add and self.signature.dtype.kind == "f"

    @property
    def is_long_search(self) -> bool:
        """NumPy's own search of long rows is quicker, so the fold pays only behind a kernel."""
        return self.signature.is_search and self.signature.loops[-1][0] and self.lengths[-1] >= _LONG_SEARCH

    @property
    def result(self) -> Access:
        stride = 0 if self.signature.loops[0][0] else math.prod(self.form.shape) // self.lengths[0]
        return Access(self.register, self.form, (), self.form.dtype, 0, (stride * self.form.dtype.itemsize,))


def reduced_axes(instruction: Instruction, shape: Shape) -> Shape:
    axis = instruction.kwargs.get("axis")
    return tuple(range(len(shape))) if axis is None else normalize_axis_tuple(axis, len(shape))


def _is_dense(form: Form) -> bool:
    return is_primitive(form.dtype) and form.strides == dense_strides(form.shape, form.dtype.itemsize)


def fold_of(line: Line, operands: list[Seen], results: list[Form]) -> Fold | None:
    """`None` if only NumPy can make a line's reduction, or if it is none."""
    instruction, (register, path, whole, form, offset) = line.instruction, operands[0]
    ufunc = op_of(instruction.function).fold or _SEARCHES.get(instruction.function)
    if ufunc is None or len(instruction.args) > 1 or not instruction.kwargs.keys() <= {"axis", "keepdims"}:
        return None
    if not (isinstance(form, Form) and isinstance(whole, Form) and _is_dense(form) and _is_dense(results[0])):
        return None
    axes = reduced_axes(instruction, form.shape)
    long_axes = [axis for axis, length in enumerate(form.shape) if length != 1]
    runs = [
        (key, math.prod([form.shape[each] for each in run]))
        for key, run in itertools.groupby(long_axes, axes.__contains__)
    ]
    if not any(key for key, _ in runs) or 0 in form.shape:
        return None
    is_search, lengths = instruction.function in _SEARCHES, tuple([length for _, length in runs])
    loops = [(key, length if place and length <= _SHORT else None) for place, (key, length) in enumerate(runs)]
    signature = FoldSignature(ufunc, is_search, form.dtype, (form if is_search else results[0]).dtype, tuple(loops))
    if signature.is_total and ufunc is np.multiply and form.dtype.kind == "f":
        return None
    if signature.takes_turns and math.prod(results[0].shape) * signature.dtype.itemsize > _WIDEST:
        return None
    if not is_search and signature.step.term is None:
        return None
    source = Access(register, whole, path, form.dtype, offset, (math.prod(lengths[1:]) * form.dtype.itemsize,))
    return Fold(signature, lengths, source, line.results[0], results[0])

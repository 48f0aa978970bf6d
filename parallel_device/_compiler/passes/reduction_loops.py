"""Reduction loops: frozen descriptions of reductions of C-ordered arrays, compiled to keep NumPy's order."""

import enum
import math
from typing import NamedTuple

import numpy as np

from ..._ir.metadata import ArrayMeta
from ..._ir.program import Node
from ..._ir.types import DType, Shape
from ..._ops.reductions import reduction_of
from ..._thresholds import thresholds
from ..kernel import Access, Expr, is_primitive
from .operands import OperandMeta

_SHORT = 32
"""A loop up to this long is compiled for its exact length."""
_WIDEST = 2**14
"""The most bytes in a result that threads pass on in turn. A longer one is better cut into columns."""


class Word(enum.IntEnum):
    """The words in a reduction loop's argument block. The length of each loop follows them."""

    FIRST = 0
    END = 1
    """A tile's bounds along the outermost loop."""
    SOURCE = 2
    VALUES = 3
    """The address of the results. For a search they are integer keys, and the best value has the greatest."""
    PLACES = 4
    TURN = 5
    """The address of the `FIRST` of the tile that may go next."""


class ReductionSignature(NamedTuple):
    """Everything that a reduction loop's machine code depends on."""

    ufunc: np.ufunc
    is_search: bool
    """The reduction is ``argmin`` or ``argmax``."""
    source: DType
    dtype: DType
    """The dtype of the accumulator."""
    loops: tuple[tuple[bool, int | None], ...]
    """For each loop: whether it is reduced, and its length if that is short. Reduced and kept loops alternate."""

    @property
    def is_total(self) -> bool:
        """Whether every axis is reduced, so that each tile gives a partial result."""
        return len(self.loops) == 1

    @property
    def takes_turns(self) -> bool:
        """Whether each tile must continue from the result of the one before, as NumPy adds row after row."""
        return self.loops[0][0] and not self.is_total

    @property
    def values(self) -> DType:
        return np.dtype(f"i{self.source.itemsize}") if self.is_search else self.dtype

    @property
    def step(self) -> Expr:
        """The elementwise op that combines one more element with the accumulator."""
        return Expr(self.ufunc, (), (self.dtype,) * 3, self.dtype)


class ReductionLoop(NamedTuple):
    """One reduction of the array `source` into `register`."""

    signature: ReductionSignature
    lengths: Shape
    source: Access
    """The input. It has only the stride of the outermost loop."""
    register: int
    meta: ArrayMeta

    @property
    def is_pairwise(self) -> bool:
        return self.signature.is_total and self.signature.ufunc is np.add and self.signature.dtype.kind == "f"

    @property
    def is_long_search(self) -> bool:
        """Whether this searches long rows. NumPy does that faster, so the loop pays only after a kernel."""
        return self.signature.is_search and self.signature.loops[-1][0] and self.lengths[-1] >= thresholds.long_search

    @property
    def result(self) -> Access:
        stride = 0 if self.signature.loops[0][0] else self.meta.size // self.lengths[0]
        return Access(self.register, self.meta, (), self.meta.dtype, 0, (stride * self.meta.dtype.itemsize,))


def reduction_loop_of(node: Node, operands: list[OperandMeta], results: list[ArrayMeta]) -> ReductionLoop | None:
    """Return a node's reduction loop, or `None` if it is no reduction or only NumPy can compute it."""
    register, path, whole, meta, offset = operands[0]
    if not (isinstance(meta, ArrayMeta) and isinstance(whole, ArrayMeta) and meta.size):
        return None
    if (call := reduction_of(node.instruction, meta.shape)) is None or call.function is np.mean:
        return None
    is_plain = all(is_primitive(each.dtype) and each.is_contiguous for each in (meta, results[0]))
    if (ufunc := call.ufunc) is None or not is_plain or not any(is_reduced for is_reduced, _ in call.loops):
        return None
    is_search, lengths = call.is_search, tuple([length for _, length in call.loops])
    loops = [(key, length if place and length <= _SHORT else None) for place, (key, length) in enumerate(call.loops)]
    dtype = meta.dtype if is_search else results[0].dtype
    signature = ReductionSignature(ufunc, is_search, meta.dtype, dtype, tuple(loops))
    if signature.is_total and ufunc is np.multiply and meta.dtype.kind == "f":
        return None
    if signature.takes_turns and results[0].size * signature.dtype.itemsize > _WIDEST:
        return None
    if not is_search and signature.step.formula is None:
        return None
    source = Access(register, whole, path, meta.dtype, offset, (math.prod(lengths[1:]) * meta.dtype.itemsize,))
    return ReductionLoop(signature, lengths, source, node.results[0], results[0])

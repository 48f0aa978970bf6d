"""How a kernel's expressions are divided into loop nests, and which values wait in buffers between them."""

import math

import numpy as np

from ..._ir.types import DType
from ..._ops.elementwise import CLIP_TO_SCALARS
from ..._ops.formulas import Formula
from ..._runtime.buffer_pool import ALIGNMENT
from ..kernel import Expr
from ..launch.native import Motion, Packing, Signature

CHUNK_BYTES = 4096
BUFFER_BYTES = CHUNK_BYTES + ALIGNMENT
"""The gap keeps buffers from sharing cache sets, and NumPy's loops from taking them to overlap."""
_MOST_STRIDED_LANES = 16

Value = tuple[int, DType]
"""An argument or result of an expression, converted to a dtype."""


class LoopPlan:
    """The loop nests and buffers of a signature. A *place* is an input's or output's position in the arguments."""

    def __init__(self, signature: Signature, register_bytes: int) -> None:
        self.signature = signature
        exprs = self.exprs = signature.exprs
        self.arrays = [*signature.inputs, *[(exprs[expr].dtype, motion) for expr, motion in signature.outputs]]
        self.formulas = list(map(self._formula_of, exprs))
        self.calls = [position for position, formula in enumerate(self.formulas) if formula is None]
        self.nest_of = self._assign_nests()
        self.nests = 1 + max(map(self.first_seen, range(len(exprs))))
        self.is_flat = signature.loops == 1 or bool(signature.block)
        """Whether one run of each loop nest covers a chunk."""
        self.packed = [place for place, how in enumerate(signature.packing) if how is not Packing.FLAT]
        self.streams_rows = not (self.is_flat or self.calls) and len(signature.outputs) == 1
        """Whether streaming goes row by row. Each row's start is then written as usual, up to an aligned address."""
        self.can_stream = (
            (signature.loops == 1 or self.streams_rows)
            and signature.reduced is None
            and signature.updated is None
            and {motion for _, motion in signature.outputs} == {Motion.DENSE}
        )
        self.filled_in = self._buffered()
        """The values that have buffers, each with the loop nest that fills it, or `None` if a NumPy loop does."""
        keys: list[Value | int] = [*self.filled_in, *self.packed]
        self.buffer_of = {key: number for number, key in enumerate(keys)}
        dtypes = {dtype for dtype, _ in self.arrays} | {each for expr in exprs for each in (*expr.loop, expr.dtype)}
        widest = max(dtype.itemsize for dtype in dtypes)
        self.chunk = CHUNK_BYTES // widest
        self.lanes = min(2 * register_bytes // widest, ALIGNMENT)
        """Two registers for each value give the processor two chains of operations to overlap."""
        if Motion.STRIDED in map(self.motion_of, range(len(self.arrays))):
            self.lanes = min(self.lanes, _MOST_STRIDED_LANES)

    def motion_of(self, place: int) -> Motion:
        """How the array at a place moves in the loop nests, where a packed array is dense."""
        return Motion.DENSE if place in self.packed else self.arrays[place][1]

    def first_seen(self, expr: int) -> int:
        """The first loop nest that can read an expression's result."""
        return self.nest_of[expr] + (self.formulas[expr] is None)

    def dtype_of(self, arg: int) -> DType:
        """The dtype of an argument, as it is first written."""
        if arg < 0:
            return self.arrays[~arg][0]
        return self.exprs[arg].loop[-1] if self.formulas[arg] is None else self.exprs[arg].dtype

    def is_passed_directly(self, arg: int, wanted: DType) -> bool:
        """Whether a NumPy loop reads an input where it is. A scalar then has a stride of 0, as NumPy gives it."""
        if arg >= 0 or self.dtype_of(arg) != wanted:
            return False
        motion = self.motion_of(~arg)
        return motion is Motion.SCALAR or self.signature.loops == 1 or (self.is_flat and motion is Motion.DENSE)

    def packed_rows(self) -> int:
        """How many short rows make a chunk: if possible, a whole number of vectors."""
        size = math.prod(self.signature.block)
        rows, unit = self.chunk // size, self.lanes // math.gcd(self.lanes, size)
        return rows // unit * unit or rows

    def _formula_of(self, expr: Expr) -> Formula | None:
        if expr.function is np.clip and expr.loop[0].kind == "f":
            has_scalars = all(arg < 0 and self.arrays[~arg][1] is Motion.SCALAR for arg in expr.args[1:])
            return CLIP_TO_SCALARS if has_scalars else None
        return expr.formula

    def _assign_nests(self) -> list[int]:
        """Return each expression's loop nest: the earliest for a call and the latest for a formula, so few cross."""
        ready: list[int] = []
        for expr, formula in zip(self.exprs, self.formulas):
            ready.append(max([ready[arg] for arg in expr.args if arg >= 0], default=0) + (formula is None))
        nests = [max(ready)] * len(ready)
        for position in reversed(range(len(ready))):
            if self.formulas[position] is None:
                nests[position] = ready[position] - 1
            for arg in self.exprs[position].args:
                if arg >= 0:
                    nests[arg] = min(nests[arg], nests[position])
        return nests

    def _buffered(self) -> dict[Value, int | None]:
        filled: dict[Value, int | None] = {(call, self.dtype_of(call)): None for call in self.calls}
        for position in sorted(range(len(self.exprs)), key=self.nest_of.__getitem__):
            expr, nest = self.exprs[position], self.nest_of[position]
            for arg, wanted in zip(expr.args, expr.loop):
                if self.formulas[position] is None and not self.is_passed_directly(arg, wanted):
                    filled.setdefault((arg, wanted), nest if arg < 0 else self.first_seen(arg))
                elif arg >= 0 and self.nest_of[arg] != nest:
                    filled.setdefault((arg, self.dtype_of(arg)), self.nest_of[arg])
        last = None if self.signature.updated is None else self.signature.outputs[-1][0]
        if last is not None and self.first_seen(last) < self.nests - 1:
            filled.setdefault((last, self.dtype_of(last)), self.nest_of[last])
        return filled

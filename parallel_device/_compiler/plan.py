"""How a signature's nodes are divided into nests, and which values wait in buffers between them."""

import math

import numpy as np

from .._ops.maps import CLIP_TO_SCALARS
from .._ops.terms import Term
from .._program.types import DType
from .kernel import Node
from .native import Motion, Packing, Signature
from .pool import ALIGNMENT

CHUNK_BYTES = 4096
BUFFER_BYTES = CHUNK_BYTES + ALIGNMENT
"""The gap keeps buffers from sharing cache sets, and NumPy's loops from taking them to overlap."""
_MOST_STRIDED_LANES = 16

Value = tuple[int, DType]
"""An argument or result of a node, converted to a dtype."""


class Plan:
    """A *place* is the position of an input or an output in the block of arguments."""

    def __init__(self, signature: Signature, register_bytes: int) -> None:
        self.signature = signature
        nodes = self.nodes = signature.nodes
        self.arrays = [*signature.inputs, *[(nodes[node].dtype, motion) for node, motion in signature.outputs]]
        self.terms = list(map(self._term_of, nodes))
        self.calls = [position for position, term in enumerate(self.terms) if term is None]
        self.nest_of = self._assign_nests()
        self.nests = 1 + max(map(self.first_seen, range(len(nodes))))
        self.is_flat = signature.loops == 1 or bool(signature.block)
        """Whether one run of each nest covers a chunk."""
        self.packed = [place for place, how in enumerate(signature.packing) if how is not Packing.FLAT]
        self.streams_rows = not (self.is_flat or self.calls) and len(signature.outputs) == 1
        """If it streams, the start of each row is written as usual, as far as an aligned address."""
        self.can_stream = (
            (signature.loops == 1 or self.streams_rows)
            and signature.reduced is None
            and signature.updated is None
            and {motion for _, motion in signature.outputs} == {Motion.DENSE}
        )
        self.filled_in = self._buffered()
        """The values that have buffers, each with the nest that fills it, unless a call does."""
        keys: list[Value | int] = [*self.filled_in, *self.packed]
        self.buffer_of = {key: number for number, key in enumerate(keys)}
        dtypes = {dtype for dtype, _ in self.arrays} | {each for node in nodes for each in (*node.loop, node.dtype)}
        widest = max(dtype.itemsize for dtype in dtypes)
        self.chunk = CHUNK_BYTES // widest
        self.lanes = min(2 * register_bytes // widest, ALIGNMENT)
        """Two registers for each value give the processor two chains of operations to overlap."""
        if Motion.STRIDED in map(self.motion_of, range(len(self.arrays))):
            self.lanes = min(self.lanes, _MOST_STRIDED_LANES)

    def motion_of(self, place: int) -> Motion:
        """As the nests see it."""
        return Motion.DENSE if place in self.packed else self.arrays[place][1]

    def first_seen(self, node: int) -> int:
        """The first nest that can read its result."""
        return self.nest_of[node] + (self.terms[node] is None)

    def dtype_of(self, arg: int) -> DType:
        """Of an argument, as it is first written."""
        if arg < 0:
            return self.arrays[~arg][0]
        return self.nodes[arg].loop[-1] if self.terms[arg] is None else self.nodes[arg].dtype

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

    def _term_of(self, node: Node) -> Term | None:
        if node.function is np.clip and node.loop[0].kind == "f":
            has_scalars = all(arg < 0 and self.arrays[~arg][1] is Motion.SCALAR for arg in node.args[1:])
            return CLIP_TO_SCALARS if has_scalars else None
        return node.term

    def _assign_nests(self) -> list[int]:
        """A call runs after the earliest nest that it can, and a formula in the latest, so that few values cross."""
        ready: list[int] = []
        for node, term in zip(self.nodes, self.terms):
            ready.append(max([ready[arg] for arg in node.args if arg >= 0], default=0) + (term is None))
        nests = [max(ready)] * len(ready)
        for position in reversed(range(len(ready))):
            if self.terms[position] is None:
                nests[position] = ready[position] - 1
            for arg in self.nodes[position].args:
                if arg >= 0:
                    nests[arg] = min(nests[arg], nests[position])
        return nests

    def _buffered(self) -> dict[Value, int | None]:
        filled: dict[Value, int | None] = {(call, self.dtype_of(call)): None for call in self.calls}
        for position in sorted(range(len(self.nodes)), key=self.nest_of.__getitem__):
            node, nest = self.nodes[position], self.nest_of[position]
            for arg, wanted in zip(node.args, node.loop):
                if self.terms[position] is None and not self.is_passed_directly(arg, wanted):
                    filled.setdefault((arg, wanted), nest if arg < 0 else self.first_seen(arg))
                elif arg >= 0 and self.nest_of[arg] != nest:
                    filled.setdefault((arg, self.dtype_of(arg)), self.nest_of[arg])
        if (
            self.signature.updated is not None
            and self.first_seen(last := self.signature.outputs[-1][0]) < self.nests - 1
        ):
            filled.setdefault((last, self.dtype_of(last)), self.nest_of[last])
        return filled

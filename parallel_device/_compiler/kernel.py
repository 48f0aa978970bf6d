"""Kernels: nodes that are computed together, as frozen data with no arrays in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .._ir.affine import Region
from .._ir.caching import cached_property
from .._ir.index_expressions import Filled
from .._ir.metadata import ArrayMeta
from .._ir.program import Path, Program
from .._ir.types import Array, Component, DType, Function, Shape, Strides
from .._ops.callables import Cast
from .._ops.decompositions import DECOMPOSITIONS
from .._ops.formulas import Formula
from .._ops.record import op_of
from .._ops.reductions import Reduction

PROGRAM_ENDS = "the program ends"
"""The `Kernel.reason` of a program's last kernel."""

Tile = tuple[tuple[int, int], ...]
"""A start and a stop along each loop. A tile's elements are consecutive in loop order."""


class Access(NamedTuple):
    """The elements of a register's array that a kernel visits."""

    register: int
    meta: ArrayMeta
    """The metadata of the whole array."""
    path: Path
    """The views that `offset` and `strides` stand for."""
    dtype: DType
    offset: int
    strides: Strides
    """Bytes for a step of each of the kernel's loops."""


class Scalar(NamedTuple):
    """A register that holds one number."""

    register: int
    dtype: DType | type
    """The type of a Python number, which has no dtype until it meets one."""


class Expr(NamedTuple):
    """One elementwise op of a kernel."""

    function: Function
    args: tuple[int, ...]
    """`k` for the result of expression `k`, and `~k` for load `k`."""
    loop: tuple[DType, ...]
    """The dtype that NumPy converts each argument to, then the one that it computes."""
    dtype: DType

    @property
    def formula(self) -> Formula | None:
        """The op's formula for these dtypes. Without one, only NumPy's own loop gives NumPy's exact result."""
        op = op_of(self.function)
        if op.loop is None and len(set(self.loop[:-1])) > 1:
            return None
        return next((formula for kinds, formula in (op.formula or {}).items() if self.loop[-2].kind in kinds), None)


def ufunc_of(function: Function) -> np.ufunc | None:
    """The ufunc that computes an elementwise op, if there is one."""
    ufunc = op_of(function).into or function
    return ufunc if isinstance(ufunc, np.ufunc) else None


def is_primitive(dtype: DType) -> bool:
    """Whether C has a type that computes as NumPy does with this dtype."""
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fd")


Joining = Literal["rows", "any order", "pairwise"]
"""How the tiles' partial results make a whole one: stacked, reduced again, or added along NumPy's tree."""


class TiledReduction(NamedTuple):
    """A reduction of one expression that ends a kernel. NumPy reduces each tile."""

    call: Reduction
    expr: int
    register: int
    joining: Joining


class Write(NamedTuple):
    """A write that ends a kernel: the last output is the new state of the array in register `base`."""

    base: int
    is_last_read: bool
    covers: bool = False
    """The write sets every element, so a new buffer need not start as a copy."""
    updated: int | None = None
    """The load that reads just the elements that are written. Only the last expression can then raise a flag."""
    needs_original: bool = False
    """The base is read in some other way, or for a replay, so the new state needs a buffer of its own."""
    region: Region | None = None
    """The region written, if it is most of the array. A new buffer then needs a copy of only the rest."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """Fused elementwise ops of one shape, which may end in a write or a reduction. Tiles are independent."""

    nodes: tuple[int, ...]
    reason: str
    """Why the kernel took no more nodes, as profiles show it."""
    shape: Shape
    lengths: Shape
    """Its loops, outermost first: the axes of `shape` in memory order, merged wherever every access allows."""
    tiles: tuple[Tile, ...]
    loads: tuple[Access | Scalar, ...]
    exprs: tuple[Expr, ...]
    outputs: tuple[tuple[int, Access], ...]
    """The expressions that are stored in full, and where. The rest exist for a tile at most."""
    write: Write | None
    reduction: TiledReduction | None

    @cached_property
    def metas(self) -> tuple[tuple[int, ArrayMeta], ...]:
        """The metadata that the kernel was lowered for, by register."""
        metas = {load.register: load.meta for load in self.loads if isinstance(load, Access)}
        return tuple((metas | ({self.write.base: self.outputs[-1][1].meta} if self.write else {})).items())

    @cached_property
    def is_copy(self) -> bool:
        """Whether the kernel only copies one load."""
        expr = self.exprs[0]
        return len(self.exprs) == 1 and isinstance(expr.function, Cast) and self.dtype_of(expr.args[0]) == expr.dtype

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """The registers that the kernel reads."""
        bases = [self.write.base] if self.write else []
        return tuple(dict.fromkeys([load.register for load in self.loads] + bases))

    @cached_property
    def stores(self) -> tuple[int, ...]:
        """The registers that the kernel sets."""
        reduced = [self.reduction.register] if self.reduction else []
        return tuple([access.register for _, access in self.outputs] + reduced)

    def dtype_of(self, arg: int) -> DType | type:
        """The dtype of an expression's argument, before it is converted."""
        return self.exprs[arg].dtype if arg >= 0 else self.loads[~arg].dtype


def _filled(constant: Filled) -> Component:
    return np.full(constant.shape, constant.value) if constant.shape else constant.value


@dataclass(frozen=True, eq=False)
class RegionKernel(Kernel):
    """The kernel of one region of an index fusion. Its output arrays are already in their registers."""

    is_thin: bool
    """The rows differ from the largest region's, and are too little work to compile code for their length."""


@dataclass(frozen=True, eq=False)
class IndexFusion(Kernel):
    """Elementwise ops and index maps, computed region by region. `loads` and `outputs` only name whole arrays."""

    parts: tuple[RegionKernel, ...]
    sources: tuple[int | Filled, ...]
    """What each register of the parts holds: a register of the program, or a constant."""

    def launch(
        self,
        registers: list[Component],
        allocate: Callable[[ArrayMeta], Array],
        run: Callable[[RegionKernel, list[Component]], object],
    ) -> bool:
        """Run each part and set `stores`, or return False if one fails. The inputs stay intact, for a replay."""
        try:
            results = {access.register: allocate(access.meta) for _, access in self.outputs}
        except MemoryError:
            return False
        own = [results.get(each, registers[each]) if isinstance(each, int) else _filled(each) for each in self.sources]
        if not all(run(part, own) for part in self.parts):
            return False
        for register, result in results.items():
            registers[register] = result
        return True


Outcome = bool | Callable[[], None]
"""The result of a launch. False if nothing was set, and the nodes must be replayed one by one.

A function if a write in place raised flags that matter. Called in the last node's context, it raises or warns.
"""


@dataclass(frozen=True, eq=False)
class ReductionCluster:
    """Elementwise ops and reductions that may run as tiled groups. If they do, the next `spared` stages are skipped."""

    nodes: tuple[int, ...]
    program: Program
    """The program of just those nodes."""
    reads: tuple[int, ...]
    """The registers that are its inputs."""
    stores: dict[int, int]
    """For each register that the cluster sets: the matching register of `program`."""
    size: int
    """The number of elements in the largest kernel that the cluster replaces."""
    spared: int
    reason: str

    @cached_property
    def weight(self) -> int:
        """About how many passes over memory NumPy would take for the cluster."""
        return sum(4 if node.instruction.function in DECOMPOSITIONS else 1 for node in self.program.nodes)


Stage = int | Kernel | ReductionCluster
"""One step of a schedule. An int is the number of a node that runs by itself."""
Schedule = tuple[Stage, ...]
"""The stages of a program, in the order that they run."""


def nodes_of(stage: Stage) -> Sequence[int]:
    return (stage,) if isinstance(stage, int) else stage.nodes

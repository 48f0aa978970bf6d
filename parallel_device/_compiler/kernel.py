"""Kernels: lines that are computed together, as frozen data with no arrays in it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .._ops.call import Cast
from .._ops.record import op_of
from .._ops.terms import Term
from .._program.program import Instruction, Path, Program
from .._program.readings import Filled
from .._program.spec import Form
from .._program.types import Array, Component, DType, Function, Shape, Strides
from .borders import Box

PROGRAM_ENDS = "the program ends"
"""The reason of the last kernel."""

Tile = tuple[tuple[int, int], ...]
"""A start and a stop along each loop. Its elements follow each other in the order of the loops."""


class Access(NamedTuple):
    """The elements of a register's array that a kernel visits."""

    register: int
    form: Form
    """Of the whole array."""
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


class Node(NamedTuple):
    """One map."""

    function: Function
    args: tuple[int, ...]
    """`k` for the result of node `k`, and `~k` for load `k`."""
    loop: tuple[DType, ...]
    """The dtype that NumPy converts each argument to, then the one that it computes."""
    dtype: DType

    @property
    def term(self) -> Term | None:
        """Its formula for these dtypes. Without one, only NumPy's own loop has NumPy's bits."""
        op = op_of(self.function)
        if op.loop is None and len(set(self.loop[:-1])) > 1:
            return None
        return next((term for kinds, term in (op.formula or {}).items() if self.loop[-2].kind in kinds), None)


def ufunc_of(function: Function) -> np.ufunc | None:
    """The ufunc that does a map's work."""
    ufunc = op_of(function).into or function
    return ufunc if isinstance(ufunc, np.ufunc) else None


def is_primitive(dtype: DType) -> bool:
    """Whether C has a type that computes as NumPy does with this dtype."""
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fd")


Joining = Literal["rows", "any order", "pairwise"]
"""How the tiles' partial results make a whole one: stacked, reduced again, or added along NumPy's tree."""


class Reduction(NamedTuple):
    instruction: Instruction
    node: int
    register: int
    joining: Joining


class Write(NamedTuple):
    """A kernel's last output is a new state of the array in `base`."""

    base: int
    is_last_read: bool
    covers: bool = False
    """It sets every element, so a new buffer need not start as a copy."""
    updated: int | None = None
    """The load that reads just the elements that are written. Only the last node can then raise a flag."""
    needs_original: bool = False
    """The base is read in some other way, or for a replay, so the new state needs a buffer of its own."""
    box: Box | None = None
    """It sets most elements, so a new buffer needs a copy of only those outside this."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """Maps of one shape, which may end in a write or a reduction. Tiles are independent of each other."""

    lines: tuple[int, ...]
    reason: str
    """Why it ends where it does."""
    shape: Shape
    lengths: Shape
    """Its loops, outermost first: the axes of `shape` in memory order, merged wherever every access allows."""
    tiles: tuple[Tile, ...]
    loads: tuple[Access | Scalar, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[int, Access], ...]
    """The nodes that are stored in full, and where. The rest exist for a tile at most."""
    write: Write | None
    reduction: Reduction | None

    @functools.cached_property
    def forms(self) -> tuple[tuple[int, Form], ...]:
        """The arrays that it was lowered for, by register."""
        forms = {load.register: load.form for load in self.loads if isinstance(load, Access)}
        return tuple((forms | ({self.write.base: self.outputs[-1][1].form} if self.write else {})).items())

    @functools.cached_property
    def is_copy(self) -> bool:
        """Whether all it does is move one load's values."""
        node = self.nodes[0]
        return len(self.nodes) == 1 and isinstance(node.function, Cast) and self.dtype_of(node.args[0]) == node.dtype

    @functools.cached_property
    def reads(self) -> tuple[int, ...]:
        """The registers that it needs."""
        bases = [self.write.base] if self.write else []
        return tuple(dict.fromkeys([load.register for load in self.loads] + bases))

    @functools.cached_property
    def stores(self) -> tuple[int, ...]:
        """The registers that it sets."""
        reduced = [self.reduction.register] if self.reduction else []
        return tuple([access.register for _, access in self.outputs] + reduced)

    def dtype_of(self, arg: int) -> DType | type:
        """The dtype of a node's argument, before it is converted."""
        return self.nodes[arg].dtype if arg >= 0 else self.loads[~arg].dtype


def _filled(constant: Filled) -> Component:
    return np.full(constant.shape, constant.value) if constant.shape else constant.value


@dataclass(frozen=True, eq=False)
class Part(Kernel):
    """One box of a mosaic. The arrays that it stores into are in their registers already."""

    is_sliver: bool
    """Its rows are unlike those of the largest box, and it has too little work to earn code for their length."""


@dataclass(frozen=True, eq=False)
class Mosaic(Kernel):
    """Maps and index maps, computed box by box. Its own loads and outputs only name whole arrays."""

    parts: tuple[Part, ...]
    sources: tuple[int | Filled, ...]
    """What the parts find in their registers: one of the program's, or a constant."""

    def launch(
        self,
        registers: list[Component],
        allocate: Callable[[Form], Array],
        run: Callable[[Part, list[Component]], object],
    ) -> bool:
        """Set its `stores`, unless `run` is false for a part. Its inputs stay as they are, for a replay."""
        try:
            results = {access.register: allocate(access.form) for _, access in self.outputs}
        except MemoryError:
            return False
        own = [results.get(each, registers[each]) if isinstance(each, int) else _filled(each) for each in self.sources]
        if not all(run(part, own) for part in self.parts):
            return False
        for register, result in results.items():
            registers[register] = result
        return True


Outcome = bool | Callable[[], None]
"""Of a launch. False if nothing was set, and the lines must be replayed one by one.

A function if a write in place raised flags that matter. Called in the last line's context, it raises or warns.
"""


@dataclass(frozen=True, eq=False)
class Section:
    """Maps and reductions that may be made in bands. If they are, the next `spared` stages are skipped."""

    lines: tuple[int, ...]
    program: Program
    """Of those lines alone."""
    reads: tuple[int, ...]
    """The registers that are its inputs."""
    stores: dict[int, int]
    """The registers that it sets, each with the one of its own program."""
    size: int
    """The elements in the largest kernel that it spares."""
    spared: int
    reason: str

    @functools.cached_property
    def weight(self) -> int:
        """About how many passes NumPy takes for it."""
        return sum(4 if op_of(line.instruction.function).composite else 1 for line in self.program.lines)


Stage = int | Kernel | Section
"""A number is a line that runs by itself."""
Schedule = tuple[Stage, ...]
"""The stages of a program, in the order that they run."""


def lines_of(stage: Stage) -> Sequence[int]:
    return (stage,) if isinstance(stage, int) else stage.lines

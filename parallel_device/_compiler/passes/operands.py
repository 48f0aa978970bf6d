"""Abstract evaluation of a program: the metadata of each node's operands and results on one device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ir.metadata import ArrayMeta, meta_of
from ..._ir.program import Instruction, Node, Path, Program, follow
from ..._ir.template import fill
from ..._ir.types import DType
from ..._ops.abstract_eval import result_metas
from ..._ops.callables import Cast, received
from ..._ops.dummy_arrays import dummy_array
from ..._runtime.fallback import note_fallback


class OperandMeta(NamedTuple):
    """The metadata of an operand: of its register's `whole` array, and of the view that `path` gives."""

    register: int
    path: Path
    whole: ArrayMeta | type
    meta: ArrayMeta | type
    offset: int

    @property
    def dtype(self) -> DType | type:
        """The dtype, or the type of a Python number, which takes the dtype of the other operands."""
        if isinstance(self.meta, ArrayMeta):
            return self.meta.dtype
        return np.dtype(bool) if self.meta is bool else self.meta

    @property
    def is_scalar(self) -> bool:
        return not (isinstance(self.whole, ArrayMeta) and (self.whole.shape or self.path))


NodeMeta = tuple[list[OperandMeta], list[ArrayMeta]]
"""The metadata of a node's operands, and of its results."""


def arrays_of(known: NodeMeta | None) -> list[ArrayMeta]:
    """The metadata of a node's array operands and then of its results, or nothing if that is unknown."""
    operands, results = known or ([], [])
    return [seen.meta for seen in operands if isinstance(seen.meta, ArrayMeta)] + results


def can_go_ahead(node: Node, known: NodeMeta | None, smallest: int) -> bool:
    """Whether a node need not end a kernel that it takes nothing from: it is small, or moves data between devices."""
    is_small = known is not None and all(meta.size < smallest for meta in arrays_of(known))
    return (is_small and not node.instruction.targets) or node.instruction.function is received


def _operand_meta(register: int, path: Path, whole: ArrayMeta | type | None) -> OperandMeta | None:
    if whole is None or not path:
        return None if whole is None else OperandMeta(register, path, whole, whole, 0)
    if not isinstance(whole, ArrayMeta) or whole.strides is None:
        return None
    array = dummy_array(whole.shape, whole.dtype, whole.strides)
    view = follow(array, path, 0)
    if view.size and not np.may_share_memory(array, view):  # In this layout, NumPy copies.
        return None
    return OperandMeta(register, path, whole, meta_of(view), view.ctypes.data - array.ctypes.data)


def _after_write(base: ArrayMeta | type | None) -> ArrayMeta | None:
    """The metadata of a base after a write. A copy keeps its base's layout, unless that is a broadcast one."""
    if not isinstance(base, ArrayMeta) or base.strides is None:
        return None
    return ArrayMeta(base.shape, base.dtype, None if base.overlaps_itself else base.strides)


@functools.lru_cache(maxsize=1024)
def _results_of(instruction: Instruction, *metas: ArrayMeta | type) -> list[ArrayMeta] | None:
    """The metadata of an instruction's results. Cached, because a long formula repeats the same few calls."""
    examples = [meta if isinstance(meta, ArrayMeta) else meta(1) for meta in metas]
    if isinstance(instruction.function, Cast):  # Only the layout matters, and a complex dummy could warn.
        examples = [each._replace(dtype=np.dtype(float)) if each.dtype.kind == "c" else each for each in examples]
    return result_metas(instruction, examples)


def _infer(node: Node, metas: dict[int, ArrayMeta | type]) -> NodeMeta | None:
    operands = [seen for each, path in node.operands if (seen := _operand_meta(each, path, metas.get(each)))]
    if len(operands) < len(node.operands):
        return None
    if node.instruction.targets:
        return operands, []
    results = _results_of(node.instruction, *[seen.meta for seen in operands])
    return None if results is None or len(results) != len(node.results) else (operands, results)


def infer_nodes(program: Program, inputs: Sequence[ArrayMeta | type]) -> list[NodeMeta | None]:
    """For each node: the metadata of its operands, and of its results unless it writes. `None` if unknown."""
    metas = {~position: meta for position, meta in enumerate(inputs)}
    found = []
    for node in program.nodes:
        try:
            known = _infer(node, metas)
        except Exception as error:  # Run by itself, the node raises NumPy's error again.
            note_fallback(error)
            known = None
        found.append(known)
        results = [_after_write(metas.get(base)) for base in node.bases] or (known[1] if known else [])
        metas.update((register, meta) for register, meta in zip(node.results, results) if meta is not None)
    return found


def accepts_write(node: Node, operands: Sequence[OperandMeta]) -> bool:
    """Whether NumPy allows the shapes and dtypes of an elementwise op with ``out``."""
    metas, instruction = [seen.meta for seen in operands], node.instruction
    empty = [np.empty(0, meta.dtype) if isinstance(meta, ArrayMeta) else meta(1) for meta in metas]
    try:
        instruction.function(*fill(instruction.args, empty, 0), **fill(instruction.kwargs, empty, 0))
        shape = np.broadcast_shapes(*[meta.shape for meta in metas if isinstance(meta, ArrayMeta)])
    except (TypeError, ValueError):
        return False
    target = metas[instruction.targets[0]]
    return isinstance(target, ArrayMeta) and target.shape == shape

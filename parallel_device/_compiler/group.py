"""Finding a run of steps that can be computed together, a block at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._ops.call import Call, Cast, Kind
from .._ops.inference import infer
from .._program.program import Path
from .._program.spec import Form, form_of, spec_of
from .._program.template import Operand
from .._program.types import Shape
from .._runtime.step import Cell, Slot, Step
from .plan import Node, OperandType, Plan, can_fuse

SMALLEST = 2**14
"""Below this many elements a device, planning costs more than it saves."""

_MOST_NODES = 128
_PYTHON_SCALARS = {
    kind: OperandType(np.dtype(bool) if kind is bool else kind, True) for kind in (bool, int, float, complex)
}
_operand_type = functools.lru_cache(maxsize=256)(OperandType)


@functools.lru_cache(maxsize=1024)
def _node(function: Any, args: tuple[int, ...], dtype: np.dtype[Any]) -> Node | None:
    return Node(function, args, dtype) if can_fuse(function, dtype) else None


def is_elementwise(step: Step) -> bool:
    return type(step.kernel) is Call and step.kernel.kind is Kind.ELEMENTWISE


class Group:
    """Elementwise steps of one shape, which may end in a write or in a reduction."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self.shape: Shape = ()
        self.steps: list[Step] = []
        """The step of each node."""
        self.nodes: list[Node] = []
        self.forms: list[Form] = []
        self.operands: list[Any] = []
        self.target: Any = None
        """If the last node is a write: the array that it writes."""
        self.reduction: Step | None = None
        self._operand_types: list[OperandType] = []
        self._results: dict[Cell, int] = {}
        self._fetched: dict[tuple[Cell, int], int] = {}
        self._sources: list[tuple[int, Cell, Path, Any]] = []
        """For each operand that was fetched: its position, where from, and its shape, strides and dtype."""

    def _with(self, slot: Slot, operands: list[Any]) -> "Group":
        twin = object.__new__(Group)
        twin.__dict__.update(self.__dict__, _slot=slot, operands=operands)
        return twin

    def pattern(self) -> "Group":
        """The finished group without its arrays, for other slots to `follow`. It must not write."""
        operands = self.operands.copy()
        for position, *_ in self._sources:
            operands[position] = None
        return self._with(self._slot, operands)

    def follow(self, slot: Slot) -> "Group | None":
        """The same group on another slot, if its arrays are laid out alike."""
        operands = self.operands.copy()
        for position, cell, path, layout in self._sources:
            if cell.is_doomed():
                return None
            array = operands[position] = slot.fetch(cell, path)
            if (array.shape, array.strides, array.dtype) != layout:
                return None
        return self._with(slot, operands)

    def depends_on(self, step: Step) -> bool:
        """Whether `step` reads a result of the group."""
        return any(cell in self._results for cell, _ in step.inputs)

    def _add_operand(self, operand: Any) -> int:
        self.operands.append(operand)
        self._operand_types.append(
            _PYTHON_SCALARS.get(type(operand)) or _operand_type(operand.dtype, not operand.shape)
        )
        return -len(self.operands)

    def _register(self, cell: Cell, path: Path) -> int:
        register = self._results.get(cell)
        if register is None:
            register = self._fetched.get((cell, id(path)))
        if register is None:
            array = self._slot.fetch(cell, path)
            register = self._fetched[cell, id(path)] = self._add_operand(array)
            self._sources.append((~register, cell, path, (array.shape, getattr(array, "strides", None), array.dtype)))
        return register

    def _form(self, register: int) -> Form:
        return self.forms[register] if register >= 0 else form_of(self.operands[~register])

    def add(self, step: Step, claim: Callable[[Step], None]) -> bool:
        """Take in an elementwise step, if it fits. `claim` gives a write its buffer."""
        known = len(self.operands)
        try:
            node = self._node_for(step, claim)
        except Exception:  # Run by itself, the step will raise this again.
            node = None
        if node is None:
            del self.operands[known:], self._operand_types[known:]
            self._fetched = {key: register for key, register in self._fetched.items() if ~register < known}
            del self._sources[len(self._fetched) :]
            return False
        self._results[step.outputs[0]] = len(self.nodes)
        self.steps.append(step)
        self.nodes.append(node)
        return True

    def _node_for(self, step: Step, claim: Callable[[Step], None]) -> Node | None:
        call, slot = step.kernel, self._slot
        assert isinstance(call, Call)
        if len(self.nodes) == _MOST_NODES or (step.claims and not self._can_write(step)):
            return None
        args = []
        for arg in call.args:
            if type(arg) is not Operand:
                args.append(self._add_operand(arg))
                continue
            cell, path = step.inputs[arg.position]
            if (register := self._results.get(cell)) is None:
                register = self._register(cell, path)
            elif path:
                return None
            args.append(register)

        spec = step.specs[0] if step.specs else None
        if step.claims:
            claim(step)
            target = slot.fetch(step.outputs[0], step.inputs[step.targets[0]][1])
            if not np.may_share_memory(target, step.outputs[0].parts[slot.index]):
                return None
            form = form_of(target)
        elif spec is not None and spec.laid_out:
            form = spec.forms[slot.index]
        else:
            inputs = [spec_of([self._form(self._register(cell, path))]) for cell, path in step.inputs]
            if (inferred := infer(call, inputs, 1)) is None:
                return None
            form = inferred[0].forms[0]

        if form.shape != self.shape if self.nodes else math.prod(form.shape) < SMALLEST:
            return None
        if form.strides is None or (node := _node(call.function, tuple(args), form.dtype)) is None:
            return None
        if type(call.function) is Cast and form.dtype.kind != "c" and self._is_complex(args[0]):
            return None  # That cast warns.
        if call.function is np.power and args[1] < 0 and np.shape(self.operands[~args[1]]) not in ((), form.shape):
            return None  # NumPy has shortcuts for an exponent that is constant along its inner loop.
        self.shape = form.shape
        self.forms.append(form)
        if step.claims:
            self.target = target
        return node

    def _is_complex(self, register: int) -> bool:
        kind = self.nodes[register].dtype if register >= 0 else self._operand_types[~register].kind
        return np.dtype(kind).kind == "c"

    def _can_write(self, step: Step) -> bool:
        """A write can join only if it leaves the operands intact, since the group may have to be replayed."""
        cell = step.claims[0]
        return (
            self._slot.device._holds_numpy
            and self.depends_on(step)
            and cell not in self._results
            and sum(each is cell for each, _ in step.inputs) == 1
            and not any(each is cell for each, _ in self._fetched)
        )

    def reduced_by(self, step: Step) -> int | None:
        """The node that `step` is a reduction of, if any."""
        if type(step.kernel) is not Call or step.kernel.kind is not Kind.REDUCTION:
            return None
        cell, path = step.inputs[0]
        return None if path else self._results.get(cell)

    def plan(self) -> Plan:
        """The plan, keeping only the results that something can still read."""
        last = (self.reduction or self.steps[-1]).id
        kept = [
            position for position, step in enumerate(self.steps) if step.claims or step.outputs[0].is_needed_after(last)
        ]
        reduced = None if self.reduction is None else self.reduced_by(self.reduction)
        return Plan(tuple(self.nodes), tuple(self._operand_types), tuple(kept), reduced)

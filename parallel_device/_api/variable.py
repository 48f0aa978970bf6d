"""Variables: tensors that tapes watch, and that fall back to their last good value.

A variable's history is guarded by the dispatch lock. Updates are made under the device's assignment
lock, so that two threads that add to one variable both count.
"""

import functools
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from .._dispatch import recording, tracing
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.value import Lineage, Request, Value
from .._ops.record import Op, define
from .._program.program import Instruction, instruction_of
from .._program.spec import Spec, dense_form, spec_of
from .._program.template import Operand, per_device
from .._program.trees import flatten
from .._program.types import Component, DType, Function, Shape
from .._runtime.waiting import atomically, locked
from .._status import NotReplicatedError
from .._tensor import weak
from .._tensor.apply import SMALL
from .._tensor.handle import DeviceCore, Handle
from .._tensor.operands import as_array, host_array
from .._tensor.reference import Reference
from .._tensor.tensor import ParallelTensor


class History(Reference):
    """A reference that keeps the last value that succeeded on every device."""

    def __init__(self, dispatcher: Dispatcher, value: Value) -> None:
        value.lineage = self.lineage = Lineage(is_variable=True)
        value.cell.holds += 1
        super().__init__(value)
        self._good = self._latest = value
        self._dispatcher = dispatcher
        self._unfinished: deque[Value] = deque()
        self._failed: Value | None = None
        self._reports_seen = dispatcher.ledger.reports

    def get(self) -> Value:
        if tracing.open_traces and tracing.current() is not None:
            return self._as_traced()
        value = self.value
        return value if value is self._good else self._dispatcher.locked(self.review)

    def review(self, failure: object = None) -> Value:
        dispatcher, unfinished = self._dispatcher, self._unfinished
        if (value := self.value) is not self._latest:
            value.cell.holds += 1
            atomically(partial(unfinished.append, value), partial(setattr, self, "_latest", value))
        while unfinished and (oldest := unfinished[0]).is_ready():
            self._good, self._failed = (oldest, None) if oldest.cell.failure is None else (self._good, oldest)
            unfinished.popleft()
        if self._failed is not None and self._failed.cell.failure and self._failed.cell.failure.reported:
            self._failed, self._reports_seen = None, -1
        if unfinished and self._reports_seen != dispatcher.ledger.reports:
            dispatcher.abort_doomed()  # Updates that were built on a reported failure are dropped now.
            unfinished = self._unfinished = deque(each for each in unfinished if not each.cell.is_doomed())
        self._reports_seen = dispatcher.ledger.reports
        value = unfinished[-1] if unfinished else self._failed or self._good
        atomically(partial(setattr, self, "value", value), partial(setattr, self, "_latest", value))
        return value


def _conform(arrays: list[Component], shapes: Sequence[Shape], dtypes: Sequence[DType]) -> list[Component]:
    """What an update computes: each array in its variable's shape and dtype."""
    results = []
    for array, shape, dtype in zip(arrays, shapes, dtypes):
        _check_fit(array.dtype, [tuple(array.shape)], dtype, [shape])
        if isinstance(array, np.ndarray | np.generic) and array.shape == shape:
            results.append(np.asarray(array, dtype, "C"))
        else:
            results.append((array if array.shape == shape else np.broadcast_to(array, shape)).astype(dtype, order="C"))
    return results


define(Op(can_fail=False), _conform)


def _check_fit(dtype: DType, shapes: Sequence[Shape], wanted_dtype: DType, wanted_shapes: Sequence[Shape]) -> None:
    if dtype != wanted_dtype and not np.can_cast(dtype, wanted_dtype, "same_kind"):
        raise TypeError(f"A variable keeps its dtype, {wanted_dtype}: got {dtype}. Convert the value with astype().")
    for shape, wanted in zip(shapes, wanted_shapes):
        if len(shape) > len(wanted) or any(have not in (1, want) for have, want in zip(shape[::-1], wanted[::-1])):
            raise ValueError(f"A variable keeps its shape, {wanted}: got a value of shape {shape}.")


@functools.lru_cache(maxsize=256)
def _update(*specs: Spec) -> tuple[Instruction, list[Spec]]:
    """The instruction that updates variables with these specs, and the specs of its results."""
    shapes, dtypes = [per_device(spec.shapes) for spec in specs], [spec.dtype for spec in specs]
    instruction = instruction_of(_conform, (list(map(Operand, range(len(specs)))), shapes, dtypes), {}, len(specs))
    dense = [
        [dense_form(shape, spec.dtype, scalar=False) for shape in spec.shapes] if spec.regular else spec.forms
        for spec in specs
    ]
    return instruction, list(map(spec_of, dense))


def _conformed(
    device: DeviceCore, tensors: Sequence[Handle], models: Sequence[Value], on_retire: Any = ()
) -> list[Value]:
    """New values like `models`, from one step: it fails or succeeds as a whole."""
    specs, inputs, size = [], [], 0
    for tensor, model in zip(tensors, models):
        assert model.spec is not None
        inputs.append(value := tensor._value_on(device))
        if model.replicated and not value.replicated:
            raise NotReplicatedError(
                "This variable is replicated, so it must stay one value, but it was given one per device. "
                "Combine them with all_reduce(), or make the variable from dev.pack()."
            )
        if value.spec is not None and value.spec is not model.spec:
            _check_fit(value.spec.dtype, value.spec.shapes, model.spec.dtype, model.spec.shapes)
        specs.append(model.spec)
        size += model.spec.total
    instruction, specs = _update(*specs)
    specs = list(map(device._dispatcher.backend.trusted, specs))
    op = Request("assign", instruction, inputs, specs, [model.replicated for model in models], size <= SMALL)
    op.on_retire, op.fusible = on_retire, True
    with recording.paused():
        return device._dispatcher.dispatch(op)


class Variable(ParallelTensor):
    """A tensor that tapes watch by themselves. It starts as a copy of `tensor`.

    If an update fails, so do the ops that use the variable, until the error is reported. It then holds the
    last value that succeeded on every device.
    """

    __slots__ = ()
    _ref: History

    def __init__(self, tensor: ParallelTensor) -> None:
        if not isinstance(tensor, Handle):
            raise TypeError(
                f"Variable takes a tensor: got {type(tensor).__name__}. Use Variable(dev.replicate(array))."
            )
        self._device = tensor._device
        tensor._spec()
        self._ref = History(self._device._dispatcher, _conformed(self._device, [tensor], [tensor._ref.get()])[0])

    def _become(self, function: Function, *args: object, **kwargs: object) -> None:
        raise AttributeError("A variable keeps its shape and dtype. Make a new one from reshape() or astype().")

    def __copy__(self) -> "Variable":
        return Variable(self)

    def assign(self, value: object) -> Self:
        """Replace the value, keeping the shape, dtype and replication. Not recorded, and does not wait."""
        assign(self, value)
        return self

    def _update(self, ufunc: np.ufunc, delta: object) -> Self:
        with recording.paused():
            return locked(self.device._assigning, lambda: self.assign(ufunc(self, delta)))

    def assign_add(self, delta: object) -> Self:
        """``assign(self + delta)``."""
        return self._update(np.add, delta)

    def assign_sub(self, delta: object) -> Self:
        """``assign(self - delta)``."""
        return self._update(np.subtract, delta)


def _as_tensor(variable: Variable, value: Any) -> Any:
    if weak.is_weak(value):
        return weak.cast(value, np.result_type(variable.dtype, weak.sample(value)))
    if isinstance(value := as_array(value), Handle):
        return value
    if type(value) in (int, float, complex):  # As in arithmetic, a Python number takes the variable's precision.
        value = np.array(value, np.result_type(variable.dtype, value))
    return variable._device.replicate(host_array(value))


def assign(variables: Any, values: Any) -> None:
    """Update a tree of variables from a matching tree of values: all of them, or none. Does not wait."""
    leaves, structure = flatten(variables)
    for leaf in leaves:
        if not isinstance(leaf, Variable):
            raise TypeError(f"assign updates Variables: got {type(leaf).__name__}. For a tensor, write x[...] = value.")
    tensors = [_as_tensor(leaf, value) for leaf, value in zip(leaves, structure.flatten_up_to(values))]
    if not leaves:
        return
    device, refs = leaves[0]._device, [leaf._ref for leaf in leaves]

    def update() -> None:
        models = [leaf._value_on(device) for leaf in leaves]
        if (trace := tracing.current()) is not None:
            for ref, value in zip(refs, _conformed(device, tensors, models)):
                trace.rebind(ref, value)
            return
        changes = []
        for ref, value in zip(refs, _conformed(device, tensors, models, tuple(ref.review for ref in refs))):
            value.lineage = ref.lineage
            changes.append(partial(setattr, ref, "value", value))
        device._dispatcher.locked(atomically, *changes)

    locked(device._assigning, update)

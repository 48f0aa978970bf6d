"""Variables: tensors that tapes watch, and that fall back to their last good value.

A variable's history is guarded by the dispatch lock. Updates are made under the device's assignment
lock, so that two threads that add to one variable both count.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._dispatch import tape_hook, trace_hook
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.value import Lineage, Request, Value
from .._ir.metadata import TensorSpec, dense_meta, spec_of
from .._ir.program import Instruction, instruction_of
from .._ir.template import Operand, per_device
from .._ir.types import Component, DType, Function, Shape
from .._ops.record import Op, define
from .._runtime.imports import import_on_use
from .._runtime.waiting import atomically, locked
from .._status import NotReplicatedError
from .._tensor import weak_types
from .._tensor.handle import DeviceCore, Handle
from .._tensor.operands import as_array, host_array
from .._tensor.reference import Reference
from .._tensor.tensor import ParallelTensor
from .._thresholds import thresholds

if TYPE_CHECKING:
    from .._ir.trees import flatten
else:
    import_on_use(globals(), ".._ir.trees", "flatten")


class History(Reference):
    """A variable's reference to its value, which also keeps the last value that succeeded on every device."""

    def __init__(self, dispatcher: Dispatcher, value: Value) -> None:
        value.lineage = self.lineage = Lineage(is_variable=True)
        value.storage.holds += 1
        super().__init__(value)
        self._good = self._latest = value
        self._dispatcher = dispatcher
        self._unfinished: deque[Value] = deque()
        self._failed: Value | None = None
        self._reports_seen = dispatcher.error_log.reports

    def get(self) -> Value:
        if trace_hook.open_traces and (trace := trace_hook.current()) is not None:
            return trace.value_of(self)
        value = self.value
        return value if value is self._good else self._dispatcher.locked(self.review)

    def review(self, failure: object = None) -> Value:
        """Account for finished updates and reported errors, and return the current value. Needs the dispatch lock."""
        dispatcher, unfinished = self._dispatcher, self._unfinished
        if (value := self.value) is not self._latest:
            value.storage.holds += 1
            atomically(partial(unfinished.append, value), partial(setattr, self, "_latest", value))
        while unfinished and (oldest := unfinished[0]).is_ready():
            self._good, self._failed = (oldest, None) if oldest.storage.failure is None else (self._good, oldest)
            unfinished.popleft()
        if self._failed is not None and self._failed.storage.failure and self._failed.storage.failure.reported:
            self._failed, self._reports_seen = None, -1
        if unfinished and self._reports_seen != dispatcher.error_log.reports:
            dispatcher.abort_doomed()  # Updates that were built on a reported failure are dropped now.
            unfinished = self._unfinished = deque(each for each in unfinished if not each.storage.is_doomed())
        self._reports_seen = dispatcher.error_log.reports
        value = unfinished[-1] if unfinished else self._failed or self._good
        atomically(partial(setattr, self, "value", value), partial(setattr, self, "_latest", value))
        return value


def _conform(arrays: list[Component], shapes: Sequence[Shape], dtypes: Sequence[DType]) -> list[Component]:
    """The kernel of an update: each array, converted to its variable's shape and dtype."""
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


@lru_cache(maxsize=256)
def _update(*specs: TensorSpec) -> tuple[Instruction, list[TensorSpec]]:
    """The instruction that updates variables with these specs, and the specs of its results."""
    shapes, dtypes = [per_device(spec.shapes) for spec in specs], [spec.dtype for spec in specs]
    instruction = instruction_of(_conform, (list(map(Operand, range(len(specs)))), shapes, dtypes), {}, len(specs))
    dense = [
        [dense_meta(shape, spec.dtype, scalar=False) for shape in spec.shapes] if spec.regular else spec.metas
        for spec in specs
    ]
    return instruction, list(map(spec_of, dense))


def _dispatch_update(
    device: DeviceCore, tensors: Sequence[Handle], models: Sequence[Value], on_retire: Any = ()
) -> list[Value]:
    """Dispatch one op, which fails or succeeds as a whole, and return `tensors` as values shaped like `models`."""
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
    op = Request(
        "assign", instruction, inputs, specs, [model.replicated for model in models], size <= thresholds.inline_step
    )
    op.on_retire, op.fusible = on_retire, True
    with tape_hook.paused():
        return device._dispatcher.dispatch(op)


class Variable(ParallelTensor):
    """A tensor that tapes watch by themselves. It starts as a copy of `tensor`, and waits only if its shape is unknown.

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
        self._ref = History(self._device._dispatcher, _dispatch_update(self._device, [tensor], [tensor._ref.get()])[0])

    def _become(self, function: Function, *args: object, **kwargs: object) -> None:
        raise AttributeError("A variable keeps its shape and dtype. Make a new one from reshape() or astype().")

    def __copy__(self) -> "Variable":
        return Variable(self)

    def assign(self, value: object) -> Self:
        """Replace the value, keeping shape, dtype and replication, and return `self`. Not recorded; does not wait."""
        assign(self, value)
        return self

    def _update(self, ufunc: np.ufunc, delta: object) -> Self:
        with tape_hook.paused():
            return locked(self.device._assigning, lambda: self.assign(ufunc(self, delta)))

    def assign_add(self, delta: object) -> Self:
        """``assign(self + delta)``, atomically. Does not wait."""
        return self._update(np.add, delta)

    def assign_sub(self, delta: object) -> Self:
        """``assign(self - delta)``, atomically. Does not wait."""
        return self._update(np.subtract, delta)


def _as_tensor(variable: Variable, value: Any) -> Any:
    if weak_types.is_weak(value):
        return weak_types.cast(value, np.result_type(variable.dtype, weak_types.sample(value)))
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
        if (trace := trace_hook.current()) is not None:
            for ref, value in zip(refs, _dispatch_update(device, tensors, models)):
                trace.rebind(ref, value)
            return
        changes = []
        for ref, value in zip(refs, _dispatch_update(device, tensors, models, tuple(ref.review for ref in refs))):
            value.lineage = ref.lineage
            changes.append(partial(setattr, ref, "value", value))
        device._dispatcher.locked(atomically, *changes)

    locked(device._assigning, update)

"""Dispatching a NumPy call on each component: the path that every built-in op takes."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import optree

from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import known_spec
from .._dispatch.value import Request, Value
from .._ops import catalog
from .._ops.call import Call, Kind, identity, name_of
from .._ops.inference import infer, scalar_key, structure_of
from .._program.spec import Spec, without_layout
from .._program.template import Operand, substitute
from .._runtime.waiting import locked
from .handle import Handle
from .operands import Capture, as_array, replicated_snapshot
from .pending import start

if TYPE_CHECKING:
    from .._api.device import ParallelDevice
    from .tensor import ParallelTensor

SMALL = 2**16
"""Up to this many elements on all devices together, a call that visits each once is quicker than a hand-over."""
TINY = 2**13
"""The same for any other built-in call."""

_NUMBERS = frozenset(
    {int, float, bool, complex, *(np.dtype(code).type for code in np.typecodes["AllFloat"] + "?bhilqBHILQ")}
)
_OPERANDS = [Operand(position) for position in range(64)]


def known_specs(dispatcher: Dispatcher, values: Sequence[Value]) -> list[Spec] | None:
    specs = []
    for value in values:
        if (spec := known_spec(dispatcher, value)) is None:
            return None
        specs.append(spec)
    return specs


def trusted(dispatcher: Dispatcher, specs: Sequence[Spec]) -> Sequence[Spec]:
    """Inferred specs, less what holds only for NumPy's own arrays."""
    return specs if dispatcher.holds_numpy else [without_layout(spec) for spec in specs]


def _infer(dispatcher: Dispatcher, call: Call, specs: list[Spec] | None) -> Sequence[Spec] | None:
    results = None if specs is None else infer(call, specs, dispatcher.count)
    return None if results is None else trusted(dispatcher, results)


def elementwise(device: "ParallelDevice", function: Any, args: Sequence[Any]) -> "ParallelTensor":
    """A call whose arguments are all arrays or scalars. This is the hot path of small ops."""
    operands, key = [], [function]
    for arg in args:
        if isinstance(arg, Handle):
            value = arg._ref.get() if arg._device is device else arg._value_on(device)
        elif type(arg) in _NUMBERS:
            operands.append(arg)
            key.append(scalar_key(arg))
            continue
        elif isinstance(arg := as_array(arg), Handle):
            value = arg._value_on(device)
        else:
            value = replicated_snapshot(device._dispatcher, arg)
        operands.append(value)
        key.append(value.spec)

    dispatcher = device._dispatcher
    spec = device._memo.get(tuple(key))
    is_small = spec is not None and spec.total <= SMALL
    if spec is not None and is_small and dispatcher.is_local:
        # This is `locked`, without the cost of calling it.
        with dispatcher.lock: result = dispatcher.apply_now(function, operands, spec)  # noqa: E701 # fmt: skip
        if result is not None:
            return device._wrap(result)

    inputs: list[Value] = []
    template = []
    for operand in operands:
        if type(operand) is Value:
            template.append(_OPERANDS[len(inputs)])
            inputs.append(operand)
        else:
            template.append(operand)
    call = Call(function, tuple(template), {}, Kind.ELEMENTWISE)
    if spec is None:
        specs = known_specs(dispatcher, inputs)
        (spec,) = _infer(dispatcher, call, specs) or (None,)
        is_small = spec is not None and spec.total <= SMALL
        if spec is not None and None not in key and all(each.laid_out for each in key if type(each) is Spec):
            device._remember(tuple(key), spec)
    op = Request(function.__name__, call, inputs, (spec,), None, is_small, True)
    return device._wrap(dispatcher.dispatch(op)[0])


def materialize(device: "ParallelDevice", name: str, value: Value, spec: Spec | None) -> Value:
    """A value of its own for what `value` gives: a step that takes its views, and copies nothing."""
    dispatcher = device._dispatcher
    is_small = spec is not None and spec.regular and spec.total <= SMALL
    if is_small and spec is not None and dispatcher.is_local and spec.dtype.kind != "V":
        result = locked(dispatcher.lock, dispatcher.apply_now, identity, (value,), spec)
        if result is not None:
            return result
    return dispatcher.dispatch(Request(name, Call(identity, (_OPERANDS[0],), {}), [value], (spec,), small=is_small))[0]


@functools.cache
def _tuple_of(length: int) -> optree.PyTreeSpec:
    return optree.tree_structure((0,) * length)  # type: ignore[arg-type]


def apply(
    device: "ParallelDevice",
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    *,
    kind: Kind = Kind.OTHER,
    name: str | None = None,
    spec: Spec | None = None,
) -> Any:
    """``function(*args, **kwargs)`` on each device. Waits only if the structure of its result cannot be told."""
    capture = Capture(device)
    dispatcher = capture.dispatcher
    call = Call(function, substitute(tuple(args), capture), substitute(kwargs, capture) if kwargs else {}, kind)
    specs = known_specs(dispatcher, capture.values)
    results = _infer(dispatcher, call, specs) if spec is None else trusted(dispatcher, [spec])
    call.guarded = results is None

    structure = None
    owner = getattr(function, "__self__", function)
    if isinstance(owner, np.ufunc) and owner.nout > 1:
        structure = _tuple_of(owner.nout)
    elif function in catalog.SEVERAL_RESULTS:
        structure = None if specs is None else structure_of(call, specs)
        if structure is None:
            return start(device, function, args, kwargs or {}, is_builtin=True).join()
    if structure is not None:
        call.outputs = structure.num_leaves

    limit = TINY if kind is Kind.OTHER and spec is None else SMALL
    is_small = results is not None and specs is not None and all(each.total <= limit for each in (*specs, *results))
    count = 1 if call.outputs is None else call.outputs
    replicated = [False] * count if capture.varies else None
    op = Request(name or name_of(function), call, capture.values, results or [None] * count, replicated, is_small)
    op.fusible = kind is not Kind.OTHER
    tensors = [device._wrap(value) for value in dispatcher.dispatch(op)]
    return tensors[0] if structure is None else structure.unflatten(tensors)

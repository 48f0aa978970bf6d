"""``while_loop``: a condition and a body, recorded once and repeated on the devices."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import optree

from .._dispatch import tape_hook
from .._dispatch.trace_hook import current as current_trace
from .._dispatch.value import Value
from .._ir.layout import dense_strides, order_of
from .._ir.metadata import TensorSpec, meta_of
from .._ir.program import Instruction
from .._ir.trees import PARTS, flatten
from .._ir.types import Component
from .._ops.record import Op, define
from .._runtime.call_sites import call_site
from .._runtime.slot import current
from .._sharding.placement import split_like
from .._status import NotReplicatedError, TracingError
from .._tensor.apply import apply
from .._tensor.handle import DeviceCore, Handle
from .._tensor.plain_tensors import like_inputs
from .._tensor.writes import assign
from .capture.calls import tracer_like
from .capture.trace import Trace, TracedOp, likeliest_device, on_one_device
from .optimize.finishing import as_result, dispatch, finish
from .replay.codegen import EXIT
from .replay.routines import LoopReplay

State = TypeVar("State")


def _changed(name: str, what: str, before: object, after: object) -> TypeError:
    return TypeError(
        f"The body of a while_loop must keep the {what} of {name}: it was given {before}, and returned {after}. "
        "Start with a state like the one that it returns."
    )


def _with_layout_of(new: Component, old: Component, name: str) -> Component:
    """`new` in the layout of `old`, for which the body was recorded."""
    after, before = meta_of(new), meta_of(old)
    if after[:2] != before[:2]:
        raise _changed(name, "shape and dtype", before[:2], after[:2])
    if after == before or before.scalar:
        return new[()] if before.scalar else new
    copy = np.empty_like(old)
    copy[...] = new
    return copy


define(Op(can_fail=False), _with_layout_of)


def _tensor(device: DeviceCore, leaf: Any) -> Any:
    if isinstance(leaf, Handle):
        leaf._value_on(device)
        return device._wrap(leaf._ref.get()) if leaf._is_weak else leaf
    tensor = device.replicate(leaf)
    return tensor[()] if np.isscalar(leaf) else tensor


def _predicate(device: DeviceCore, answer: object) -> Handle:
    tensor: Handle = _tensor(device, answer)
    if not (value := tensor._ref.get()).replicated:
        raise NotReplicatedError(
            "The condition of a while_loop must give one value, so that every device stops at once: got one per "
            "device. Combine them, as with all_reduce(x, 'any')."
        )
    if value.spec is not None and value.spec.size != 1:
        raise TypeError(
            f"The condition of a while_loop must give a scalar: got shape {value.spec.shapes[0]}. Use any()."
        )
    return tensor


def _next_state(device: DeviceCore, returned: Any, structure: optree.PyTreeSpec, before: Sequence[Value]) -> list[Any]:
    """The leaves that a body returned, as tensors, checked against the state as far as their specs are known."""
    leaves, found = flatten(returned, namespace=PARTS)
    if found != structure:
        raise _changed("the state", "structure", structure, found)
    tensors = [_tensor(device, leaf) for leaf in leaves]
    for name, tensor, old in zip(_names(structure), tensors, before):
        new = tensor._ref.get()
        if new.replicated != old.replicated:
            kinds = ["a replicated tensor" if each.replicated else "one value per device" for each in (old, new)]
            raise _changed(name, "replication", *kinds)
        if new.spec and old.spec and new.spec.dtype != old.spec.dtype:
            raise _changed(name, "dtype", old.spec.dtype, new.spec.dtype)
        if new.spec and old.spec and new.spec.shapes != old.spec.shapes:
            raise _changed(name, "shapes", old.spec.shapes, new.spec.shapes)
    return tensors


def _names(structure: optree.PyTreeSpec) -> list[str]:
    return ["state" + "".join(f"[{key!r}]" for key in path) for path in structure.paths()]


def _followed(written: Sequence[int], moves: Sequence[int | None]) -> list[int]:
    """The positions of the leaves whose initial tensors may be written, as the body moves them between positions."""
    found = set(written)
    while more := {moves[place] for place in found} - found - {None}:
        found |= {place for place in more if place is not None}
    return sorted(found)


def _in_python(condition: Callable[[Any], object], body: Callable[[Any], Any], state: State, most: int | None) -> State:
    iterations = 0
    while iterations != most and condition(state):
        state, iterations = body(state), iterations + 1
    return state


def _on_devices(
    condition: Callable[[Any], object],
    body: Callable[[Any], Any],
    state: Any,
    most: int | None,
    device: DeviceCore,
    copied: Collection[int] = (),
) -> Any:
    """Record and dispatch a loop, and return its final state. The leaves at `copied` start as dense copies."""
    leaves, structure = flatten(state, namespace=PARTS)
    tensors = [_tensor(device, leaf) for leaf in leaves]
    if tape_hook.interested([tensor._ref.get() for tensor in tensors]):
        return _in_python(condition, body, structure.unflatten(tensors), most)
    for tensor in tensors:
        tensor._ref.resolve_views(device._dispatcher)
        if (outer := current_trace()) is not None:
            outer.infer_spec(tensor._ref.get().ancestry()[0])
    starts = [each.copy("K") if place in copied else each for place, each in enumerate(tensors)]
    trace = Trace(device._dispatcher)
    given = [tracer_like(trace, start, device._tensor_type) for start in starts]
    firsts = [each._ref.value for each in given]
    try:
        with trace.opened():
            predicate = _predicate(device, condition(structure.unflatten(given)))._ref.get()
            exit_at, at_exit, latest = len(trace.entries), [each._ref.value for each in given], trace.latest.copy()
            after = body(structure.unflatten(given))
            returned = _next_state(device, split_like(after, state) if device._splits else after, structure, firsts)
            nexts = []
            for name, tensor, old in zip(_names(structure), returned, firsts):
                if (spec := tensor._ref.get().spec) is not old.spec or not (spec and spec.laid_out):
                    tensor = apply(
                        device, _with_layout_of, (tensor, device._wrap(old), name), name="while_loop", spec=old.spec
                    )
                nexts.append(as_result(device, tensor._ref.get()))
    except TracingError:
        if not tape_hook.interested([ref.get() for ref in trace.first]):
            raise
    if tape_hook.interested([ref.get() for ref in trace.first]):
        return _in_python(condition, body, structure.unflatten(tensors), most)

    refs = [each._ref for each in given]
    moves = [refs.index(each._ref) if each._ref in refs else None for each in returned]
    # A view with gaps keeps its layout, which decides the order of sums, unless other arrays come to take its place.
    if not copied and (gapped := [at for at, old in enumerate(firsts) if moves[at] != at and _has_gaps(old.spec)]):
        return _on_devices(condition, body, structure.unflatten(tensors), most, device, gapped)
    changed = [ref for ref, first in trace.first.items() if trace.latest[ref] is not first]
    fixed = [ref for ref in trace.first if ref not in changed]
    written = [place for place, each in enumerate(given) if each._ref.value is not firsts[place]]
    _check_writes(trace, tensors, written, changed)
    at_exit += [latest.get(ref, trace.first[ref]) for ref in changed]
    trace.entries.insert(exit_at, TracedOp(EXIT, [predicate, *at_exit], (), [], "while_loop", call_site(), (), True, 0))
    # A tensor that comes back in its own place just takes the last value.
    staying = [place for place in written if moves[place] == place]
    leaving = [place for place in written if place not in staying]
    followed = _followed(leaving, moves)
    carried = [*firsts, *[trace.first[ref] for ref in changed]]
    results = [*nexts, *[trace.latest[ref] for ref in changed], *[refs[place].value for place in leaving]]
    finished = finish(trace, [*carried, *[trace.first[ref] for ref in fixed]], results)
    moves += [None] * len(changed)
    loop = LoopReplay(finished.recording, True, False, True, most, tuple(leaving), tuple(moves), tuple(followed))
    outputs = [(value.spec, value.replicated) for value in (*carried, *[firsts[place] for place in followed])]
    sources = [*[start._ref for start in starts], *changed, *fixed]
    rebinds = list(enumerate(changed, len(tensors)))
    values = dispatch(device, "while_loop", Instruction(loop, (), {}), finished, sources, outputs, rebinds)
    ends = [device._wrap(value) for value in values]
    for place, end in (*[(place, ends[place]) for place in staying], *zip(followed, ends[len(carried) :])):
        assign(tensors[place], end)
    return structure.unflatten([tensors[at] if moves[at] == at else ends[at] for at in range(len(tensors))])


def _has_gaps(spec: TensorSpec | None) -> bool:
    """Whether some component is not dense, so that a copy would have other strides."""
    return spec is not None and any(
        meta.strides != dense_strides(meta.shape, meta.dtype.itemsize, order_of(meta.strides))
        for meta in spec.metas
        if meta.strides and 0 not in meta.shape
    )


def _check_writes(trace: Trace, tensors: Sequence[Handle], written: Sequence[int], changed: Sequence[Any]) -> None:
    """Raise if a loop's body writes a tensor that shares memory with another input, or changes its replication."""
    tops = [*[tensor._ref.top() for tensor in tensors], *trace.first]
    if any(tops.count(top) > 1 for top in (*[tops[place] for place in written], *changed)):
        raise TracingError(
            "The body of this while_loop writes a tensor that shares memory with another leaf of the state, or is both "
            "in the state and reached otherwise. Put a copy() in the state."
        )
    for ref in changed:
        if trace.latest[ref].replicated != trace.first[ref].replicated:
            raise _changed("a tensor that it writes", "replication", "a replicated tensor", "one value per device")


def while_loop(
    condition: Callable[[State], object],
    body: Callable[[State], State],
    state: State,
    *,
    max_iterations: int | None = None,
) -> State:
    """``while condition(state): state = body(state)``, recorded once and run on the devices. Does not wait.

    `condition` must give a replicated scalar, and `body` must keep the state's tree, shapes, dtypes and replication.
    Numbers in the state become tensors. Returns the last state, also if `max_iterations` ends the loop. Cancelling ends
    the loop between iterations.
    """
    most = None if max_iterations is None else operator.index(max_iterations)
    if most is not None and most < 0:
        raise ValueError(f"max_iterations must be None or at least 0: got {most}.")
    if current.slot is not None:
        return _in_python(condition, body, state, most)
    given = [leaf._device for leaf in flatten(state)[0] if isinstance(leaf, Handle)]
    run = functools.partial(_on_devices, condition, body, state, most)
    result: State = on_one_device(given[0] if given else likeliest_device(), not given, run)
    return cast(State, like_inputs(result, state))

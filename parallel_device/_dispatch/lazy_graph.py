"""The lazy graph: elementwise ops and reductions, held back with no steps. Called under the dispatch lock.

A step costs as much as arithmetic on some 10^5 values. So while the devices are idle, and floating-point errors
can only warn, ops on replicated arrays of middling size are only recorded. Whatever needs a result, or publishes a
step, *flushes* the lazy graph first: the thread pool computes it there and then. If that raises, or would take too
long, its ops become steps after all.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import Context, copy_context
from functools import partial
from time import perf_counter
from types import CodeType
from typing import Any, Protocol

import numpy as np

from .._ir.metadata import meta_of, spec_of
from .._ir.types import Array, Function, Kwargs, Shape
from .._ops.abstract_eval import scalar_key
from .._ops.callables import name_of
from .._runtime.call_sites import Site
from .._runtime.fallback import note_fallback
from .._runtime.ownership import holders
from .._runtime.step import Storage
from .._runtime.waiting import shielded
from . import synchronous_errors
from .back_pressure import MOST_DROPPED
from .backend import Backend, Flush
from .monitor import Monitor
from .schedule_cache import NUMBER_TYPES, ScheduleNode
from .value import Request, Value
from .window import LEAST_LOOP, MOST_STEPS, Changes

LONGEST = 0.008
"""Seconds. Whoever flushes a lazy graph holds the dispatch lock meanwhile."""

_MOST_CACHED = 8192
_MOST_SHAPES, _FAMILIAR = 32, 16
"""Among more shapes than this, one is not worth planning for until it has had this many ops."""
_WRITES: Kwargs = {"out": None}
_ndarray = np.ndarray

Place = tuple[CodeType, int]
"""An instruction of the user's code. Unlike a line number, it costs nothing to find."""


class Result(Protocol):
    """Where a lazy op's result goes: to `ndarray` if it is computed here, or to `value` if it becomes a step."""

    lazy_node: ScheduleNode | None
    ndarray: Any
    value: Value


class _Unwanted:
    """The place of a result whose tensor has been written since."""

    lazy_node: ScheduleNode | None = None
    ndarray: Any
    value: Value


def _site(place: Place) -> Site:
    code, offset = place
    return code.co_filename, next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


class LazyGraph:
    def __init__(
        self, backend: Backend, monitor: Monitor, publish: Callable[[Request, Site, Context], list[Value]]
    ) -> None:
        self.entries: list[tuple[ScheduleNode, Result, Place]] = []
        self._backend, self._monitor, self._publish = backend, monitor, publish
        self._inputs: list[Any] = []
        self._registers: dict[int, int] = {}
        """Of the arrays among the inputs, by their ids."""
        self._root, self._cached = ScheduleNode(), 0
        self._shapes: Counter[Shape] = Counter()
        self._context, self._filters = Context(), list[object]()
        self._heeded: set[str] | None = None
        """The flags that `_context` does not ignore. `None` if they do more than warn."""
        self._assignment: ScheduleNode | None = None
        """It has used the results, so only those that still have a name are left to compute."""

    def goes_on(self, place: Place) -> bool:
        """Whether an op may simply be added."""
        entries = self.entries
        # Flush when the first call site repeats, so that every iteration hits the kernel cache.
        return bool(entries) and (len(entries) < LEAST_LOOP or place != entries[0][2]) and self.is_current()

    def is_current(self) -> bool:
        """Whether its ops are still to be computed, and in the caller's context."""
        if self._assignment or len(self._inputs) != len(self.entries[-1][0].inputs):  # Ctrl-C can leave inputs behind.
            return False
        return copy_context() == self._context and synchronous_errors.warning_filters() == self._filters

    def begin(self) -> bool:
        """Flush it, and say whether ops may be lazy in the caller's context."""
        if self.entries or self._inputs:
            self.flush()
        if (context := copy_context()) != self._context or synchronous_errors.warning_filters() != self._filters:
            heeded = {flag for flag, mode in np.geterr().items() if mode != "ignore"}
            self._heeded = None if synchronous_errors.is_strict() else heeded
            self._context, self._filters = context, [*synchronous_errors.warning_filters()]
        if self._cached > _MOST_CACHED:
            self._root, self._cached = ScheduleNode(), 0
        return self._heeded is not None

    def schedule_node_of(self, function: Function, operands: Sequence[Any], options: Kwargs) -> ScheduleNode | None:
        """The schedule node of a call. Takes in its operands, which are schedule nodes, arrays and numbers."""
        inputs, registers = self._inputs, self._registers
        last = self.entries[-1][0] if self.entries else self._root
        key: list[Hashable] = [function, *options.items()] if options else [function]
        for each in operands:
            if (kind := type(each)) is ScheduleNode:
                key.append(each)
                continue
            if kind is not _ndarray:
                key.append(float if kind is float else (scalar_key(each),))
            elif (register := registers.get(id(each))) is not None:
                key.append(register)
                continue
            else:
                key.append((each.shape, each.strides, each.dtype))
                registers[id(each)] = ~len(inputs)
            inputs.append(each)
        try:
            return last.next[tuple(key)]
        except KeyError:
            return self._new_schedule_node(last, tuple(key), function, operands, options)

    def _new_schedule_node(
        self, last: ScheduleNode, key: Hashable, function: Function, operands: Sequence[Any], options: Kwargs
    ) -> ScheduleNode | None:
        shapes, shape = self._shapes, max([getattr(each, "shape", ()) for each in operands], key=len)
        if len(shapes) > 2 * _MOST_SHAPES:
            shapes = self._shapes = Counter(dict.fromkeys(list(shapes)[-_MOST_SHAPES:], 0))
        shapes[shape] += 1
        if len(shapes) > _MOST_SHAPES and shapes[shape] < _FAMILIAR:
            return None
        inputs = self._inputs
        numbers = iter(
            [~place for place in range(len(last.inputs), len(inputs)) if type(inputs[place]) is not _ndarray]
        )
        registers = [
            each.register
            if type(each) is ScheduleNode
            else self._registers[id(each)]
            if type(each) is _ndarray
            else next(numbers)
            for each in operands
        ]
        last.next[key] = last.followed_by(function, options, registers, inputs, len(self._backend.slots))
        self._cached += 1
        return last.next[key]

    def make_room(self) -> None:
        """For an op that would make it too long. A loop is cut here, but one formula goes on as steps."""
        places = [place for _, _, place in self.entries]
        if places and places.count(places[0]) > 1:
            self.flush()
        else:
            shielded(self._promote)

    def give_up_if_longer(self, seconds: float) -> None:
        """Make steps of its ops, if computing them should take more than `seconds`."""
        if self.entries and self._assignment is None and self.entries[-1][0].seconds > seconds:
            shielded(self._promote)

    def has_room(self, lazy_node: ScheduleNode) -> bool:
        return lazy_node.seconds <= LONGEST and lazy_node.register < MOST_STEPS and lazy_node.held <= 2 * MOST_DROPPED

    def flush(self) -> None:
        """Give every result that still has a name its array, or else its step."""
        entries = self.entries
        kept = self._named()
        if self._assignment is not None and kept:
            self._assignment.is_read_again = True
        if entries and (kept or self._assignment is None):
            try:
                registers = self._run(entries[-1][0], kept)
            except Exception as error:  # The steps meet it again, and report it as any other.
                note_fallback(error)
                return shielded(self._promote)
            self._deliver(kept, registers or [])
        return self._clear()

    def write(self, function: Function, operands: Sequence[Any], target: Array) -> bool:
        """``function(*operands, out=target)``, in one pass with the lazy ops. False if that cannot be done.

        Nothing else may see the target's memory. If it is an operand too, the lazy graph must be empty.
        """
        try:
            lazy_node = self.schedule_node_of(function, [*operands, target], _WRITES)
            if lazy_node is None or lazy_node.is_read_again or lazy_node.seconds > LONGEST:
                return False
            # The value is most often a temporary, which only the interpreter still refers to.
            kept = tuple([each for each in self._named() if self.entries[each][0] is not operands[-1]])
            if (registers := self._run(lazy_node, (*kept, lazy_node.register), is_write=True)) is None:
                return False
            self._deliver(kept, registers)
            self._assignment = lazy_node if self.entries else None
            return True
        finally:
            self.drop_operands()

    def take_back(self) -> None:
        """Forget the last op."""
        self.entries.pop()
        self.drop_operands()

    def redirections(self, result: Result) -> Changes:
        """What sends the last op's result to `result`, in place of any that it was waiting for."""
        entries, changes = self.entries, Changes()
        if result.lazy_node is not None:
            lazy_node, _, place = entries[result.lazy_node.register]
            changes.append(partial(entries.__setitem__, lazy_node.register, (lazy_node, _Unwanted(), place)))
        lazy_node, _, place = entries[-1]
        return [*changes, partial(entries.__setitem__, -1, (lazy_node, result, place))]

    def drop_operands(self) -> None:
        """Forget what `schedule_node_of` took in for a call that was not added."""
        count = len(self.entries[-1][0].inputs) if self.entries else 0
        for each in self._inputs[count:]:
            self._registers.pop(id(each), None)
        del self._inputs[count:]

    def _named(self) -> tuple[int, ...]:
        return tuple([at for at, entry in enumerate(self.entries) if holders(entry, 1) > 1 and entry[1].lazy_node])

    def _run(self, lazy_node: ScheduleNode, kept: tuple[int, ...], is_write: bool = False) -> list[Any] | None:
        """The registers after the thread pool has run the nodes. `None` if a write could not be made in place."""
        heeded, began = set() if self._assignment or self._heeded is None else self._heeded, perf_counter()
        how = Flush(heeded, is_write, lambda node: _site(self.entries[node][2]), self._monitor.count_fused)
        # In a copy of the context, so that Ctrl-C cannot leave the caller's errstate changed.
        inputs, context = self._inputs[: len(lazy_node.inputs)], self._context.copy()
        registers = context.run(self._backend.compute, *lazy_node.schedule(kept), inputs, how)
        self._monitor.shared_seconds += perf_counter() - began
        return registers

    def _deliver(self, kept: tuple[int, ...], registers: list[Any]) -> None:
        for register in kept:
            result = self.entries[register][1]
            result.ndarray, result.lazy_node = registers[register], None

    def _clear(self) -> None:
        self.entries, self._inputs, self._registers, self._assignment = [], [], {}, None

    def _promote(self) -> None:
        count, entries, inputs = len(self._backend.slots), self.entries, self._inputs
        values: dict[int, Value] = {}
        for position, each in enumerate(inputs):
            if not isinstance(each, NUMBER_TYPES):
                values[~position] = Value(Storage([each] * count), spec_of([meta_of(each)] * count), True)
        for lazy_node, result, place in entries:
            instruction, operands, _ = lazy_node.nodes[-1]
            arrays = [values[register] for register, _ in operands if register in values]
            numbers = tuple([inputs[~register] for register, _ in operands if register not in values])
            request = Request(
                name_of(instruction.function), instruction, arrays, [lazy_node.spec], None, False, True, numbers
            )
            (values[lazy_node.register],) = self._publish(request, _site(place), self._context)
            if result.lazy_node is not None:
                result.value, result.lazy_node = values[lazy_node.register], None
        self._clear()

"""The sketch: maps and reductions of whole arrays that are held back with no steps. Called under the dispatch lock.

A step costs as much as arithmetic on some 10^5 values. So while the devices are idle, and floating-point errors
can only warn, ops on arrays of middling size are merely noted. Whatever needs a result, or publishes a step,
*settles* the sketch first: it is computed there and then, by the team. If that raises, or would take too long,
its ops become steps after all.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import Context, copy_context
from functools import partial
from time import perf_counter
from types import CodeType
from typing import Any, Protocol

import numpy as np

from .._ops.call import name_of
from .._ops.inference import scalar_key
from .._program.spec import form_of, spec_of
from .._program.template import fill
from .._program.types import Array, Function, Kwargs, Shape
from .._program.warning import running_site
from .._runtime.step import Cell, Site
from .._runtime.waiting import shielded
from . import prompt
from .admission import MOST_DROPPED
from .backend import Backend
from .marks import NUMBER_TYPES, Mark
from .monitor import Monitor
from .value import Request, Value
from .window import LEAST_LOOP, MOST_STEPS, Changes

LONGEST = 0.008
"""Seconds. Whoever settles a sketch holds the dispatch lock meanwhile."""

_MOST_MARKS = 8192
_MOST_SHAPES, _FAMILIAR = 32, 16
"""Among more shapes than this, one is not worth planning for until it has had this many ops."""
_WRITES: Kwargs = {"out": None}
_ndarray = np.ndarray

Place = tuple[CodeType, int]
"""An instruction of the user's code. Unlike a line number, it costs nothing to find."""


class Result(Protocol):
    """Where a sketched op's result goes: to `loose` if it is computed here, or to `value` if it becomes a step."""

    mark: Mark | None
    loose: Any
    value: Value


class _Unwanted:
    """The place of a result whose tensor has been written since."""

    mark: Mark | None = None
    loose: Any
    value: Value


def _references(entries: Sequence[tuple[Mark, object, Place]]) -> list[int]:
    return [sys.getrefcount(entry[1]) for entry in entries]


_UNNAMED = _references([(Mark(), object(), (_references.__code__, 0))])[0]


def _site(place: Place) -> Site:
    code, offset = place
    return code.co_filename, next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


class Sketch:
    def __init__(
        self, backend: Backend, monitor: Monitor, publish: Callable[[Request, Site, Context], list[Value]]
    ) -> None:
        self.entries: list[tuple[Mark, Result, Place]] = []
        self._backend, self._monitor, self._publish = backend, monitor, publish
        self._inputs: list[Any] = []
        self._registers: dict[int, int] = {}
        """Of the arrays among the inputs, by their ids."""
        self._root, self._marks = Mark(), 0
        self._shapes: Counter[Shape] = Counter()
        self._context, self._filters = Context(), list[object]()
        self._heeded: set[str] | None = None
        """The flags that `_context` does not ignore. `None` if they do more than warn."""
        self._assignment: Mark | None = None
        """It has used the results, so only those that still have a name are left to compute."""

    def goes_on(self, place: Place) -> bool:
        """Whether an op may simply be added."""
        entries = self.entries
        # Cut there, each turn of a loop gets the same kernels.
        return bool(entries) and (len(entries) < LEAST_LOOP or place != entries[0][2]) and self.is_current()

    def is_current(self) -> bool:
        """Whether its ops are still to be computed, and in the caller's context."""
        if self._assignment or len(self._inputs) != len(self.entries[-1][0].inputs):  # Ctrl-C can leave inputs behind.
            return False
        return copy_context() == self._context and prompt.warning_filters() == self._filters

    def begin(self) -> bool:
        """Settle it, and say whether ops may be sketched in the caller's context."""
        if self.entries or self._inputs:
            self.settle()
        if (context := copy_context()) != self._context or prompt.warning_filters() != self._filters:
            heeded = {flag for flag, mode in np.geterr().items() if mode != "ignore"}
            self._heeded = None if prompt.is_strict() else heeded
            self._context, self._filters = context, [*prompt.warning_filters()]
        if self._marks > _MOST_MARKS:
            self._root, self._marks = Mark(), 0
        return self._heeded is not None

    def mark_of(self, function: Function, operands: Sequence[Any], options: Kwargs) -> Mark | None:
        """Take in the operands of a call, which are marks, arrays and numbers, and find the call's own mark."""
        inputs, registers = self._inputs, self._registers
        last = self.entries[-1][0] if self.entries else self._root
        key: list[Hashable] = [function, *options.items()] if options else [function]
        for each in operands:
            if (kind := type(each)) is Mark:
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
            return self._new_mark(last, tuple(key), function, operands, options)

    def _new_mark(
        self, last: Mark, key: Hashable, function: Function, operands: Sequence[Any], options: Kwargs
    ) -> Mark | None:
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
            if type(each) is Mark
            else self._registers[id(each)]
            if type(each) is _ndarray
            else next(numbers)
            for each in operands
        ]
        last.next[key] = last.followed_by(function, options, registers, inputs, len(self._backend.slots))
        self._marks += 1
        return last.next[key]

    def make_room(self) -> None:
        """For an op that would make it too long. A loop is cut here, but one formula goes on as steps."""
        places = [place for _, _, place in self.entries]
        if places and places.count(places[0]) > 1:
            self.settle()
        else:
            shielded(self._promote)

    def give_up_if_longer(self, seconds: float) -> None:
        """Make steps of its ops, if computing them should take more than `seconds`."""
        if self.entries and self._assignment is None and self.entries[-1][0].seconds > seconds:
            shielded(self._promote)

    def has_room(self, mark: Mark) -> bool:
        return mark.seconds <= LONGEST and mark.register < MOST_STEPS and mark.held <= 2 * MOST_DROPPED

    def settle(self) -> None:
        """Give every result that still has a name its array, or else its step."""
        entries = self.entries
        kept = self._named()
        if self._assignment is not None and kept:
            self._assignment.is_read_again = True
        if entries and (kept or self._assignment is None):
            try:
                registers = self._compute(entries[-1][0], kept)
            except Exception:  # The steps meet it again, and report it as any other.
                return shielded(self._promote)
            self._deliver(kept, registers)
        return self._clear()

    def write(self, function: Function, operands: Sequence[Any], target: Array) -> bool:
        """``function(*operands, out=target)``, in one pass with the sketched ops. False if that cannot be done.

        Nothing else may see the target's memory. If it is an operand too, the sketch must be empty.
        """
        try:
            mark = self.mark_of(function, [*operands, target], _WRITES)
            if mark is None or mark.is_read_again or mark.seconds > LONGEST:
                return False
            # The value is most often a temporary, which only the interpreter still refers to.
            kept = tuple([each for each in self._named() if self.entries[each][0] is not operands[-1]])
            if (registers := self._run(mark, (*kept, mark.register), is_write=True)) is None:
                return False
            self._deliver(kept, registers)
            self._assignment = mark if self.entries else None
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
        if result.mark is not None:
            mark, _, place = entries[result.mark.register]
            changes.append(partial(entries.__setitem__, mark.register, (mark, _Unwanted(), place)))
        mark, _, place = entries[-1]
        return [*changes, partial(entries.__setitem__, -1, (mark, result, place))]

    def drop_operands(self) -> None:
        """Forget what `mark_of` took in for a call that was not added."""
        count = len(self.entries[-1][0].inputs) if self.entries else 0
        for each in self._inputs[count:]:
            self._registers.pop(id(each), None)
        del self._inputs[count:]

    def _named(self) -> tuple[int, ...]:
        entries = self.entries
        return tuple([at for at, count in enumerate(_references(entries)) if count > _UNNAMED and entries[at][1].mark])

    def _blank(self, mark: Mark) -> list[Any]:
        return [None] * len(mark.lines) + self._inputs[len(mark.inputs) - 1 :: -1]

    def _run(self, mark: Mark, kept: tuple[int, ...], is_write: bool = False) -> list[Any] | None:
        """The registers after the team has run the lines. `None` if they have to be run one by one."""
        registers, began = self._blank(mark), perf_counter()
        heeded = set() if self._assignment or self._heeded is None else self._heeded
        # In a context of its own, so that Ctrl-C cannot leave the caller's errstate changed.
        fused = copy_context().run(self._backend.compute, mark.lines, mark.schedule(kept), registers, heeded, is_write)
        if fused is None:
            return None
        self._monitor.ops_fused += fused
        self._monitor.shared_seconds += perf_counter() - began
        return registers

    def _compute(self, mark: Mark, kept: tuple[int, ...]) -> list[Any]:
        return self._run(mark, kept) or self._context.copy().run(self._one_by_one, mark, kept)

    def _one_by_one(self, mark: Mark, kept: tuple[int, ...]) -> list[Any]:
        """So that every warning is NumPy's own."""
        registers = self._blank(mark)
        last_reads = {register: number for number, line in enumerate(mark.lines) for register, _ in line.operands}
        for number, (instruction, operands, _) in enumerate(mark.lines):
            args = fill(instruction.args, [registers[register] for register, _ in operands], 0)
            running_site.set(_site(self.entries[number][2]))
            registers[number] = instruction.function(*args, **instruction.kwargs)
            for register, _ in operands:
                if last_reads[register] == number and register not in kept:
                    registers[register] = None
        return registers

    def _deliver(self, kept: tuple[int, ...], registers: list[Any]) -> None:
        for register in kept:
            result = self.entries[register][1]
            result.loose, result.mark = registers[register], None

    def _clear(self) -> None:
        self.entries, self._inputs, self._registers, self._assignment = [], [], {}, None

    def _promote(self) -> None:
        count, entries, inputs = len(self._backend.slots), self.entries, self._inputs
        values: dict[int, Value] = {}
        for position, each in enumerate(inputs):
            if not isinstance(each, NUMBER_TYPES):
                values[~position] = Value(Cell([each] * count), spec_of([form_of(each)] * count), True)
        for mark, result, place in entries:
            instruction, operands, _ = mark.lines[-1]
            arrays = [values[register] for register, _ in operands if register in values]
            numbers = tuple([inputs[~register] for register, _ in operands if register not in values])
            request = Request(
                name_of(instruction.function), instruction, arrays, [mark.spec], None, False, True, numbers
            )
            (values[mark.register],) = self._publish(request, _site(place), self._context)
            if result.mark is not None:
                result.value, result.mark = values[mark.register], None
        self._clear()

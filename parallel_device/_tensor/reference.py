"""References: what makes tensors mutable, though values are not.

A *base* holds a value, and a write rebinds it. A *view* holds its parent and a view op, and derives its
value again when the parent has moved on. Two rarer kinds keep NumPy's answer where that is not enough:

- *Undecided*: whether NumPy would give a view depends on something not yet computed. It acts as a base
  until the first write to it or to its parent, which waits and settles it.
- *Mixed*: a view on some devices and a copy on others. It holds a value of its own, which is refreshed
  from the parent, and written back, on the devices where it is a view. In a recording, where nothing can
  be waited for, an undecided reference becomes mixed, and each device tells which it has as it replays.
  A write through it takes several steps, so threads take turns at writing whatever shares its base.

The quick path makes neither values nor specs. Its bases are *loose*: they hold NumPy's result itself. Its
views hold only their parent and how to index it. Either builds its value when first asked for one.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .._dispatch import tracing
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.marks import Mark
from .._dispatch.results import assumed_spec, spec_of_value, wait_step
from .._dispatch.tracing import NEVER, open_traces
from .._dispatch.value import Request, Value
from .._ops.call import pick
from .._ops.views import Outcome, outcome_of, read_through, write_through
from .._program.program import Instruction, View, view_of
from .._program.spec import Form, Spec, describe, form_of, spec_of
from .._program.template import Operand, PerDevice
from .._program.types import Args, Function
from .._runtime.step import Cell
from .._runtime.waiting import locked
from .keys import view_by

T = TypeVar("T")

DEEPEST = 32
"""A chain of this many views is shortened, or else a step takes the next, so ``x = x[1:]`` in a loop stays linear."""
NO_KEY = object()


def is_out_of_turn(dispatcher: Dispatcher) -> bool:
    """Whether this thread needs `in_turn` to change a mixed reference or its base. A trace changes only its own."""
    return not dispatcher.mixing._is_owned() and tracing.current() is None


def in_turn(dispatcher: Dispatcher, change: Callable[[], T]) -> T:
    """Call `change` while no other thread is between the steps of a write through a mixed reference."""
    dispatcher.check_can_wait()
    return locked(dispatcher.mixing, change)


class Undecided(NamedTuple):
    parent: "Reference"
    view: Callable[[], View | None]
    """May wait, for tensors in an index. `None` if they turn out to be arrays, which select a copy."""
    known: View | None
    """The view op, if only a layout is in doubt."""


class Key(NamedTuple):
    """An index with tensors in it."""

    template: object
    values: list[Value]


@dataclass
class Mixed:
    dispatcher: Dispatcher
    shares: tuple[bool, ...] | None
    """`None` if only a replay can tell."""
    seen: Value
    """The parent's value when the two last agreed."""
    key: Key | None = None
    """While recording: the index that gave it, if that has tensors in place of integers."""

    def reading(self, view: View, base: Value, own: Value) -> Request:
        """For its value, after the parent has changed."""
        if self.key is not None:
            call = Instruction(operator.getitem, (Operand(len(self.key.values)), self.key.template), {})
            return Request("getitem", call, [*self.key.values, base], [own.spec])
        if self.shares is None:
            call = Instruction(read_through, (self._index(view), view, Operand(0), Operand(1)), {})
            return Request("view", call, [base, own], [own.spec], self._replicated(view))
        call = Instruction(pick, (PerDevice(tuple(map(int, self.shares))), [Operand(0), Operand(1)]), {})
        return Request("view", call, [own, base.seen_through(view, own.spec)], [own.spec], [False])

    def writing(self, view: View, base: Value, own: Value, holder: "Reference") -> Request:
        """For passing its value on to the parent."""
        if self.key is not None:
            at = len(self.key.values)
            call = Instruction(operator.setitem, (Operand(at), self.key.template, Operand(at + 1)), {}, 0, (at,))
            return Request("setitem", call, [*self.key.values, base, own], (), targets=[(at, holder)])
        args = self.shares and PerDevice(self.shares), self._index(view), view, Operand(0), Operand(1)
        call = Instruction(write_through, args, {}, 0, (0,))
        return Request("view", call, [base, own], (), self._replicated(view), targets=[(0, holder)])

    def _index(self, view: View) -> PerDevice | int:
        """What each device passes to the view op."""
        return PerDevice(tuple(range(self.dispatcher.count))) if view.varies else 0

    def _replicated(self, view: View) -> list[bool] | None:
        """For the requests that keep the two in step."""
        return None if self.shares is None and not view.varies else [False]


@functools.lru_cache(maxsize=1024)
def _replicated_spec(form: Form, count: int) -> Spec:
    return spec_of((form,) * count)


class _FirstValue:
    """Stands in for `Reference.value` until that is set. A property would make setting it interruptible."""

    def __get__(self, ref: "Reference", owner: type) -> Value:
        return ref.get() if ref.parent is not None else ref.dispatcher.locked(ref._fasten)


class Reference:
    # What every quick op reads is in slots, which are several times quicker. The rest has defaults on the class.
    __slots__ = ("__dict__", "__weakref__", "depth", "dispatcher", "key", "loose", "mark", "parent")
    parent: "Reference | None"
    value: Value = _FirstValue()  # type: ignore[assignment]
    loose: Any
    """Until it has a value: a finished array or scalar if it is replicated, or else a list of one per device."""
    mark: Mark | None
    """Set while it is the result of a sketched op."""
    dispatcher: Dispatcher
    """Set if it began loose or sketched."""
    view: View | None = None
    """Set once a view has a value."""
    key: Any
    """For a view by a basic index: that index."""
    recipe: tuple[Function, Args]
    """For any other view from the quick path: its function, and the arguments after the array."""
    depth: int
    is_opaque = False
    """It is mixed, or was decided late and may end a very long chain. The quick path leaves it alone."""
    has_mixed = False
    """Some mixed reference tells by this one's value whether it has been written."""
    writable = True
    mixed: Mixed | None = None
    undecided: Undecided | None = None
    waiting: "weakref.WeakSet[Reference] | None" = None
    """The undecided references that may turn out to be views of this one."""
    stamp: object = None
    """That of the trace in which it was made."""

    def __init__(self, value: Value) -> None:
        self.parent = self.loose = self.mark = None
        self.value, self.key, self.depth = value, NO_KEY, 0
        if open_traces and (trace := tracing.current()) is not None:
            self.stamp = trace.stamp

    def get(self) -> Value:
        """The value that the tensor has now."""
        if self.parent is None:
            return self._as_traced() if open_traces else self.value
        parent = self.parent
        if parent.parent is None:
            return self._follow(parent.get())
        chain, ref = [], self
        while ref.parent is not None:
            chain.append(ref)
            ref = ref.parent
        value = ref.get()
        for ref in reversed(chain):
            value = ref._follow(value)
        return value

    def _as_traced(self) -> Value:
        """A base's value, as this thread's trace has it."""
        if (trace := tracing.current()) is None or trace.owns(self):
            return self.value
        if (value := trace.latest.get(self)) is not None:
            return value
        with tracing.within(trace.outer):
            self.settle(trace.dispatcher)
            value = self.get()
            spec = assumed_spec(trace.dispatcher, value)
        return trace.stand_in(self, value, spec) if self.parent is None else self.get()

    def _follow(self, base: Value) -> Value:
        """A view's value, given its parent's."""
        if (view := self.view) is None:
            view = view_of(*self.recipe, {}) if self.key is NO_KEY else view_by(self.key)
            spec = base.spec and outcome_of(view, base.spec).spec
            self.value = value = base.seen_through(view, spec)
            self.view = view
        elif self.mixed is not None:
            if self.mixed.seen is not base and is_out_of_turn(self.mixed.dispatcher):
                return in_turn(self.mixed.dispatcher, self.get)
            self._refresh(self.mixed, view, base)
            return self.value
        elif (value := self.value).parent is not base:
            self.value = value = base.seen_through(view, value.spec)
        return value

    def _fasten(self) -> Value:
        """Give a loose reference its value, under the dispatch lock."""
        if self.mark is not None:
            self.dispatcher.settle()
        if (loose := self.loose) is not None:
            if type(loose) is list:
                value = Value(Cell(loose), describe(loose), False)
            else:
                count = self.dispatcher.count
                value = Value(Cell([loose] * count), _replicated_spec(form_of(loose), count), True)
            self.value, self.loose = value, None
        return self.value

    def _refresh(self, mixed: Mixed, view: View, base: Value) -> None:
        if mixed.seen is not base:
            if (trace := tracing.current()) is not None and not trace.owns(self):
                tracing.refuse(
                    "A reshape that is a view on only some devices cannot be used", "Pass it as an argument."
                )
            (self.value,) = mixed.dispatcher.dispatch(mixed.reading(view, base, self.value))
            mixed.seen = base

    def top(self) -> "Reference":
        """The base at the root of its views."""
        ref = self
        while ref.parent is not None:
            ref = ref.parent
        return ref

    def holder(self) -> "Reference":
        """The reference that a write through this one rebinds."""
        ref = self
        while ref.parent is not None and ref.mixed is None:
            ref = ref.parent
        return ref

    def attach(
        self, dispatcher: Dispatcher, parent: "Reference", base: Value, view: View, outcome: Outcome | None
    ) -> None:
        """Become what `outcome` says: a view of `parent`, whose value is `base`, a copy, or a mix.

        With no outcome, each replay tells.
        """
        shares, is_writable = (outcome.shares, outcome.writable) if outcome else (None, True)
        if shares and not any(shares):
            self.writable = is_writable
            return
        self.view, self.writable = view, is_writable and parent.writable
        if outcome and shares and all(shares):
            self.value = base.seen_through(view, outcome.spec)
        else:
            self.mixed = Mixed(dispatcher, shares, base)
        self.is_opaque = self.mixed is not None or self.undecided is not None
        if self.mixed is not None or self.has_mixed:
            parent.top().has_mixed = True
        self.depth, self.parent = parent.depth + 1, parent

    def leave_undecided(self, parent: "Reference", view: View | Callable[[], View | None]) -> None:
        if isinstance(view, View):
            self.undecided = Undecided(parent, lambda: view, view)
        else:
            self.undecided = Undecided(parent, view, None)
        parent.top()._await(self)

    def possible_source(self) -> "tuple[Reference, View] | None":
        """If it has a value of its own, but a layout may make it a view: its parent, and the view op."""
        if self.mixed is not None and self.mixed.key is None and self.parent is not None and self.view is not None:
            return self.parent, self.view
        if self.undecided is not None and self.undecided.known is not None:
            return self.undecided.parent, self.undecided.known
        return None

    def mirror(self, dispatcher: Dispatcher, parent: "Reference", key: Key) -> None:
        """Act as the view ``parent[key]``, of which a recording cannot know the place: a copy that is kept in step."""
        self.mixed, self.view = Mixed(dispatcher, (True,) * dispatcher.count, parent.get(), key), view_by(...)
        self.is_opaque = True
        self.writable, self.depth, self.parent = parent.writable, parent.depth + 1, parent

    def forget_sources(self) -> None:
        """Cut the chain of undecided references at one that has turned out to be a copy. Never waits.

        Otherwise ``x = x[indices]`` in a loop, with indices of unknown shape, would keep every earlier `x`.
        """
        ref = self.top()
        while (undecided := ref.undecided) is not None:
            if ref.value.is_ready() and ref.value.cell.failure is None and undecided.view() is None:
                ref.undecided = None
                return
            ref = undecided.parent.top()

    def _await(self, *refs: "Reference") -> None:
        if self.waiting is None:
            self.waiting = weakref.WeakSet()
        self.waiting.update(refs)

    def _decide(self, dispatcher: Dispatcher) -> None:
        if (undecided := self.undecided) is None:
            return
        if (trace := tracing.current()) is not None and not trace.owns(self):
            with tracing.within(trace.outer):
                self._decide(dispatcher)
            return
        if self.stamp is None:
            wait_step(dispatcher, self.value.cell.step)
        is_alive = self.value.cell.failure is None and (self.stamp is None or trace is not None)
        if is_alive and (view := undecided.view()) is not None:
            parent = undecided.parent
            base = parent.get()
            is_told = base.cell.step is not NEVER or any(
                each.spec and each.spec.laid_out for each in (base, base.ancestry()[0])
            )
            outcome = outcome_of(view, spec_of_value(dispatcher, base)) if is_told else None
            self.attach(dispatcher, parent, base, view, outcome)
        if self.parent is not None and self.waiting:
            self.top()._await(*self.waiting)
        self.undecided = None

    def settle(self, dispatcher: Dispatcher) -> bool:
        """Decide every reference that may share memory with this one. Returns whether this one can be written."""
        top = self.top()
        if top.undecided is None and not top.waiting:
            return self.writable
        chain = []
        while top.undecided is not None:
            chain.append(top)
            top = top.undecided.parent.top()
        for ref in reversed(chain):
            ref._decide(dispatcher)
        top = self.top()
        while top.waiting:
            for ref in list(top.waiting):
                ref._decide(dispatcher)
                top.waiting.discard(ref)
        ref = self
        while ref.parent is not None and ref is not top:  # Views taken while a parent was undecided assumed the best.
            self.writable &= ref.writable
            ref = ref.parent
        return self.writable

    def write_back(self) -> None:
        """After a write that rebound this reference: pass it on, if this is partly a view."""
        ref = self
        while ref.mixed is not None and ref.parent is not None and ref.view is not None:
            mixed, holder = ref.mixed, ref.parent.holder()
            mixed.dispatcher.dispatch(mixed.writing(ref.view, ref.parent.get(), ref.value, holder))
            mixed.seen = ref.parent.get()
            ref = holder

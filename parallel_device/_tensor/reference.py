"""References: the mutable pointers from tensors to immutable values.

A *base* holds a value, and a write rebinds it. A *view* holds its parent and a view op, and derives its
value again when the parent has changed. Two rarer kinds keep NumPy's answer where that is not enough:

- *Undecided*: whether NumPy would give a view depends on something not yet computed. It acts as a base
  until the first write to it or to its parent, which waits and settles it.
- *Mixed*: a view on some devices and a copy on others. It holds a value of its own, which is refreshed
  from the parent, and written back, on the devices where it is a view. In a recording, where nothing can
  be waited for, an undecided reference becomes mixed, and each device tells which it has as it replays.
  A write through it takes several steps, so threads take turns at writing whatever shares its base.

The eager path makes neither values nor specs. Its bases hold the ndarray that NumPy returned, and its
views hold only their parent and how to index it. Either builds its value when first asked for one.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from .._dispatch import tape_hook, trace_hook
from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import spec_of_value, wait_step
from .._dispatch.trace_hook import NEVER, open_traces
from .._dispatch.value import Request, Value
from .._ir.layout import copy_with_layout
from .._ir.metadata import ArrayMeta, TensorSpec, describe, meta_of, spec_of
from .._ir.program import Instruction, View, view_of
from .._ir.template import Operand, PerDevice
from .._ir.types import Args, Array, Function, Kwargs
from .._native.core import NO_KEY as NO_KEY
from .._native.core import ReferenceBase, hooks
from .._ops.callables import pick
from .._ops.indexing import view_by
from .._ops.views import Outcome, outcome_of, read_through, write_through
from .._runtime.step import Storage
from .._runtime.waiting import locked

T = TypeVar("T")

DEEPEST = 32
"""A chain of this many views is folded, or else materialized, so ``x = x[1:]`` in a loop takes linear time."""


def is_out_of_turn(dispatcher: Dispatcher) -> bool:
    """Whether this thread must use `in_turn` to change a mixed reference or its base. A trace never needs to."""
    return not dispatcher.mixing._is_owned() and trace_hook.current() is None


def in_turn(dispatcher: Dispatcher, change: Callable[[], T]) -> T:
    """Call `change` while no other thread is between the steps of a write through a mixed reference."""
    dispatcher.check_can_wait()
    return locked(dispatcher.mixing, change)


class Undecided(NamedTuple):
    """What is needed to decide later whether a reference is a view of `parent`."""

    parent: "Reference"
    view: Callable[[], View | None]
    """Returns the view op, waiting for tensors in an index. `None` if they are arrays, which select a copy."""
    known: View | None
    """The view op, if only the parent's layout is unknown."""


class Key(NamedTuple):
    """An index with tensors in it."""

    template: object
    values: list[Value]


@dataclass
class Mixed:
    """The state of a reference that is a view on some devices and a copy on others."""

    dispatcher: Dispatcher
    shares: tuple[bool, ...] | None
    """Whether it is a view, for each device. `None` if that is known only at replay."""
    seen: Value
    """The parent's value when the two last agreed."""
    key: Key | None = None
    """During tracing: the index that made the reference, if that has tensors in place of integers."""

    def read_request(self, view: View, base: Value, own: Value) -> Request:
        """The request that recomputes the reference's value after its parent has changed."""
        if self.key is not None:
            call = Instruction(operator.getitem, (Operand(len(self.key.values)), self.key.template), {})
            return Request("getitem", call, [*self.key.values, base], [own.spec])
        if self.shares is None:
            call = Instruction(read_through, (self._index(view), view, Operand(0), Operand(1)), {})
            return Request("view", call, [base, own], [own.spec], self._replicated(view))
        call = Instruction(pick, (PerDevice(tuple(map(int, self.shares))), [Operand(0), Operand(1)]), {})
        return Request("view", call, [own, base.seen_through(view, own.spec)], [own.spec], [False])

    def write_request(self, view: View, base: Value, own: Value, holder: "Reference") -> Request:
        """The request that writes the reference's value back to its parent."""
        if self.key is not None:
            at = len(self.key.values)
            call = Instruction(operator.setitem, (Operand(at), self.key.template, Operand(at + 1)), {}, 0, (at,))
            return Request("setitem", call, [*self.key.values, base, own], (), targets=[(at, holder)])
        args = self.shares and PerDevice(self.shares), self._index(view), view, Operand(0), Operand(1)
        call = Instruction(write_through, args, {}, 0, (0,))
        return Request("view", call, [base, own], (), self._replicated(view), targets=[(0, holder)])

    def _index(self, view: View) -> PerDevice | int:
        """The device index that each device passes to the view op."""
        return PerDevice(tuple(range(self.dispatcher.count))) if view.varies else 0

    def _replicated(self, view: View) -> list[bool] | None:
        """The `replicated` field of the requests that keep the reference and its parent equal."""
        return None if self.shares is None and not view.varies else [False]


@functools.lru_cache(maxsize=1024)
def replicated_spec(meta: ArrayMeta, count: int) -> TensorSpec:
    return spec_of((meta,) * count)


def _replicated_value(array: Array, count: int) -> Value:
    return Value(Storage([array] * count), replicated_spec(meta_of(array), count), True)


def _has_same_bits(first: Array | None, second: Array) -> bool:
    """Whether two arrays of one shape and dtype are equal. `first` is `None` if a step has taken its memory."""
    size = second.itemsize
    words = np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
    return first is not None and np.array_equal(first.view(words), second.view(words))


class Reference(ReferenceBase):
    """The fields are in the core, where the eager path reads them."""

    __slots__ = ()
    value: Value
    parent: "Reference | None"
    dispatcher: Dispatcher
    """Set only if the eager path made the reference."""
    view: View | None
    """The view op, once a view has a value."""
    view_call: tuple[Function, Args, Kwargs]
    """For a view from the eager path that is not by an index: its function, and the arguments after the array."""
    mixed: Mixed | None
    undecided: Undecided | None
    waiting: "weakref.WeakSet[Reference] | None"
    """The undecided references that may turn out to be views of this one."""

    def __init__(self, value: Value) -> None:
        self.value = value
        if open_traces and (trace := trace_hook.current()) is not None:
            self.stamp = trace.stamp

    def _first_value(self) -> Value:
        return self.get() if self.parent is not None else self.dispatcher.locked(self._build_value)

    def get(self) -> Value:
        """The value that the tensor has now."""
        if self.parent is None:
            return trace.value_of(self) if open_traces and (trace := trace_hook.current()) is not None else self.value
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

    def _follow(self, base: Value) -> Value:
        """A view's value, given its parent's."""
        if (view := self.view) is None:
            view = view_of(*self.view_call) if self.key is NO_KEY else view_by(self.key)
            spec = base.spec and outcome_of(view, base.spec).spec
            self.value = value = base.seen_through(view, spec)
            self.view = view
        elif self.mixed is not None:
            if self.mixed.seen is not base:
                if is_out_of_turn(self.mixed.dispatcher):
                    return in_turn(self.mixed.dispatcher, self.get)
                self._refresh(self.mixed, view, base)
            return self.value
        elif (value := self.value).parent is not base:
            self.value = value = base.seen_through(view, value.spec)
        return value

    def _build_value(self) -> Value:
        """Give a reference that holds NumPy's own result a value, and return that. Needs the dispatch lock."""
        if (ndarray := self.ndarray) is not None:
            if type(ndarray) is list:
                value = Value(Storage(ndarray), describe(ndarray), False)
            else:
                value = _replicated_value(ndarray, self.dispatcher.count)
            self.value = value
        return self.value

    def _take_snapshot(self) -> Value:
        """The value of a base that is or was exposed: the last one, if the memory still equals it. Needs the lock."""
        memory, last = self.finished_array(), self.snapshot and self.snapshot()
        if last is not None and _has_same_bits(last.storage.parts[0], memory):
            if not self.is_exposed:
                self.value = last
            return last  # type: ignore[no-any-return]
        self.snapshot = None
        if self.is_exposed:
            value = _replicated_value(copy_with_layout(memory), self.dispatcher.count)
            self.snapshot = weakref.ref(value)
        else:
            value = self.value
        if last is not None:
            value.lineage = last.begin_lineage()
            for recorder in tape_hook.interested([last]):
                recorder._on_escape(last, "The write through NumPy that has changed this array")
        return value

    def update_aliases(self) -> None:
        """After a step has written a snapshot of an exposed base: wait for it, and copy the result to the memory."""
        value = self.value
        wait_step(self.dispatcher, value.storage.step)

        def update() -> None:
            if self.is_ahead and self.value is value:
                if value.storage.failure is None:
                    self.memory[...] = value.parts()[0]
                    self.snapshot = weakref.ref(value)
                self.hold_only(self.memory)

        self.dispatcher.locked(update)

    def _refresh(self, mixed: Mixed, view: View, base: Value) -> None:
        if (trace := trace_hook.current()) is not None and not trace.owns(self):
            trace_hook.refuse("A reshape that is a view on only some devices cannot be used", "Pass it as an argument.")
        (self.value,) = mixed.dispatcher.dispatch(mixed.read_request(view, base, self.value))
        mixed.seen = base

    def top(self) -> "Reference":
        """The base at the root of this reference's chain of views."""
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

        With no outcome, each replay decides which.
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
        """Put off deciding whether this is a view of `parent` until one of them is written."""
        if isinstance(view, View):
            self.undecided = Undecided(parent, lambda: view, view)
        else:
            self.undecided = Undecided(parent, view, None)
        parent.top()._await(self)

    def possible_source(self) -> "tuple[Reference, View] | None":
        """The parent and view op of a reference that has its own value but may be a view, depending on layout."""
        if self.mixed is not None and self.mixed.key is None and self.parent is not None and self.view is not None:
            return self.parent, self.view
        if self.undecided is not None and self.undecided.known is not None:
            return self.undecided.parent, self.undecided.known
        return None

    def mirror(self, dispatcher: Dispatcher, parent: "Reference", key: Key) -> None:
        """Emulate the view ``parent[key]`` by a copy that is kept equal to it, as a trace cannot know the index."""
        self.mixed, self.view = Mixed(dispatcher, (True,) * dispatcher.count, parent.get(), key), view_by(...)
        self.is_opaque = True
        self.writable, self.depth, self.parent = parent.writable, parent.depth + 1, parent

    def forget_sources(self) -> None:
        """Cut the chain of undecided references at one that has turned out to be a copy. Never waits.

        Otherwise ``x = x[indices]`` in a loop, with indices of unknown shape, would keep every earlier `x`.
        """
        ref = self.top()
        while (undecided := ref.undecided) is not None:
            if ref.value.is_ready() and ref.value.storage.failure is None and undecided.view() is None:
                ref.undecided = None
                return
            ref = undecided.parent.top()

    def _await(self, *refs: "Reference") -> None:
        if self.waiting is None:
            self.waiting = weakref.WeakSet()
        self.waiting.update(refs)

    def _decide(self, dispatcher: Dispatcher) -> None:
        """Settle whether an undecided reference is a view or a copy. May wait."""
        if (undecided := self.undecided) is None:
            return
        if (trace := trace_hook.current()) is not None and not trace.owns(self):
            with trace_hook.within(trace.outer):
                self._decide(dispatcher)
            return
        if self.stamp is None:
            wait_step(dispatcher, self.value.storage.step)
        is_alive = self.value.storage.failure is None and (self.stamp is None or trace is not None)
        if is_alive and (view := undecided.view()) is not None:
            parent = undecided.parent
            base = parent.get()
            is_told = base.storage.step is not NEVER or any(
                each.spec and each.spec.laid_out for each in (base, base.ancestry()[0])
            )
            outcome = outcome_of(view, spec_of_value(dispatcher, base)) if is_told else None
            self.attach(dispatcher, parent, base, view, outcome)
        if self.parent is not None and self.waiting:
            self.top()._await(*self.waiting)
        self.undecided = None

    def resolve_views(self, dispatcher: Dispatcher) -> bool:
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
        while ref.parent is not None and ref is not top:  # A view of an undecided parent assumed it was writable.
            self.writable &= ref.writable
            ref = ref.parent
        return self.writable

    def write_back(self) -> None:
        """After a write to a mixed reference, pass the new value on to its parents."""
        ref = self
        while ref.mixed is not None and ref.parent is not None and ref.view is not None:
            mixed, holder = ref.mixed, ref.parent.holder()
            mixed.dispatcher.dispatch(mixed.write_request(ref.view, ref.parent.get(), ref.value, holder))
            mixed.seen = ref.parent.get()
            ref = holder


hooks.reference_type = Reference

"""References: what makes tensors mutable, though values are not.

A *base* holds a value, and a write rebinds it. A *view* holds its parent and a view op, and derives its
value again when the parent has moved on. Two rarer kinds keep NumPy's answer where that is not enough:

- *Undecided*: whether NumPy would give a view depends on something not yet computed. It acts as a base
  until the first write to it or to its parent, which waits and settles it.
- *Mixed*: a view on some devices and a copy on others. It holds a value of its own, which is refreshed
  from the parent, and written back, on the devices where it is a view.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .._dispatch.dispatcher import Dispatcher
from .._dispatch.results import spec_of_value, wait_step
from .._dispatch.value import Request, Value
from .._ops.call import pick
from .._ops.views import Outcome, outcome_of
from .._program.program import Instruction, View
from .._program.template import Operand, PerDevice
from .._program.types import Component


class Undecided(NamedTuple):
    parent: "Reference"
    view: Callable[[], View | None]
    """May wait, for tensors in an index. `None` if they turn out to be arrays, which select a copy."""


@dataclass
class Mixed:
    dispatcher: Dispatcher
    shares: tuple[bool, ...]
    seen: Value
    """The parent's value when the two last agreed."""


def _write_through(is_shared: bool, index: int, view: View, base: Component, own: Component) -> None:
    if is_shared:
        view(base, index)[...] = own


class Reference:
    # Defaults live on the class, since most references set only a value.
    parent: "Reference | None" = None
    view: View
    writable = True
    mixed: Mixed | None = None
    undecided: Undecided | None = None
    waiting: "weakref.WeakSet[Reference] | None" = None
    """The undecided references that may turn out to be views of this one."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def get(self) -> Value:
        """The value that the tensor has now."""
        if self.parent is None:
            return self.value
        chain, ref = [], self
        while ref.parent is not None:
            chain.append(ref)
            ref = ref.parent
        value = ref.get()
        for ref in reversed(chain):
            if ref.mixed is not None:
                ref._refresh(ref.mixed, value)
            elif ref.value.parent is not value:
                ref.value = value.seen_through(ref.view, ref.value.spec)
            value = ref.value
        return value

    def _refresh(self, mixed: Mixed, base: Value) -> None:
        if mixed.seen is not base:
            call = Instruction(pick, (PerDevice(tuple(map(int, mixed.shares))), [Operand(0), Operand(1)]), {})
            inputs = [self.value, base.seen_through(self.view, self.value.spec)]
            (self.value,) = mixed.dispatcher.dispatch(Request("view", call, inputs, [self.value.spec], [False]))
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

    def attach(self, dispatcher: Dispatcher, parent: "Reference", base: Value, view: View, outcome: Outcome) -> None:
        """Become what `outcome` says: a view of `parent`, whose value is `base`, a copy, or a mix."""
        assert outcome.shares is not None
        if not any(outcome.shares):
            self.writable = outcome.writable
            return
        self.view, self.writable = view, outcome.writable and parent.writable
        if all(outcome.shares):
            self.value = base.seen_through(view, outcome.spec)
        else:
            self.mixed = Mixed(dispatcher, outcome.shares, base)
        self.parent = parent

    def leave_undecided(self, parent: "Reference", view: Callable[[], View | None]) -> None:
        self.undecided = Undecided(parent, view)
        parent.top()._await(self)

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
        wait_step(dispatcher, self.value.cell.step)
        if self.value.cell.failure is None and (view := undecided.view()) is not None:
            parent = undecided.parent
            base = parent.get()
            self.attach(dispatcher, parent, base, view, outcome_of(view, spec_of_value(dispatcher, base)))
            if self.parent is not None and self.waiting:
                parent.top()._await(*self.waiting)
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
        while ref.mixed is not None and ref.parent is not None:
            mixed, holder = ref.mixed, ref.parent.holder()
            indices = PerDevice(tuple(range(len(mixed.shares))))
            args = PerDevice(mixed.shares), indices, ref.view, Operand(0), Operand(1)
            call = Instruction(_write_through, args, {}, 0, (0,))
            mixed.dispatcher.dispatch(
                Request("view", call, [ref.parent.get(), ref.value], (), [False], targets=[(0, holder)])
            )
            mixed.seen = ref.parent.get()
            ref = holder

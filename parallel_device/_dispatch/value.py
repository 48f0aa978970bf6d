"""Values, which never change, and requests to make more."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._ir.metadata import TensorSpec
from .._ir.program import Instruction, Path, View, follow
from .._ir.types import Component, Number
from .._runtime.failure import Failure
from .._runtime.slot import Routine
from .._runtime.step import Step, Storage


class Lineage:
    """An identity that the successive values of one tensor share."""

    def __init__(self, *, is_variable: bool = False) -> None:
        self.is_variable = is_variable


class Value:
    """One array per device: a storage, seen through the views in `path`.

    A write may reuse the storage's buffers. Whoever keeps a value beyond one call must therefore `hold` it.
    """

    __slots__ = ("__weakref__", "lineage", "parent", "path", "replicated", "spec", "storage")

    def __init__(
        self,
        storage: Storage,
        spec: TensorSpec | None,
        replicated: bool,
        parent: "Value | None" = None,
        path: Path = (),
    ):
        self.storage = storage
        self.spec = spec
        self.replicated = replicated
        self.parent = parent
        """The value that the last view in `path` was taken of."""
        self.path = path
        self.lineage: Lineage | None = None
        if parent is None:
            storage.owner, storage.is_inferred = weakref.ref(self), spec is not None and spec.laid_out

    def seen_through(self, view: View, spec: TensorSpec | None) -> "Value":
        return Value(self.storage, spec, self.replicated and not view.varies, self, self.path + (view,))  # noqa: RUF005

    def ancestry(self) -> list["Value"]:
        """The values from the one that owns the storage down to this one."""
        chain = [self]
        while (parent := chain[-1].parent) is not None:
            chain.append(parent)
        return chain[::-1]

    def rebased(self, root: "Value") -> "Value":
        """The same views of a later value."""
        for value in self.ancestry()[1:]:
            root = root.seen_through(value.path[-1], value.spec)
        return root

    def current(self) -> "Value":
        """This value, or its successor if another thread's write has just taken its buffers."""
        if (holder := self.storage.moved_to) is None:
            return self
        if holder is self.storage:  # It is a tracer.
            self.storage.moved_to.check_use()
            return self
        return self.rebased(holder.value)

    def begin_lineage(self) -> Lineage:
        """The value's lineage, created if need be, which a write is about to pass on."""
        self.lineage = self.lineage or Lineage()
        return self.lineage

    @property
    def size(self) -> int:
        """The elements that an op on it visits, counting a replicated value once. Its spec must be known."""
        assert self.spec is not None
        return self.spec.total // len(self.spec.metas) if self.replicated else self.spec.total

    def is_ready(self) -> bool:
        return self.storage.step is None

    def parts(self) -> list[Component]:
        """Each component, if they are finished and in this process."""
        parts, path = self.storage.parts, self.path
        return [follow(part, path, index) for index, part in enumerate(parts)] if path else parts


class Holder(Protocol):
    """A mutable reference to a value, which a write rebinds."""

    value: Value

    @property
    def is_ahead(self) -> bool:
        """Whether it has aliases, which do not see the value that a write has given it."""

    def update_aliases(self) -> None: ...


@dataclass(slots=True, eq=False)
class Request:
    """An instruction, and the values to run it on."""

    name: str
    instruction: Instruction
    inputs: list[Value]
    specs: Sequence[TensorSpec | None]
    """One per output. A write has one output per holder, and takes their specs from the values it replaces."""
    replicated: Sequence[bool] | None = None
    """For each output. By default, an output is replicated if every input is."""
    small: bool = False
    """Whether the op is built in and cheap, so that it may run on the caller's thread while the devices are idle."""
    fusible: bool = False
    """Whether the op may be held back briefly, to be fused with the ops that follow."""
    scalars: tuple[Number, ...] = ()
    """The operands that follow `inputs`."""
    targets: Sequence[tuple[int, Holder]] = ()
    """The position of each input that it writes through, and the holder of that input's storage."""
    on_retire: tuple[Callable[[Failure | None], None], ...] = ()
    """Called under the dispatch lock, with the failure if there was one."""
    is_awaited: bool = True
    """Whether a device that is not async waits for it."""
    is_joined: bool = False
    """Whether the op is a function whose caller waits for it straight away."""
    copies_files: bool = False
    """Whether the step reads snapshots of the inputs that are mapped files."""
    recorders: Sequence[Any] = ()
    """The tapes that want it."""
    wrapper: object = None
    """For a user's function: what `op` made of it, under which a gradient may be registered."""
    is_builtin: bool = False
    """Whether the op is a routine that needs nothing from its slot, such as a NumPy function run like a user's."""
    rebinds: Sequence[tuple[int, Holder]] = ()
    """For a replay: the outputs that are new values of holders, by position."""
    size: int = 0
    """For a replay: how much work it is, in elements."""
    step: Step = field(init=False)
    """The op's step, set when the op is published."""

    def can_join_window(self) -> bool:
        """Whether the op may be held back, so that it and its neighbours fuse."""
        if isinstance(function := self.instruction.function, Routine):
            return function.can_join_window
        return (self.fusible or self.small) and self.instruction.is_data

    def is_whole(self, has_replicated_inputs: bool) -> bool:
        """Whether computing the op once will do for every device."""
        if isinstance(self.instruction.function, Routine):
            return has_replicated_inputs and self.is_builtin
        return has_replicated_inputs and all(self.replicated or ())

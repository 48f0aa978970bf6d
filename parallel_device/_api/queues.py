"""Named queues between the host and running functions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from .._dispatch import trace_hook
from .._dispatch.queues import Entry, Lanes, Row
from .._dispatch.results import flush_graph_async, hold, on_host, read
from .._dispatch.value import Value
from .._ir.metadata import common_dtype, describe, listing
from .._ir.trees import flatten, is_number_list
from .._ops.user_functions import keep, lend
from .._runtime.slot import Slot, current
from .._runtime.step import Storage, Unplaced
from .._status import QueueClosedError
from .._tensor.handle import Handle
from .._tensor.host_escapes import check_escape
from .._tensor.operands import host_array, replicated_snapshot

if TYPE_CHECKING:
    from .._tensor.tensor import ParallelTensor
    from .device import ParallelDevice

_NOT_RECORDED = "A queue cannot be used on the host", "Use it outside, or inside a function given to op()."


class Queue:
    """A FIFO queue with one lane per device. Make one with `ParallelDevice.queue`.

    On the host it moves whole tensors, or trees of them. Inside a function it moves that device's component.
    """

    def __init__(self, device: "ParallelDevice | None", name: str, lanes: Lanes | None) -> None:
        self._device = device
        self._lanes = lanes
        self._name = name

    def __reduce__(self) -> tuple[type["Queue"], tuple[None, str, None]]:
        """Pickle only the name, by which a remote worker finds the queue."""
        return Queue, (None, self._name, None)

    def _own_slot(self) -> Slot | None:
        """The running slot if the caller is inside a function on the queue's device, and otherwise `None`."""
        slot = current.slot
        is_inside = slot is not None and (self._device is None or slot.home is self._device._dispatcher)
        if self._device is None and not is_inside:
            raise RuntimeError(f"This copy of the queue {self._name!r} works only inside a function on its device.")
        return slot if is_inside else None

    def _on_host(self) -> tuple["ParallelDevice", Lanes]:
        if self._own_slot() is not None:
            raise RuntimeError(f"The queue {self._name!r} cannot be awaited inside a function. Use put and get there.")
        assert self._device is not None and self._lanes is not None
        trace_hook.refuse(*_NOT_RECORDED)
        return self._device, self._lanes

    def put(self, x: object, timeout: float | None = None) -> None:
        """Add an item, waiting while the queue is full. The item itself need not be finished."""
        if (slot := self._own_slot()) is not None:
            leaves, structure = flatten(x, is_number_list)
            leaves = [host_array(leaf) if type(leaf) is list else leaf for leaf in leaves]
            parts = keep(leaves, slot)
            slot.synchronize(parts)
            return slot.home.queues.lanes(self._name).put_entry(slot.step, slot.index, structure, parts, timeout)  # type: ignore[no-any-return]
        device, lanes = self._on_host()
        return lanes.put_row(_row(device, x), timeout)

    async def put_async(self, x: object) -> None:
        """The async version of `put`, for the host. If it is cancelled, the item was not added."""
        device, lanes = self._on_host()
        await flush_graph_async(device._dispatcher)
        await lanes.put_row_async(_row(device, x))

    def get(self, timeout: float | None = None) -> Any:
        """Take the oldest item, waiting while there is none. Raises `QueueClosedError` once closed and drained."""
        if (slot := self._own_slot()) is not None:
            item = slot.home.queues.lanes(self._name).get_entry(slot.step, slot.index, timeout)
            parts = (
                [slot.fetch(value.storage, value.path) for value in item.values] if type(item) is Row else item.parts
            )
            return item.structure.unflatten([lend(part, slot) for part in parts])
        device, lanes = self._on_host()
        return _tensors(device, lanes.get_row(timeout), self._name)

    async def get_async(self) -> Any:
        """The async version of `get`, for the host. If it is cancelled, no item was taken."""
        device, lanes = self._on_host()
        return _tensors(device, await lanes.get_row_async(), self._name)

    def close(self) -> None:
        """Refuse further items. Those already in the queue can still be taken. On the host, it does not wait.

        Inside a function it closes that device's lane, and the other lanes close when the function ends.
        """
        if (slot := self._own_slot()) is not None:
            slot.home.queues.lanes(self._name).close_lane(slot.step, slot.index)
        else:
            assert self._lanes is not None
            self._lanes.close()

    def _is_another_closed(self) -> bool:
        """Whether this queue is still open, so a `QueueClosedError` came from a function that used another queue."""
        return self._lanes is not None and not self._lanes.is_closing()

    def __iter__(self) -> Iterator[Any]:
        while True:
            try:
                item = self.get()
            except QueueClosedError:
                if self._is_another_closed():
                    raise
                return
            yield item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """Await the next item, until the queue is closed and drained. If it is cancelled, no item was taken."""
        try:
            return await self.get_async()
        except QueueClosedError:
            if self._is_another_closed():
                raise
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<Queue {self._name!r}>"


def _row(device: "ParallelDevice", x: object) -> Row:
    dispatcher = device._dispatcher
    leaves, structure = flatten(x, is_number_list)
    for leaf in leaves:
        if isinstance(leaf, Handle):
            check_escape(leaf, "A queue")
    values = [
        hold(dispatcher, leaf._value_on(device)) if isinstance(leaf, Handle) else replicated_snapshot(dispatcher, leaf)
        for leaf in leaves
    ]
    return Row(structure, values)


def _tensor_for(device: "ParallelDevice", value: Value) -> "ParallelTensor":
    """A tensor for a value that the host put in a queue. The value is held, so the first write makes a copy."""
    tensor = device._wrap(value)
    if not value.path:
        return tensor
    if not value.is_ready() or value.storage.failure is not None:
        return tensor.copy("K")
    # A function may be occupying the workers, so the view is copied without them.
    dispatcher = device._dispatcher
    parts, arrays = [], []
    for index, (slot, (part,)) in enumerate(zip(dispatcher.backend.slots, read(dispatcher, [value]))):
        is_native = slot.owns(part)
        arrays.append(slot.private_copy(part) if is_native else on_host(dispatcher, part, index).copy("K"))
        parts.append(arrays[-1] if is_native else dispatcher.backend.placed(arrays[-1]))
    return device._wrap(Value(Storage(parts), describe(arrays), value.replicated))


def _tensors(device: "ParallelDevice", items: list[Row | Entry], name: str) -> object:
    """The tree of tensors made of `items`, which holds one item from the head of each lane."""
    if type(row := items[0]) is Row and all(item is row for item in items):
        return row.structure.unflatten([_tensor_for(device, value) for value in row.values])
    structures = [item.structure for item in items]
    if any(structure != structures[0] for structure in structures):
        raise ValueError(
            f"The devices put different trees in the queue {name!r}: {listing(device.devices, structures)}."
        )
    columns = []
    for index, item in enumerate(items):
        if isinstance(item, Row):
            (parts,) = read(device._dispatcher, item.values, [index])
            columns.append(list(map(device._dispatcher.backend.taken_back, parts)))
        else:
            columns.append(item.parts)
    tensors = []
    for leaves in zip(*columns):
        arrays = [part.host if type(part) is Unplaced else part for part in leaves]
        common_dtype([array.dtype for array in arrays], device.devices, f"An item of the queue {name!r}")
        tensors.append(device._wrap(Value(Storage(list(leaves)), describe(arrays), False)))
    return structures[0].unflatten(tensors)

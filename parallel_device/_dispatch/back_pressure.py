"""Back-pressure: the limits on unfinished ops and the memory that they hold. Called under the dispatch lock."""

import math
import weakref
from collections.abc import Sequence
from functools import partial

from .._runtime.step import Step, Storage
from .._runtime.waiting import atomically
from .value import Value

MOST_DROPPED = 2**25
"""Unfinished ops may hold this many bytes of inputs that the program has dropped, or else one larger input."""
_LEAST_NOTED = 2**14


class BackPressure:
    """Decides when a caller must wait before it dispatches another op."""

    def __init__(self, op_limit: float, byte_limit: float) -> None:
        self.op_limit = op_limit
        self._byte_limit = byte_limit
        self._snapshots: set[Storage] = set()
        self.snapshot_bytes = 0
        self._charged = 0
        """The bytes that only unfinished ops held at the last count, and those of every snapshot since."""
        self._recount_at = 0
        self._inputs: list[tuple[weakref.ref[Storage], int]] = []
        """Finished arrays that unfinished steps were the first to read, with their bytes."""
        self._uncounted = 0
        """The bytes added to `_inputs` since it was last counted."""

    def note_inputs(self, values: Sequence[Value]) -> bool:
        """Note the finished arrays that an op is the first to read. True if it is time to ask `holds_too_much`.

        It needs no lock: a note that is lost to another thread only puts off a wait.
        """
        for value in values:
            if (
                value.storage.step is None
                and not value.storage.last_use
                and (root := value.ancestry()[0]).spec is not None
            ):
                if (size := root.size * root.spec.dtype.itemsize) >= _LEAST_NOTED and self._byte_limit < math.inf:
                    self._inputs.append((weakref.ref(value.storage), size))
                    self._uncounted += size
        return self._uncounted >= MOST_DROPPED // 8

    def holds_too_much(self, in_flight: Sequence[Step], last_id: int) -> bool:
        """Whether unfinished ops hold more than `MOST_DROPPED` allows."""
        oldest = in_flight[0].id if in_flight else last_id + 1
        held = {
            storage: size
            for reference, size in self._inputs
            if (storage := reference()) is not None and not 0 < storage.last_use < oldest
        }
        self._inputs, self._uncounted = [(weakref.ref(storage), size) for storage, size in held.items()], 0
        dropped = [size for storage, size in held.items() if storage.last_use and not storage.is_needed_after(last_id)]
        return sum(dropped) > max([MOST_DROPPED, *dropped])

    def is_full(self, in_flight: int, last_id: int) -> bool:
        """Whether unfinished ops have reached the op limit, or hold the byte limit in snapshots."""
        if in_flight >= self.op_limit:
            return True
        if self.snapshot_bytes < self._byte_limit or not in_flight:
            return False
        # Data that the user still holds as a tensor would not be freed by waiting. Finding it takes a pass over
        # every snapshot, so while there are many and the limit is far, a recent count will do.
        if self._charged >= self._byte_limit or last_id >= self._recount_at:
            self._charged = sum(
                storage.snapshot_bytes for storage in self._snapshots if not storage.is_needed_after(last_id)
            )
            self._recount_at = last_id + len(self._snapshots) // 16
        return self._charged >= self._byte_limit

    def charge(self, storage: Storage) -> None:
        """Count a snapshot that an unfinished step reads."""
        if storage not in self._snapshots:
            self._charged += storage.snapshot_bytes
            total = self.snapshot_bytes + storage.snapshot_bytes
            atomically(partial(self._snapshots.add, storage), partial(setattr, self, "snapshot_bytes", total))

    def release(self, step: Step, is_last: bool) -> None:
        """Stop counting the snapshots that a retired step read last. `is_last` also drops those that Ctrl-C left."""
        for storage in list(self._snapshots) if is_last else [storage for storage, _ in step.inputs]:
            if (is_last or storage.last_use <= step.id) and storage in self._snapshots:
                self._snapshots.remove(storage)
                self.snapshot_bytes -= storage.snapshot_bytes

"""The in-flight limits. Called under the dispatch lock."""

from functools import partial

from .._runtime.step import Cell, Step
from .._runtime.waiting import atomically


class Admission:
    def __init__(self, op_limit: float, byte_limit: float) -> None:
        self.op_limit = op_limit
        self._byte_limit = byte_limit
        self._snapshots: set[Cell] = set()
        self.snapshot_bytes = 0
        self._charged = 0
        """The bytes that only unfinished ops held at the last count, and those of every snapshot since."""
        self._recount_at = 0

    def is_full(self, in_flight: int, last_id: int) -> bool:
        if in_flight >= self.op_limit:
            return True
        if self.snapshot_bytes < self._byte_limit or not in_flight:
            return False
        # Data that the user still holds as a tensor would not be freed by waiting. Finding it takes a pass over
        # every snapshot, so while there are many and the limit is far, a recent count will do.
        if self._charged >= self._byte_limit or last_id >= self._recount_at:
            self._charged = sum(cell.snapshot_bytes for cell in self._snapshots if not cell.is_needed_after(last_id))
            self._recount_at = last_id + len(self._snapshots) // 16
        return self._charged >= self._byte_limit

    def charge(self, cell: Cell) -> None:
        """Count a snapshot that an unfinished step reads."""
        if cell not in self._snapshots:
            self._charged += cell.snapshot_bytes
            total = self.snapshot_bytes + cell.snapshot_bytes
            atomically(partial(self._snapshots.add, cell), partial(setattr, self, "snapshot_bytes", total))

    def release(self, step: Step, is_last: bool) -> None:
        """Stop counting what only a retired step still read. The last also frees what Ctrl-C left behind."""
        if self._snapshots:
            for cell in list(self._snapshots) if is_last else [cell for cell, _ in step.inputs]:
                if (is_last or cell.last_use <= step.id) and cell in self._snapshots:
                    self._snapshots.remove(cell)
                    self.snapshot_bytes -= cell.snapshot_bytes

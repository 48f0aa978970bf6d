"""What errors say about a worker's memory."""

from typing import Any


def memory_advice(worker: dict[str, Any]) -> str:
    """For a worker as the scheduler describes it: its limit, Dask's rule and the remedy. Empty if it has no limit."""
    if not (limit := worker.get("memory_limit")):
        return ""
    return (
        f" Its memory limit is {limit / 1e6:.0f} MB. Dask cannot spill components, so it pauses a worker that nears "
        "its limit, and then restarts it. If memory ran out, raise memory_limit, use more workers, or keep fewer "
        "tensors."
    )

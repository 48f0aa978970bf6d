"""Keeps Dask from stopping a worker that a device is using.

The scheduler counts an actor as neither work nor data, so ``idle_timeout`` and ``adapt()`` would take its worker for
idle. Both respect a long-running task.
"""

import asyncio
from typing import Any

import distributed
from distributed.worker_state_machine import SecedeEvent

_CHECK_SECONDS = 0.2


async def hold_worker(key: str) -> None:
    """Run as the task `key` until its future is released or its client goes away. Takes no thread."""
    worker: Any = distributed.get_worker()
    task = worker.state.tasks[key]
    if task.state == "executing":  # distributed.secede works only for a task that has a thread.
        worker.handle_stimulus(SecedeEvent(key=key, compute_duration=0.0, stimulus_id=key))
    while task.state == "long-running":  # Dask does not interrupt a task that it cancels.
        await asyncio.sleep(_CHECK_SECONDS)

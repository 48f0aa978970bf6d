"""Recordings that a worker keeps, so that a replay is sent as a name and its inputs.

`SentRecordings` belongs to a link's sender thread, and `WorkerRecordings` to the worker's event loop.
"""

import dataclasses
import functools
import weakref
from queue import SimpleQueue
from typing import Any

import cloudpickle

from ..._ir.program import Instruction
from ..._runtime.slot import Routine
from .wire import Packed

_cached_dumps = functools.lru_cache(maxsize=1024)(cloudpickle.dumps)
_cached_loads = functools.lru_cache(maxsize=1024)(cloudpickle.loads)


def _without_recording(replay: Any) -> Instruction:
    """The call that makes the routine again, once it is given its recording."""
    names = [field.name for field in dataclasses.fields(replay) if field.init and field.name != "recording"]
    return Instruction(type(replay), (), {name: getattr(replay, name) for name in names})


class SentRecordings:
    """The recordings that one worker has been sent, and that the client can still replay."""

    def __init__(self, inbox: SimpleQueue[Any]) -> None:
        self._inbox = inbox
        self._sent = weakref.WeakSet[Any]()

    def pack(self, instruction: Instruction, messages: list[Any]) -> Packed:
        """An instruction, pickled. A recording that is new to the worker is added to `messages`."""
        function, name = instruction.function, None
        if isinstance(function, Routine) and (recording := getattr(function, "recording", None)) is not None:
            instruction, name = _without_recording(function), recording.name
            if recording not in self._sent:
                messages.append(("keep", name, cloudpickle.dumps(recording)))
                self._sent.add(recording)
                weakref.finalize(recording, self._inbox.put, ("forget", name)).atexit = False
        dumps = _cached_dumps if instruction.is_data else cloudpickle.dumps
        return Packed(dumps(instruction), instruction.is_data, name)


class WorkerRecordings(dict[str, object]):
    """A worker's recordings, by name. Each stays pickled until a replay needs it, so an error fails that step."""

    def unpack(self, packed: Packed) -> Instruction:
        instruction: Instruction = (_cached_loads if packed.is_data else cloudpickle.loads)(packed.pickled)
        if packed.recording is None:
            return instruction
        if isinstance(recording := self[packed.recording], bytes):
            recording = self[packed.recording] = cloudpickle.loads(recording)
        return Instruction(instruction.function(recording, **instruction.kwargs), (), {})

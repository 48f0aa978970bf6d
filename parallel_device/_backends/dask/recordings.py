"""Recordings that a worker keeps, so that a replay is sent as a name and its inputs.

`Sent` belongs to a link's sender thread, and `Kept` to the worker's event loop.
"""

import dataclasses
import io
import weakref
from queue import SimpleQueue
from typing import Any

import cloudpickle

from ..._compiler.recordings import Facts, Recording
from ..._program.program import Instruction
from ..replay import Replay
from .wire import Packed, pack_instruction, portable, unpack_instruction


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: object) -> Any:
        if type(item) is Facts and item.errstate:
            return Facts, tuple(item._replace(errstate=portable(item.errstate)))
        return super().reducer_override(item)


def _without_recording(replay: Replay) -> Instruction:
    """The call that makes the routine again, once it is given its recording."""
    names = [field.name for field in dataclasses.fields(replay) if field.init and field.name != "recording"]
    return Instruction(type(replay), (), {name: getattr(replay, name) for name in names})


class _Lease:
    """Dropping this frees a recording on the worker."""

    def __init__(self, inbox: SimpleQueue[Any], name: str) -> None:
        self._inbox = inbox
        self._name = name

    def __del__(self) -> None:
        self._inbox.put(("forget", self._name))


class Sent:
    """The recordings that one worker has been sent, and that the client can still replay."""

    def __init__(self, inbox: SimpleQueue[Any]) -> None:
        self._inbox = inbox
        self._leases: weakref.WeakKeyDictionary[Recording, _Lease] = weakref.WeakKeyDictionary()

    def pack(self, instruction: Instruction, messages: list[Any]) -> Packed:
        """Any instruction, for the wire. A recording that is new to the worker is added to `messages`."""
        if not isinstance(instruction.function, Replay):
            return pack_instruction(instruction)
        if (recording := instruction.function.recording) not in self._leases:
            _Pickler(file := io.BytesIO()).dump(recording)
            messages.append(("keep", recording.name, file.getvalue()))
            self._leases[recording] = _Lease(self._inbox, recording.name)
        return pack_instruction(_without_recording(instruction.function))._replace(recording=recording.name)


class Kept(dict[str, Recording | bytes]):
    """A worker's recordings, by name. Each stays pickled until a replay needs it, whose step then has any error."""

    def unpack(self, packed: Packed) -> Instruction:
        instruction = unpack_instruction(packed)
        if packed.recording is None:
            return instruction
        if isinstance(recording := self[packed.recording], bytes):
            recording = self[packed.recording] = cloudpickle.loads(recording)
        return Instruction(instruction.function(recording, **instruction.kwargs), (), {})

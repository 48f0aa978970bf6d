"""Finds fast paths that raise where the slow path does not. Their results are right, so no other check sees them."""

import contextlib
import dis
import gc
import os
import sys
import traceback

import pytest

import parallel_device
from parallel_device._runtime import fallback
from parallel_device._runtime.step import Step

PACKAGE = os.path.dirname(parallel_device.__file__) + os.sep


def entry_frame():
    """The call through which this thread last entered the package."""
    entry = None
    for frame, _ in traceback.walk_stack(sys._getframe(3)):
        if frame.f_code.co_filename.startswith(PACKAGE):
            entry = frame
        elif entry is not None and "numpy" not in frame.f_code.co_filename:
            break
    return entry


class Fallbacks:
    """An error is accounted for if its call ends by raising, or if a step fails with one of its type."""

    def __init__(self):
        self.open_calls, self.returned, self.step_errors = [], [], set()

    def note(self, error):
        found = type(error), "".join(traceback.format_exception(error))
        if (frame := entry_frame()) is not None:
            self.open_calls.append((frame, *found))
            return

        def on_entry(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
                sys.setprofile(None)
                self.open_calls.append((frame, *found))

        sys.setprofile(on_entry)  # The core was called by the user's code, and is about to call the full path.

    def release_frames(self, *_):
        """A finished frame keeps its variables alive, which tests of lifetimes would notice."""
        running = {id(frame) for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)}
        for call in [call for call in self.open_calls if id(call[0]) not in running]:
            self.open_calls.remove(call)
            if dis.opname[call[0].f_code.co_code[call[0].f_lasti]].startswith("RETURN"):
                self.returned.append(call[1:])

    def hidden(self):
        """The tracebacks of the errors that the slow path did not meet."""
        self.release_frames()
        errors = self.returned + [call[1:] for call in self.open_calls]
        return [text for kind, text in errors if kind not in self.step_errors]


@contextlib.contextmanager
def watching_fallbacks():
    found, fail = Fallbacks(), Step.fail

    def before_collection(phase, _):
        if phase == "start" and found.open_calls:
            found.release_frames()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fallback, "listeners", [found.note])
        patch.setattr(Step, "fail", lambda step, at, error: found.step_errors.add(type(error)) or fail(step, at, error))
        gc.callbacks.append(before_collection)
        try:
            yield found
        finally:
            gc.callbacks.remove(before_collection)

"""Warnings that name the user's line, however deep in the package they arise. Any thread may warn.

NumPy blames its caller, which is our code, often on a worker thread. Catching warnings around each call would be slow,
and is not safe between threads. So this wraps the hook through which Python shows every warning, and issues ours again
at the user's line. All other warnings pass through unchanged.
"""

import contextvars
import functools
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any

import numpy as np

from .._native.core import give_flags, hooks, is_in_eager_op

Site = tuple[str, int]
"""The file and line that dispatched an op."""

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARIES = (PACKAGE, os.path.dirname(np.__file__) + os.sep)
GENERATED = PACKAGE + "<recording>"
"""The file name of generated code. Its global ``sites`` has the site of each of its lines."""

running_site: contextvars.ContextVar[Site | None] = contextvars.ContextVar("running_site", default=None)
"""The call site of the running op. Set wherever an op runs after its call has returned."""

_show = warnings._showwarnmsg  # type: ignore[attr-defined]

warning_filters: Callable[[], Sequence[Any]] = getattr(
    warnings, "_get_filters", functools.partial(getattr, warnings, "filters")
)
"""From Python 3.14, a context may have filters of its own, which ``warnings.filters`` does not show."""


def _library_frames(frame: FrameType | None) -> tuple[list[FrameType], FrameType | None]:
    """The innermost frames that are ours or NumPy's, and the frame that called them."""
    frames = []
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frames.append(frame)
        frame = frame.f_back
    return frames, frame


def _site_of(frames: list[FrameType], caller: FrameType | None) -> Site | None:
    """The line to blame, or `None` if the package had no part in the call."""
    for frame in frames:
        if frame.f_code.co_filename == GENERATED and frame.f_lineno in frame.f_globals["sites"]:
            site: Site = frame.f_globals["sites"][frame.f_lineno]
            return site
    is_ours = is_in_eager_op() or any(frame.f_code.co_filename.startswith(PACKAGE) for frame in frames)
    if caller is None or not is_ours:
        return None
    return running_site.get() or (caller.f_code.co_filename, caller.f_lineno)


@functools.lru_cache(maxsize=256)
def _module_at(file: str) -> dict[str, Any]:
    """What `warnings.warn_explicit` needs to know of a file: its module's name, and the warnings that it has had."""
    names = [
        name for name, module in sys.modules.copy().items() if getattr(module, "__dict__", {}).get("__file__") == file
    ]
    return {"module": names[0] if names else "__main__", "registry": {}}


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or bool(pattern == text if isinstance(pattern, str) else pattern.match(text))


class LateWarnings:
    """Issues the warnings of an op that has been held back, under the filters that stood when it was called.

    It is the log of ``np.errstate`` in the op's context, so NumPy tells it of floating-point errors.
    """

    def __init__(self) -> None:
        self._filters = warning_filters()
        self._entries = list(self._filters)
        self._show = warnings._showwarnmsg_impl  # type: ignore[attr-defined]
        self._shown: set[tuple[str, Site]] = set()

    def write(self, line: str) -> None:
        self.issue(RuntimeWarning(line.removeprefix("Warning: ").strip()), running_site.get() or call_site())

    def issue(self, warning: Any, site: Site) -> None:
        if warning_filters() is self._filters and self._filters == self._entries:
            warnings.warn_explicit(warning, type(warning), *site, **_module_at(site[0]))
        elif not self._ignores(warning, site) and (str(warning), site) not in self._shown:
            self._shown.add((str(warning), site))
            self._show(warnings.WarningMessage(warning, type(warning), *site))

    def _ignores(self, warning: Warning, site: Site) -> bool:
        for action, text, category, module, line in self._entries:
            if isinstance(warning, category) and line in (0, site[1]) and _matches(text, str(warning)):
                if _matches(module, _module_at(site[0])["module"]):
                    return bool(action == "ignore")
        return False


def _late_context() -> contextvars.Context:
    """A copy of the caller's context, in which floating-point errors that would warn go to a `LateWarnings`."""
    context = contextvars.copy_context()
    modes: Any = {flag: "log" for flag, mode in np.geterr().items() if mode == "warn"}
    context.run(np.seterr, **modes)
    context.run(np.seterrcall, LateWarnings())
    return context


def _show_at_users_line(warning: warnings.WarningMessage) -> None:
    frames, caller = _library_frames(sys._getframe(1))
    site = _site_of(frames, caller) if warning.filename.startswith(LIBRARIES) else None
    if site is None or site[0].startswith(LIBRARIES):
        _show(warning)
        return
    for frame in frames:  # Python has noted the warning against the library's line, and would not show it again.
        if frame.f_code.co_filename == warning.filename:
            frame.f_globals.get("__warningregistry__", {}).clear()
    if isinstance(late := np.geterrcall(), LateWarnings):
        late.issue(warning.message, site)
    else:
        warnings.warn_explicit(warning.message, warning.category, *site, **_module_at(site[0]))


warnings._showwarnmsg = _show_at_users_line  # type: ignore[attr-defined]


def portable(errstate: dict[str, str]) -> dict[str, str]:
    """An ``np.errstate`` for another process. A callback cannot be sent, so the modes that use one warn instead."""
    return {flag: "warn" if mode in ("call", "log") else mode for flag, mode in errstate.items()}


def locate() -> tuple[Site, Hashable]:
    """The user's innermost call site, and a key for the bytecode instruction that is running there."""
    frame = sys._getframe(2)
    while (code := frame.f_code).co_filename.startswith(LIBRARIES) and (caller := frame.f_back) is not None:
        frame = caller
    return (code.co_filename, frame.f_lineno), (id(code), frame.f_lasti)


def call_site() -> Site:
    return locate()[0]


@functools.lru_cache(maxsize=1024)
def _line_at(code: CodeType, offset: int) -> int:
    """Some instructions have no line, such as a jump back to the top of a loop. They get the last one before them."""
    lines = [line for start, _, line in code.co_lines() if start <= offset and line is not None]
    return lines[-1] if lines else 0


def site_at(code: CodeType | None, offset: int) -> Site:
    """The site of the instruction at an offset in a code object."""
    return ("", 0) if code is None else (code.co_filename, _line_at(code, offset))


def _warn_late(name: str, flags: int, code: CodeType | None, offset: int) -> None:
    """Warn of the floating-point flags of an op in the lazy graph."""
    running_site.set(site_at(code, offset))
    give_flags(name, flags)


def _hide_frames(error: Exception) -> Exception:
    """Take the package's frames out of an error's traceback, unless Python runs with ``-X dev``."""
    kept, entry = None, error.__traceback__
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        file = entry.tb_frame.f_code.co_filename
        if sys.flags.dev_mode or not (file.startswith(PACKAGE) or file.endswith(".pxi")):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(kept)


hooks.warn_late, hooks.late_context, hooks.libraries = _warn_late, _late_context, LIBRARIES
hooks.hide_frames = _hide_frames

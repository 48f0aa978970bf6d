"""Host escapes: uses of a watched tensor on the host, where no tape can follow. None may lose a gradient silently."""

from .._dispatch import tape_hook
from .handle import Handle

CARRIERS = "fcVSU"
"""The dtype kinds that can hold a real number. ``V`` covers records, and floats that NumPy itself lacks."""


def check_escape(tensor: Handle, purpose: str) -> None:
    """Raise `TypeError` if `purpose`, which no gradient flows through, is about to use a watched tensor."""
    if not is_watched(tensor) or tensor._spec().dtype.kind not in CARRIERS:
        return
    value = tensor._stored()._ref.get()
    innermost = next(each for each in reversed(tape_hook.listening()) if each._wants([value]))
    innermost._on_escape(value, purpose)


def is_watched(tensor: Handle) -> bool:
    if not tape_hook.open_recorders:
        return False
    tensor = tensor._stored()
    top = tensor._ref.top()
    if top.is_exposed and not top.is_ahead and not (top.snapshot and top.snapshot()):
        return False  # A tape would be holding its snapshot.
    return bool(tape_hook.interested([tensor._ref.get()]))

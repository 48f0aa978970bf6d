"""Watched values that leave for the host, where no tape can follow them. None may lose its gradient silently."""

from .._dispatch import recording
from .handle import Handle

CARRIERS = "fcVSU"
"""The kinds of dtype that can carry a real number along. ``V`` is records, and floats that NumPy itself lacks."""


def check_exit(tensor: Handle, purpose: str) -> None:
    """Raise `TypeError` if `purpose`, which no gradient flows through, is about to use a watched tensor."""
    if not is_watched(tensor) or tensor._spec().dtype.kind not in CARRIERS:
        return
    value = tensor._ref.get()
    innermost = next(each for each in reversed(recording.listening()) if each._wants([value]))
    innermost._on_exit(value, purpose)


def is_watched(tensor: Handle) -> bool:
    return bool(recording.open_recorders and recording.interested([tensor._ref.get()]))

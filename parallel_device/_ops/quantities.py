"""Detection of quantities with units, such as pint's and astropy's, without importing their libraries."""

from collections import deque
from itertools import chain
from typing import Any

import numpy as np

_SEQUENCES = frozenset({list, tuple, deque})
_BARE = _SEQUENCES | {np.ndarray, int, float, complex, bool, str, *np.sctypeDict.values()}


def comes_from(thing: object, *packages: str) -> bool:
    """Whether the class of `thing`, or one of its bases, is defined in one of `packages`."""
    return any(str(kind.__module__).partition(".")[0] in packages for kind in type(thing).__mro__)


def held_by(thing: Any) -> Any:
    """The array inside an xarray object. Anything else is returned unchanged."""
    return thing.data if hasattr(type(thing), "dims") and hasattr(type(thing), "data") else thing


def unit_of(thing: Any) -> str:
    """The name of the unit that `thing` would lose as a plain array, or "" if it has none."""
    if type(thing) in _BARE:
        return ""
    if hasattr(type(thing), "itercols"):  # One of astropy's tables.
        return ", ".join(filter(None, map(unit_of, thing.itercols())))
    thing = held_by(thing)
    for name in ("units", "unit"):
        # A table exposes its columns as attributes too, so the attribute must be a real one.
        if hasattr(type(thing), name) or name in getattr(thing, "__dict__", ()):
            unit = getattr(thing, name, None)
            # A string is a label, or the resolution of times, which their dtype keeps.
            if hasattr(unit, "__rmul__") and not isinstance(unit, str) and str(unit) != "dimensionless":
                return str(unit)
    return ""


def refuse_unit(thing: object) -> None:
    if unit := unit_of(thing):
        raise TypeError(
            f"A tensor cannot hold a unit, so this {type(thing).__name__} would lose its own ({unit}). "
            "Pass its numbers in the unit that you want: q.m_as(unit) in pint, or q.to_value(unit) in astropy."
        )


def refuse_units(data: Any) -> None:
    """Raise `TypeError` if `data`, or anything in its nested sequences, has a unit. Long ones are scanned quickly."""
    if type(data) not in _SEQUENCES:
        return refuse_unit(data)
    kinds = set(map(type, data))
    if not kinds <= _BARE:
        for item in data:
            refuse_unit(item)
    if not kinds.isdisjoint(_SEQUENCES):
        refuse_units(list(chain.from_iterable(item for item in data if type(item) in _SEQUENCES)))

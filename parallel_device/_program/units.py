"""Telling quantities with units, such as pint's and astropy's, without importing their libraries."""

from typing import Any

import numpy as np

from .warning import warn_user

_BARE = frozenset({np.ndarray, list, tuple, int, float, complex, bool, str})


def comes_from(thing: object, *packages: str) -> bool:
    """Whether its class, or a base of that, is defined in one of these packages."""
    return any(str(kind.__module__).partition(".")[0] in packages for kind in type(thing).__mro__)


def held_by(thing: Any) -> Any:
    """The array inside one of xarray's. Anything else is left as it is."""
    return thing.data if hasattr(type(thing), "dims") and hasattr(type(thing), "data") else thing


def unit_of(thing: object) -> str:
    """The name of the unit that an array of its values would lack. It is empty if there is none."""
    if type(thing) in _BARE:
        return ""
    thing = held_by(thing)
    for name in ("units", "unit"):
        # A table answers for its columns' names too, so the attribute must be a real one.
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


def warn_of_unit(thing: object) -> None:
    """Warn, at the user's line, if placing it drops a unit."""
    if not (unit := unit_of(thing)):
        return
    warn_user(
        f"Placing this {type(thing).__name__} drops its unit ({unit}), since a tensor holds only numbers. "
        "Place q.m_as(unit) in pint, or q.to_value(unit) in astropy."
    )

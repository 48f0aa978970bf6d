"""How dtypes are named in a checkpoint's manifest, and stored in safetensors."""

import re

import numpy as np

from .._ir.types import DType, Shape
from .._status import import_extra

_CODES = {
    **{"|b1": "BOOL", "|i1": "I8", "|u1": "U8", "<i2": "I16", "<u2": "U16", "<i4": "I32", "<u4": "U32"},
    **{"<i8": "I64", "<u8": "U64", "<f2": "F16", "<f4": "F32", "<f8": "F64", "<c8": "C64", "bfloat16": "BF16"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
}
"""The safetensors code for each dtype that safetensors supports."""
_NUMPYS = re.compile(r"[<>|]([biufcSU][0-9]{1,9}|[mM]8(\[[0-9]{0,9}[a-zA-Z]{1,2}\])?)")
_SMALL = re.compile(r"bfloat16|float[468]_[a-z0-9]{4,12}|u?int[124]")
"""The names in ml_dtypes."""
_OLD_E5M2 = "<f1"
"""The name of float8_e5m2 in format version 1, which stores that dtype as bytes."""


def name_of(dtype: DType) -> str | None:
    """The manifest's name for `dtype`, or `None` if a checkpoint cannot hold it."""
    if dtype.type.__module__ == "ml_dtypes":
        return dtype.name if _SMALL.fullmatch(dtype.name) and dtype.isnative else None
    return dtype.str if dtype.type.__module__ == "numpy" and _NUMPYS.fullmatch(dtype.str) else None


def dtype_named(name: str) -> DType:
    if _SMALL.fullmatch(name) or name == _OLD_E5M2:
        kind: type[np.generic] = getattr(import_extra("ml_dtypes", "io"), "float8_e5m2" if name == _OLD_E5M2 else name)
        return np.dtype(kind)
    if not _NUMPYS.fullmatch(name):
        raise ValueError(f"an array has dtype {name!r}")
    return np.dtype(name)


def name_for_code(code: str) -> str | None:
    """The manifest's name for a safetensors dtype code, or `None` if the code is unknown."""
    return next((name for name, each in _CODES.items() if each == code), None)


def storage(name: str) -> tuple[str, Shape]:
    """The safetensors code that stores the dtype `name`, and the trailing axes that this adds to the shape."""
    little = name.replace(">", "<")
    if little in _CODES:
        return _CODES[little], ()
    return ("F64", (2,)) if little == "<c16" else ("U8", (dtype_named(name).itemsize,))


def precision(dtype: DType) -> int | None:
    """The mantissa bits of a long double, which differ between processors at one size. `None` for other dtypes."""
    return int(np.finfo(dtype).nmant) if dtype.type in (np.longdouble, np.clongdouble) else None

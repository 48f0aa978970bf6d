"""Array metadata: the shape, dtype and layout of a value, without its data."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .layout import dense_strides, is_row_major, normalized, order_of, overlaps_itself
from .types import Shape, Strides


class ArrayMeta(NamedTuple):
    """The shape, dtype and strides of one device's component."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Strides | None
    """`None` if the layout is unknown until the array is computed."""
    scalar: bool = False
    """True if NumPy would return a scalar, which is never a view and cannot be written."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the array is C-contiguous."""
        return self.strides == dense_strides(self.shape, self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether the array is contiguous for some order of its axes."""
        return self.strides == dense_strides(self.shape, self.dtype.itemsize, order_of(self.strides or ()))

    @property
    def is_row_major(self) -> bool:
        return self.strides is not None and is_row_major(self.strides)

    @property
    def overlaps_itself(self) -> bool:
        return overlaps_itself(self.shape, self.strides or (), self.dtype.itemsize)


def dense_meta(shape: Shape, dtype: np.dtype[Any], *, row_major: bool = True, scalar: bool = True) -> ArrayMeta:
    """The metadata of a fresh result. It is a scalar if it is 0-d and `scalar` allows."""
    if scalar and not shape and dtype.kind != "V" and not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    known = row_major or sum(length > 1 for length in shape) <= 1
    return ArrayMeta(shape, dtype, dense_strides(shape, dtype.itemsize) if known else None, scalar and not shape)


def meta_of(array: Any) -> ArrayMeta:
    """The metadata of any device's array."""
    shape = tuple(array.shape)
    if None in shape:  # A nested tensor whose own components differ.
        return ArrayMeta(shape, array.dtype, None)
    strides = getattr(array, "strides", None)
    strides = dense_strides(shape, array.dtype.itemsize) if strides is None else normalized(shape, strides)
    return ArrayMeta(shape, array.dtype, strides, isinstance(array, np.generic) or getattr(array, "_is_scalar", False))


class TensorSpec:
    """The metadata of a value's components. Equal specs are one object, so they are cheap keys."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "laid_out",
        "metas",
        "regular",
        "row_major",
        "scalar",
        "shapes",
        "size",
        "total",
        "uniform",
    )

    def __init__(self, metas: tuple[ArrayMeta, ...]) -> None:
        self.metas = metas
        self.dtype = metas[0].dtype
        self.shapes = tuple(meta.shape for meta in metas)
        distinct = set(metas)
        self.uniform = len(distinct) == 1
        self.scalar = any(meta.scalar for meta in distinct)
        self.regular = all(None not in meta.shape for meta in distinct)
        """False if a length is `None`, as in a nested tensor with uneven components."""
        self.laid_out = all(meta.strides is not None for meta in distinct)
        self.row_major = all(meta.is_row_major for meta in distinct)
        self.total = sum(map(math.prod, self.shapes)) if self.regular else 0
        """Elements on all devices together."""
        self.size = max(meta.size for meta in distinct) if self.regular else 0
        """Elements in the largest component."""

    def __reduce__(self) -> Any:
        return spec_of, (self.metas,)


_interned: weakref.WeakValueDictionary[tuple[ArrayMeta, ...], TensorSpec] = weakref.WeakValueDictionary()


def spec_of(metas: Sequence[ArrayMeta]) -> TensorSpec:
    """The interned spec for this metadata, given one entry per device."""
    key = tuple(metas)
    spec = _interned.get(key)
    if spec is None:
        spec = _interned[key] = TensorSpec(key)
    return spec


def describe(parts: Sequence[Any], expected: TensorSpec | None = None) -> TensorSpec:
    """The spec of finished components. Not every back end has scalars, so `expected` says which are."""
    metas = [meta_of(part) for part in parts]
    if expected is not None:
        metas = [meta._replace(scalar=known.scalar) for meta, known in zip(metas, expected.metas)]
    return spec_of(metas)


def without_layout(spec: TensorSpec) -> TensorSpec:
    """`spec` with unknown strides, for a back end that may not lay results out as NumPy does."""
    return spec_of([dense_meta(meta.shape, meta.dtype, row_major=False, scalar=meta.scalar) for meta in spec.metas])


def listing(names: Sequence[str], values: Sequence[object]) -> str:
    """Text for an error message that lists each device's value."""
    return ", ".join(f"{value} on {name}" for name, value in zip(names, values))


def common_dtype(dtypes: Sequence[np.dtype[Any]], names: Sequence[str], what: str) -> np.dtype[Any]:
    """The dtype that all devices share. Raises TypeError if they differ."""
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise TypeError(
            f"{what} must have one dtype on every device: got {listing(names, dtypes)}. Convert them with astype()."
        )
    return dtypes[0]


def input_meta(value: object) -> ArrayMeta | type:
    """What lowering needs to know of an input: the type of a Python number, or else its metadata."""
    return type(value) if type(value) in (bool, int, float, complex) else meta_of(value)

"""What is known of a value without its data."""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .layout import dense_strides, is_row_major, normalized
from .types import Shape, Strides


class Form(NamedTuple):
    """One component, described."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Strides | None
    """`None` if only computing it will tell."""
    scalar: bool = False
    """NumPy would give a scalar here, which is never a view and cannot be written."""


def dense_form(shape: Shape, dtype: np.dtype[Any], *, row_major: bool = True, scalar: bool = True) -> Form:
    """The form of a fresh result. It is a scalar if it is 0-d and `scalar` allows."""
    if scalar and not shape and dtype.kind != "V" and not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    known = row_major or sum(length > 1 for length in shape) <= 1
    return Form(shape, dtype, dense_strides(shape, dtype.itemsize) if known else None, scalar and not shape)


def form_of(array: Any) -> Form:
    """The form of any device's array."""
    shape = tuple(array.shape)
    if None in shape:  # A nested tensor whose own components differ.
        return Form(shape, array.dtype, None)
    strides = getattr(array, "strides", None)
    strides = dense_strides(shape, array.dtype.itemsize) if strides is None else normalized(shape, strides)
    return Form(shape, array.dtype, strides, isinstance(array, np.generic) or getattr(array, "_is_scalar", False))


class Spec:
    """The forms of a value's components. Equal specs are one object, so they are cheap keys."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "forms",
        "laid_out",
        "regular",
        "row_major",
        "scalar",
        "shapes",
        "size",
        "total",
        "uniform",
    )

    def __init__(self, forms: tuple[Form, ...]) -> None:
        self.forms = forms
        self.dtype = forms[0].dtype
        self.shapes = tuple(form.shape for form in forms)
        distinct = set(forms)
        self.uniform = len(distinct) == 1
        self.scalar = any(form.scalar for form in distinct)
        self.regular = all(None not in form.shape for form in distinct)
        """Every length is a number."""
        self.laid_out = all(form.strides is not None for form in distinct)
        self.row_major = all(form.strides is not None and is_row_major(form.strides) for form in distinct)
        self.total = sum(map(math.prod, self.shapes)) if self.regular else 0
        """Elements on all devices together."""
        self.size = max(math.prod(form.shape) for form in distinct) if self.regular else 0
        """Elements in the largest component."""

    def __reduce__(self) -> Any:
        return spec_of, (self.forms,)


_interned: weakref.WeakValueDictionary[tuple[Form, ...], Spec] = weakref.WeakValueDictionary()


def spec_of(forms: Sequence[Form]) -> Spec:
    """The spec with these forms, one per device."""
    key = tuple(forms)
    spec = _interned.get(key)
    if spec is None:
        spec = _interned[key] = Spec(key)
    return spec


def describe(parts: Sequence[Any], expected: Spec | None = None) -> Spec:
    """The spec of finished components. Not every back end has scalars, so `expected` says which are."""
    forms = [form_of(part) for part in parts]
    if expected is not None:
        forms = [form._replace(scalar=known.scalar) for form, known in zip(forms, expected.forms)]
    return spec_of(forms)


def without_layout(spec: Spec) -> Spec:
    """The same spec, for a back end that may not lay results out as NumPy does."""
    return spec_of([dense_form(form.shape, form.dtype, row_major=False, scalar=form.scalar) for form in spec.forms])


def listing(names: Sequence[str], values: Sequence[object]) -> str:
    """Each device's value, for an error message."""
    return ", ".join(f"{value} on {name}" for name, value in zip(names, values))


def common_dtype(dtypes: Sequence[np.dtype[Any]], names: Sequence[str], what: str) -> np.dtype[Any]:
    """The one dtype that every device has."""
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise TypeError(
            f"{what} must have one dtype on every device: got {listing(names, dtypes)}. Convert them with astype()."
        )
    return dtypes[0]

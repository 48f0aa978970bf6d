"""Records of view ops, and whether NumPy would return a view or a copy."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from .._ir.layout import dense_strides, normalized, order_of, refuse_uneven
from .._ir.metadata import ArrayMeta, TensorSpec, dense_meta, meta_of, spec_of
from .._ir.program import View
from .._ir.template import fill
from .._ir.types import Array, Component, Kwargs
from .arguments import by_name
from .callables import Method
from .dummy_arrays import dummy_array
from .record import Kind, Op, define, functions_of, op_of


def einsum_view(array: Component, subscripts: str) -> Component:
    """An ``einsum`` of one operand that sums nothing."""
    return np.einsum(subscripts, array)


def is_in_order(flags: Any, order: str) -> bool:
    """Whether an array with these flags is contiguous in order C, F or A, which is either."""
    return bool((order != "F" and flags.c_contiguous) or (order != "C" and flags.f_contiguous))


def contiguous(array: Component, order: str) -> Component:
    """The array if it is contiguous in that order, or else a copy that is."""
    return array if is_in_order(array.flags, order) else array.copy(order)


def _contiguous_copy(source: Array, named: Kwargs) -> ArrayMeta | None:
    order = named["order"]
    return None if is_in_order(source.flags, order) else dense_meta(source.shape, source.dtype, row_major=order != "F")


def _ravel_copy(source: Array, named: Kwargs) -> ArrayMeta | None:
    flags, is_dense = source.flags, source.transpose(order_of(source.strides)).flags.c_contiguous
    fits = {"C": flags.c_contiguous, "F": flags.f_contiguous, "A": flags.forc, "K": is_dense}
    return None if fits.get((named.get("order") or "C").upper(), True) else dense_meta((source.size,), source.dtype)


def _reshape_copy(source: Array, named: Kwargs) -> ArrayMeta | None:
    if named.get("copy") is False:
        return None
    flat, order = dummy_array(source.shape, source.dtype, (0,) * source.ndim), (named.get("order") or "C").upper()
    shape = flat.reshape(named.get("shape", named.get("newshape")), order=cast(Any, order)).shape
    try:
        source.reshape(shape, order=cast(Any, order), copy=False)
    except ValueError:
        return dense_meta(shape, source.dtype, row_major=order == "C")
    return None


_VIEW = Op(Kind.VIEW, arrays=1)
define(_VIEW, *functions_of("transpose matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims real imag"))
define(_VIEW, *functions_of("flip fliplr flipud rot90 diagonal broadcast_to"), einsum_view, Method("getfield"))
define(_VIEW, np.linalg.matrix_transpose, np.linalg.diagonal, np.lib.stride_tricks.sliding_window_view)
define(_VIEW, *functions_of("array_split split hsplit vsplit dsplit unstack"))
define(Op(Kind.VIEW, arrays=None), np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays)
define(replace(_VIEW, copied=_contiguous_copy), contiguous)
define(replace(_VIEW, copied=_ravel_copy), np.ravel)
define(replace(_VIEW, copied=_reshape_copy), np.reshape)
define(replace(_VIEW, copied=lambda source, named: None), Method("view"))  # Whether it works depends on the layout.


class Outcome(NamedTuple):
    """The result of a view op: its spec, whether it is a view on each device, and whether it is writable."""

    spec: TensorSpec
    shares: tuple[bool, ...] | None
    """Whether the result shares its source's memory. `None` if that depends on a layout not yet known."""
    writable: bool


def _outcome_on(view: View, meta: ArrayMeta, index: int) -> tuple[ArrayMeta, bool | None, bool]:
    """For device `index`: the result's metadata, whether it shares memory (or `None`), and whether it is writable."""
    named = by_name(view.function, (meta, *fill(view.args, (), index)), fill(view.kwargs, (), index))
    source = dummy_array(meta.shape, meta.dtype, meta.strides or dense_strides(meta.shape, meta.dtype.itemsize))
    if view.function is np.imag and meta.dtype.kind != "c":  # New zeros, which NumPy makes read-only.
        return dense_meta(meta.shape, meta.dtype, row_major=False, scalar=meta.scalar), False, False
    copied = op_of(view.function).copied
    if copied and meta.strides is not None and (copy := copied(source, named)):
        return copy, False, True
    result = view(source[()] if meta.scalar else source, index)
    if not isinstance(result, np.ndarray):
        # A string scalar is only as wide as its text, so the array's width is the most that can be told.
        is_text = result.dtype.kind in "SU" and meta.dtype.kind == result.dtype.kind
        return dense_meta((), meta.dtype if is_text else result.dtype), False, True
    if meta.strides is None:
        return ArrayMeta(result.shape, result.dtype, None), None if copied else True, result.flags.writeable
    strides = normalized(result.shape, result.strides)
    # NumPy's record scalars are views and ours are not, so a write to one of their fields would be lost.
    is_writable = result.flags.writeable and not (meta.scalar and meta.dtype.kind == "V")
    return ArrayMeta(result.shape, result.dtype, strides), not meta.scalar, is_writable


@functools.lru_cache(maxsize=4096)
def _shares(view: View, meta: ArrayMeta, index: int) -> bool:
    return bool(_outcome_on(view, meta, index)[1])


def is_view(index: int, view: View, base: Component) -> bool:
    """Whether a view op on the component `base` returns a view, given its actual layout."""
    return _shares(view, meta_of(base), index)


def write_through(is_shared: bool | None, index: int, view: View, base: Component, own: Component) -> None:
    """Copy `own` back into `base` if NumPy would have made it a view. With `None`, the layout of `base` decides."""
    if is_view(index, view, base) if is_shared is None else is_shared:
        view(base, index)[...] = own


def read_through(index: int, view: View, base: Component, own: Component) -> Component:
    """The value of `own` after a write to `base`: a fresh view if NumPy would have made one, or else `own`."""
    return view(base, index) if is_view(index, view, base) else own


@functools.lru_cache(maxsize=4096)
def outcome_of(view: View, spec: TensorSpec) -> Outcome:
    """The `Outcome` of a view op: view or copy, decided per component as NumPy would. Raises NumPy's errors."""
    refuse_uneven(by_name(view.function, (spec, *view.args), view.kwargs).get("shape"))
    if spec.uniform and not view.varies:
        found = [_outcome_on(view, spec.metas[0], 0)] * len(spec.metas)
    else:
        found = [_outcome_on(view, meta, index) for index, meta in enumerate(spec.metas)]
    metas, flags, writables = zip(*found)
    if None in flags:
        return Outcome(spec_of(metas), None, all(writables))
    # An empty component has no memory to share, so it goes along with the others.
    filled = {flag for flag, meta in zip(flags, metas) if meta.size}
    return Outcome(spec_of(metas), (filled.pop(),) * len(metas) if len(filled) == 1 else flags, all(writables))

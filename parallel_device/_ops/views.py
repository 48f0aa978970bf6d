"""View ops, and whether NumPy would give a view or a copy."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from .._program.layout import dense_strides, hollow, normalized, order_of, refuse_uneven
from .._program.program import View
from .._program.spec import Form, Spec, dense_form, form_of, spec_of
from .._program.template import fill
from .._program.types import Array, Component, Kwargs
from .arguments import by_name
from .call import Method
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


def _contiguous_copy(source: Array, named: Kwargs) -> Form | None:
    order = named["order"]
    return None if is_in_order(source.flags, order) else dense_form(source.shape, source.dtype, row_major=order != "F")


def _ravel_copy(source: Array, named: Kwargs) -> Form | None:
    flags, is_dense = source.flags, source.transpose(order_of(source.strides)).flags.c_contiguous
    fits = {"C": flags.c_contiguous, "F": flags.f_contiguous, "A": flags.forc, "K": is_dense}
    return None if fits.get((named.get("order") or "C").upper(), True) else dense_form((source.size,), source.dtype)


def _reshape_copy(source: Array, named: Kwargs) -> Form | None:
    if named.get("copy") is False:
        return None
    flat, order = hollow(source.shape, source.dtype, (0,) * source.ndim), (named.get("order") or "C").upper()
    shape = flat.reshape(named.get("shape", named.get("newshape")), order=cast(Any, order)).shape
    try:
        source.reshape(shape, order=cast(Any, order), copy=False)
    except ValueError:
        return dense_form(shape, source.dtype, row_major=order == "C")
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
    """What a view op gives on each device."""

    spec: Spec
    shares: tuple[bool, ...] | None
    """Whether the result shares its source's memory. `None` if that depends on a layout not yet known."""
    writable: bool


def _outcome_on(view: View, form: Form, index: int) -> tuple[Form, bool | None, bool]:
    named = by_name(view.function, (form, *fill(view.args, (), index)), fill(view.kwargs, (), index))
    source = hollow(form.shape, form.dtype, form.strides or dense_strides(form.shape, form.dtype.itemsize))
    if view.function is np.imag and form.dtype.kind != "c":  # New zeros, which NumPy makes read-only.
        return dense_form(form.shape, form.dtype, row_major=False, scalar=form.scalar), False, False
    copied = op_of(view.function).copied
    if copied and form.strides is not None and (copy := copied(source, named)):
        return copy, False, True
    result = view(source[()] if form.scalar else source, index)
    if not isinstance(result, np.ndarray):
        # A string scalar is only as wide as its text, so the array's width is the most that can be told.
        is_text = result.dtype.kind in "SU" and form.dtype.kind == result.dtype.kind
        return dense_form((), form.dtype if is_text else result.dtype), False, True
    if form.strides is None:
        return Form(result.shape, result.dtype, None), None if copied else True, result.flags.writeable
    strides = normalized(result.shape, result.strides)
    # NumPy's record scalars are views and ours are not, so a write to one of their fields would be lost.
    is_writable = result.flags.writeable and not (form.scalar and form.dtype.kind == "V")
    return Form(result.shape, result.dtype, strides), not form.scalar, is_writable


@functools.lru_cache(maxsize=4096)
def _shares(view: View, form: Form, index: int) -> bool:
    return bool(_outcome_on(view, form, index)[1])


def is_view(index: int, view: View, base: Component) -> bool:
    """Whether a view op shares the memory of one component, as that is laid out."""
    return _shares(view, form_of(base), index)


def write_through(is_shared: bool | None, index: int, view: View, base: Component, own: Component) -> None:
    """Pass a write on to `base`, if `own` stands for a view of it. With `None`, the layout of `base` tells."""
    if is_view(index, view, base) if is_shared is None else is_shared:
        view(base, index)[...] = own


def read_through(index: int, view: View, base: Component, own: Component) -> Component:
    """What `own` is after a write to `base`, whose layout tells whether it stands for a view or a copy."""
    return view(base, index) if is_view(index, view, base) else own


@functools.lru_cache(maxsize=4096)
def outcome_of(view: View, spec: Spec) -> Outcome:
    """Settle view or copy, per component, as NumPy would. Raises NumPy's errors."""
    refuse_uneven(by_name(view.function, (spec, *view.args), view.kwargs).get("shape"))
    if spec.uniform and not view.varies:
        form, shares, writable = _outcome_on(view, spec.forms[0], 0)
        count = len(spec.forms)
        return Outcome(spec_of((form,) * count), None if shares is None else (shares,) * count, writable)
    found = [_outcome_on(view, form, index) for index, form in enumerate(spec.forms)]
    forms, flags, writables = zip(*found)
    if None in flags:
        return Outcome(spec_of(forms), None, all(writables))
    # An empty component has no memory to share, so it goes along with the others.
    filled = {flag for flag, form in zip(flags, forms) if math.prod(form.shape)}
    return Outcome(spec_of(forms), (filled.pop(),) * len(forms) if len(filled) == 1 else flags, all(writables))

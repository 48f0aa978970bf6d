"""View ops, and whether NumPy would give a view or a copy."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .._program.layout import dense_strides, hollow, normalized, order_of, refuse_uneven
from .._program.program import View
from .._program.spec import Form, Spec, dense_form, spec_of
from .._program.template import fill
from .._program.types import Array
from .call import Method
from .catalog import by_name


def einsum_view(array: Any, subscripts: str) -> Any:
    """An ``einsum`` of one operand that sums nothing."""
    return np.einsum(subscripts, array)


def contiguous(array: Any, order: str) -> Any:
    """``ascontiguousarray`` or ``asfortranarray``, which NumPy does not hand over to other arrays."""
    return array if (array.flags.c_contiguous if order == "C" else array.flags.f_contiguous) else array.copy(order)


ALWAYS_VIEWS = frozenset(
    {
        *(np.transpose, np.matrix_transpose, np.linalg.matrix_transpose, np.swapaxes, np.moveaxis, np.rollaxis),
        *(np.squeeze, np.expand_dims, np.flip, np.fliplr, np.flipud, np.rot90, np.diagonal, np.linalg.diagonal),
        *(np.broadcast_to, np.real, np.imag, np.lib.stride_tricks.sliding_window_view, Method("getfield")),
    }
)

# Whether these give a view, or work at all, depends on the layout.
SOMETIMES_VIEWS = frozenset({np.reshape, np.ravel, contiguous, Method("view")})


class Outcome(NamedTuple):
    """What a view op gives on each device."""

    spec: Spec
    shares: tuple[bool, ...] | None
    """Whether the result shares its source's memory. `None` if that depends on a layout not yet known."""
    writable: bool


def _copy_form(view: View, source: Array, index: int) -> Form | None:
    """The result's form if the op would copy `source`, found without copying. `None` for a view."""
    function, flags = view.function, source.flags
    if function is contiguous:
        in_c_order = view.args[0] == "C"
        if flags.c_contiguous if in_c_order else flags.f_contiguous:
            return None
        return dense_form(source.shape, source.dtype, row_major=in_c_order)
    named = by_name(function, (source, *fill(view.args, (), index)), fill(view.kwargs, (), index))
    order: Any = (named.get("order") or "C").upper()
    if function is np.ravel:
        is_dense = source.transpose(order_of(source.strides)).flags.c_contiguous
        fits = {"C": flags.c_contiguous, "F": flags.f_contiguous, "A": flags.forc, "K": is_dense}.get(order, True)
        return None if fits else dense_form((source.size,), source.dtype)
    if function is np.reshape and named.get("copy") is not False:
        flat = hollow(source.shape, source.dtype, (0,) * source.ndim)
        shape = flat.reshape(named.get("shape", named.get("newshape")), order=order).shape
        try:
            source.reshape(shape, order=order, copy=False)
        except ValueError:
            return dense_form(shape, source.dtype, row_major=order == "C")
    return None


def _outcome_on(view: View, form: Form, index: int) -> tuple[Form, bool | None, bool]:
    source = hollow(form.shape, form.dtype, form.strides or dense_strides(form.shape, form.dtype.itemsize))
    if view.function is np.imag and form.dtype.kind != "c":  # New zeros, which NumPy makes read-only.
        return dense_form(form.shape, form.dtype, row_major=False, scalar=form.scalar), False, False
    is_conditional = view.function in SOMETIMES_VIEWS
    if is_conditional and form.strides is not None and (copied := _copy_form(view, source, index)):
        return copied, False, True
    result = view(source[()] if form.scalar else source, index)
    if not isinstance(result, np.ndarray):
        # A string scalar is only as wide as its text, so the array's width is the most that can be told.
        is_text = result.dtype.kind in "SU" and form.dtype.kind == result.dtype.kind
        return dense_form((), form.dtype if is_text else result.dtype), False, True
    if form.strides is None:
        return Form(result.shape, result.dtype, None), None if is_conditional else True, result.flags.writeable
    strides = normalized(result.shape, result.strides)
    # NumPy's record scalars are views and ours are not, so a write to one of their fields would be lost.
    is_writable = result.flags.writeable and not (form.scalar and form.dtype.kind == "V")
    return Form(result.shape, result.dtype, strides), not form.scalar, is_writable


def outcome_of(view: View, spec: Spec) -> Outcome:
    """Settle view or copy, per component, as NumPy would. Raises NumPy's errors."""
    if view.function in (np.reshape, np.broadcast_to):
        refuse_uneven(view.args[0] if view.args else view.kwargs.get("shape"))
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


_outcomes: dict[Hashable, Outcome] = {}
_CACHE_SIZE = 4096


def cached_outcome(view: View, frozen_key: Hashable, spec: Spec) -> Outcome:
    """`outcome_of` for a view that `frozen_key` identifies."""
    outcome = _outcomes.get((frozen_key, spec))
    if outcome is None:
        if len(_outcomes) >= _CACHE_SIZE:
            _outcomes.clear()
        outcome = _outcomes[frozen_key, spec] = outcome_of(view, spec)
    return outcome

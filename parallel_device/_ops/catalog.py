"""Tables of what NumPy's functions do. A function in none of them returns one new array."""

import functools
import inspect
from typing import Any

import numpy as np

from .._program.types import Function
from .call import Cast, Method


def _functions(module: Any, names: str) -> frozenset[Function]:
    return frozenset(getattr(module, name) for name in names.split())


def is_elementwise(function: Function) -> bool:
    """Whether each entry of its one result depends only on the matching entries of its operands."""
    if isinstance(function, np.ufunc):
        return function.signature is None and function.nout == 1
    return function is np.where or function is np.clip or isinstance(function, Cast)


STATISTICS = _functions(np, "mean var std median nanmean nanvar nanstd nanmedian")
"""Reductions that warn, not raise, when there are too few entries."""

FUSED_REDUCTIONS = _functions(np, "sum prod mean var std min max amin amax any all argmin argmax")

REDUCTIONS = (
    STATISTICS | FUSED_REDUCTIONS | _functions(np, "ptp count_nonzero nansum nanprod nanmin nanmax nanargmin nanargmax")
)

PRODUCTS = _functions(np, "dot inner vdot") | _functions(np.linalg, "matmul vecdot outer")
"""Their first two arguments are arrays."""

FLATTENING = _functions(np, "cumsum cumprod nancumsum nancumprod sort argsort")
"""They keep the shape, or flatten it if ``axis`` is `None`."""

LENGTH_PRESERVING = (
    _functions(np, "tensordot einsum trace roll tril triu take_along_axis copy round around fix nan_to_num angle")
    | _functions(np, "isclose allclose array_equal isposinf isneginf isreal iscomplex sinc i0 interp digitize")
    | _functions(np, "zeros_like ones_like full_like array_equiv isin searchsorted unwrap trapezoid polyval")
    | _functions(np, "percentile quantile partition argpartition")
    | _functions(np.linalg, "solve inv cholesky det slogdet eigh eigvalsh svd svdvals qr pinv")
    | _functions(np.linalg, "norm vector_norm matrix_norm trace tensordot matrix_power matrix_rank cond")
    | _functions(np.fft, "fftshift ifftshift")
    | {Method("astype"), Method("copy"), Method("round")}
)
"""Every axis of the result is as long as some axis of an operand, whatever the data."""

TO_HALF_SPECTRUM = _functions(np.fft, "rfft rfft2 rfftn ihfft")
FROM_HALF_SPECTRUM = _functions(np.fft, "irfft irfft2 irfftn hfft")
TRANSFORMS = _functions(np.fft, "fft ifft fft2 ifft2 fftn ifftn") | TO_HALF_SPECTRUM | FROM_HALF_SPECTRUM

JOINS = _functions(np, "concatenate stack hstack vstack dstack column_stack block append")
REARRANGING = _functions(np, "tile resize") | {Method("flatten")}
"""These two kinds only move entries, so their shapes can be found with entries of no size."""

SEVERAL_RESULTS = (
    _functions(np, "average diag_indices_from gradient histogram histogram2d histogramdd intersect1d linspace")
    | _functions(np, "nonzero polydiv polyfit tril_indices_from triu_indices_from unique unique_all")
    | _functions(np, "unique_counts unique_inverse unravel_index")
    | _functions(np.linalg, "eig eigh lstsq qr slogdet svd")
)
"""They may return a tuple, whose structure does not depend on the data."""

WRITES_FIRST_ARGUMENT = _functions(np, "copyto put putmask place put_along_axis fill_diagonal")

READS_ON_HOST = _functions(np, "save savetxt savez savez_compressed array2string array_repr array_str")
"""They need one value, so they take replicated tensors."""

NEEDS_ONLY_METADATA = _functions(np, "result_type can_cast common_type iscomplexobj isrealobj")


STRUCTURAL_PARAMETERS = frozenset(
    "axis axes axis1 axis2 keepdims shape new_shape reps pad_width shift n s k offset ord decimals num ddof "
    "full_matrices compute_uv indices_or_sections retstep return_index return_inverse return_counts returned".split()
)
"""They decide the shape or structure of a result, so arrays given for them are read on the host."""


def is_numpy(function: Function) -> bool:
    """Whether the tables above can be trusted to know it."""
    owner = getattr(function, "__self__", function)
    return isinstance(owner, np.ufunc) or getattr(function, "__module__", None) in _KNOWN_MODULES


_KNOWN_MODULES = {
    "numpy",
    "numpy.linalg",
    "numpy.fft",
    "numpy.lib.scimath",
    "numpy.random",
    "_operator",
    Cast.__module__,
}

# Before NumPy 2.4, functions written in C have no signature.
_C_PARAMETERS: dict[Function, tuple[str, ...]] = {
    np.dot: ("a", "b", "out"),
    np.concatenate: ("arrays", "axis", "out"),
    np.copyto: ("dst", "src", "casting", "where"),
    np.putmask: ("a", "mask", "values"),
    np.empty_like: ("prototype", "dtype", "order", "subok", "shape"),
    np.is_busday: ("dates", "weekmask", "holidays", "busdaycal", "out"),
    np.busday_count: ("begindates", "enddates", "weekmask", "holidays", "busdaycal", "out"),
    np.busday_offset: ("dates", "offsets", "roll", "weekmask", "holidays", "busdaycal", "out"),
}


@functools.lru_cache(maxsize=1024)
def parameters(function: Function) -> tuple[str, ...]:
    """The names of its positional parameters."""
    if function in _C_PARAMETERS:
        return _C_PARAMETERS[function]
    if not inspect.isfunction(inspect.unwrap(function)):
        return ()
    found = inspect.signature(function).parameters.values()
    return tuple(each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD))


def by_name(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by parameter name."""
    return dict(zip(parameters(function), args)) | kwargs


def first_by_position(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call with its first argument given by position, as the tables assume."""
    if args or not (names := parameters(function)) or names[0] not in kwargs:
        return args, kwargs
    kwargs = dict(kwargs)
    return (kwargs.pop(names[0]),), kwargs


def rest_by_name(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], start: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call with the arguments from position `start` given by name."""
    names = parameters(function)
    if len(args) <= start or len(args) > len(names):
        return args, kwargs
    return args[:start], dict(zip(names[start:], args[start:]), **kwargs)

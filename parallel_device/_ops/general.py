"""Records of the remaining ops: array creation, ops that keep lengths, writes, and ops that run on the host."""

import operator

import numpy as np

from .._ir.layout import dense_strides, order_of
from .._ir.metadata import ArrayMeta, dense_meta
from .._ir.types import Args, Array, DType, Function, Kwargs, Shape, Strides
from .abstract_eval import call_on, metas_in, try_infer
from .arguments import by_name, rest_by_name
from .callables import Method, identity, received, set_flat
from .dummy_arrays import broadcast_dummy, small_dummy
from .record import Kind, Op, define, functions_of


def _infer_creation(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    """The shape rule for ``zeros``, ``ones`` and ``full``, given their shape as a tuple."""
    shape = args[0]
    if metas_in((shape,), {}) or any(meta.shape for meta in metas_in(args, kwargs)):
        return None
    example = call_on(broadcast_dummy, function, (tuple(min(length, 2) for length in shape), *args[1:]), kwargs)
    if example.ndim != len(shape):  # A dtype with a shape of its own.
        return None
    return [ArrayMeta(shape, example.dtype, dense_strides(shape, example.itemsize, order_of(example.strides)))]


def _infer_diag(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    source, offset = args[0], by_name(function, args, kwargs).get("k", 0)
    if type(source) is not ArrayMeta or len(source.shape) != 1 or type(offset) is not int:
        return None
    return [dense_meta((source.shape[0] + abs(offset),) * 2, source.dtype)]


def _infer_astype(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    text_decides_unit = args[0].dtype.kind in "SU" and args[1].kind in "mM"
    return None if text_decides_unit else try_infer(function, args, kwargs)


def _valid_indices(shape: Shape, dtype: DType, strides: Strides) -> Array:
    return small_dummy(shape, dtype, strides, np.zeros if dtype.kind in "iu" else np.ones)


def _two_points(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of ``linspace`` with ``num=2``, so that abstract evaluation does not build the full array."""
    return args[:2], rest_by_name(np.linspace, args, kwargs, 2)[1] | {"num": 2}


define(Op(infer=_infer_creation), np.zeros, np.ones, np.full)
define(Op(infer=_infer_diag), np.diag)
define(Op(infer=_infer_astype), Method("astype"))
define(Op(infer=lambda function, args, kwargs: [args[0]], can_fail=False), identity)
define(Op(infer=lambda function, args, kwargs: [dense_meta(args[1], args[0].dtype.newbyteorder("="))]), received)
define(Op(infer=try_infer, sample=_valid_indices), np.take_along_axis)
define(
    Op(infer=try_infer),  # Every axis of the result is as long as some axis of an operand, whatever the data.
    *functions_of("roll tril triu copy round around fix nan_to_num angle sinc i0 interp digitize unwrap trapezoid"),
    *functions_of("isclose allclose array_equal array_equiv isposinf isneginf isreal iscomplex isin searchsorted"),
    *functions_of("zeros_like ones_like full_like polyval percentile quantile partition argpartition"),
    Method("copy"),
)
define(Op(only_reads=True), np.bincount, np.choose, np.convolve, np.correlate)
define(Op(structural=frozenset()), np.emath.logn)  # Its n is data.

define(
    Op(has_several_results=True),
    *functions_of("average gradient histogram histogram2d histogramdd intersect1d nonzero polydiv unique unique_all"),
    *functions_of("unique_counts unique_inverse diag_indices_from tril_indices_from triu_indices_from"),
)
define(Op(has_several_results=True, sample=_valid_indices), np.unravel_index)
define(Op(has_several_results=True, trial=_two_points), np.linspace)
define(Op(has_several_results=True, trial=lambda args, kwargs: None), np.polyfit)  # Equal points would make it warn.

define(Op(Kind.WRITE), *functions_of("copyto put putmask place put_along_axis fill_diagonal"))
define(Op(Kind.WRITE), "ufunc.at", operator.setitem, set_flat, Method("sort"), Method("partition"))
define(Op(Kind.HOST), *functions_of("save savetxt savez savez_compressed array2string array_repr array_str"))
define(Op(Kind.HOST), np.min_scalar_type)
define(Op(Kind.METADATA), *functions_of("result_type can_cast common_type iscomplexobj isrealobj einsum_path"))

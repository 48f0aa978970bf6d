"""Records and shape rules of products and linear algebra."""

from dataclasses import replace

import numpy as np

from .._ir.metadata import ArrayMeta, dense_meta
from .._ir.types import Args, Array, DType, Function, Kwargs, Shape, Strides
from .abstract_eval import infer_or_raise, try_infer
from .dummy_arrays import small_dummy
from .record import Kind, Op, define, functions_of


def _infer_multi_dot(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    is_known = type(args[0]) in (list, tuple) and all(type(each) is ArrayMeta for each in args[0])
    return infer_or_raise(function, args, kwargs) if is_known else None


def _infer_cross(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    if kwargs or len(args) != 2 or any(type(arg) is not ArrayMeta or arg.shape[-1:] != (3,) for arg in args):
        return None
    return [dense_meta(np.broadcast_shapes(args[0].shape, args[1].shape), np.result_type(args[0].dtype, args[1].dtype))]


def _infer_outer(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    if len(args) != 2 or any(type(arg) is not ArrayMeta for arg in args):
        return None
    dtype = np.result_type(*(meta.dtype for meta in args))
    return [dense_meta(tuple(meta.size for meta in args), dtype)]


def _invertible(shape: Shape, dtype: DType, strides: Strides) -> Array:
    """A dummy array of identity matrices, since a matrix of ones would be singular."""
    array = np.array(small_dummy(shape, dtype, strides))
    if len(shape) >= 2:
        array[...] = np.eye(shape[-2], shape[-1])
    return array


_PRODUCT = Op(Kind.PRODUCT, infer_or_raise, arrays=2)
define(_PRODUCT, *functions_of("matmul vecdot matvec vecmat dot inner vdot"))
define(_PRODUCT, *functions_of("matmul vecdot outer", np.linalg))
define(replace(_PRODUCT, infer=_infer_outer), np.outer)
define(Op(infer=_infer_multi_dot), np.linalg.multi_dot)
define(Op(infer=_infer_cross), np.cross, np.linalg.cross)
define(Op(infer=try_infer), np.tensordot, np.einsum, np.trace, np.linalg.tensordot, np.linalg.trace)

_LINALG = Op(infer=try_infer, sample=_invertible)
define(_LINALG, *functions_of("solve inv cholesky det eigvalsh svdvals pinv cond", np.linalg))
define(_LINALG, *functions_of("vector_norm matrix_norm matrix_power matrix_rank", np.linalg))
define(replace(_LINALG, kind=Kind.REDUCTION, can_fail=True, arrays=1), np.linalg.norm)
define(replace(_LINALG, has_several_results=True), *functions_of("slogdet eigh svd qr", np.linalg))
define(Op(has_several_results=True, sample=_invertible), np.linalg.eig, np.linalg.lstsq)

"""Products and linear algebra."""

import math
from dataclasses import replace

import numpy as np

from .._program.layout import miniature
from .._program.spec import Form, dense_form
from .._program.types import Args, Array, DType, Function, Kwargs, Shape, Strides
from .inference import checked, if_possible
from .record import Kind, Op, define, functions_of


def _chained(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    is_known = type(args[0]) in (list, tuple) and all(type(each) is Form for each in args[0])
    return checked(function, args, kwargs) if is_known else None


def _crossed(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    if kwargs or len(args) != 2 or any(type(arg) is not Form or arg.shape[-1:] != (3,) for arg in args):
        return None
    return [dense_form(np.broadcast_shapes(args[0].shape, args[1].shape), np.result_type(args[0].dtype, args[1].dtype))]


def _outer(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    if len(args) != 2 or any(type(arg) is not Form for arg in args):
        return None
    dtype = np.result_type(*(form.dtype for form in args))
    return [dense_form(tuple(math.prod(form.shape) for form in args), dtype)]


def _invertible(shape: Shape, dtype: DType, strides: Strides) -> Array:
    """A matrix of ones would be singular."""
    array = np.array(miniature(shape, dtype, strides))
    if len(shape) >= 2:
        array[...] = np.eye(shape[-2], shape[-1])
    return array


_PRODUCT = Op(Kind.PRODUCT, checked, arrays=2)
define(_PRODUCT, *functions_of("matmul vecdot matvec vecmat dot inner vdot"))
define(_PRODUCT, *functions_of("matmul vecdot outer", np.linalg))
define(replace(_PRODUCT, infer=_outer), np.outer)
define(Op(infer=_chained), np.linalg.multi_dot)
define(Op(infer=_crossed), np.cross, np.linalg.cross)
define(Op(infer=if_possible), np.tensordot, np.einsum, np.trace, np.linalg.tensordot, np.linalg.trace)

_LINALG = Op(infer=if_possible, sample=_invertible)
define(_LINALG, *functions_of("solve inv cholesky det eigvalsh svdvals pinv cond", np.linalg))
define(_LINALG, *functions_of("vector_norm matrix_norm matrix_power matrix_rank", np.linalg))
define(replace(_LINALG, kind=Kind.REDUCTION, can_fail=True, arrays=1), np.linalg.norm)
define(replace(_LINALG, has_several_results=True), *functions_of("slogdet eigh svd qr", np.linalg))
define(Op(has_several_results=True, sample=_invertible), np.linalg.eig, np.linalg.lstsq)

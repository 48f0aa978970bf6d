"""Records of ops that join, repeat or take entries. Most shapes come from running them on a zero-byte dtype."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._ir.metadata import ArrayMeta, dense_meta
from .._ir.template import leaves_of
from .._ir.types import Args, Array, Function, Kwargs, Shape
from .abstract_eval import call_on, metas_in, moves_in_order
from .arguments import by_name
from .callables import Method
from .dummy_arrays import empty_dummy
from .record import Kind, Op, define


def _zero_byte_dummy(meta: ArrayMeta) -> Array:
    return np.empty(meta.shape, np.dtype([]))


def _infer_join(function: Function, args: Args, kwargs: Kwargs, count: int = 1) -> list[ArrayMeta] | None:
    operands = leaves_of(args[:count])
    if any(type(leaf) is not ArrayMeta for leaf in operands) or operands != metas_in(args, kwargs):
        return None
    if not all(meta.dtype.isnative for meta in operands):
        return None  # Whether the byte order is kept depends on the path that NumPy takes.
    options = {name: value for name, value in kwargs.items() if name not in ("dtype", "casting")}
    shape = call_on(_zero_byte_dummy, function, args, options).shape
    typing = {name: value for name, value in kwargs.items() if name in ("dtype", "casting")}
    dtype = np.concatenate(list(map(empty_dummy, operands)), **typing).dtype
    return [dense_meta(shape, dtype, row_major=moves_in_order(operands), scalar=False)]


def _infer_rearrangement(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    if metas_in(args, kwargs) != [args[0]] or not args[0].dtype.isnative:
        return None
    shape = call_on(_zero_byte_dummy, function, args, kwargs).shape
    return [dense_meta(shape, args[0].dtype, row_major=moves_in_order(args[:1]), scalar=False)]


def _infer_pad(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    widths = by_name(function, args, kwargs)["pad_width"]
    return (
        _infer_rearrangement(function, (args[0], widths, "empty"), {}) if metas_in(args, kwargs) == [args[0]] else None
    )


def _resize_axis(source: object, axis: int | None, lengths: Callable[[int], Shape]) -> list[ArrayMeta] | None:
    """The metadata of `source` with ``lengths(old length)`` in place of `axis`. With `None`, it is raveled first."""
    if type(source) is not ArrayMeta or not source.shape:
        return None
    shape = (source.size,) if axis is None else source.shape
    axis = normalize_axis_index(axis or 0, len(shape))
    return [dense_meta((*shape[:axis], *lengths(shape[axis]), *shape[axis + 1 :]), source.dtype)]


def _infer_take(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    named = by_name(function, args, kwargs)
    if type(indices := named["indices"]) is not ArrayMeta and metas_in((indices,), {}):
        return None
    return _resize_axis(args[0], named.get("axis"), lambda _: np.shape(indices))


def _infer_repeat(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    named = by_name(function, args, kwargs)
    is_known = type(times := named["repeats"]) is int and times >= 0
    return _resize_axis(args[0], named.get("axis"), lambda length: (length * times,)) if is_known else None


def _infer_diff(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    named = by_name(function, args, kwargs)
    order, axis = named.get("n", 1), named.get("axis", -1)
    if named.keys() - {"a", "n", "axis"} or type(order) is not int or order < 1 or axis is None:
        return None
    found = _resize_axis(args[0], axis, lambda length: (max(length - order, 0),))
    if found is None or found[0].dtype.kind not in "biufc":
        return None
    return [dense_meta(found[0].shape, found[0].dtype.newbyteorder("="), row_major=moves_in_order(args[:1]))]


def concatenated(name: str, key: object) -> object:
    """``np.r_[key]`` or ``np.c_[key]``."""
    return getattr(np, name)[key]


define(Op(Kind.JOIN, _infer_join), np.concatenate)
define(Op(Kind.JOIN, _infer_join, converts_numbers=True), np.stack, np.hstack, np.vstack, np.dstack, np.column_stack)
define(Op(infer=_infer_join), np.block)
define(Op(infer=functools.partial(_infer_join, count=2), arrays=2, converts_numbers=True), np.append)
define(Op(infer=_infer_rearrangement), np.tile, np.resize, Method("flatten"))
define(Op(infer=_infer_pad), np.pad)
define(Op(infer=_infer_take), np.take)
define(Op(infer=_infer_repeat), np.repeat)
define(Op(infer=_infer_diff), np.diff)

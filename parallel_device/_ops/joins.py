"""Ops that join, repeat or pick entries. Most only move them, so entries of no size give their shapes."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._program.spec import Form, dense_form
from .._program.template import leaves_of
from .._program.types import Args, Array, Function, Kwargs, Shape
from .arguments import by_name
from .call import Method
from .inference import call_on, empty_stand_in, forms_in, moves_in_order
from .record import Kind, Op, define


def _sizeless(form: Form) -> Array:
    return np.empty(form.shape, np.dtype([]))


def _joined(function: Function, args: Args, kwargs: Kwargs, count: int = 1) -> list[Form] | None:
    operands = leaves_of(args[:count])
    if any(type(leaf) is not Form for leaf in operands) or operands != forms_in(args, kwargs):
        return None
    if not all(form.dtype.isnative for form in operands):
        return None  # Whether the byte order is kept depends on the path that NumPy takes.
    options = {name: value for name, value in kwargs.items() if name not in ("dtype", "casting")}
    shape = call_on(_sizeless, function, args, options).shape
    typing = {name: value for name, value in kwargs.items() if name in ("dtype", "casting")}
    dtype = np.concatenate(list(map(empty_stand_in, operands)), **typing).dtype
    return [dense_form(shape, dtype, row_major=moves_in_order(operands), scalar=False)]


def _rearranged(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    if forms_in(args, kwargs) != [args[0]] or not args[0].dtype.isnative:
        return None
    shape = call_on(_sizeless, function, args, kwargs).shape
    return [dense_form(shape, args[0].dtype, row_major=moves_in_order(args[:1]), scalar=False)]


def _padded(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    widths = by_name(function, args, kwargs)["pad_width"]
    return _rearranged(function, (args[0], widths, "empty"), {}) if forms_in(args, kwargs) == [args[0]] else None


def _replaced(source: object, axis: int | None, lengths: Callable[[int], Shape]) -> list[Form] | None:
    """A copy of `source` with other lengths in place of one axis, or of all if that is `None`."""
    if type(source) is not Form or not source.shape:
        return None
    shape = (math.prod(source.shape),) if axis is None else source.shape
    axis = normalize_axis_index(axis or 0, len(shape))
    return [dense_form((*shape[:axis], *lengths(shape[axis]), *shape[axis + 1 :]), source.dtype)]


def _taken(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    named = by_name(function, args, kwargs)
    if type(indices := named["indices"]) is not Form and forms_in((indices,), {}):
        return None
    return _replaced(args[0], named.get("axis"), lambda _: np.shape(indices))


def _repeated(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    named = by_name(function, args, kwargs)
    is_known = type(times := named["repeats"]) is int and times >= 0
    return _replaced(args[0], named.get("axis"), lambda length: (length * times,)) if is_known else None


def _differenced(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    named = by_name(function, args, kwargs)
    order, axis = named.get("n", 1), named.get("axis", -1)
    if named.keys() - {"a", "n", "axis"} or type(order) is not int or order < 1 or axis is None:
        return None
    found = _replaced(args[0], axis, lambda length: (max(length - order, 0),))
    if found is None or found[0].dtype.kind not in "biufc":
        return None
    return [dense_form(found[0].shape, found[0].dtype.newbyteorder("="), row_major=moves_in_order(args[:1]))]


def concatenated(name: str, key: object) -> object:
    """``np.r_[key]`` or ``np.c_[key]``."""
    return getattr(np, name)[key]


define(Op(Kind.JOIN, _joined), np.concatenate)
define(Op(Kind.JOIN, _joined, converts_numbers=True), np.stack, np.hstack, np.vstack, np.dstack, np.column_stack)
define(Op(infer=_joined), np.block)
define(Op(infer=functools.partial(_joined, count=2), arrays=2, converts_numbers=True), np.append)
define(Op(infer=_rearranged), np.tile, np.resize, Method("flatten"))
define(Op(infer=_padded), np.pad)
define(Op(infer=_taken), np.take)
define(Op(infer=_repeated), np.repeat)
define(Op(infer=_differenced), np.diff)

"""The way into the rules: a call on `Array`s, on a device that splits them."""

import functools
import operator
from collections.abc import Callable
from types import GetSetDescriptorType
from typing import Any

import numpy as np

from .._ir.metadata import meta_of
from .._ir.template import substitute
from .._ir.types import Args, Function, Kwargs
from .._native.core import hooks
from .._ops.abstract_eval import call_on, try_infer
from .._ops.arguments import parameters, rest_by_name
from .._ops.callables import Method
from .._ops.dummy_arrays import broadcast_dummy
from .._ops.record import functions_of
from .._tensor.handle import Handle
from .._tensor.plain_tensors import from_plain, map_tensors
from . import files, indexing, joins, products, reductions, transforms, views  # noqa: F401  # They define the rules.
from .array import Declined, is_split, joined, parts_of, require
from .elementwise import assign
from .gathering import arrays_in, run_whole
from .propagation import RULES, SplitRule, apply_if_it_fits, splits
from .spans import even_split, is_large

_LIKE_FUNCTIONS = """sum prod mean var std min max any all argmin argmax cumsum cumprod argsort argpartition dot take
    repeat round nonzero searchsorted ravel squeeze swapaxes""".split()
"""The methods that take the arguments of the functions of their names."""
_METHODS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _LIKE_FUNCTIONS},
    "__copy__": np.copy,
    "__deepcopy__": lambda x, memo: np.copy(x),
    "__divmod__": np.divmod,
    "__rdivmod__": lambda x, other: np.divmod(other, x),
    "__imatmul__": operator.imatmul,
    "clip": lambda x, min=None, max=None, out=None, **kwargs: np.clip(x, min, max, out, **kwargs),
    "compress": lambda x, condition, *args, **kwargs: np.compress(condition, x, *args, **kwargs),
}
_ATTRIBUTES: dict[str, Function] = {"mT": np.matrix_transpose, "real": np.real, "imag": np.imag}


@splits(*_METHODS.values() - RULES.keys() - set(functions_of(" ".join(_LIKE_FUNCTIONS))))
def _in_other_words(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@splits(*functions_of("shape ndim size result_type can_cast common_type iscomplexobj isrealobj einsum_path"))
def _from_metadata(function: Function, *args: Any, **kwargs: Any) -> Any:
    metas = substitute((args, kwargs), lambda leaf: leaf._spec().metas[0] if isinstance(leaf, Handle) else leaf)
    return call_on(broadcast_dummy, function, *metas)


@splits(np.array_repr, np.array_str)
def _as_text(function: Function, arr: Any) -> str:
    return repr(arr) if function is np.array_repr else str(arr)


@splits(np.shares_memory, np.may_share_memory)
def _shares_memory(function: Function, a: Any, b: Any, max_work: Any = None) -> bool:
    """A view that had to move counts as sharing memory with all of its base."""
    if not (is_split(a) and is_split(b)):
        return False
    if a._mirror is not b._mirror:
        a, b = [x if x._mirror is None or x._mirror.source is None else x._mirror.source for x in (a, b)]
    return bool(function(a._stored(), b._stored()))


def _as_function(function: Any) -> Function:
    """The function that a method or an attribute of `ndarray` stands for."""
    if isinstance(attribute := getattr(function, "__self__", None), GetSetDescriptorType):
        get = _ATTRIBUTES[attribute.__name__]
        return get if function.__name__ == "__get__" else _setter(get)
    if getattr(function, "__objclass__", None) is np.ndarray:
        return _METHODS.get(function.__name__) or Method(function.__name__)
    return function  # type: ignore[no-any-return]


@functools.cache
def _setter(get: Function) -> Function:
    def set_attribute(x: Any, value: Any) -> None:
        require(get is np.real or x.dtype.kind == "c")
        assign(get(x), value)

    return splits(set_attribute)(_in_other_words) and set_attribute


def _rule_for(function: Function) -> SplitRule | None:
    if function in RULES:
        return RULES[function]
    ufunc = getattr(function, "__self__", function)
    if not isinstance(ufunc, np.ufunc) or ufunc.signature is not None:
        return None
    return RULES.get("ufunc" if ufunc is function else f"ufunc.{function.__name__}")


def _apply(rule: SplitRule, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a rule. Unless the function is a ufunc, it is given no ``out``, and its result is copied there."""
    out = None
    if rule is not RULES["ufunc"] or not isinstance(function, np.ufunc):
        if "out" in (names := parameters(function)):
            args, kwargs = rest_by_name(function, args, kwargs, names.index("out"))
        kwargs = dict(kwargs)
        out = kwargs.pop("out", None)
        out = out[0] if type(out) is tuple and len(out) == 1 else out
        require(out is None or isinstance(out, Handle))
    result = apply_if_it_fits(rule.apply, function, args, kwargs)
    if out is not None:
        require(isinstance(result, Handle | np.generic) and (result.shape, result.dtype) == (out.shape, out.dtype))
        assign(out, result)
    return result if out is None else out


def _lay_out(result: Any, function: Function, args: Args, kwargs: Kwargs) -> None:
    """Give a new split array the strides of NumPy's result, if those may not be C's."""

    def described(leaf: Any) -> Any:
        return (
            leaf._spec().metas[0] if isinstance(leaf, Handle) else meta_of(leaf) if type(leaf) is np.ndarray else leaf
        )

    is_fortran = (
        "F" in [each for each in (*args, *kwargs.values()) if type(each) is str] or function is np.asfortranarray
    )
    if is_fortran or not all([x._meta.is_row_major for x in arrays_in(args, kwargs) if is_split(x)]):
        metas = try_infer(function, *substitute((args, kwargs), described)) or []
        if len(metas) == 1 and metas[0][:2] == result._meta[:2] and metas[0].strides is not None:
            result._meta = metas[0]


def split_if_large(x: Any) -> Any:
    """A new `Array` that is replicated, split if it is large. Each device keeps its own part."""
    spec = x._known_spec()
    if spec is None or not is_large(x.shape, x.itemsize) or spec.metas[0].overlaps_itself or not x._ref.writable:
        return x
    split = even_split(x.shape, len(x.device))
    return joined(parts_of(x, split).copy(), split)


def call(ordinary: Callable[[], Any], function: Function, args: Args, kwargs: Kwargs, has_foreign: bool) -> Any:
    """The result of NumPy's `function`. `ordinary` makes the same call where no array is split."""
    given = arrays_in(args, kwargs)
    has_split = any(map(is_split, given))
    if not all([x.is_replicated and x._device is given[0]._device for x in given]):
        return ordinary()
    function = _as_function(function)
    rule = None if has_foreign and function is not np.save else _rule_for(function)
    is_element = [is_split(x) and not x.ndim for x in given]
    if is_element == list(map(is_split, given)) and has_split and rule is not RULES[np.shape]:
        rule = None
    elif any(is_element) and rule is not RULES[np.shape]:
        args = map_tensors(lambda x: from_plain(x._replicated(), False) if is_split(x) and not x.ndim else x, args)
    try:
        if rule is None or not (has_split or rule.may_grow) or "like" in kwargs:
            raise Declined
        result = _apply(rule, function, args, kwargs)
    except Declined:
        result = run_whole(function, args, kwargs) if has_split else ordinary()
    else:
        if is_split(result) and result._base is result._mirror is None and all([result is not x for x in given]):
            _lay_out(result, function, args, kwargs)

    def finished(x: Any) -> Any:
        if is_split(x) or any([x is each for each in given]):
            return x
        x = from_plain(x) if has_split else x
        if type(x) is not hooks.array_type or any([x._ref.top() is each._stored()._ref.top() for each in given]):
            return x
        return split_if_large(x)

    return map_tensors(finished, result)

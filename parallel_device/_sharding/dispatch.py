"""The way into the rules: a call on `Array`s, on a device that splits them."""

import operator
from collections.abc import Callable
from types import GetSetDescriptorType
from typing import Any

import numpy as np

from .._ir.metadata import meta_of
from .._ir.template import substitute
from .._ir.types import Args, Function, Kwargs
from .._ops.abstract_eval import call_on, try_infer
from .._ops.arguments import parameters, rest_by_name
from .._ops.callables import Method
from .._ops.dummy_arrays import broadcast_dummy
from .._ops.record import functions_of
from .._runtime.fallback import Declined, require
from .._tensor.handle import Handle
from .._tensor.plain_tensors import from_plain, is_array, map_tensors
from . import files, indexing, joins, products, reductions, transforms, views  # noqa: F401  # They define the rules.
from .array import is_split, joined, parts_of, whole_of
from .elementwise import assign
from .gathering import arrays_in, run_whole
from .propagation import RULES, SplitRule, apply_if_it_fits, splits
from .spans import even_split, is_large

_LIKE_FUNCTIONS = frozenset(
    """sum prod mean var std min max any all argmin argmax cumsum cumprod argsort argpartition dot take repeat round
    nonzero searchsorted ravel squeeze swapaxes""".split()
)
"""The methods that take the arguments of the functions of their names."""
_IN_OTHER_WORDS: dict[str, Function] = {
    "__copy__": lambda x: np.copy(x),
    "__deepcopy__": lambda x, memo: np.copy(x),
    "__divmod__": lambda x, other: np.divmod(x, other),
    "__rdivmod__": lambda x, other: np.divmod(other, x),
    "clip": lambda x, min=None, max=None, out=None, **kwargs: np.clip(x, min, max, out, **kwargs),
    "compress": lambda x, condition, *args, **kwargs: np.compress(condition, x, *args, **kwargs),
    "real.__set__": lambda x, value: operator.setitem(np.real(x), ..., value),
    "imag.__set__": lambda x, value: operator.setitem(np.imag(x), ..., value),
}
_MEMBERS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _LIKE_FUNCTIONS},
    **{"mT.__get__": np.matrix_transpose, "real.__get__": np.real, "imag.__get__": np.imag},
    "__imatmul__": operator.imatmul,
    **_IN_OTHER_WORDS,
}
"""The function for each member of `ndarray` that has one."""


@splits(*_IN_OTHER_WORDS.values())
def _call_again(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _described(leaf: Any) -> Any:
    """An array's metadata. Anything else stays as it is."""
    return leaf._spec().metas[0] if isinstance(leaf, Handle) else meta_of(leaf) if type(leaf) is np.ndarray else leaf


@splits(*functions_of("shape ndim size result_type can_cast common_type iscomplexobj isrealobj einsum_path"))
def _from_metadata(function: Function, *args: Any, **kwargs: Any) -> Any:
    return call_on(broadcast_dummy, function, *substitute((args, kwargs), _described))


@splits(np.array_repr, np.array_str)
def _as_text(function: Function, arr: Any) -> str:
    return repr(arr) if function is np.array_repr else str(arr)


def _as_function(function: Any) -> Any:
    """The function that a method or an attribute of `ndarray` stands for."""
    if isinstance(attribute := getattr(function, "__self__", None), GetSetDescriptorType):
        return _MEMBERS[f"{attribute.__name__}.{function.__name__}"]
    if getattr(function, "__objclass__", None) is np.ndarray:
        return _MEMBERS.get(function.__name__) or Method(function.__name__)
    return function


def _rule_for(function: Function) -> SplitRule:
    ufunc = getattr(function, "__self__", function)
    if function not in RULES and isinstance(ufunc, np.ufunc) and ufunc.signature is None:
        key: object = "ufunc" if ufunc is function else f"ufunc.{function.__name__}"
    else:
        key = function
    require(key in RULES)
    return RULES[key]


def _without_out(function: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, Any]:
    """A call without its ``out``, and that. Only an elementwise ufunc's rule writes there itself."""
    if isinstance(function, np.ufunc) and function.signature is None:
        return args, kwargs, None
    if "out" in (names := parameters(function)):
        args, kwargs = rest_by_name(function, args, kwargs, names.index("out"))
    out = kwargs.get("out")
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    require(out is None or isinstance(out, Handle))
    return args, {name: value for name, value in kwargs.items() if name != "out"}, out


def _lay_out(result: Any, function: Function, args: Args, kwargs: Kwargs) -> None:
    """Give a new split array the strides of NumPy's result, if those may not be C's."""
    orders = [each for each in (*args, *kwargs.values()) if type(each) is str]
    is_row_major = all([x._meta.is_row_major for x in arrays_in(args, kwargs) if is_split(x)])
    if "F" in orders or function is np.asfortranarray or not is_row_major:
        metas = try_infer(function, *substitute((args, kwargs), _described)) or []
        if len(metas) == 1 and metas[0][:2] == result._meta[:2] and metas[0].strides is not None:
            result._meta = metas[0]


def _by_rule(function: Function, args: Args, kwargs: Kwargs, given: list[Any]) -> Any:
    """The result of the function's rule. Raises `Declined` if there is none that covers the call."""
    rule, ranks = _rule_for(function), [x.ndim for x in given if is_split(x)]
    require(any(ranks) or (ranks and rule.apply is _from_metadata) or (rule.may_grow and not ranks))
    if not all(ranks) and rule.apply is not _from_metadata:  # The rules take only split arrays that have an axis.
        args = map_tensors(lambda x: from_plain(whole_of(x), False) if is_split(x) and not x.ndim else x, args)
    args, kwargs, out = _without_out(function, args, kwargs)
    result = apply_if_it_fits(rule.apply, function, args, kwargs)
    if out is not None:
        require(isinstance(result, Handle | np.generic) and (result.shape, result.dtype) == (out.shape, out.dtype))
        assign(out, result)
        return out
    if is_split(result) and result.base is None and all([result is not x for x in given]):
        _lay_out(result, function, args, kwargs)
    return result


def _split_if_large(x: Any, given: list[Any]) -> Any:
    """A replicated result, split if it is large and no view of an argument. Each device keeps its own part."""
    spec = x._known_spec() if is_array(x) else None
    if spec is None or not is_large(x.shape, x.itemsize) or spec.metas[0].overlaps_itself or not x._ref.writable:
        return x
    if any([x._ref.top() is each._stored()._ref.top() for each in given]):
        return x
    split = even_split(x.shape, len(x.device))
    result = joined(parts_of(x, split).copy(), split)
    result._meta = spec.metas[0] if spec.laid_out else result._meta
    return result


def call(ordinary: Callable[[], Any], function: Function, args: Args, kwargs: Kwargs, has_foreign: bool) -> Any:
    """The result of NumPy's `function`. `ordinary` makes the same call where no array is split."""
    given, function = arrays_in(args, kwargs), _as_function(function)
    has_split = any(map(is_split, given))
    if not all([x.is_replicated and x._device is given[0]._device for x in given]):
        return ordinary()
    for x in filter(is_split, given):
        x._whole = None  # It served the several looks of one call, and would only take memory.
    try:
        require(not has_foreign or function is np.save)
        result = _by_rule(function, args, kwargs, given)
    except Declined:
        result = NotImplemented
    if result is NotImplemented:  # Outside the handler, so that NumPy's errors do not mention it.
        result = run_whole(function, args, kwargs) if has_split else ordinary()

    def finished(x: Any) -> Any:
        if is_split(x) or any([x is each for each in given]):
            return x
        return _split_if_large(from_plain(x) if has_split else x, given)

    return map_tensors(finished, result)

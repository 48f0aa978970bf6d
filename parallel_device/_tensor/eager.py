"""Python's side of the eager path: which calls take it, what they should cost, and waiting briefly so that they can.

On the eager path, a small op on finished tensors is NumPy's own call, with no step and nothing inferred. The core makes
it. Costs are in additions of one element, and a wrong guess costs only time.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .._dispatch.tape_hook import open_recorders
from .._ir.layout import copy_with_layout
from .._ir.template import leaves_of
from .._ir.types import Args, Array, Function, Kwargs
from .._native.core import Rule, RuleKind, broadcast_size, hooks, try_call
from .._ops.arguments import parameters
from .._ops.callables import Method, as_component, scalar_power
from .._ops.record import Kind, functions_of, op_of
from .._thresholds import thresholds
from .handle import DeviceCore, Handle

SCALARS = frozenset(np.dtype(code).type for code in np.typecodes["AllFloat"] + "?bhilqBHILQ")
NUMBERS = SCALARS | {int, float, bool, complex}

_EFFECTS = frozenset({"out", "overwrite_input", "copy", "device", "like"})
_FUNCTION_TYPES = frozenset({np.ufunc, type(np.add.reduce), type(np.sum), Method})
_MODULES = frozenset({"numpy", "numpy.linalg", "numpy.fft", "numpy.lib.scimath", "_operator"})
_COPY = 0.5
"""The cost of moving an element. A copy fuses with nothing, and is over before workers could start on it."""

Cost = Callable[[Sequence[Array], Args, Kwargs], float]
"""From a call's arrays, and all its arguments, to its work."""


def _counts(args: Args, kwargs: Kwargs) -> list[int]:
    return [abs(int(leaf)) for leaf in leaves_of((args, kwargs)) if isinstance(leaf, int | np.integer)]


def _elementwise(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return broadcast_size(arrays)


def _square(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return (sum(array.size for array in arrays) + sum(_counts(args, kwargs))) ** 2


def _sized_by_values(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    work = 2 * sum(array.size for array in arrays) * math.prod(filter(None, _counts(args, kwargs)))
    if work > thresholds.largest_lazy:
        return work
    largest = sum(int(array.max(initial=0)) for array in arrays if array.dtype.kind in "iu")
    return work + largest * max(array.size if len(arrays) > 1 else 1 for array in arrays)


def _contracted(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> float:
    """The work of an ``einsum``: half an addition for each combination of its labels."""
    if type(args[0]) is not str or "." in args[0]:
        return math.prod([array.size for array in arrays])
    labels = filter(str.isalpha, args[0])
    return math.prod(dict(zip(labels, [length for array in arrays for length in array.shape])).values()) / 2


def _padded(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    width = max(_counts(args, kwargs), default=thresholds.largest_lazy)
    return 2 * math.prod(length + 2 * width for length in arrays[0].shape)


def _transformed(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> int:
    return arrays[0].size * math.prod([count for count in _counts(args[1:], kwargs) if count > arrays[0].ndim])


def _taken(arrays: Sequence[Array], args: Args, kwargs: Kwargs) -> float:
    return _COPY * arrays[0].size / max(min(arrays[0].shape, default=1), 1) * np.size(args[1] if args[1:] else 1)


_PASSES: dict[Any, float] = {
    Kind.REDUCTION: 1,
    Kind.JOIN: _COPY,
    np.bincount: _COPY,
    **dict.fromkeys(
        functions_of("copy zeros_like ones_like full_like roll append array asarray ascontiguousarray"), _COPY
    ),
    **dict.fromkeys([Method("copy"), Method("flatten"), Method("astype")], _COPY),
    **dict.fromkeys(functions_of("array_equal searchsorted interp isin digitize average diff"), 2),
    **dict.fromkeys(functions_of("percentile quantile partition argpartition take_along_axis"), 2),
    **dict.fromkeys(
        functions_of("cross compress delete trapezoid gradient lexsort round around nan_to_num tril triu"), 2
    ),
    **dict.fromkeys(functions_of("solve lstsq", np.linalg), 2),
    np.linalg.norm: 1,
}
"""For functions and kinds of op whose work is in proportion to their arrays: the cost of an element."""
_COSTS: dict[Any, Cost | None] = {
    Kind.ELEMENTWISE: _elementwise,
    Kind.OTHER: None,
    **dict.fromkeys([np.isclose, np.allclose, np.select, operator.pow, operator.eq, operator.ne], _elementwise),
    **dict.fromkeys(functions_of("diag diagflat vander cov corrcoef"), _square),
    np.einsum: _contracted,
    np.repeat: _sized_by_values,
    **dict.fromkeys([np.outer, np.linalg.outer]),
    np.pad: _padded,
    np.take: _taken,
}
"""For the others. With `None`, it is as if every element met every other, and each integer were a number of repeats."""
_VIEWS: dict[Function, float] = {
    **dict.fromkeys(functions_of("transpose matrix_transpose swapaxes moveaxis squeeze expand_dims real"), 0),
    **dict.fromkeys(functions_of("imag rollaxis flip fliplr flipud rot90 diagonal broadcast_to"), 0),
    **dict.fromkeys(functions_of("matrix_transpose diagonal", np.linalg), 0),
    **dict.fromkeys([np.reshape, np.ravel], _COPY),
}
"""The view ops, each with the cost of an element if it has to copy."""
_MUTATIONS = {*functions_of("copyto put putmask place put_along_axis fill_diagonal"), Method("sort")}


@functools.lru_cache(maxsize=1024)
def is_numeric(function: Function) -> bool:
    """Whether an elementwise op has loops of its own. One from ``frompyfunc`` runs a user's code, and gives objects."""
    return not isinstance(function, np.ufunc) or any("O" not in loop for loop in function.types)


@functools.lru_cache(maxsize=1024)
def rule_of(function: Function, own: Function | None = None) -> Rule | None:
    """The rule for one of NumPy's functions that gives a view or new arrays. `own` is a quicker way to call it."""
    if function in _VIEWS:
        return Rule(RuleKind.VIEW, function, own, passes=_VIEWS[function])
    if function in (np.zeros, np.ones, np.full):
        return Rule(RuleKind.FILL, function)
    if function in _MUTATIONS:
        return Rule(RuleKind.MUTATION, function, own)
    names: tuple[str, ...] = ()
    if isinstance(owner := getattr(function, "__self__", function), np.ufunc):
        if not is_numeric(owner):
            return None
        names = ("x",) * owner.nin + ("out",) if function is owner else ()
    elif type(function) is not Method and function is not scalar_power:
        # The edges of histogramdd are a list inside a tuple.
        if getattr(function, "__module__", None) not in _MODULES or function in (operator.getitem, np.histogramdd):
            return None
        names = tuple(parameters(function))
    positional = min([place for place, name in enumerate(names) if name in _EFFECTS], default=64)
    if getattr(function, "__module__", None) == "numpy.fft" and "norm" in names:
        return Rule(RuleKind.COSTLY_CALL, function, own, positional, cost=_transformed)
    if function is np.histogram:
        return Rule(RuleKind.COSTLY_CALL, function, own, passes=4)
    for key in (function, op_of(function).kind):
        if key in _PASSES or key in _COSTS:
            return Rule(RuleKind.CALL, function, own, positional, _PASSES.get(key, 0), _COSTS.get(key))
    return Rule(RuleKind.PRODUCT, function, own) if key is Kind.PRODUCT else None


def alias_rule(function: Function) -> Rule:
    """The rule for a function that may give its argument, or a view of it."""
    positional = min([place for place, name in enumerate(parameters(function)) if name in _EFFECTS], default=64)
    return Rule(RuleKind.CALL_OR_ALIAS, function, None, positional, _PASSES.get(function, 0), _COSTS.get(function))


def view_rule(function: Function) -> Rule | None:
    """The rule for a view op, if it has one."""
    return rule_of(function) if function in _VIEWS else None


def call(device: DeviceCore, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """``function(*args, **kwargs)`` by the eager path, or `None`. It may wait briefly for small operands."""
    # One of the library's own callables may hold arrays, which no cache should keep.
    is_numpys = type(function) in _FUNCTION_TYPES or getattr(function, "__module__", None) in _MODULES
    if not device._dispatcher.allows_eager or not (is_numpys or function is scalar_power):
        return None
    if (rule := rule_of(function)) is None or rule.kind == RuleKind.VIEW:
        return None
    result = try_call(device, rule, args, kwargs)
    if result is None and device._dispatcher.in_flight and catch_up(device, leaves_of(args)):
        return try_call(device, rule, args, kwargs)
    return result


def catch_up(device: DeviceCore, operands: Iterable[object], only_whole: bool = False) -> bool:
    """If the tensors among some operands are small and not all finished, try to finish them. True if that was done."""
    dispatcher = device._dispatcher
    if not dispatcher.in_flight or not dispatcher.allows_eager or open_recorders:
        return False
    is_behind, most_in_parts = False, 0 if only_whole else thresholds.eager_sharded
    for each in operands:
        if isinstance(each, Handle) and each._ref.ndarray is None:
            value = each._ref.get()
            if value.spec is None or value.size > (thresholds.eager if value.replicated else most_in_parts):
                return False
            is_behind |= value.storage.step is not None
    return is_behind and dispatcher.catch_up()


hooks.as_component, hooks.copy_with_layout = as_component, copy_with_layout

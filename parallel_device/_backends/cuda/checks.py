"""Finding data that NumPy refuses and CuPy accepts. Looking at an array on the GPU waits for the stream."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._ir.types import Args, Component, Function, Kwargs
from ..._ops.callables import scalar_power
from ..._ops.record import functions_of


def _has_negative_integer_power(base: Component, *others: Component, **options: object) -> bool:
    exponent = others[-1] if others else base
    if np.result_type(*[getattr(each, "dtype", each) for each in (base, exponent)]).kind not in "iu":
        return False
    return bool(np.any(exponent < 0))


def _is_empty(a: Component, *args: object, **options: object) -> bool:
    return not a.size


def _is_not_finite(a: Component, *args: object, **options: object) -> bool:
    return not np.isfinite(a).all()


def _has_only_nans(a: Component, axis: Any = None, *args: object, **options: object) -> bool:
    return bool(np.isnan(a).all(axis=axis).any())


_CHECKS: dict[Function, Callable[..., bool]] = {
    **dict.fromkeys([np.power, np.power.outer, np.power.at, scalar_power], _has_negative_integer_power),
    **dict.fromkeys([np.power.reduce, np.power.accumulate], lambda a, *args, **options: _has_negative_integer_power(a)),
    **dict.fromkeys(functions_of("percentile quantile"), _is_empty),
    **dict.fromkeys(functions_of("nanargmin nanargmax"), _has_only_nans),
    **dict.fromkeys(functions_of("svd svdvals eig eigvals eigh eigvalsh", np.linalg), _is_not_finite),
    **dict.fromkeys(functions_of("pinv lstsq cond matrix_rank", np.linalg), _is_not_finite),
}


def may_be_refused(function: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether NumPy may raise for the data of a call."""
    return (check := _CHECKS.get(function)) is not None and check(*args, **kwargs)

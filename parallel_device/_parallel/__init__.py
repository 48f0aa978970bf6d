"""Running one NumPy call on a thread pool, with NumPy's exact result. Each module holds the rules for one family."""

import numpy as np

from .._ir.types import Args, Function, Kwargs
from .._runtime.thread_pool import ThreadPool
from . import copies, elementwise, fft, lookups, products, quantiles, reductions, scans, selection, sorts  # noqa: F401
from .partition import RULES, Declined


def call_in_parallel(pool: ThreadPool, function: Function, args: Args, kwargs: Kwargs) -> object:
    """The result of ``function(*args, **kwargs)``, or `NotImplemented` if the call is better left to one thread."""
    is_ufunc_method = isinstance(getattr(function, "__self__", None), np.ufunc)
    rule = RULES.get(function.__name__ if is_ufunc_method else function) or RULES.get(type(function))
    try:
        return NotImplemented if rule is None or pool.size == 1 else rule(pool, function, args, kwargs)
    except Declined:
        return NotImplemented

"""Reductions, and the scans and sorts that also work along an axis."""

import functools
from dataclasses import replace

import numpy as np

from .._program.spec import Form
from .._program.types import Args, Function, Kwargs
from .inference import by_miniature
from .record import Kind, Op, define, functions_of


def _statistic(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """These warn when there are too few entries, which a trial must not do."""
    options = {name: value for name, value in kwargs.items() if name not in ("ddof", "correction")}
    return by_miniature(function, args, options, kept=(1,))


_REDUCTION = Op(Kind.REDUCTION, by_miniature, arrays=1)

define(replace(_REDUCTION, fold=np.add), np.sum)
define(replace(_REDUCTION, fold=np.multiply), np.prod)
define(replace(_REDUCTION, fold=np.minimum), np.min, np.amin)
define(replace(_REDUCTION, fold=np.maximum), np.max, np.amax)
define(replace(_REDUCTION, fold=np.logical_or), np.any)
define(replace(_REDUCTION, fold=np.logical_and), np.all)
define(_REDUCTION, *functions_of("argmin argmax ptp count_nonzero nansum nanprod nanmin nanmax"))
define(replace(_REDUCTION, can_fail=True), np.nanargmin, np.nanargmax)
define(replace(_REDUCTION, infer=_statistic), *functions_of("mean var std median nanmean nanvar nanstd nanmedian"))

_SCAN = Op(infer=functools.partial(by_miniature, flattens=True), arrays=1)
define(_SCAN, np.cumsum, np.cumprod, np.nancumsum, np.nancumprod, np.sort, np.argsort)

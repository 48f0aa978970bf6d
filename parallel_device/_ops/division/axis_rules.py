"""Gives the reductions, scans, sorts and transforms their rules of division, once their records exist."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from .. import general, maps, reductions, transforms  # noqa: F401
from ..call import Method
from ..record import define, functions_of, op_of
from .covariance import divide_covariance
from .cuts import Rule
from .quantiles import divide_quantile
from .reductions import divide_average, divide_reduction
from .scans import divide_scan
from .sorts import divide_sort, divide_sort_in_place
from .transforms import divide_transform

_FUNCTIONS: dict[Rule, Iterable[object]] = {
    divide_reduction: [
        *functions_of("sum prod mean var std min max amin amax any all argmin argmax ptp count_nonzero"),
        *functions_of("nansum nanprod nanmean nanvar nanstd nanmin nanmax nanargmin nanargmax"),
        np.linalg.norm,
    ],
    divide_average: [np.average],
    divide_scan: functions_of("cumsum cumprod nancumsum nancumprod"),
    divide_sort: functions_of("sort argsort partition argpartition"),
    divide_sort_in_place: [Method("sort")],
    divide_quantile: functions_of("median quantile percentile nanmedian nanquantile nanpercentile"),
    divide_transform: functions_of(
        "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", np.fft
    ),
    divide_covariance: [np.cov, np.corrcoef],
}

for _divide, _functions in _FUNCTIONS.items():
    for _function in _functions:
        define(replace(op_of(_function), divide=_divide), _function)
define(replace(op_of(np.add.reduce), divide=divide_reduction), "ufunc.reduce")
define(replace(op_of(np.add.accumulate), divide=divide_scan), "ufunc.accumulate")

"""Derivatives of `scipy.special`'s ufuncs. Whoever calls one has imported SciPy, so we never need to."""

import functools
import math
import sys
from typing import Any

from .elementwise import maskable
from .shaping import Derivative, Partial, Tensor, xp

_TAIL = 40.0
"""Beyond this a Gaussian is zero even in double precision, and a square could overflow."""
_ERF_SLOPE, _NORMAL_PEAK = 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)


def _gaussian(x: Tensor, rate: float) -> Tensor:
    return xp.exp(-rate * xp.square(xp.clip(x, -_TAIL, _TAIL)))


@functools.cache
def _derivatives(special: Any) -> dict[object, Derivative]:
    partials: dict[object, tuple[Partial, ...]] = {
        special.expit: (lambda g, r, x: g * (r * special.expit(-x)),),  # 1 - r would round to zero.
        special.log_expit: (lambda g, r, x: g * special.expit(-x),),
        special.logit: (lambda g, r, x: g / (x * (1 - x)),),
        special.erf: (lambda g, r, x: g * (_ERF_SLOPE * _gaussian(x, 1)),),
        special.erfc: (lambda g, r, x: g * (-_ERF_SLOPE * _gaussian(x, 1)),),
        special.ndtr: (lambda g, r, x: g * (_NORMAL_PEAK * _gaussian(x, 0.5)),),
        special.xlogy: (
            lambda g, r, a, b: special.xlogy(g, b),
            lambda g, r, a, b: g * (a / xp.where((a == 0) & (b == 0), 1, b)),
        ),
        special.gammaln: (lambda g, r, x: g * special.psi(x),),
        # The higher derivatives of `gammaln`.
        special.psi: (lambda g, r, x: g * special._zeta(2.0, x),),
        special._zeta: (None, lambda g, r, s, x: g * (-s * special._zeta(s + 1, x))),
    }
    return {function: maskable(each) for function, each in partials.items()}


def derivative_of(function: object) -> Derivative | None:
    """The derivative of a `scipy.special` ufunc, or `None` if `function` has none here."""
    # With SciPy's array API switch on, the public names are wrappers of these ufuncs.
    ufuncs = sys.modules.get("scipy.special._ufuncs")
    return None if ufuncs is None else _derivatives(ufuncs).get(function)

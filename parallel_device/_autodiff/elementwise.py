"""Derivatives of elementwise ops: one function per argument, called as ``partial(upstream, result, *args)``."""

import math
import operator
from collections.abc import Callable

import numpy as np

from .._ops.callables import scalar_power
from .shaping import Derivative, Partial, Place, Tensor, by_position, unchanged, xp

_LOG_2, _LOG_10 = math.log(2), math.log(10)


def _zero(g: Tensor, *rest: object) -> Tensor:
    return xp.zeros_like(g)


def _split_ties(g: Tensor, wins: Tensor, loses: Tensor) -> Tensor:
    """The gradient for one argument of a maximum or minimum: `g` where it alone wins, and half of `g` in a tie."""
    return xp.where(wins, xp.where(loses, 0.5 * g, g), 0)


_EXTREMUM = (lambda g, r, a, b: _split_ties(g, r == a, r == b), lambda g, r, a, b: _split_ties(g, r == b, r == a))


def _power_base(g: Tensor, r: Tensor, a: Tensor, b: Tensor | float) -> Tensor:
    if isinstance(b, int | float):
        return g * (b * a ** (b - 1)) if b else xp.zeros_like(g)
    b = b.astype(r.dtype) if b.dtype.kind != "f" else b  # Unsigned, 0 - 1 would wrap around.
    is_flat = (b == 0) & (xp.abs(a) < np.finfo(r.dtype).tiny)  # 1 / a would be infinite.
    return g * (b * xp.power(a, xp.where(is_flat, 1, b - 1)))


def _power_exponent(g: Tensor, r: Tensor, a: Tensor | float, b: Tensor) -> Tensor:
    is_flat = (a == 0) | (r == 0) if isinstance(a, Tensor) or a == math.inf else a == 0
    return g * (r * xp.log(xp.where(is_flat, 1, a)))


def _log_sum(add: Callable[..., Tensor], exp: Callable[..., Tensor]) -> tuple[Partial, Partial]:
    """The partials of ``logaddexp``. They use the arguments' difference, which a large result has rounded away."""

    def weighted(g: Tensor, r: Tensor, own: Tensor, other: Tensor) -> Tensor:
        is_tie, zero = (own == other) & xp.isinf(r), xp.zeros_like(r)
        with np.errstate(over="ignore"):  # An infinite difference gives the right weight.
            gap = xp.where(is_tie, zero, other) - xp.where(is_tie, zero, own)
        return g * exp(-add(0, gap))

    return weighted, lambda g, r, a, b: weighted(g, r, b, a)


def _hypot_partial(g: Tensor, r: Tensor, side: Tensor) -> Tensor:
    """The gradient of ``r = hypot(side, other)`` for `side`, finite at zero and at infinity."""
    is_endless = xp.isinf(side)
    return g * (xp.where(is_endless, xp.sign(side), side) / xp.where((r == 0) | is_endless, 1, r))


def _arctan_partial(g: Tensor, side: Tensor | float, other: Tensor | float) -> Tensor:
    """``g * side / (side**2 + other**2)`` without overflow, and 0 where the denominator is zero or infinite."""
    with np.errstate(over="ignore"):
        radius = xp.hypot(side, other)  # The squares overflow much sooner.
    is_flat = (radius == 0) | xp.isinf(radius)
    radius = xp.where(is_flat, 1, radius)
    return g * (xp.where(is_flat, xp.zeros_like(radius), side) / radius / radius)


def maskable(partials: tuple[Partial, ...]) -> Derivative:
    """The derivative of a ufunc from its partials. It honours ``where=``."""
    plain = by_position(*partials)

    def derivative(at: Place, g: Tensor, r: Tensor, *args: object, where: object = True, **options: object) -> object:
        if where is True:
            return plain(at, g, r, *args)
        with np.errstate(all="ignore"):  # The entries that were masked out may be outside the domain.
            return xp.where(where, plain(at, g, r, *args), 0)

    return derivative


_PARTIALS: dict[object, tuple[Partial, ...]] = {
    np.add: (unchanged, unchanged),
    np.subtract: (unchanged, lambda g, r, a, b: -g),
    np.multiply: (lambda g, r, a, b: g * b, lambda g, r, a, b: g * a),
    np.divide: (lambda g, r, a, b: g / b, lambda g, r, a, b: -g * r / b),
    **dict.fromkeys([np.power, np.float_power, scalar_power, operator.pow], (_power_base, _power_exponent)),
    np.negative: (lambda g, r, x: -g,),
    **dict.fromkeys([np.positive, np.conjugate], (unchanged,)),
    **dict.fromkeys([np.absolute, np.fabs], (lambda g, r, x: g * xp.sign(x),)),
    np.square: (lambda g, r, x: g * (2 * x),),
    np.sqrt: (lambda g, r, x: g / (2 * r),),
    np.cbrt: (lambda g, r, x: g / (3 * r * r),),
    np.reciprocal: (lambda g, r, x: -g * r * r,),
    np.exp: (lambda g, r, x: g * r,),
    np.exp2: (lambda g, r, x: g * r * _LOG_2,),
    np.expm1: (lambda g, r, x: g * xp.exp(x),),
    np.log: (lambda g, r, x: g / x,),
    np.log2: (lambda g, r, x: g / (x * _LOG_2),),
    np.log10: (lambda g, r, x: g / _LOG_10 / x,),
    np.log1p: (lambda g, r, x: g / (1 + x),),
    np.logaddexp: _log_sum(xp.logaddexp, xp.exp),
    np.logaddexp2: _log_sum(xp.logaddexp2, xp.exp2),
    np.sin: (lambda g, r, x: g * xp.cos(x),),
    np.cos: (lambda g, r, x: -g * xp.sin(x),),
    np.tan: (lambda g, r, x: g * (1 + r * r),),
    np.arcsin: (lambda g, r, x: g / xp.sqrt((1 - x) * (1 + x)),),
    np.arccos: (lambda g, r, x: -g / xp.sqrt((1 - x) * (1 + x)),),
    np.arctan: (lambda g, r, x: _arctan_partial(g, 1, x),),
    np.arctan2: (lambda g, r, a, b: _arctan_partial(g, b, a), lambda g, r, a, b: -_arctan_partial(g, a, b)),
    np.hypot: (lambda g, r, a, b: _hypot_partial(g, r, a), lambda g, r, a, b: _hypot_partial(g, r, b)),
    np.sinh: (lambda g, r, x: g * xp.cosh(x),),
    np.cosh: (lambda g, r, x: g * xp.sinh(x),),
    np.tanh: (lambda g, r, x: g * (1 - r * r),),
    np.arcsinh: (lambda g, r, x: g / xp.hypot(x, 1),),
    np.arccosh: (lambda g, r, x: g / (xp.sqrt(x - 1) * xp.sqrt(x + 1)),),
    np.arctanh: (lambda g, r, x: g / ((1 - x) * (1 + x)),),
    **dict.fromkeys([np.deg2rad, np.radians], (lambda g, r, x: g * (math.pi / 180),)),
    **dict.fromkeys([np.rad2deg, np.degrees], (lambda g, r, x: g * (180 / math.pi),)),
    **dict.fromkeys([np.maximum, np.minimum, np.fmax, np.fmin], _EXTREMUM),
    **dict.fromkeys([np.floor, np.ceil, np.trunc, np.rint, np.sign, np.spacing], (_zero,)),
    **dict.fromkeys([np.round, np.around, np.fix], (_zero,)),
    np.nan_to_num: (lambda g, r, x, *rest: xp.where(xp.isfinite(x), g, 0),),
    np.floor_divide: (_zero, _zero),
    np.remainder: (unchanged, lambda g, r, a, b: -g * xp.floor_divide(a, b)),
    np.fmod: (unchanged, lambda g, r, a, b: -g * xp.rint((a - r) / b)),
    np.copysign: (lambda g, r, a, b: g * xp.sign(a) * xp.sign(r), _zero),
    np.nextafter: (unchanged, _zero),
    np.heaviside: (_zero, lambda g, r, a, b: xp.where(a == 0, g, 0)),
    np.ldexp: (lambda g, r, a, b: xp.ldexp(g, b), None),
    np.modf: (lambda g, r, x: g[0],),
    np.frexp: (lambda g, r, x: xp.ldexp(g[0], -r[1]),),
    np.divmod: (lambda g, r, a, b: g[1], lambda g, r, a, b: -g[1] * r[0]),
    np.where: (_zero, lambda g, r, c, a, b: xp.where(c, g, 0), lambda g, r, c, a, b: xp.where(c, 0, g)),
}
DERIVATIVES = {function: maskable(partials) for function, partials in _PARTIALS.items()}

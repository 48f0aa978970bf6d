"""Gradients of elementwise functions: one function per argument, of the upstream, the result and the arguments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Partial = Callable[..., Any] | None

_LOG_2, _LOG_10 = math.log(2), math.log(10)


def _same(g: Any, *rest: Any) -> Any:
    return g


def _zero(g: Any, *rest: Any) -> Any:
    return np.zeros_like(g)


def _share(g: Any, wins: Any, loses: Any) -> Any:
    """All of `g` where an argument alone gave the result, and half of it in a tie."""
    return np.where(wins, np.where(loses, 0.5 * g, g), 0)


_EXTREMUM = (lambda g, r, a, b: _share(g, r == a, r == b), lambda g, r, a, b: _share(g, r == b, r == a))


def _power_base(g: Any, r: Any, a: Any, b: Any) -> Any:
    if isinstance(b, int | float):
        return g * (b * a ** (b - 1)) if b else np.zeros_like(g)
    b = b.astype(r.dtype) if b.dtype.kind != "f" else b  # Unsigned, 0 - 1 would wrap around.
    return g * (b * np.power(a, np.where((b == 0) & (a == 0), 1, b - 1)))


def _power_exponent(g: Any, r: Any, a: Any, b: Any) -> Any:
    return g * (r * np.log(np.where(a == 0, 1, a)))


def _leg(g: Any, r: Any, side: Any) -> Any:
    return g * (side / np.where(r == 0, 1, r))


def _turn(g: Any, side: Any, other: Any) -> Any:
    radius = np.hypot(side, other)  # The squares themselves may overflow.
    return g * (side / radius / radius)


_POWER = _power_base, _power_exponent

ELEMENTWISE: dict[Any, tuple[Partial, ...]] = {
    np.add: (_same, _same),
    np.subtract: (_same, lambda g, r, a, b: -g),
    np.multiply: (lambda g, r, a, b: g * b, lambda g, r, a, b: g * a),
    np.divide: (lambda g, r, a, b: g / b, lambda g, r, a, b: -g * r / b),
    np.power: _POWER,
    np.float_power: _POWER,
    np.negative: (lambda g, r, x: -g,),
    np.positive: (_same,),
    np.conjugate: (_same,),
    np.absolute: (lambda g, r, x: g * np.sign(x),),
    np.fabs: (lambda g, r, x: g * np.sign(x),),
    np.square: (lambda g, r, x: g * (2 * x),),
    np.sqrt: (lambda g, r, x: g / (2 * r),),
    np.cbrt: (lambda g, r, x: g / (3 * r * r),),
    np.reciprocal: (lambda g, r, x: -g * r * r,),
    np.exp: (lambda g, r, x: g * r,),
    np.exp2: (lambda g, r, x: g * r * _LOG_2,),
    np.expm1: (lambda g, r, x: g * np.exp(x),),
    np.log: (lambda g, r, x: g / x,),
    np.log2: (lambda g, r, x: g / (x * _LOG_2),),
    np.log10: (lambda g, r, x: g / (x * _LOG_10),),
    np.log1p: (lambda g, r, x: g / (1 + x),),
    np.logaddexp: (lambda g, r, a, b: g * np.exp(a - r), lambda g, r, a, b: g * np.exp(b - r)),
    np.logaddexp2: (lambda g, r, a, b: g * np.exp2(a - r), lambda g, r, a, b: g * np.exp2(b - r)),
    np.sin: (lambda g, r, x: g * np.cos(x),),
    np.cos: (lambda g, r, x: -g * np.sin(x),),
    np.tan: (lambda g, r, x: g * (1 + r * r),),
    np.arcsin: (lambda g, r, x: g / np.sqrt((1 - x) * (1 + x)),),
    np.arccos: (lambda g, r, x: -g / np.sqrt((1 - x) * (1 + x)),),
    np.arctan: (lambda g, r, x: g / (1 + x * x),),
    np.arctan2: (lambda g, r, a, b: _turn(g, b, a), lambda g, r, a, b: -_turn(g, a, b)),
    np.hypot: (lambda g, r, a, b: _leg(g, r, a), lambda g, r, a, b: _leg(g, r, b)),
    np.sinh: (lambda g, r, x: g * np.cosh(x),),
    np.cosh: (lambda g, r, x: g * np.sinh(x),),
    np.tanh: (lambda g, r, x: g * (1 - r * r),),
    np.arcsinh: (lambda g, r, x: g / np.hypot(x, 1),),
    np.arccosh: (lambda g, r, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),),
    np.arctanh: (lambda g, r, x: g / ((1 - x) * (1 + x)),),
    **dict.fromkeys([np.deg2rad, np.radians], (lambda g, r, x: g * (math.pi / 180),)),
    **dict.fromkeys([np.rad2deg, np.degrees], (lambda g, r, x: g * (180 / math.pi),)),
    **dict.fromkeys([np.maximum, np.minimum, np.fmax, np.fmin], _EXTREMUM),
    **dict.fromkeys([np.floor, np.ceil, np.trunc, np.rint, np.sign, np.spacing], (_zero,)),
    np.floor_divide: (_zero, _zero),
    np.remainder: (_same, lambda g, r, a, b: -g * np.floor_divide(a, b)),
    np.fmod: (_same, lambda g, r, a, b: -g * np.rint((a - r) / b)),
    np.copysign: (lambda g, r, a, b: g * np.sign(a) * np.sign(r), _zero),
    np.nextafter: (_same, _zero),
    np.heaviside: (_zero, lambda g, r, a, b: np.where(a == 0, g, 0)),
    np.ldexp: (lambda g, r, a, b: np.ldexp(g, b), None),
    np.modf: (lambda g, r, x: g[0],),
    np.frexp: (lambda g, r, x: np.ldexp(g[0], -r[1]),),
    np.divmod: (lambda g, r, a, b: g[1], lambda g, r, a, b: -g[1] * r[0]),
    np.where: (_zero, lambda g, r, c, a, b: np.where(c, g, 0), lambda g, r, c, a, b: np.where(c, 0, g)),
}

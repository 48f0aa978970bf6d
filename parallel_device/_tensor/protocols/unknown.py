"""Calls of NumPy functions that have no op record, and so may return anything."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import optree

from ..._ir.template import leaves_of
from ..._ir.types import Args, Function, Kwargs
from ..._ops.callables import name_of
from ..handle import DeviceCore, Handle
from ..pending import start


@dataclass(eq=False)
class _Constant:
    """A result that no tensor can hold. It is stored as a dict key, so devices compare it as part of the structure."""

    value: Any
    is_replicated: bool

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and (self.is_replicated or np.array_equal(self.value, other.value))

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return repr(self.value)


def _fits_a_tensor(leaf: Any) -> bool:
    if isinstance(leaf, int | float | complex | np.generic | np.ndarray):
        return not np.asarray(leaf).dtype.hasobject
    return hasattr(type(leaf), "__array_function__")  # An array of another kind of device.


def _holds_constant(node: object) -> bool:
    return type(node) is dict and len(node) == 1 and type(next(iter(node))) is _Constant


class _KeepingConstants:
    def __init__(self, function: Function, is_replicated: bool) -> None:
        self.function, self.is_replicated, self.__name__ = function, is_replicated, name_of(function)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return optree.tree_map(self._kept, self.function(*args, **kwargs))

    def _kept(self, leaf: object) -> object:
        is_part = isinstance(leaf, np.ndarray) and not self.is_replicated  # One of objects is refused as a component.
        return leaf if is_part or _fits_a_tensor(leaf) else {_Constant(leaf, self.is_replicated): None}


def call_unknown(device: DeviceCore, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call `function` and wait. Arrays and numbers come back as tensors; devices must agree on other results."""
    is_replicated = all(leaf._ref.get().replicated for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Handle))
    results = start(device, _KeepingConstants(function, is_replicated), args, kwargs, is_builtin=True).join()
    return optree.tree_map(
        lambda leaf: next(iter(leaf)).value if _holds_constant(leaf) else leaf, results, is_leaf=_holds_constant
    )

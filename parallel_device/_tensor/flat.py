"""The iterator that ``x.flat`` returns."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._ir.template import substitute
from .._ir.types import Args, Array, Function, Kwargs
from .._native.core import EagerFunction
from .._ops.callables import set_flat
from .handle import Flat
from .operands import as_array, has_tensor, target
from .writes import converted, write


def _flattened(leaf: Any) -> Any:
    """For ``x.flat``, a copy that is read-only: were it used as ``out``, the write would be lost."""
    if type(leaf) is FlatIterator:
        leaf = leaf.copy()
        leaf.setflags(write=False)
    return leaf


def _on_flattened(function: Function, args: Args, kwargs: Kwargs) -> object:
    args, kwargs = substitute((args, kwargs), _flattened)
    return function(*args, **kwargs)


def _comparison(function: Function) -> Function:
    return lambda self, other: function(self.copy(), other)


def _read(base: Any, key: Any) -> Any:
    if type(key) is int and len(set(base.shapes)) == 1 and 0 <= key < base.size:
        return base[tuple(map(int, np.unravel_index(key, base.shape)))]
    return np.ravel(base)[key].copy()


def _write(base: Any, key: Any, value: object) -> None:
    marked = target(base)
    if not has_tensor(key):  # An index that is out of range is refused before anything changes.
        for shape in set(base.shapes):
            np.broadcast_to(False, math.prod(shape))[key]
    key = as_array(key) if type(key) is list and key else key
    write(base.device, set_flat, (marked, key, converted(value, base.dtype)), {}, name="setitem")


_getitem = EagerFunction(None, _read, lambda array, key: array.flat[key])
_setitem = EagerFunction(None, _write, set_flat)


class FlatIterator(Flat):
    """A view of each component as a flat sequence in C order, like ``np.flatiter``."""

    index = 0
    """The position of the next element."""

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    @property
    def coords(self) -> tuple[int, ...]:
        """The index of the next element."""
        shape = self.base.shape
        return tuple(map(int, np.unravel_index(self.index, (shape[0] + 1, *shape[1:])))) if shape else ()

    def __len__(self) -> int:
        size = self.base.size
        return len(np.ravel(self.base)) if size is None else size

    def __iter__(self) -> "FlatIterator":
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return _getitem(self.base, self.index - 1)

    def __getitem__(self, key: Any) -> Any:
        return _getitem(self.base, key)

    def __setitem__(self, key: Any, value: object) -> None:
        _setitem(self.base, key, value)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.copy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: object, **kwargs: object) -> object:
        return _on_flattened(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, func: Function, types: object, args: Args, kwargs: Kwargs) -> object:
        return _on_flattened(func, args, kwargs)

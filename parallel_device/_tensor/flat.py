"""``x.flat``."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._ops.call import set_flat
from .._program.template import substitute
from .handle import Flat
from .operands import as_array, has_tensor, target
from .writes import converted, write


def _on_flattened(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = substitute((args, kwargs), lambda leaf: leaf._operand() if type(leaf) is FlatIterator else leaf)
    return function(*args, **kwargs)


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: function(self.copy(), other)


class FlatIterator(Flat):
    """Each component as a sequence in C order."""

    _iterator: Iterator[Any] | None = None

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def _operand(self) -> Any:
        copy = self.copy()
        copy.setflags(write=False)  # Were it used as ``out``, the write would be lost.
        return copy

    def __len__(self) -> int:
        return len(np.ravel(self.base))

    def __iter__(self) -> "FlatIterator":
        return self

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = map(self.__getitem__, range(len(self)))
        return next(self._iterator)

    def __getitem__(self, key: Any) -> Any:
        base = self.base
        if type(key) is int and len(set(base.shapes)) == 1 and 0 <= key < base.size:
            return base[tuple(map(int, np.unravel_index(key, base.shape)))]
        return np.ravel(base)[key].copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        marked = target(self.base)
        if not has_tensor(key):  # An index that is out of range is refused before anything changes.
            for shape in set(self.base.shapes):
                np.broadcast_to(False, math.prod(shape))[key]
        key = as_array(key) if type(key) is list and key else key
        write(self.base.device, set_flat, (marked, key, converted(value, self.base.dtype)), {}, name="setitem")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.copy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return _on_flattened(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, func: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _on_flattened(func, args, kwargs)

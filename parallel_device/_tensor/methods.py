"""The ``ndarray`` methods of a tensor. Each does per component what NumPy's does, and most do not wait."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._ops.call import Method
from . import functions
from .apply import apply
from .handle import Handle
from .views import take_view
from .writes import assign, mutate, valid_on_a_sample

if TYPE_CHECKING:
    from .tensor import ParallelTensor

TensorMethod = Callable[..., "ParallelTensor"]


def _as_method(function: Callable[..., Any]) -> TensorMethod:
    """A method with the parameters of NumPy's function of the same name."""

    def method(self: Handle, *args: Any, **kwargs: Any) -> Any:
        return functions.call_function(self._device, function, (self, *args), kwargs)

    method.__name__, method.__doc__ = function.__name__, f"``np.{function.__name__}`` on each component."
    return method


def _reduction(function: Callable[..., Any]) -> TensorMethod:
    general = _as_method(function)

    def method(self: Handle, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not (axis is None or type(axis) is int):
            return general(self, axis, *args, **kwargs)
        return functions.reduce(self, function, (), {} if axis is None else {"axis": axis})

    method.__name__, method.__doc__ = general.__name__, general.__doc__
    return method


def _one_or_many(args: tuple[Any, ...]) -> Any:
    return args[0] if len(args) == 1 else args


def _valid_partition(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    length = args[0].shape[np.lib.array_utils.normalize_axis_index(kwargs["axis"], len(args[0].shape))]
    if type(kth := args[1]) is int and length and not -length <= kth < length:
        raise ValueError(f"kth(={kth}) out of bounds ({length})")
    return []


class Methods(Handle):
    __slots__ = ()

    sum, prod, mean = _reduction(np.sum), _reduction(np.prod), _reduction(np.mean)
    min, max, argmin, argmax = _reduction(np.min), _reduction(np.max), _reduction(np.argmin), _reduction(np.argmax)
    var, std, any, all = _reduction(np.var), _reduction(np.std), _reduction(np.any), _reduction(np.all)
    cumsum, cumprod, trace = _as_method(np.cumsum), _as_method(np.cumprod), _as_method(np.trace)
    argsort, argpartition = _as_method(np.argsort), _as_method(np.argpartition)
    searchsorted, take, repeat = _as_method(np.searchsorted), _as_method(np.take), _as_method(np.repeat)
    ravel, squeeze, swapaxes = _as_method(np.ravel), _as_method(np.squeeze), _as_method(np.swapaxes)
    diagonal, dot, round = _as_method(np.diagonal), _as_method(np.dot), _as_method(np.round)
    nonzero: Callable[..., tuple["ParallelTensor", ...]] = _as_method(np.nonzero)  # type: ignore[assignment]
    astype: TensorMethod = functions.astype

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "ParallelTensor":
        return functions.call_function(self._device, function, args, kwargs)  # type: ignore[no-any-return]

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> "ParallelTensor":
        """``np.reshape`` on each component. Use -1 for a length that differs between devices."""
        if not shape:
            raise TypeError("reshape() takes a shape.")
        options = ({} if order == "C" else {"order": order}) | ({} if copy is None else {"copy": copy})
        return self._call(np.reshape, self, _one_or_many(shape), **options)

    def transpose(self, *axes: Any) -> "ParallelTensor":
        """``np.transpose`` on each component."""
        return take_view(self, np.transpose, _one_or_many(axes) if axes else None)

    def view(self, *args: Any, **kwargs: Any) -> "ParallelTensor":
        """``ndarray.view`` on each component, for a dtype. There are no subclasses to view it as."""
        options = [*args, *kwargs.values()]
        if [
            each
            for each in options
            if isinstance(each, type) and issubclass(each, np.ndarray) and each is not np.ndarray
        ]:
            raise TypeError("A tensor cannot be viewed as a subclass of ndarray. Take dev.gather(x) first.")
        return take_view(self, Method("view"), *args, **kwargs)

    def getfield(self, dtype: Any, offset: int = 0) -> "ParallelTensor":
        """``ndarray.getfield`` on each component."""
        return take_view(self, Method("getfield"), dtype, offset)

    def copy(self, order: str = "C") -> "ParallelTensor":
        """A copy of each component."""
        return apply(self._device, Method("copy"), (self, order))  # type: ignore[no-any-return]

    def flatten(self, order: str = "C") -> "ParallelTensor":
        """A flat copy of each component."""
        return apply(self._device, Method("flatten"), (self, order))  # type: ignore[no-any-return]

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> "ParallelTensor":
        """``np.clip`` on each component."""
        return self._call(np.clip, self, min, max, out=out, **kwargs)

    def compress(self, condition: Any, axis: Any = None, out: Any = None) -> "ParallelTensor":
        """``np.compress`` on each component."""
        return self._call(np.compress, condition, self, axis, out)

    def choose(self, *choices: Any, out: Any = None, mode: str = "raise") -> "ParallelTensor":
        """``np.choose`` on each component."""
        return self._call(np.choose, self, _one_or_many(choices), out=out, mode=mode)

    def conjugate(self, out: Any = None, /) -> "ParallelTensor":
        """The complex conjugate. As in NumPy, a real array is its own."""
        tensor: Any = self
        result: ParallelTensor = tensor if out is None and tensor.dtype.kind in "biuf" else np.conjugate(tensor, out)
        return result

    conj = conjugate

    def byteswap(self, inplace: bool = False) -> "ParallelTensor":
        """``ndarray.byteswap`` on each component."""
        if inplace:
            mutate(self, "byteswap", True)
        return self if inplace else apply(self._device, Method("byteswap"), (self,))  # type: ignore[return-value]

    def to_device(self, device: Any, /, *, stream: None = None) -> "ParallelTensor":
        """The tensor itself: `device` must be its own."""
        functions.check_placement(self._device, device)
        return self  # type: ignore[return-value]

    def fill(self, value: Any) -> None:
        """Set every element."""
        if np.ndim(value):
            raise ValueError(f"fill takes a scalar: got shape {np.shape(value)}. Use x[...] = value.")
        assign(self, value)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        """Sort each component in place."""
        mutate(self, "sort", *args, check=valid_on_a_sample, **kwargs)

    def partition(self, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        """Partition each component in place."""
        mutate(
            self, "partition", kth, check=_valid_partition, axis=axis, **dict(zip(("kind", "order"), args)), **kwargs
        )

    def put(self, indices: Any, values: Any, mode: str = "raise") -> None:
        """``np.put`` on each component."""
        self._call(np.put, self, indices, values, mode)

    def setfield(self, val: Any, dtype: Any, offset: int = 0) -> None:
        """``ndarray.setfield`` on each component."""
        assign(self.getfield(dtype, offset), val)

    def setflags(self, write: bool | None = None) -> None:
        """Allow or forbid writes through this tensor, and through views taken of it from now on."""
        self._ref.settle(self._device._dispatcher)
        parent = self._ref.parent
        if write and not self._ref.writable and (self._ref.value.path if parent is None else not parent.writable):
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        if write is not None:
            self._ref.writable = bool(write)

    def resize(self, *new_shape: Any, refcheck: bool = True) -> None:
        """Refused: it would move memory that views and queued ops may refer to."""
        raise NotImplementedError(
            "A tensor cannot be resized in place, since views and queued ops may refer to its memory. "
            "Use np.resize(x, shape), np.pad, or x.shape = shape."
        )

    def __copy__(self) -> "ParallelTensor":
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> "ParallelTensor":
        return self.__copy__()

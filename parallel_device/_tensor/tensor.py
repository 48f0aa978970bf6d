"""ParallelTensor: its metadata, its waiting calls, and the protocols through which NumPy reaches it."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from .._dispatch import trace_hook
from .._dispatch.results import spec_of_value, wait_for_results, wait_value_async
from .._ir.layout import dense_strides
from .._ir.metadata import TensorSpec
from .._ir.types import Function, Shape
from .._native.core import hooks, try_unwrap
from .._ops.callables import Method
from .._ops.dummy_arrays import dummy_array
from .._runtime.imports import import_on_use
from .._status import NotReplicatedError
from .protocols.conversions import Conversions
from .protocols.functions import ARRAY_API_VERSIONS, CREATORS, call_function
from .protocols.methods import Methods
from .protocols.operators import Operators
from .protocols.shuffling import guard_numpys_shuffle

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from .._api.device import ParallelDevice
    from . import indexing, views
    from .flat import FlatIterator
    from .writes import assign
else:
    import_on_use(globals(), ".", "indexing views")
    import_on_use(globals(), ".flat", "FlatIterator")
    import_on_use(globals(), ".writes", "assign")

guard_numpys_shuffle()


def _common_entries(rows: Iterable[Shape]) -> tuple[int | None, ...]:
    """The entries that all rows have in common, with `None` where they differ."""
    return tuple(column[0] if len(set(column)) == 1 else None for column in zip(*rows))


class _UnevenIteration(NotReplicatedError, ValueError):
    """Raised on iteration over components that differ in length. Callers may catch either base class."""


_SHORT_FLAGS = {
    **{"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable", "A": "aligned"},
    **{"X": "writebackifcopy", "B": "behaved", "CA": "carray", "FA": "farray"},
}


class Flags:
    """The result of ``x.flags``. A layout flag is true if it holds on every device."""

    def __init__(self, tensor: "ParallelTensor") -> None:
        self._tensor = tensor

    @property
    def writeable(self) -> bool:
        return self._tensor._can_be_written()

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        self._tensor.setflags(write=allowed)

    def __getattr__(self, name: str) -> bool:
        if name == "owndata":
            return self._tensor.base is None
        if name in ("behaved", "carray", "farray") and not self.writeable:
            return False
        if name == "aligned" and type(array := try_unwrap(self._tensor)) is np.ndarray:
            return array.flags.aligned
        metas = set(self._tensor._layout().metas)
        return all(getattr(dummy_array(shape, dtype, strides or ()).flags, name) for shape, dtype, strides, _ in metas)

    def __getitem__(self, key: str) -> bool:
        if key not in ("W", "O"):
            np.empty(0).flags[key]  # type: ignore[index]  # It raises KeyError for a name that NumPy lacks.
        return bool(getattr(self, _SHORT_FLAGS.get(key, key.lower())))

    def __setitem__(self, key: str, value: bool) -> None:
        if key not in ("W", "WRITEABLE"):
            raise KeyError(f"Only the flag WRITEABLE can be set: got {key!r}.")
        self.writeable = value

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __repr__(self) -> str:
        return "".join([f"  {name.upper()} : {getattr(self, name)}\n" for name in list(_SHORT_FLAGS.values())[:6]])


class ParallelTensor(Operators, Methods, Conversions):
    """One array per device, its *components*. An op on it is that op on each component.

    Make one with `ParallelDevice.shard`, `~ParallelDevice.replicate` or `~ParallelDevice.pack`. Asking
    for metadata waits only if the op that made the tensor could not tell it in advance.
    """

    __slots__ = ()
    __hash__ = Conversions.__hash__
    __array_priority__ = 1000.0

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "Make tensors with dev.shard(), dev.replicate() or dev.pack(). Code that calls the type of its "
            "argument, as the statistics module does, needs Python's numbers: pass it x.tolist()."
        )

    @property
    def device(self) -> "ParallelDevice":
        return cast("ParallelDevice", self._device)

    def _set_dtype(self, dtype: "DTypeLike") -> None:
        self._become(Method("view"), dtype)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """One shape per device."""
        if type(parts := self._ref.ndarray if self._ref.lazy_meta is None else None) is list:
            return tuple([part.shape for part in parts])
        return self._spec().shapes

    def _shape(self) -> tuple[Any, ...]:
        if len(set(shapes := self.shapes)) == 1:
            return shapes[0]
        views.common_ndim(self)
        return _common_entries(shapes)

    def _set_shape(self, shape: Any) -> None:
        for each in set(self.shapes):
            # It raises ValueError for the wrong size, and from NumPy 2.5 warns that this is deprecated.
            np.broadcast_to(False, each).shape = shape
        try:
            self._become(np.reshape, shape, copy=False)
        except ValueError:
            raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()` for a copy.") from None

    def _become(self, function: Function, *args: object, **kwargs: object) -> None:
        """Turn this tensor into a view of itself. Earlier views keep their shapes, and still share its memory."""
        if self._layout().scalar:
            raise AttributeError("This tensor is a scalar, so its shape and dtype cannot be set.")
        if (trace := trace_hook.current()) is not None:
            trace.refuse_outside(
                self._ref, "The shape or dtype of a tensor from outside cannot be set", "Use reshape() or view()."
            )
        self._ref = views.take_view(self, function, *args, **kwargs)._ref

    def _ndim(self) -> int:
        # xarray asks this of whatever it wraps, and afterwards calls NumPy as a user would, on each component.
        if "xarray" in sys.modules and sys._getframe(1).f_globals.get("__name__", "").startswith("xarray."):
            self._check_is_one_array()
        return len(self.shape)

    def _size(self) -> Any:
        return None if None in (shape := self.shape) else math.prod(shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        """The bytes in a component, or `None` if their shapes differ. Waits as `shape` does."""
        return None if (size := self.size) is None else size * self.itemsize

    def _layout(self) -> TensorSpec:
        return self._exposed_spec() or spec_of_value(self._device._dispatcher, self._ref.get())

    @property
    def strides(self) -> tuple[Any, ...]:
        """The components' strides, with `None` where they differ. Waits only if they are not known yet."""
        views.common_ndim(self)
        rows = []
        for shape, dtype, strides, _ in self._layout().metas:
            if strides is None:
                return (None,) * len(shape)
            # NumPy's stride is arbitrary on an axis of length one. Give the one it has in a fresh array.
            usual = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            rows.append(usual if 0 not in shape and strides == dense_strides(shape, dtype.itemsize) else strides)
        return _common_entries(rows)

    @property
    def flags(self) -> Flags:
        return Flags(self)

    @property
    def base(self) -> "ParallelTensor | None":
        """The tensor that this is a view of, or `None`. Waits if that depends on an unfinished op."""
        if (ref := views.resolved_reference(self)).parent is None:
            return None
        base = ParallelTensor.__new__(ParallelTensor)
        base._device, base._ref = self._device, ref.top()
        return base

    @property
    def ctypes(self) -> Any:
        """Raises `AttributeError`: there is one address per device, and it changes with each write."""
        raise AttributeError("A tensor has no one address for ctypes. Use array.ctypes inside dev.run(fn, x).")

    @property
    def is_replicated(self) -> bool:
        """Whether every device is known, from how the tensor was made, to hold the same value. Does not wait."""
        ref = self._ref
        return ref.is_exposed or ref.lazy_meta is not None or ref.get().replicated

    def _can_be_written(self) -> bool:
        return views.resolved_reference(self).writable and not self._is_scalar

    def is_ready(self) -> bool:
        """Whether the tensor has finished, with a value or an error. Never waits."""
        return self._ref.get().is_ready()

    def wait(self, timeout: float | None = None) -> Self:
        """Wait for this tensor and return it, or raise its error if it has one."""
        self._device._dispatcher.check_caller()
        wait_for_results(self._device._dispatcher, [self._ref.get().storage], timeout)
        return self

    async def wait_async(self) -> Self:
        """Await the result of `wait`. Cancelling ends the wait and leaves the op running."""
        await wait_value_async(self._device._dispatcher, self._ref.get)
        return self

    @property
    def mT(self) -> "ParallelTensor":
        return views.take_view(self, np.matrix_transpose)

    @property
    def real(self) -> "ParallelTensor":
        return views.take_view(self, np.real)

    @real.setter
    def real(self, value: object) -> None:
        assign(self.real, value)

    @property
    def imag(self) -> "ParallelTensor":
        return views.take_view(self, np.imag)

    @imag.setter
    def imag(self, value: object) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        assign(self.imag, value)

    @property
    def flat(self) -> "FlatIterator":
        return FlatIterator(self)

    @flat.setter
    def flat(self, value: object) -> None:
        self.flat[:] = value

    def _getitem(self, key: object) -> Any:
        return indexing.getitem(self, key)

    def _setitem(self, key: object, value: object) -> None:
        indexing.setitem(self, key, value)

    def _frozen(self) -> Self:
        return views.frozen_copy(self)

    def _length(self) -> int:
        shapes = self.shapes
        if shapes[0] and shapes[0][0] is not None and shapes.count(shapes[0]) == len(shapes):
            return shapes[0][0]
        if not all(shapes):
            if (text := self._text()) is not None:
                return len(text)
            raise TypeError("len() of unsized object")
        if len({shape[0] for shape in shapes}) > 1 or shapes[0][0] is None:
            # Not a NotReplicatedError: that is a TypeError, which libraries take to mean "not a sequence".
            raise ValueError(
                f"len() needs one value, but this tensor is not replicated, and its components differ in length: got "
                f"{shapes}. Use dev.gather(x) to join them, dev.unpack(x) to list them, or x.shapes for their lengths."
            )
        return shapes[0][0]

    def __iter__(self) -> Iterator["ParallelTensor"]:
        if not all(self.shapes):
            raise TypeError("iteration over a 0-d array")
        try:
            length = len(self)
        except ValueError as error:
            raise _UnevenIteration(*error.args) from None
        return map(self.__getitem__, range(length))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any()) if (text := self._text()) is None else item in text

    def _call_function(self, func: Function, /, *args: object, **kwargs: object) -> Any:
        if func in CREATORS:  # It was called with like=.
            return getattr(self.device.numpy, func.__name__)(*args, **kwargs)
        return call_function(self._device, func, args, kwargs)

    @property
    def __array_namespace__(self) -> Function:
        """A method that returns ``dev.numpy``. The lookup itself raises, as xarray only tests for the attribute."""
        if sys._getframe(1).f_code.co_name == "as_indexable":
            raise AttributeError("xarray would write an outer index as a pointwise one.")
        self._check_is_one_array()
        return self._namespace

    def _check_is_one_array(self) -> None:
        if not self.is_replicated:
            raise NotReplicatedError(
                "A library took this tensor for one array, but it is not replicated, so each device would compute on "
                "its own part. For the whole, pass all_gather(x) or dev.gather(x). To run a function on each part, "
                "use op(function)(x). For an Array that is the components joined, use dev.join(x)."
            )

    def _namespace(self, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in ARRAY_API_VERSIONS:
            raise ValueError(f"api_version must be one of {', '.join(ARRAY_API_VERSIONS)}: got {api_version!r}.")
        return self.device.numpy


hooks.tensor_type = ParallelTensor

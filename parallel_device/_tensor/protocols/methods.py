"""The ``ndarray`` methods of a tensor. Each does per component what NumPy's does, and most do not wait."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..._ir.metadata import ArrayMeta
from ..._ir.types import Args, Array, Function, Kwargs
from ..._native.core import EagerMethod, Rule, RuleKind
from ..._ops.callables import Method
from ..._ops.record import Kind, op_of
from ..._runtime.imports import import_on_use
from .. import eager
from ..handle import Handle
from ..shortcuts import with_shortcut
from . import functions

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from ..apply import apply
    from ..tensor import ParallelTensor
    from ..views import resolved_reference, take_view
    from ..writes import assign, check_on_sample, mutate
else:
    import_on_use(globals(), "..apply", "apply")
    import_on_use(globals(), "..views", "resolved_reference take_view")
    import_on_use(globals(), "..writes", "assign check_on_sample mutate")


F = TypeVar("F", bound=Function)

_COPY = Method("copy")


def _with_eager_path(function: Function) -> Callable[[F], F]:
    """Have a method first try the eager path of the function that it stands for."""
    own = getattr(np.ndarray, function.__name__)
    rule = eager.alias_rule(function) if function is np.round else eager.rule_of(function, own)
    return functools.partial(eager_method, with_shortcut(function, rule))


def eager_method(rule: Rule | None, method: F) -> F:
    """A method that tries the eager path by `rule`. Otherwise it is `method`, which is given only plain tensors."""
    return cast(F, functools.update_wrapper(EagerMethod(rule, method), method))


def _as_method(function: Function) -> Callable[..., "ParallelTensor"]:
    """A method with the parameters of NumPy's function of the same name."""
    is_reduction = op_of(function).kind is Kind.REDUCTION

    def method(self: Handle, /, *args: object, **kwargs: object) -> Any:
        axis = args[0] if args else kwargs.get("axis")
        if is_reduction and len(args) + len(kwargs) == (
            1 if type(axis) is int else 0
        ):  # The arguments need no conversion.
            return apply(self._device, function, (self,), {} if axis is None else {"axis": axis})
        return functions.call_function(self._device, function, (self, *args), kwargs)

    waits = "Does not wait." if is_reduction else "May wait."
    method.__name__, method.__doc__ = function.__name__, f"``np.{function.__name__}`` on each component. {waits}"
    return _with_eager_path(function)(method)


def _one_or_many(args: Args) -> object:
    return args[0] if len(args) == 1 else args


def _check_partition(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    length = args[0].shape[normalize_axis_index(kwargs["axis"], len(args[0].shape))]
    if type(kth := args[1]) is int and length and not -length <= kth < length:
        raise ValueError(f"kth(={kth}) out of bounds ({length})")
    return []


class Methods(Handle):
    __slots__ = ()

    sum, prod, mean = _as_method(np.sum), _as_method(np.prod), _as_method(np.mean)
    min, max, argmin, argmax = _as_method(np.min), _as_method(np.max), _as_method(np.argmin), _as_method(np.argmax)
    var, std, any, all = _as_method(np.var), _as_method(np.std), _as_method(np.any), _as_method(np.all)
    cumsum, cumprod, trace = _as_method(np.cumsum), _as_method(np.cumprod), _as_method(np.trace)
    argsort, argpartition = _as_method(np.argsort), _as_method(np.argpartition)
    searchsorted, take, repeat = _as_method(np.searchsorted), _as_method(np.take), _as_method(np.repeat)
    ravel, squeeze, swapaxes = _as_method(np.ravel), _as_method(np.squeeze), _as_method(np.swapaxes)
    diagonal, dot, round = _as_method(np.diagonal), _as_method(np.dot), _as_method(np.round)
    astype = eager_method(Rule(RuleKind.ASTYPE, np.astype, positional=2), functions.astype)

    @_with_eager_path(np.nonzero)
    def nonzero(self) -> tuple[Self, ...]:
        """``np.nonzero`` on each component. Waits only if the rank is not known yet."""
        return functions.call_function(self._device, np.nonzero, (self,), {})  # type: ignore[no-any-return]

    def _call(self, function: Function, *args: object, **kwargs: object) -> Self:
        return functions.call_function(self._device, function, args, kwargs)  # type: ignore[no-any-return]

    @_with_eager_path(np.reshape)
    def reshape(self, *shape: object, order: str = "C", copy: bool | None = None) -> Self:
        """``np.reshape`` on each component. Use -1 for a length that differs between devices. Does not wait."""
        if not shape:
            raise TypeError("reshape() takes a shape.")
        options = ({} if order == "C" else {"order": order}) | ({} if copy is None else {"copy": copy})
        return self._call(np.reshape, self, _one_or_many(shape), **options)

    @_with_eager_path(np.transpose)
    def transpose(self, *axes: object) -> Self:
        """``np.transpose`` on each component. Does not wait."""
        return take_view(self, np.transpose, _one_or_many(axes) if axes else None)

    def view(self, *args: object, **kwargs: object) -> Self:
        """``ndarray.view`` on each component, as a dtype but not as a subclass. Does not wait."""
        # ndarray changes nothing, and CuPy would take it for a dtype. parallel_device.numpy.ndarray equals it.
        args = tuple(each for each in args if not (isinstance(each, type) and each == np.ndarray))
        kwargs = {name: each for name, each in kwargs.items() if not (isinstance(each, type) and each == np.ndarray)}
        if any(isinstance(each, type) and issubclass(each, np.ndarray) for each in (*args, *kwargs.values())):
            raise TypeError("A tensor cannot be viewed as a subclass of ndarray. Take dev.gather(x) first.")
        return take_view(self, Method("view"), *args, **kwargs)

    def getfield(self, dtype: "DTypeLike", offset: int = 0) -> Self:
        """``ndarray.getfield`` on each component. Does not wait."""
        return take_view(self, Method("getfield"), dtype, offset)

    @_with_eager_path(_COPY)
    def copy(self, order: str = "C") -> Self:
        """A copy of each component. Does not wait."""
        return apply(self._device, _COPY, (self, order))  # type: ignore[no-any-return]

    @_with_eager_path(Method("flatten"))
    def flatten(self, order: str = "C") -> Self:
        """A flat copy of each component. Does not wait."""
        return apply(self._device, Method("flatten"), (self, order))  # type: ignore[no-any-return]

    @_with_eager_path(np.ndarray.clip)
    def clip(self, min: object = None, max: object = None, out: object = None, **kwargs: object) -> Self:
        """``np.clip`` on each component. Does not wait."""
        return self._call(np.clip, self, min, max, out=out, **kwargs)

    def compress(self, condition: object, axis: object = None, out: object = None) -> Self:
        """``np.compress`` on each component. May wait."""
        return self._call(np.compress, condition, self, axis, out)

    def choose(self, *choices: object, out: object = None, mode: str = "raise") -> Self:
        """``np.choose`` on each component. May wait."""
        return self._call(np.choose, self, _one_or_many(choices), out=out, mode=mode)

    @_with_eager_path(np.ndarray.conjugate)
    def conjugate(self, out: Any = None, /) -> Self:
        """The complex conjugate. As in NumPy, a real array returns itself. Waits only if the dtype is not known yet."""
        tensor: Any = self
        result: Self = tensor if out is None and tensor.dtype.kind in "biuf" else np.conjugate(tensor, out)
        return result

    conj = conjugate

    def byteswap(self, inplace: bool = False) -> Self:
        """``ndarray.byteswap`` on each component. May wait."""
        if inplace:
            mutate(self, "byteswap", True)
        return self if inplace else apply(self._device, Method("byteswap"), (self,))

    def to_device(self, device: object, /, *, stream: None = None) -> Self:
        """Return the tensor itself: `device` must be its own. Does not wait."""
        functions.check_placement(self._device, device)
        return self

    def to_numpy(self) -> Array:
        """``np.asarray(x)``, under the name that Matplotlib and xarray look for. Waits."""
        return np.asarray(self)

    def fill(self, value: Any) -> None:
        """Set every element to `value`. Waits only if the shape is not known yet."""
        if np.ndim(value):
            raise ValueError(f"fill takes a scalar: got shape {np.shape(value)}. Use x[...] = value.")
        assign(self, value)

    @_with_eager_path(Method("sort"))
    def sort(self, *args: object, **kwargs: object) -> None:
        """Sort each component in place. May wait."""
        mutate(self, "sort", *args, check=check_on_sample, **kwargs)

    def partition(self, kth: object, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        """Partition each component in place. May wait."""
        options = dict(zip(("kind", "order"), args))
        mutate(self, "partition", kth, check=_check_partition, axis=axis, **options, **kwargs)

    def put(self, indices: object, values: object, mode: str = "raise") -> None:
        """``np.put`` on each component. May wait."""
        self._call(np.put, self, indices, values, mode)

    def setfield(self, val: object, dtype: "DTypeLike", offset: int = 0) -> None:
        """``ndarray.setfield`` on each component. Waits only if the shape is not known yet."""
        assign(self.getfield(dtype, offset), val)

    def setflags(self, write: bool | None = None) -> None:
        """Allow or forbid writes through this tensor, and through views taken of it from now on. May wait."""
        ref = resolved_reference(self)
        if write and not ref.writable and (ref.value.path if ref.parent is None else not ref.parent.writable):
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        if write is not None:
            ref.writable = bool(write)

    def resize(self, *new_shape: object, refcheck: bool = True) -> None:
        """Raise `NotImplementedError`: resizing would move memory that views and queued ops may refer to."""
        raise NotImplementedError(
            "A tensor cannot be resized in place, since views and queued ops may refer to its memory. "
            "Use np.resize(x, shape), np.pad, or x.shape = shape."
        )

    def __copy__(self) -> Self:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

"""`Array`: the tensor of the one import, which behaves as NumPy's arrays do, in other libraries too."""

import functools
import sys
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._dispatch import trace_hook
from .._ir.types import Array as NDArray
from .._ir.types import Function
from .._native.core import ArrayBase, EagerMethod, Rule, adopt, hooks, lease_of, try_unwrap
from .._runtime.ownership import holders
from . import aliases
from .eager import NUMBERS, view_rule
from .host_escapes import is_watched
from .plain_tensors import call_on_plain_tensors, from_plain
from .protocols.libraries import hand_over, wants_ndarrays
from .protocols.methods import Methods
from .protocols.operators import Operators
from .tensor import ParallelTensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def _like_numpys(method: Any, name: str) -> Any:
    """Give a method the signature and the docstring of `ndarray`'s."""
    return functools.update_wrapper(method, getattr(np.ndarray, name))


def _view_property(name: str, function: Function) -> property:
    own: Any = getattr(ParallelTensor, name)
    numpys = getattr(np.ndarray, name)

    def assign(array: "Array", value: object) -> None:
        setter = EagerMethod(None, own.fset, numpys.__set__)
        setter(array, value)

    getter = EagerMethod(view_rule(function), own.fget, numpys.__get__)
    return property(getter, own.fset and assign, doc=numpys.__doc__)


class Array(ArrayBase, ParallelTensor):
    """A tensor that is always one value, and means what a NumPy array does. ``parallel_device.numpy`` makes them.

    An op whose tensor operands are all Arrays gives Arrays. Where NumPy gives a scalar, it waits and gives NumPy's own,
    except while tracing or where a tape watches an operand. On CPUs, NumPy and other libraries share its memory.
    """

    __slots__ = ()
    __array_priority__ = 0.0
    mT = _view_property("mT", np.matrix_transpose)
    real = _view_property("real", np.real)
    imag = _view_property("imag", np.imag)

    @property
    def split_axis(self) -> int | None:
        """The axis along which it is split over devices that share no memory, or `None`. Does not wait."""
        return None

    def _hand_over(self, frame: FrameType) -> bool:
        """Give a library that is testing this Array's class an alias in its place, if it needs one."""
        if is_needed := wants_ndarrays(frame) and self._has_memory():
            hand_over(self, frame)
        return is_needed

    def item(self, *args: Any) -> Any:
        return super().item(*args) if (found := try_unwrap(self)) is None else found.item(*args)

    def tolist(self) -> Any:
        return super().tolist() if (found := try_unwrap(self)) is None else found.tolist()

    def fill(self, value: Any) -> None:
        if type(value) in NUMBERS:
            self[...] = value
        else:
            _fill(self, value)

    @property
    def base(self) -> Any:
        """The Array that this is a view of, or `None`."""
        owner = self._ref.owner
        if type(owner) is Array and owner._ref is self._ref.top():
            return owner
        return call_on_plain_tensors(ParallelTensor.base.fget, (self,), {})  # type: ignore[attr-defined]

    def _has_memory(self) -> bool:
        """Whether NumPy can be given its memory, with no gradient or recording lost."""
        return self._device._dispatcher.backend.runs_inline and trace_hook.current() is None and not is_watched(self)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple([each for each in args if each is not Array])
        return _view(self, *args, **{name: each for name, each in kwargs.items() if each is not Array})

    @property
    def data(self) -> memoryview:
        """A buffer of the array's memory. Waits."""
        return aliases.lend(self, "data").data

    @property
    def ctypes(self) -> Any:
        """As ``ndarray.ctypes``. Waits. Since an address can outlive it, the array's ops never fuse again."""
        return aliases.pinned(aliases.lend(self, "ctypes")).ctypes

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if trace_hook.current() is not None or is_watched(self) or not aliases.has_interface_format(self.dtype):
            raise AttributeError("__array_interface__")  # NumPy then calls `__array__`, which can say why.
        alias = aliases.pinned(aliases.lend(self))
        return alias.__array_interface__ | ({} if lease_of(alias) else {"data": alias.tobytes(), "strides": None})

    def __array__(self, dtype: "DTypeLike | None" = None, copy: bool | None = None) -> NDArray:
        return np.array(aliases.lend(self), dtype, copy=copy)

    def __array_wrap__(self, array: NDArray, context: object = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __arrow_array__(self, type: object = None) -> object:
        return sys.modules["pyarrow"].array(aliases.lend(self), type)

    def __dlpack__(self, **options: Any) -> object:
        if not self._has_memory() or self._is_scalar:
            return super().__dlpack__(**options)
        return aliases.lend(self).__dlpack__(**options)

    def __bytes__(self) -> bytes:
        return bytes(aliases.lend(self, "bytes()"))

    def _has_buffer_format(self) -> bool:
        return aliases.has_buffer_format(self.dtype)

    _pin = staticmethod(aliases.pinned)

    def setflags(self, write: bool | None = None, align: bool | None = None, uic: bool | None = None) -> None:
        if align is not None or uic is not None:
            aliases.lend(self).setflags(align=align, uic=uic)
        super().setflags(write)

    def resize(self, *new_shape: Any, refcheck: bool = True) -> None:
        if not self.flags.forc:
            raise ValueError("resize only works on single-segment arrays")
        resized = np.array(self, order="A")
        resized.resize(*new_shape, refcheck=False)
        if resized.size == self.size:
            self._become(np.reshape, resized.shape, order="A", copy=False)
        elif self._ref.parent is not None:
            raise ValueError("cannot resize this array: it does not own its data")
        elif refcheck and (self._ref.is_exposed or holders([self._ref]) > 2):
            raise ValueError("cannot resize an array that another array refers to. Use np.resize, or refcheck=False.")
        else:
            made = adopt(self._device, resized) if self._has_memory() else from_plain(self.device.replicate(resized))
            self._ref = made._ref

    def _become(self, function: Function, *args: object, **kwargs: object) -> None:
        call_on_plain_tensors(ParallelTensor._become, (self, function, *args), kwargs)

    def wait(self, timeout: float | None = None) -> Self:
        return self if self._ref.is_exposed and not self._ref.top().is_ahead else super().wait(timeout)

    def _shown(self) -> Any:
        """The value to print, or a message saying why there is none."""
        if (found := try_unwrap(self)) is not None:
            return found
        shown = self._printable([0])
        return _Message(f"<Array {shown}>") if isinstance(shown, str) else shown[0]

    def __repr__(self) -> str:
        return repr(self._shown())

    def __str__(self) -> str:
        return str(self._shown())


class _Message(str):
    __repr__ = str.__str__


def _as_numpys(name: str, method: Any) -> Any:
    """A method of plain tensors as one of Arrays, which NumPy's own may stand in for."""
    rule: Rule | None = getattr(method, "rule", None)
    return _like_numpys(EagerMethod(rule, getattr(method, "full", method), getattr(np.ndarray, name)), name)


_view, _fill = _as_numpys("view", Methods.view), _as_numpys("fill", Methods.fill)
for _name, _method in (vars(Methods) | vars(Operators) | dict.fromkeys(["item", "tolist"])).items():
    if _name in vars(Array) and isinstance(vars(Array)[_name], FunctionType):
        _like_numpys(vars(Array)[_name], _name)
    elif isinstance(_method, FunctionType | EagerMethod) and hasattr(np.ndarray, _name) and _name != "to_device":
        setattr(Array, _name, _as_numpys(_name, _method))

hooks.array_type = Array

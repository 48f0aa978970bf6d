"""Conversions of a replicated tensor to a host value. All of these wait."""

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import numpy as np

from ..._dispatch.results import components, holding, on_host, wait_step
from ..._dispatch.tape_hook import open_recorders
from ..._dispatch.trace_hook import open_traces
from ..._ir.layout import read_only
from ..._ir.types import Array, Component, Function
from ..._native.core import try_unwrap
from ..._ops.retry import retrying
from ..._runtime.slot import label
from ..._runtime.step import Unplaced
from ..._status import NotReplicatedError
from ..eager import SCALARS, catch_up
from ..handle import Handle
from ..host_escapes import check_escape

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

T = TypeVar("T")
_DLPACK_CPU = (1, 0)
_SCALAR_NAMES = frozenset(
    name for kind in (np.float64, np.int64, np.str_, np.bytes_) for name in dir(kind) if not name.startswith("_")
) - {*dir(np.ndarray), *dir(np.generic)}


class _NotReplicatedExport(NotReplicatedError, BufferError):
    """A `NotReplicatedError` that is also the `BufferError` which DLPack's consumers expect."""


class _StreamRefused(BufferError, RuntimeError):
    """A `BufferError` for a DLPack stream, and also the `RuntimeError` that NumPy raises for one."""


def _of_host_value(name: str) -> Function:
    def method(self: "Conversions", *args: object, **kwargs: object) -> Any:
        return getattr(read_only(self._constant(f"{name}()")), name)(*args, **kwargs)

    return functools.update_wrapper(method, getattr(np.ndarray, name))


def _conversion(convert: Callable[[Any], T], purpose: str) -> Callable[["Conversions"], T]:
    return lambda self: convert(self._number(purpose))


def _indent_after(prefix: str, part: Component) -> str:
    """The text of `part` after `prefix`, with its rows aligned."""
    return prefix + str(part).replace("\n", "\n" + " " * len(prefix))


class _OfScalars:
    """An attribute that some of NumPy's scalars have and its arrays lack, such as ``is_integer`` or ``upper``."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: "Conversions | None", owner: type) -> Any:
        if tensor is None or not (spec := tensor._spec()).scalar or not hasattr(spec.dtype.type, self._name):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return getattr(tensor._number(self._name), self._name)


class _HidesScalarNames(type):
    """A metaclass that keeps the attributes which only scalars have out of ``dir``."""

    def __dir__(cls) -> list[str]:
        return [name for name in super().__dir__() if name not in _SCALAR_NAMES]


class Conversions(Handle, metaclass=_HidesScalarNames):
    __slots__ = ()

    def __dir__(self) -> list[str]:
        return dir(type(self))

    item = _of_host_value("item")
    tolist = _of_host_value("tolist")
    tobytes = _of_host_value("tobytes")
    tofile = _of_host_value("tofile")
    dump = _of_host_value("dump")
    dumps = _of_host_value("dumps")
    __bool__ = _conversion(bool, "A truth value")
    __int__ = _conversion(int, "int()")
    __trunc__ = _conversion(lambda number: math.trunc(number.item()), "math.trunc()")

    def __float__(self) -> float:
        self._check_conversion("float()")
        return float(self._number("float()"))

    def __complex__(self) -> complex:
        self._check_conversion("complex()")
        return complex(self._number("complex()"))

    @property
    def data(self) -> memoryview:
        """A read-only buffer of a replicated tensor's value. Waits."""
        return read_only(self._on_host("data")).data  # type: ignore[no-any-return]

    def __array__(self, dtype: "DTypeLike | None" = None, copy: bool | None = None) -> Array:
        return retrying(np.array, read_only(self._on_host("Conversion to a NumPy array")), dtype, copy=copy)

    def _on_host(self, purpose: str) -> Component:
        """The value for an implicit conversion, which is refused if it would lose a gradient."""
        self._check_conversion(purpose)
        return self._constant(purpose)

    def _check_conversion(self, purpose: str) -> None:
        if open_recorders:
            self._replicated_value(purpose)
            check_escape(self, purpose)

    def _constant(self, purpose: str) -> Component:
        """The host value, with no check for a lost gradient: the caller asks for a constant, or has none to lose."""
        device = self._device
        found = try_unwrap(self)
        if found is None and catch_up(device, (self,)):
            found = try_unwrap(self)
        return super()._on_host(purpose) if found is None or type(found) is list else found

    def _number(self, purpose: str) -> Any:
        is_eager = self._device._dispatcher.allows_eager and not (open_traces or open_recorders)
        if is_eager and type(value := self._ref.ndarray) in SCALARS:
            return value
        value = self._constant(purpose)
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    def _text(self) -> str | bytes | None:
        """The value of a string scalar, which has its own ``len`` and ``in``. `None` for any other tensor."""
        spec = self._spec()
        return self._number("Use as a string") if spec.scalar and spec.dtype.kind in "SU" else None

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._number("round()")) if ndigits is None else np.round(self, ndigits)

    def __index__(self) -> int:
        if isinstance(ndarray := self._ref.ndarray, np.integer) and not open_traces:
            return int(ndarray)
        spec = self._known_spec()
        if spec is not None and (any(spec.shapes) or spec.dtype.kind not in "iu"):  # NumPy asks every index this.
            self._replicated_value("Use as an index")
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._number("Use as an index"))

    def __hash__(self) -> int:
        if not self._spec().scalar:
            raise TypeError(f"unhashable type: {type(self).__name__!r}")
        return hash(self._number("hash()"))

    def __format__(self, format_spec: str) -> str:
        return format(self._number("A number format"), format_spec) if format_spec else str(self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export a replicated tensor's value from host memory, which has no streams. Waits.

        PyTorch writes through an export even if it is marked read-only, so it is a copy unless `copy` is false.
        """
        try:
            self._replicated_value("DLPack export")
        except NotReplicatedError as error:
            raise _NotReplicatedExport(*error.args) from None
        if stream is not None:
            raise _StreamRefused(f"A tensor is exported from host memory, so stream must be None: got {stream!r}.")
        array = np.asarray(self._on_host("DLPack export"))
        array = read_only(array) if copy is False else array.astype(array.dtype.newbyteorder("="), copy=False)
        # NumPy makes the copy, since it then sets the flag that tells the consumer so.
        return array.__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy is not False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._ref.get().replicated:
            value = self._constant("Pickling")
            # From protocol 5 on, NumPy lends its buffer, which would come back read-only or still be the tensor's.
            return (np.asarray(value) if not self._spec().scalar else value[()]).__reduce__()
        raise TypeError(
            "A tensor that is not replicated cannot be pickled. Store it with parallel_device.save(), or take "
            "dev.gather(x). To give it to a function on a cluster, pass it as an argument."
        )

    def _printable(self, indices: list[int] | None) -> list[Component] | str:
        """The components to print, or a message saying why there are none. Neither raises nor reports an error."""
        dispatcher = self._device._dispatcher
        try:
            with holding(dispatcher, [self._ref.get()]) as (value,):
                wait_step(dispatcher, value.storage.step)
                if (failure := value.storage.failure) is not None:
                    status = failure.status
                    place = f" on {status.device}" if status.device else ""
                    return f"failed{place} in {status.op}: {type(status.error).__name__}: {status.message}"
                parts = [part for (part,) in components(dispatcher, [value], indices)]
                if indices:
                    return [on_host(dispatcher, parts[0], 0)]
                return [part.host if type(part) is Unplaced else part for part in parts]
        except Exception as error:
            return f"unavailable: {error}"

    def __repr__(self) -> str:
        """Shapes and devices, with the values if they are few or are one array in this process."""
        backend, name, value = self._device._dispatcher.backend, type(self).__name__, self._ref.get()
        labels = [label(backend.slots, index) for index in range(len(backend.slots))]
        if self._known_spec() is None or value.is_ready():
            if isinstance(failure := self._printable([]), str):
                return f"<{name} {failure}>"
        spec = self._spec()
        is_large = spec.size > np.get_printoptions()["threshold"] and not (value.replicated and backend.runs_inline)
        shown = [] if is_large else self._printable([0] if value.replicated else None)
        if isinstance(shown, str):
            return f"<{name} {shown}>"
        if value.replicated:
            start = _indent_after(f"{name}(", shown[0]) if shown else f"{name}(shape={spec.shapes[0]}"
            return f"{start}, dtype={spec.dtype}, replicated on {', '.join(labels)})"
        lines = [f"  {each}, shape {shape}" for each, shape in zip(labels, spec.shapes)]
        lines = [_indent_after(f"{line}: ", part) for line, part in zip(lines, shown)] or lines
        return "\n".join([f"{name}(dtype={spec.dtype},", *lines, ")"])

    def __str__(self) -> str:
        shown = self._printable([0]) if self._ref.get().replicated else ""
        return repr(self) if isinstance(shown, str) else str(shown[0])


# Not `__getattr__`, which would slow the reading of every other attribute.
for _name in _SCALAR_NAMES:
    setattr(Conversions, _name, _OfScalars(_name))

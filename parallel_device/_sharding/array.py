"""`SplitArray`: an `Array` whose parts are the components of a plain tensor."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self, SupportsIndex

import numpy as np
import optree

from .._collectives.arithmetic import resized
from .._dispatch import tape_hook, trace_hook
from .._ir.layout import dense_strides, order_of, read_only
from .._ir.metadata import ArrayMeta, TensorSpec, dense_meta
from .._ir.trees import PARTS
from .._ir.types import Array as NDArray
from .._ir.types import Function, Shape
from .._native.core import TensorBase
from .._runtime.ownership import holders
from .._tensor.array import Array
from .._tensor.handle import Handle
from .._tensor.host_escapes import check_escape, is_watched
from .._tensor.plain_tensors import as_plain, from_plain
from .._tensor.plain_tensors import is_split as is_split
from .._tensor.reference import Reference, replicated_spec
from .._tensor.writes import assign
from .._thresholds import thresholds
from . import moves
from .spans import Split, blocks

_CORE_REFERENCE = vars(TensorBase)["_ref"]
_BLANK = Reference.__new__(Reference)
"""What the core finds in place of a split array's reference. It holds nothing, so the eager path declines."""


def check_fits_one_place(what: str, size: int) -> None:
    if size > thresholds.gathered_bytes:
        raise MemoryError(
            f"{what} needs whole arrays in one place, which is allowed up to {thresholds.gathered_bytes >> 20} MiB: "
            f"these take {size >> 20} MiB. Take a slice or reduce them first, or fetch them to this process with "
            "x.device.gather(x). If the function treats each row by itself, it can also run on each part: "
            "x.device.join(parallel_device.op(function)(x.device.shard(x)))."
        )


class Mirror:
    """Keeps the parts of a view that had to move equal to the array that it is a view of."""

    def __init__(self, source: Any, copy: "SplitArray", read: Function, write: Function | None) -> None:
        """``read(source)`` gives the view's value, and ``write(source, value)`` stores it."""
        self.source = source._twin() if type(source) is SplitArray else source
        self._copy, self._read, self._write = copy._twin(), read, write
        self._seen = weakref.ref(self._version())

    def _version(self) -> object:
        return self.source._stored()._ref.get()

    def refresh(self) -> None:
        if self.source is None:
            return
        copy = self._copy
        if self._seen() is not self._version() or (is_watched(self.source) and not is_watched(copy)):
            assign(copy._tensor, parts_of(self._read(self.source), copy._split, copy.device))
            self._seen = weakref.ref(self._version())
        if type(self.source) is SplitArray and self.source._is_last_holder() and trace_hook.current() is None:
            self.source = None  # As after ``x = np.arange(n).reshape(-1, 6)``. Its memory is freed.

    def write_back(self) -> None:
        if self.source is not None and self._write is not None:
            self._write(self.source, self._copy)
            self._seen = weakref.ref(self._version())


class SplitArray(Array):
    """An `Array` that is split along one axis. A 0-d one is a view of one element, whose parts have one axis."""

    __slots__ = tuple("_base _is_writable _memory _meta _mirror _offset _origin _split _tensor _whole".split())
    _base: "SplitArray | None"
    _mirror: Mirror | None
    _origin: tuple[object, object] | None
    """For ``x[key]``: the parts of `x`, and the key."""
    _whole: tuple["weakref.ref[Any]", Handle] | None
    """A replicated copy, and the value of the parts that it was made from."""

    def __init__(self, tensor: Any, split: Split, meta: ArrayMeta, base: "SplitArray | None" = None) -> None:
        """`meta` has the strides that NumPy's array would have, which decide whether a reshape is a view."""
        self._device, self._tensor, self._split, self._meta = tensor._device, tensor, split, meta
        self._base, self._mirror = (None, None) if base is None else (base._root(), base._mirror)
        self._is_writable: bool = base is None or base._is_writable
        self._memory: object = object() if base is None else base._memory
        """Stands for the memory that NumPy's array would lie in, and `_offset` for its first entry's place there."""
        self._offset: int = 0 if base is None else base._offset
        self._origin = self._whole = None
        _CORE_REFERENCE.__set__(self, _BLANK)

    def _root(self) -> "SplitArray":
        return self if self._base is None else self._base

    def _twin(self) -> "SplitArray":
        """Another object for the same parts, which keeps its shape if this one's is set."""
        twin = SplitArray(self._tensor, self._split, self._meta)
        twin._mirror, twin._is_writable = self._mirror, self._is_writable
        twin._memory, twin._offset = self._memory, self._offset
        return twin

    def _is_last_holder(self) -> bool:
        """Whether no other array shares the parts. Each count includes the list that is made for it."""
        is_base = self._mirror is None and self._tensor._ref.parent is None
        return is_base and holders([self._tensor]) == 2 and holders([self._tensor._ref]) == 2

    def _stored(self) -> Any:
        if self._mirror is not None:
            self._mirror.refresh()
        return self._tensor

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        """Gives the parts, for a block that writes them."""
        if not self._is_writable:
            is_mirror = self._mirror is not None and self._mirror._write is None
            cause = ": it is a view that was gathered from a split Array. Write to its base." if is_mirror else ""
            raise ValueError(f"assignment destination is read-only{cause}")
        self._whole = None
        yield self._stored()
        if self._mirror is not None:
            self._mirror.write_back()

    def _replicated(self, purpose: str = "This op") -> Any:
        """The whole array on every device, as a plain tensor."""
        check_fits_one_place(purpose, self.nbytes)
        whole = moves.replicate(self._stored(), self._split)
        return whole if self.shape else whole.reshape(())

    @property
    def _ref(self) -> Reference:  # type: ignore[override]
        """Code that knows nothing of parts, such as `op`'s, gets a read-only copy of the whole on every device."""
        version = self._stored()._ref.get()
        is_recorded = bool(tape_hook.open_recorders or trace_hook.open_traces)
        if self._whole is not None and self._whole[0]() is version and not is_recorded:
            return self._whole[1]._ref
        whole: Handle = self._replicated("A function, collective or plain tensor that takes a split Array")
        whole._ref.writable = False
        self._device._dispatcher.monitor.ops_gathered += 1
        self._whole = None if is_recorded else (weakref.ref(version), whole)
        return whole._ref

    @property
    def split_axis(self) -> int | None:
        return self._split.axis if self.shape else None

    shape = property(lambda self: self._meta.shape, TensorBase.shape.__set__)  # type: ignore[attr-defined]
    dtype = property(lambda self: self._meta.dtype, TensorBase.dtype.__set__)  # type: ignore[attr-defined]
    ndim = property(lambda self: len(self._meta.shape))
    size = property(lambda self: self._meta.size)
    shapes = property(lambda self: self._spec().shapes)
    is_replicated = property(lambda self: True, doc="True: it is one value, though no device holds all of it.")

    @property
    def base(self) -> Any:
        source = None if self._mirror is None else self._mirror.source
        return self._base if source is None else source

    def _spec(self) -> TensorSpec:
        return replicated_spec(self._meta, len(self._device))

    _known_spec = _layout = _spec

    def _can_be_written(self) -> bool:
        return self._is_writable

    def setflags(self, write: bool | None = None, align: bool | None = None, uic: bool | None = None) -> None:
        is_refused = self._meta.overlaps_itself or (self._mirror is not None and self._mirror._write is None)
        if write and (is_refused or (self._base is not None and not self._base._is_writable)):
            raise ValueError("cannot set WRITEABLE flag to True of this array")
        self._is_writable = self._is_writable if write is None else bool(write)

    def _become(self, function: Function, *args: object, **kwargs: object) -> None:
        view = function(self._twin(), *args, **kwargs)
        self._tensor, self._split, self._meta, self._mirror = view._tensor, view._split, view._meta, view._mirror
        self._is_writable, self._origin, self._whole = view._is_writable, None, None

    def resize(self, *new_shape: Any, refcheck: bool = True) -> None:
        raise ValueError("A split Array cannot be resized in place. Use np.resize, np.concatenate or reshape.")

    def _frozen(self) -> "SplitArray":
        frozen = SplitArray(self._stored()._frozen(), self._split, self._meta)
        frozen._is_writable = False
        return frozen

    def is_ready(self) -> bool:
        return bool(self._stored().is_ready())

    def wait(self, timeout: float | None = None) -> Self:
        self._stored().wait(timeout)
        return self

    async def wait_async(self) -> Self:
        await self._stored().wait_async()
        return self

    def _constant(self, purpose: str) -> NDArray:
        """The whole value, in a new host array. Waits."""
        shape, dtype, strides, _ = self._meta
        layout = dense_strides(shape, dtype.itemsize, order_of(strides)) if strides and all(strides) else None
        whole: NDArray = np.ndarray(shape, dtype, strides=layout)
        moves.gather(self._stored(), self._split, np.atleast_1d(whole))
        return whole

    def _on_host(self, purpose: str) -> NDArray:
        check_escape(self, purpose)
        return self._constant(purpose)

    def _check_conversion(self, purpose: str) -> None:
        check_escape(self, purpose)

    def _number(self, purpose: str) -> Any:
        """For an array of several elements, a dummy: NumPy's conversions then raise their own errors."""
        return self._constant(purpose)[()] if self.size == 1 else np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __index__(self) -> int:
        return self._number("Use as an index").__index__()  # type: ignore[no-any-return]

    @property
    def __array_interface__(self) -> dict[str, Any]:
        raise AttributeError("__array_interface__")  # NumPy then calls `__array__`.

    def __dlpack__(self, **options: Any) -> object:
        return self._on_host("DLPack export").__dlpack__(**options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._constant("Pickling").__reduce__()

    def __iter__(self) -> Iterator[Any]:
        return self._elements() if self.ndim == 1 and not is_watched(self) else super().__iter__()

    def _elements(self) -> Iterator[Any]:
        """The entries of a vector, fetched in blocks. After a write they are fetched one by one."""
        if trace_hook.current() is not None:
            yield from super().__iter__()
            return
        for (key,) in blocks(self.shape, self.itemsize):
            version = self._stored()._ref.get()
            for at, entry in enumerate(read_only(self[key]._constant("Iteration")), key.start):
                yield entry if self._stored()._ref.get() is version else self[at]

    def _shown(self) -> Any:
        """What NumPy would print. Of a large array, only the corners are fetched."""
        options = np.get_printoptions()
        edge = options["edgeitems"]
        try:
            if self.size <= options["threshold"]:
                return self._constant("Printing")
            corners: Any = self
            for axis, length in enumerate(self.shape):
                if length > 2 * edge + 1:
                    first, _, last = np.split(corners, [edge + 1, length - edge], axis)
                    corners = np.concatenate([first, last], axis)
            return _Summary(corners._constant("Printing"), self.shape)
        except Exception as error:
            return _Summary(f"<Array of shape {self.shape}, unavailable: {error}>", self.shape)


class _Summary:
    """Prints the corners of an array as NumPy prints all of it."""

    def __init__(self, corners: NDArray | str, shape: Shape) -> None:
        self._corners, self._shape = corners, shape

    def __str__(self) -> str:
        with np.printoptions(threshold=0):
            return str(self._corners)

    def __repr__(self) -> str:
        if isinstance(self._corners, str):
            return self._corners
        with np.printoptions(threshold=0):
            return repr(self._corners).replace(f"shape={self._corners.shape}", f"shape={self._shape}")


def joined(tensor: Any, split: Split) -> Any:
    """The `Array` whose parts are the components of a new tensor. An empty one is not split."""
    spec = tensor._spec()
    shape = resized(spec.shapes[0], split.axis, max([stop for _, stop in split.spans]))
    if 0 in shape:
        return from_plain(tensor.device.replicate(np.empty(shape, spec.dtype)))
    return SplitArray(tensor, split, dense_meta(shape, spec.dtype))


def parts_of(x: Any, split: Split, device: Any = None) -> Any:
    """The parts under `split` of any `Array`, or of a host array that is to go on `device`. They may be a view."""
    if is_split(x):
        return moves.resplit(x._stored(), x._split, split)
    if isinstance(x, Handle):
        return moves.cut(as_plain(x), *split)
    return moves.scatter(device, x, split)


def whole_of(x: Any, purpose: str = "This op") -> Any:
    """An operand as every device needs it: a plain tensor that is replicated, host data or a constant."""
    return x._replicated(purpose) if is_split(x) else as_plain(x)


def _flatten(x: SplitArray) -> tuple[list[Any], tuple[Split, ArrayMeta]]:
    """A write to the bare parts of a view that had to move would not reach its base, so those are read-only."""
    parts = x._stored()
    can_be_written = x._is_writable and (x._mirror is None or x._mirror.source is None)
    return [parts if can_be_written else parts._frozen()], (x._split, x._meta)


def _unflatten(layout: tuple[Split, ArrayMeta], children: Any) -> Any:
    (parts,) = children
    return parts if parts is None else SplitArray(parts, *layout)


optree.register_pytree_node(SplitArray, _flatten, _unflatten, namespace=PARTS)  # type: ignore[arg-type]

"""The last resort for a call on split arrays: running it on whole ones, in one place."""

import functools
import hashlib
from typing import Any

import numpy as np

from .._dispatch import trace_hook
from .._ir.metadata import dense_meta
from .._ir.template import leaves_of
from .._ir.types import Args, Array, Function, Kwargs
from .._numpy.convert import call_as_numpy, placed
from .._ops.callables import name_of
from .._tensor.handle import Handle
from .._tensor.host_escapes import is_watched
from .._tensor.plain_tensors import from_plain, map_tensors
from .._tensor.views import derive
from .array import Mirror, SplitArray, check_fits_one_place, is_split, parts_of
from .elementwise import assign
from .spans import even_split


def arrays_in(args: Args, kwargs: Kwargs) -> list[Any]:
    """The tensors among some arguments, each once."""
    found: dict[int, Handle] = {}
    map_tensors(lambda x: found.setdefault(id(x), x), (*args, *kwargs.values()))
    return list(found.values())


def _with_copies(function: Function, args: Args, kwargs: Kwargs, copies: dict[int, Any]) -> Any:
    def copy_of(x: Handle) -> Any:
        return copies.get(id(x), x)

    return function(*map_tensors(copy_of, args), **{name: map_tensors(copy_of, each) for name, each in kwargs.items()})


def _digest(array: Array) -> bytes:
    return hashlib.sha1(array.ravel("K").view(np.uint8).data, usedforsecurity=False).digest()


def _host_copy(x: Any, purpose: str) -> Array:
    """A dense, writable copy, which has the same layout each time."""
    return np.array(x._on_host(purpose), copy=not is_split(x) or None)


def _on_client(function: Function, args: Args, kwargs: Kwargs) -> tuple[Any, dict[int, Any]]:
    """NumPy's call on host copies of the `Array`s. Those that it changes are written back."""
    arrays, copies = arrays_in(args, kwargs), {}
    for x in arrays:
        copy = _host_copy(x, name_of(function))
        copy.setflags(write=x.flags.writeable)
        copies[id(x)] = copy[()] if x._spec().scalar else copy
    digests = [_digest(np.asarray(copy)) for copy in copies.values()]
    result = call_as_numpy(_with_copies, function, args, kwargs, copies)
    for x, copy, digest in zip(arrays, copies.values(), digests):
        if _digest(np.asarray(copy)) != digest:
            assign(x, copy)
    return result, copies


def _on_devices(function: Function, args: Args, kwargs: Kwargs) -> tuple[Any, dict[int, Any]]:
    """The call on replicated copies of the split arrays, where a tape or a trace can follow it."""
    arrays = list(filter(is_split, arrays_in(args, kwargs)))
    copies = {id(x): from_plain(x._replicated(), False) for x in arrays}
    versions = [copy._ref.get() for copy in copies.values()]
    result = _with_copies(function, args, kwargs, copies)
    for x, copy, version in zip(arrays, copies.values(), versions):
        if copy._ref.get() is not version:
            assign(x, copy)
    return result, copies


def _shares_memory(result: Any, copy: Any) -> bool:
    if isinstance(result, Handle):
        return isinstance(copy, Handle) and not is_split(result) and result._ref.holder() is copy._ref.holder()
    return isinstance(result, np.ndarray) and isinstance(copy, np.ndarray) and np.may_share_memory(result, copy)


def _host_view(view: Array, copy: Array) -> tuple[Function, Function]:
    """How to read and write, in an `Array`, the entries that `view` has of its host copy."""
    offset = view.__array_interface__["data"][0] - copy.__array_interface__["data"][0]
    shape, dtype, strides = view.shape or (1,), view.dtype, view.strides or None

    def within(host: Array) -> Array:
        return np.ndarray(shape, dtype, host.ravel("K").view(np.uint8), offset, strides)

    def write(source: Any, value: Any) -> None:
        within(host := _host_copy(source, "A write to a view"))[...] = np.asarray(value)
        assign(source, host)

    return lambda source: within(_host_copy(source, "A view of a split Array")), write


def _device_view(view: Any, copy: Any) -> tuple[Function, None]:
    """The same for a view of a replicated copy, which cannot be written."""
    path = view._ref.get().path[len(copy._ref.get().path) :]
    return lambda source: np.atleast_1d(functools.reduce(derive, path, source._replicated())), None


def _mirrored(view: Any, copy: Any, source: Any) -> SplitArray:
    """The `Array` for a view of a copy of `source`."""
    read, write = (_device_view if isinstance(view, Handle) else _host_view)(view, copy)
    split = even_split(view.shape or (1,), len(source.device))
    parts = parts_of(np.atleast_1d(view), split, source.device).copy()
    result = SplitArray(parts, split, dense_meta(view.shape, view.dtype, scalar=False))
    result._is_writable, result._memory = write is not None and view.flags.writeable, None
    result._mirror = Mirror(source, result, read, write if result._is_writable else None)
    return result


def run_whole(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a call that has no rule. Raises `MemoryError` at once if its split operands are too large."""
    arrays = arrays_in(args, kwargs)
    device = arrays[0]._device
    check_fits_one_place(name_of(function), sum([x.nbytes for x in arrays if is_split(x)]))
    device._dispatcher.monitor.ops_gathered += any([is_split(x) and x.ndim for x in arrays])
    is_followed = trace_hook.current() is not None or any(map(is_watched, arrays))
    result, copies = (_on_devices if is_followed else _on_client)(function, args, kwargs)
    hosts = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, np.ndarray)]

    def returned(item: Any) -> Any:
        for x in [each for each in arrays if id(each) in copies]:
            if item is (copy := copies[id(x)]) and not isinstance(item, np.generic):
                return x
            if _shares_memory(item, copy) and (type(item) is np.ndarray or isinstance(item, Handle)):
                return _mirrored(item, copy, x) if item.size else item
            if _shares_memory(item, copy):
                item.setflags(write=False)  # A write to a subclass's view would reach only the copy.
        return placed([item], device, None, hosts) if type(item) is np.ndarray else item

    if isinstance(result, tuple | list):
        return getattr(result, "_make", type(result))(list(map(returned, result)))
    return returned(result)

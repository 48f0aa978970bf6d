"""The last resort for a call on split arrays: running it on whole ones, in one place."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dispatch import trace_hook
from .._ir.metadata import dense_meta
from .._ir.template import leaves_of, substitute
from .._ir.types import Args, Array, Function, Kwargs
from .._numpy.convert import call_as_numpy, placed
from .._ops.callables import name_of
from .._tensor.handle import Handle
from .._tensor.host_escapes import is_watched
from .._tensor.plain_tensors import from_plain, map_tensors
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


def _on_client(function: Function, args: Args, kwargs: Kwargs) -> tuple[Any, dict[int, Any]]:
    """NumPy's call on host copies of the `Array`s. Those that it changes are written back."""
    arrays, copies = arrays_in(args, kwargs), {}
    for x in arrays:
        copy = x._on_host(name_of(function)) if is_split(x) else np.array(x._on_host(name_of(function)))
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
        return isinstance(copy, Handle) and result._stored()._ref.top() is copy._ref.top()
    return isinstance(result, np.ndarray) and isinstance(copy, np.ndarray) and np.may_share_memory(result, copy)


def _run(function: Function, args: Args, kwargs: Kwargs) -> tuple[Any, dict[int, Any]]:
    arrays = arrays_in(args, kwargs)
    check_fits_one_place(name_of(function), sum([x.nbytes for x in arrays if is_split(x)]))
    arrays[0]._device._dispatcher.monitor.ops_gathered += any([is_split(x) and x.ndim for x in arrays])
    is_followed = trace_hook.current() is not None or any(map(is_watched, arrays))
    return (_on_devices if is_followed else _on_client)(function, args, kwargs)


def _mirrored(view: Any, source: Any, call: tuple[Function, Args, Kwargs], place: int) -> Any:
    """A read-only `Array` for a view of a copy of `source`, which makes the call again when that has been written."""
    function, *arguments = call
    template = substitute(tuple(arguments), lambda leaf: _mirrored if leaf is source else leaf)

    def read(present: Any) -> Any:
        result, _ = _run(function, *substitute(template, lambda leaf: present if leaf is _mirrored else leaf))
        found = np.atleast_1d(_items(result)[place])
        return found if isinstance(found, Handle) else from_plain(present.device.replicate(found))

    split = even_split(view.shape or (1,), len(source.device))
    parts = parts_of(np.atleast_1d(view), split, source.device).copy()
    result = SplitArray(parts, split, dense_meta(view.shape, view.dtype, scalar=False))
    result._mirror, result._is_writable = Mirror(source, result, read, None), False
    return result


def _items(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def run_whole(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a call that has no rule. Raises `MemoryError` at once if its split operands are too large."""
    arrays = arrays_in(args, kwargs)
    result, copies = _run(function, args, kwargs)
    given = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, np.ndarray)]

    def returned(place: int, item: Any) -> Any:
        source = next((x for x in arrays if item is copies.get(id(x)) or _shares_memory(item, copies.get(id(x)))), None)
        if source is None:
            return placed([item], arrays[0]._device, None, given) if type(item) is np.ndarray else item
        if item is copies[id(source)]:
            return source
        if type(item) is np.ndarray or isinstance(item, Handle):
            return _mirrored(item, source, (function, args, kwargs), place) if item.size else item
        item.setflags(write=False)  # A write to a subclass's view would reach only the copy.
        return item

    items = [returned(place, item) for place, item in enumerate(_items(result))]
    return getattr(result, "_make", type(result))(items) if isinstance(result, tuple | list) else items[0]

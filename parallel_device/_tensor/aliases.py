"""Aliases: ndarrays that share an `Array`'s memory. The core counts them, and this waits until it can make one."""

import functools

import numpy as np

from .._dispatch import trace_hook
from .._dispatch.results import wait_for_results, wait_step
from .._ir.layout import read_only
from .._ir.types import Array, DType
from .._native.core import lease_of, try_lend
from .handle import Handle
from .host_escapes import check_escape


def lend(array: Handle, purpose: str = "Conversion to a NumPy array") -> Array:
    """An alias of an `Array`, once it is finished. Where there is no memory to share, a read-only copy."""
    if (alias := try_lend(array)) is not None:
        return alias
    check_escape(array, purpose)
    dispatcher = array._device._dispatcher
    if dispatcher.backend.runs_inline and trace_hook.current() is None:
        dispatcher.check_caller()
        while True:  # Another thread may write it again meanwhile.
            _settle(array)
            if (alias := try_lend(array, is_settled=True)) is not None:
                return alias
            if array._spec().scalar:
                break
    copy: Array = read_only(array._on_host(purpose))
    return copy


def _settle(array: Handle) -> None:
    """Wait for the ops that make an `Array`, and for those that read it unless they may be waiting for the caller."""
    dispatcher = array._device._dispatcher
    array._ref.resolve_views(dispatcher)
    top = array._ref.top()
    if top.is_ahead:
        top.update_aliases()
    if top.is_exposed or top.snapshot is not None or top.ndarray is not None:
        return
    storage = top.get().storage
    wait_for_results(dispatcher, [storage])
    storage.parts  # noqa: B018  # It computes a part that was left to rematerialization.
    if not dispatcher.functions:
        readers = dispatcher.locked(lambda: [step for step in dispatcher.in_flight if step.id <= storage.last_use])
        wait_step(dispatcher, readers[-1] if readers else None)


def pinned(alias: Array) -> Array:
    """An alias whose memory stays shared for as long as the `Array` lives, so that its bare address may be kept."""
    if (lease := lease_of(alias)) is not None:
        lease.keep_for_good()
    return alias


def _is_rebuilt(dtype: DType, rebuilt: DType) -> bool:
    return repr(rebuilt) == repr(dtype) and dtype.metadata is None


@functools.lru_cache(maxsize=256)
def _has_buffer_format(dtype: DType, name: str) -> bool:
    try:
        return _is_rebuilt(dtype, np.asarray(np.empty(2, dtype).data).dtype)
    except (ValueError, RuntimeError, NotImplementedError):
        return False


def has_buffer_format(dtype: DType) -> bool:
    """Whether NumPy gets the same dtype back from a buffer. It loses titles, padding and metadata, for example."""
    return dtype.metadata is None and _has_buffer_format(dtype, repr(dtype))


def has_interface_format(dtype: DType) -> bool:
    """The same for ``__array_interface__``."""
    try:
        return _is_rebuilt(dtype, np.dtype(dtype.descr if dtype.names else dtype.str))
    except (TypeError, ValueError):
        return False

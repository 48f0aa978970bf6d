"""Conversion between split arrays and Dask arrays on the same workers. No data passes through the client.

Dask's tasks and the device's thread hand each part over through a table in the worker's process.
"""

import contextlib
import math
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._api.functions import device_index
from .._ir.layout import along
from .._ir.types import Array, DType, Shape
from .._ops.quantities import comes_from
from .._runtime.fallback import require
from .._status import import_extra
from .._tensor.array import Array as PublicArray
from .array import is_split, joined, parts_of
from .spans import Split, even_split, in_order, is_large, span

_handed_over: dict[tuple[str, int], Array] = {}
"""On a worker: parts, by the token of their conversion and their device."""


def _put(token: str, part: Array) -> None:
    _handed_over[token, device_index()] = part.copy()


def _allocate(token: str, shapes: tuple[Shape, ...], dtype: DType) -> None:
    _handed_over[token, device_index()] = np.empty(shapes[device_index()], dtype)


def _take(token: str, index: int | None = None) -> Array:
    return _handed_over.pop((token, device_index() if index is None else index))


def _discard(token: str) -> None:
    _handed_over.pop((token, device_index()), None)


class _PartInTable:
    """A part in the table, as ``dask.array.store`` writes it."""

    def __init__(self, token: str, index: int) -> None:
        self._key = token, index

    def __setitem__(self, key: Any, chunk: Array) -> None:
        _handed_over[self._key][key] = chunk


@contextlib.contextmanager
def _conversion(device: Any) -> Iterator[str]:
    """Gives a token, whose parts are dropped if the block fails."""
    token = uuid.uuid4().hex
    try:
        yield token
    except BaseException:
        with contextlib.suppress(Exception):  # The device may be what has failed.
            device.run(_discard, token)
        raise


def from_dask(device: Any, source: Any, dtype: Any = None) -> Any:
    """A large Dask array as a split one. Each worker computes the chunks of its own part."""
    cluster = device._dispatcher.backend.cluster
    require(cluster is not None and comes_from(source, "dask") and hasattr(source, "compute_chunk_sizes"))
    client, addresses = cluster
    dask, store = import_extra("dask", "dask"), import_extra("dask.array", "dask").store
    source = source.astype(source.dtype if dtype is None else dtype)
    if math.isnan(source.size):
        with dask.config.set(scheduler=client):
            source = source.copy().compute_chunk_sizes()
    require(is_large(source.shape, source.itemsize) and type(source._meta) is np.ndarray and not source.dtype.hasobject)
    split = even_split(source.shape, len(device))
    with _conversion(device) as token:
        device.run(_allocate, token, split.shapes(source.shape), source.dtype)
        stores = []
        for at in in_order(split.spans):
            own = along(source, split.axis, slice(*split.spans[at]))
            stored = store(own, _PartInTable(token, at), lock=False, compute=False)
            stores.append(client.compute(stored, workers=[addresses[at]]))
        client.gather(stores)
        return joined(device.run(_take, token), split)


def to_dask(x: Any) -> Any:
    """A Dask array of the present value of an `Array`. Its chunks are on the workers that hold it. Waits for it.

    An `Array` that is not split over a Dask cluster is copied to this process.
    """
    if not isinstance(x, PublicArray):
        raise TypeError(
            f"to_dask takes an Array: got {type(x).__name__}. For the parts of a tensor, use dev.join first."
        )
    dask, arrays = import_extra("dask", "dask"), import_extra("dask.array", "dask")
    if not is_split(x) or not x.ndim or (cluster := x._device._dispatcher.backend.cluster) is None:
        return arrays.from_array(np.array(x))
    (client, addresses), axis = cluster, even_split(x.shape, len(x.device)).axis
    length = -(-x.shape[axis] // len(addresses))  # Zarr wants chunks of one length, bar the last.
    spans = tuple([span(at * length, min((at + 1) * length, x.shape[axis])) for at in range(len(addresses))])
    with _conversion(x.device) as token:
        x.device.run(_put, token, parts_of(x, Split(axis, spans)))
        futures = [client.submit(_take, token, at, workers=[each]) for at, each in enumerate(addresses)]
        for future in futures:
            if (error := future.exception()) is not None:
                raise error
    shapes = Split(axis, spans).shapes(x.shape)
    chunks = [arrays.from_delayed(dask.delayed(futures[at]), shapes[at], x.dtype) for at in in_order(spans)]
    return arrays.concatenate(chunks, axis)

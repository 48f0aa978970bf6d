"""Parallel cumulative sums and products, and ``ufunc.accumulate``."""

import math

import numpy as np

from .._ir.types import Array, Function, Kwargs
from .._ops.record import functions_of
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .axes import along_free_axis, map_in_order, parallelizes_by_axis, used_axes
from .partition import require, spans

_UFUNCS = {np.cumsum: np.add, np.cumprod: np.multiply}
_EXACT = {np.add, np.multiply, np.minimum, np.maximum, np.logical_and, np.logical_or, np.bitwise_or, np.bitwise_xor}
"""The ufuncs whose vector and scalar loops agree on real numbers."""
_WIDE = 512
"""From this many columns, a call for each row is quicker than going down the columns."""
_PAGE_BYTES = 4096


def _scan_rows(pool: ThreadPool, ufunc: np.ufunc, table: Array, out: Array) -> None:
    def scan(columns: slice) -> None:
        source, target = table[:, columns], out[:, columns]
        target[0] = source[0]
        for before, row, result in zip(target, source[1:], target[1:]):
            ufunc(before, row, out=result)

    # Threads that make short calls mostly wait for the GIL.
    pool.map(scan, spans(table.shape[1], min(pool.size, table[0].nbytes // 2**17)))


def _scan_blocks(pool: ThreadPool, ufunc: np.ufunc, table: Array, out: Array) -> None:
    """One thread scans a block, while others fetch the next ones and fault in the pages of their results."""
    if ufunc is np.add and table.dtype.char in "fd" and table.shape[1] % 2 == 0:
        pairs = table.dtype.char.upper()  # A complex addition serves two columns.
        table, out = table.view(pairs), out.view(pairs)

    def prepare(rows: slice) -> Array:
        out[rows].reshape(-1)[:: _PAGE_BYTES // out.itemsize] = 0
        return table[max(rows.start - 1, 0) : rows.stop].copy()

    def consume(rows: slice, block: Array) -> None:
        if rows.start:
            block[0] = out[rows.start - 1]
        ufunc.accumulate(block, dtype=out.dtype, out=out[max(rows.start - 1, 0) : rows.stop])

    map_in_order(pool, prepare, consume, spans(len(table), table.nbytes // thresholds.scan_block_bytes))


@parallelizes_by_axis(*functions_of("cumsum cumprod nancumsum nancumprod"), "accumulate")
def _scan(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    ufunc = _UFUNCS.get(function, getattr(function, "__self__", None))
    if function.__name__ == "accumulate":
        options = {"axis": 0} | options
    require(array.nbytes >= thresholds.parallel_bytes and array.ndim >= 2 and type(options.get("axis")) is int)
    require((ufunc is None or ufunc in _EXACT) and (array.dtype.kind != "c" or ufunc is np.add))
    require(array.dtype.kind != "c" or options.get("dtype") is None)
    used, width = used_axes(array, options["axis"]), math.prod(array.shape[1:])
    is_table = used == (0,) and width > 1 and array.flags.c_contiguous
    if is_table and ufunc in (np.add, np.multiply) and function(array[:1], **options).dtype == array.dtype:
        out = pool.allocate(array.shape, array.dtype)
        scan = _scan_rows if width >= _WIDE else _scan_blocks
        scan(pool, ufunc, array.reshape(-1, width), out.reshape(-1, width))
        return out
    return along_free_axis(pool, lambda piece: function(piece, **options), array, used, keeps=True)

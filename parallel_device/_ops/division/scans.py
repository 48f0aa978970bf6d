"""Running sums and products, and ``ufunc.accumulate``."""

import math

import numpy as np

from ..._program.types import Array, Function, Kwargs
from ..._runtime.team import Team
from .axes import LEAST_BYTES, along_free_axis, in_order, over, rule, spans, used_axes

_UFUNCS = {np.cumsum: np.add, np.cumprod: np.multiply}
_EXACT = {np.add, np.multiply, np.minimum, np.maximum, np.logical_and, np.logical_or, np.bitwise_or, np.bitwise_xor}
"""Their vector and scalar loops agree on real numbers."""
_BLOCK_BYTES = 2**18
"""NumPy goes down one column after another, so a block and its result must stay in the nearest caches."""
_WIDE = 512
"""From this many columns, a call for each row is quicker than going down the columns."""
_PAGE_BYTES = 4096


def _row_by_row(team: Team, ufunc: np.ufunc, table: Array, out: Array) -> None:
    def scan(columns: slice) -> None:
        source, target = table[:, columns], out[:, columns]
        target[0] = source[0]
        for before, row, result in zip(target, source[1:], target[1:]):
            ufunc(before, row, out=result)

    # Threads that make short calls mostly wait for the GIL.
    over(team, scan, spans(table.shape[1], min(team.size, table[0].nbytes // 2**17)))


def _block_by_block(team: Team, ufunc: np.ufunc, table: Array, out: Array) -> None:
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

    in_order(team, prepare, consume, spans(len(table), table.nbytes // _BLOCK_BYTES))


@rule
def divide_scan(team: Team, function: Function, array: Array, options: Kwargs) -> object:
    ufunc = _UFUNCS.get(function, getattr(function, "__self__", None))
    if function.__name__ == "accumulate":
        options = {"axis": 0} | options
    if array.nbytes < LEAST_BYTES or array.ndim < 2 or type(options.get("axis")) is not int:
        return NotImplemented
    if (ufunc is not None and ufunc not in _EXACT) or (array.dtype.kind == "c" and ufunc is not np.add):
        return NotImplemented
    if array.dtype.kind == "c" and options.get("dtype") is not None:
        return NotImplemented
    used, width = used_axes(array, options["axis"]), math.prod(array.shape[1:])
    is_table = used == (0,) and width > 1 and array.flags.c_contiguous
    if is_table and ufunc in (np.add, np.multiply) and function(array[:1], **options).dtype == array.dtype:
        out = team.allocate(array.shape, array.dtype)
        scan = _row_by_row if width >= _WIDE else _block_by_block
        scan(team, ufunc, array.reshape(-1, width), out.reshape(-1, width))
        return out
    return along_free_axis(team, lambda piece: function(piece, **options), array, used, keeps=True)

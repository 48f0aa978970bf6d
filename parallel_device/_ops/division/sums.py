"""Sums, means and variances of floats along the outermost axes, added in NumPy's order."""

import math

import numpy as np

from ..._program.types import Array, Kwargs
from ..._runtime.team import Team
from .axes import (
    PIECE_BYTES,
    Axes,
    DeclinedError,
    in_order,
    is_dense,
    outermost_first,
    over,
    piece_count,
    spans,
    stream_count,
)

STATISTICS = frozenset("sum mean var std nansum nanmean nanvar nanstd".split())
NARROW = 128
"""Up to this many columns, the cost of a sum down a table is that of its rows, so dividing columns gains nothing."""
_UNROLLED = 8
"""NumPy's pairwise sum splits at multiples of this, and adds fewer entries one after another."""


def add_rows(array: Array) -> Array:
    """``array.sum(axis=-2)`` of a row-major array. `einsum` adds in the same order, and spends less on each row."""
    total: Array = np.einsum("...ij->...j", array)
    # It reports no flags, but a sum that raises one is not finite.
    return total if np.isfinite(total).all() else np.add.reduce(array, axis=-2)


def quick_sum(array: Array, used: Axes) -> Array | None:
    """The sum of a row-major array of floats whose last axis is so short that NumPy's loops are slow."""
    width = array.shape[-1]
    if used == (array.ndim - 2,) and 1 < width <= NARROW:
        return add_rows(array)
    if used != (array.ndim - 1,) or width >= _UNROLLED:
        return None
    total = array[..., 0] + 0
    for column in range(1, width):
        total += array[..., column]
    return total


def _halves(part: slice) -> tuple[slice, slice]:
    half = (part.stop - part.start) // 2
    middle = part.start + half - half % _UNROLLED
    return slice(part.start, middle), slice(middle, part.stop)


class _Terms:
    """What is added: the entries, or their squared distances from a centre, perhaps with zeros for NaNs."""

    def __init__(self, array: Array, skips_nan: bool, centre: Array | None = None) -> None:
        self.array, self.skips_nan, self.centre = array, skips_nan, centre
        self.skipped: list[Array | int] = []
        self.are_entries = centre is None and not skips_nan

    def write(self, part: slice, out: Array) -> Array:
        block = self.array[part]
        if self.centre is None:
            out[...] = block
        else:
            np.subtract(block, self.centre[: len(block)] if block.ndim > 1 else self.centre, out=out)
            np.square(out, out=out)
        if self.skips_nan:
            places = np.flatnonzero(np.isnan(block))
            out.reshape(-1)[places] = 0
            width = block.shape[-1]
            self.skipped.append(np.bincount(places % width, minlength=width) if block.ndim > 1 else len(places))
        return out


def _pairwise_total(team: Team, terms: _Terms) -> Array:
    """The parts are the subtrees of NumPy's tree at one depth."""
    array = terms.array
    parts = [slice(0, len(array))]
    count = stream_count(team, array) if terms.are_entries else piece_count(team, array)
    while len(parts) < count and len(array) // len(parts) > 1024:
        parts = [half for part in parts for half in _halves(part)]

    def subtotal(part: slice) -> object:
        return np.add.reduce(array[part] if terms.are_entries else terms.write(part, np.empty_like(array[part])))

    totals = np.array(over(team, subtotal, parts))
    while len(totals) > 1:
        totals = totals[::2] + totals[1::2]
    return totals


def _row_total(team: Team, terms: _Terms) -> Array:
    """Each block starts with the total of the rows before it."""
    table = terms.array
    if terms.are_entries:
        return add_rows(table) if table.flags.c_contiguous else np.add.reduce(table)
    total = np.zeros(table.shape[1], table.dtype)

    def prepare(part: slice) -> Array:
        block = np.empty((part.stop - part.start + 1, len(total)), table.dtype)
        terms.write(part, block[1:])
        return block

    def consume(part: slice, block: Array) -> None:
        block[0] = total
        total[:] = add_rows(block)

    in_order(team, prepare, consume, spans(len(table), piece_count(team, table)))
    return total


def as_line_or_table(array: Array, used: Axes) -> Array | None:
    """A view with one axis if all are used, or a narrow table if only the leading ones are."""
    if len(used) == array.ndim:
        if array.ndim == 1:
            return array
        return array.transpose(outermost_first(array)).reshape(-1) if is_dense(array) else None
    width = math.prod(array.shape[len(used) :])
    is_table = sorted(used) == list(range(len(used))) and array.flags.c_contiguous and 1 < width <= NARROW
    return array.reshape(-1, width) if is_table else None


def shaped(values: Array, array: Array, used: Axes, keepdims: bool) -> object:
    """The results for a line or a table, in the form that reducing `array` gives them."""
    if not keepdims:
        return values.reshape(array.shape[len(used) :])[()]
    if not array.flags.c_contiguous:
        raise DeclinedError
    return values.reshape((1,) * len(used) + array.shape[len(used) :])


def statistic(team: Team, name: str, array: Array, options: Kwargs) -> Array:
    """One of `STATISTICS` of a line, or of each column of a table."""
    total_of = _pairwise_total if array.ndim == 1 else _row_total
    skips_nan, name = name.startswith("nan"), name.removeprefix("nan")
    terms = _Terms(array, skips_nan)
    total = total_of(team, terms)
    if name == "sum":
        return total
    count = np.intp(len(array)) - sum(terms.skipped)
    freedom = count - options.get("ddof", 0)
    if np.min(count) <= 0 or np.min(freedom) <= 0:
        raise DeclinedError
    mean: Array = np.divide(total, count, out=total, casting="unsafe")
    if name == "mean":
        return mean
    # Subtracting a whole block of means is one long loop, where broadcasting is a short one for each row.
    centre = mean if array.ndim == 1 else np.tile(mean, (min(len(array), PIECE_BYTES // mean.nbytes + 2), 1))
    total = total_of(team, _Terms(array, skips_nan, centre))
    variance: Array = np.divide(total, freedom, out=total, casting="unsafe")
    return variance if name == "var" else np.sqrt(variance)

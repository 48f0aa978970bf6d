"""Parallel sums, means, variances and covariances of floats along the outermost axes."""

import math

import numpy as np

from .._ir.layout import order_of
from .._ir.types import Array, Function, Kwargs
from .._ops.reductions import add_pairwise, pairwise_spans
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .axes import Axes, is_dense, map_in_order, parallelizes_by_axis, piece_count, stream_count
from .partition import require, spans

STATISTICS = frozenset("sum mean var std nansum nanmean nanvar nanstd".split())
NARROW = 128
"""Up to this many columns, per-row overhead dominates a sum along axis 0, so splitting the columns gains nothing."""


def add_rows(array: Array) -> Array:
    """``array.sum(axis=-2)`` of a row-major array. `einsum` adds in the same order, and spends less on each row."""
    total: Array = np.einsum("...ij->...j", array)
    # It reports no flags, but a sum that raises one is not finite.
    return total if np.isfinite(total).all() else np.add.reduce(array, axis=-2)


class _Terms:
    """The terms of a sum: the entries, or their squared distances from `centre`, optionally with zeros for NaNs."""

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


def _pairwise_total(pool: ThreadPool, terms: _Terms) -> Array:
    """The sum of a vector in NumPy's order. Each piece is a subtree of its pairwise summation."""
    array = terms.array
    count = stream_count(pool, array) if terms.are_entries else piece_count(pool, array)
    parts = [slice(*span) for span in pairwise_spans(len(array), -(-len(array) // count))]

    def subtotal(part: slice) -> object:
        return np.add.reduce(array[part] if terms.are_entries else terms.write(part, np.empty_like(array[part])))

    return np.atleast_1d(add_pairwise(np.array(pool.map(subtotal, parts))))


def _row_total(pool: ThreadPool, terms: _Terms) -> Array:
    """The column sums of a matrix in NumPy's order. Each block starts with the total of the rows before it."""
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

    map_in_order(pool, prepare, consume, spans(len(table), piece_count(pool, table)))
    return total


def as_vector_or_matrix(array: Array, used: Axes) -> Array | None:
    """A 1-D view if all axes are reduced, a narrow 2-D view if only the leading ones are, or else `None`."""
    if len(used) == array.ndim:
        if array.ndim == 1:
            return array
        return array.transpose(order_of(array.strides)).reshape(-1) if is_dense(array) else None
    width = math.prod(array.shape[len(used) :])
    is_table = sorted(used) == list(range(len(used))) and array.flags.c_contiguous and 1 < width <= NARROW
    return array.reshape(-1, width) if is_table else None


def reshape_result(values: Array, array: Array, used: Axes, keepdims: bool) -> object:
    """`values`, computed from `as_vector_or_matrix`, in the shape that reducing `array` gives."""
    if not keepdims:
        return values.reshape(array.shape[len(used) :])[()]
    require(array.flags.c_contiguous)
    return values.reshape((1,) * len(used) + array.shape[len(used) :])


def statistic(pool: ThreadPool, name: str, array: Array, options: Kwargs) -> Array:
    """One of `STATISTICS`, for a vector or for each column of a matrix."""
    total_of = _pairwise_total if array.ndim == 1 else _row_total
    skips_nan, name = name.startswith("nan"), name.removeprefix("nan")
    terms = _Terms(array, skips_nan)
    total = total_of(pool, terms)
    if name == "sum":
        return total
    count = np.intp(len(array)) - sum(terms.skipped)
    freedom = count - options.get("ddof", 0)
    require(np.min(count) > 0 and np.min(freedom) > 0)
    mean: Array = np.divide(total, count, out=total, casting="unsafe")
    if name == "mean":
        return mean
    # Subtracting a whole block of means is one long loop, where broadcasting is a short one for each row.
    centre = mean if array.ndim == 1 else np.tile(mean, (min(len(array), thresholds.piece_bytes // mean.nbytes + 2), 1))
    total = total_of(pool, _Terms(array, skips_nan, centre))
    variance: Array = np.divide(total, freedom, out=total, casting="unsafe")
    return variance if name == "var" else np.sqrt(variance)


@parallelizes_by_axis(np.cov, np.corrcoef)
def _covariance(pool: ThreadPool, function: Function, array: Array, options: Kwargs) -> object:
    """The rule for ``cov`` and ``corrcoef`` of few variables. It uses BLAS, so its rounding may differ from NumPy's."""
    known = {"y", "rowvar", "bias", "ddof"} if function is np.cov else {"y", "rowvar"}
    require(options.keys() <= known and options.get("y") is None and array.ndim == 2 and array.dtype.char == "d")
    table = array.T if options.get("rowvar", True) else array
    ddof = int(options.get("bias", False) == 0) if options.get("ddof") is None else options["ddof"]
    require(array.nbytes >= thresholds.parallel_bytes and 1 < table.shape[1] <= NARROW)
    require(type(ddof) is int and ddof < len(table))
    # The parts do not depend on the thread pool, so neither does the rounding.
    parts = spans(len(table), 2 * array.nbytes // thresholds.piece_bytes)
    add = add_rows if table.flags.c_contiguous else np.add.reduce
    mean = np.sum(pool.map(lambda part: add(table[part]), parts), axis=0) / len(table)
    means = np.empty_like(table[: len(table) // len(parts) + 1])
    means[...] = mean

    def products(part: slice) -> Array:
        centred = table[part] - means[: part.stop - part.start]
        result: Array = np.dot(centred.T, centred)
        return result

    result = np.zeros((len(mean),) * 2)
    for each in pool.map(products, parts):
        result += each
    result *= 1 / (len(table) - ddof)
    if function is np.cov:
        return result
    deviations = np.sqrt(np.diag(result))
    return np.clip(result / deviations[:, None] / deviations, -1, 1)

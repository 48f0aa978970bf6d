"""Sorts and partitions: line by line, or one long line where only one answer is right."""

import numpy as np

from ..._program.types import Args, Array, Function, Kwargs
from ..._runtime.team import Team
from .axes import (
    LEAST_SIZE,
    DeclinedError,
    along_free_axis,
    cut,
    free_parts,
    has_negative_zero,
    is_plain,
    over,
    piece_count,
    rule,
    spans,
    used_axes,
)

_LEAST_LINE = 2**17
_LEAST_RUN_BYTES = 16
"""Sorting a line costs far more than fetching it."""
_SAMPLE = 2**13


def _sort_line(team: Team, line: Array) -> None:
    """Partition it until every thread has a part to sort, which leaves nothing to merge."""

    def halve(part: slice) -> tuple[slice, slice]:
        half = (part.stop - part.start) // 2
        line[part].partition(half)
        return slice(part.start, part.start + half), slice(part.start + half, part.stop)

    parts = [slice(0, len(line))]
    while len(parts) < team.size and len(line) // len(parts) > 1024:
        parts = [half for halves in over(team, halve, parts) for half in halves]
    over(team, lambda part: line[part].sort(), parts)


def _is_long_line(array: Array) -> bool:
    return array.ndim == 1 and len(array) >= _LEAST_LINE and array.dtype.kind in "iuf" and array.itemsize in (4, 8)


def _has_one_order(team: Team, line: Array) -> bool:
    """Whether entries that sort as equal have the same bits."""
    if line.dtype.kind != "f":
        return True
    parts = spans(len(line), piece_count(team, line))
    return not any(over(team, lambda part: np.isnan(line[part].min()) or has_negative_zero(line[part]), parts))


def _ranks(values: Array) -> Array:
    """New unsigned integers that compare as the values do."""
    if values.dtype.kind == "u":
        return values.astype(np.uint64)
    if values.dtype.kind == "f":
        bits = np.add(values, 0.0, dtype=np.float64).view(np.int64)  # The sum turns -0.0 into 0.0.
        bits ^= (bits >> 63) & (2**63 - 1)
    else:
        bits = values.astype(np.int64)
    bits ^= -(2**63)
    return bits.view(np.uint64)


def _argsort_line(team: Team, line: Array, is_stable: bool) -> Array:
    """Sort words that hold the top of a value's rank above its index, then mend the runs whose tops are equal."""
    sample = np.sort(line[:: len(line) // _SAMPLE])
    has_ties = (sample[1:] == sample[:-1]).any()
    if has_ties and not is_stable:
        raise DeclinedError
    parts = spans(len(line), 4 * piece_count(team, line))
    bounds = np.array(over(team, lambda part: (line[part].min(), line[part].max()), parts))
    if np.isnan(bounds).any():
        raise DeclinedError
    low, high = _ranks(bounds).min(), _ranks(bounds).max()
    index_bits = len(line).bit_length()
    dropped = max(0, int(high - low).bit_length() + index_bits - 64)
    if has_ties and dropped:  # Most of the line would need mending.
        raise DeclinedError
    result = team.allocate(line.shape, np.dtype(np.int64))
    words = result.view(np.uint64)

    def pack(part: slice) -> None:
        tops = (_ranks(line[part]) - low) >> dropped << index_bits
        np.bitwise_or(tops, np.arange(part.start, part.stop, dtype=np.uint64), out=words[part])

    def like_the_next(part: slice) -> Array:
        tops = words[part.start : part.stop + 1] >> index_bits
        return np.flatnonzero(tops[1:] == tops[:-1]) + int(part.start)

    over(team, pack, parts)
    _sort_line(team, words)
    close = np.concatenate(over(team, like_the_next, parts)) if dropped or not is_stable else np.arange(0)
    if len(close) > len(line) // 8:
        raise DeclinedError
    over(team, lambda part: np.bitwise_and(words[part], 2**index_bits - 1, out=words[part]), parts)
    places = np.sort(np.concatenate([close, np.setdiff1d(close + 1, close, assume_unique=True)]))
    indices = result[places]
    result[places] = indices[np.argsort(line[indices], kind="stable")]
    if not is_stable and (line[result[close]] == line[result[close + 1]]).any():
        raise DeclinedError  # The order of ties is an accident of NumPy's algorithm.
    return result


@rule
def divide_sort(team: Team, function: Function, array: Array, options: Kwargs) -> object:
    """For ``sort``, ``argsort``, ``partition`` and ``argpartition``."""
    if options.keys() - {"axis", "kind", "stable", "kth"} or array.size < LEAST_SIZE:
        return NotImplemented
    if options.get("axis", -1) is None and array.flags.c_contiguous:
        array, options = array.reshape(-1), options | {"axis": -1}
    if type(options.get("axis", -1)) is not int or np.asarray(options.get("kth", 0)).dtype.kind not in "iu":
        return NotImplemented
    used = used_axes(array, options.get("axis", -1))
    if array.ndim > 1:
        return along_free_axis(team, lambda piece: function(piece, **options), array, used, True, _LEAST_RUN_BYTES)
    if "kth" in options or not _is_long_line(array):
        return NotImplemented
    indices = function(array[:2], **options)  # It also raises for bad options.
    if function is np.argsort:
        is_stable = bool(options.get("stable")) or options.get("kind") in ("stable", "mergesort")
        return _argsort_line(team, array, is_stable) if indices.itemsize == 8 else NotImplemented
    if not _has_one_order(team, array):
        return NotImplemented
    result = team.allocate(array.shape, array.dtype)
    over(team, lambda part: np.copyto(result[part], array[part]), spans(len(array), team.size))
    _sort_line(team, result)
    return result


def divide_sort_in_place(team: Team, function: Function, args: Args, kwargs: Kwargs) -> object:
    """For ``x.sort()``. Whatever could go wrong is checked before the first write."""
    array, axis = args[0], args[1] if len(args) > 1 else kwargs.get("axis", -1)
    if not is_plain(array) or not array.flags.writeable or not array.flags.forc or type(axis) is not int:
        return NotImplemented
    try:
        function(np.zeros((1,) * array.ndim, array.dtype), *args[1:], **kwargs)
        if _is_long_line(array) and kwargs.keys() <= {"axis", "kind", "stable"} and _has_one_order(team, array):
            _sort_line(team, array)
            return None
        free, parts = free_parts(team, array, used_axes(array, axis), _LEAST_RUN_BYTES)
    except (DeclinedError, ValueError, TypeError):
        return NotImplemented
    over(team, lambda part: function(cut(array, free, part), *args[1:], **kwargs), parts)
    return None

"""View folding: a long chain of views becomes three, so a write through its end costs the same as a loop goes on.

The chain is followed over a C-ordered array whose memory is never touched. The address and strides of the result
then tell which elements it has, and so which slice, transpose and reshape would give the same in any layout.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from .._dispatch.tape_hook import open_recorders
from .._dispatch.trace_hook import open_traces
from .._ir.layout import dense_strides
from .._ir.metadata import TensorSpec
from .._ir.program import Path, view_of
from .._ir.template import PerDevice
from .._ir.types import Args, Array, DType, Function, Shape
from .._ops.arguments import by_name
from .._ops.dummy_arrays import dummy_array
from .._ops.views import is_view, outcome_of
from .handle import Handle
from .reference import DEEPEST, Reference

_TRIES = 8
"""How many ancestors to try folding from. A loop of reshapes comes back to the shape of only some."""


class _Folded(NamedTuple):
    """``array[key].transpose(axes).reshape(shape)``, in which the reshape moves nothing."""

    key: Args
    axes: Shape
    shape: Shape


_FUNCTIONS: tuple[Function, ...] = operator.getitem, np.transpose, np.reshape


def _place(array: Array) -> tuple[int, list[int]]:
    """An array's address, and the strides of its axes that are longer than one."""
    return array.ctypes.data, [stride for stride, length in zip(array.strides, array.shape) if length > 1]


def _as_slice(source: Array, result: Array) -> _Folded | None:
    """`result` as a view of the C-ordered `source`, or `None` unless each of its axes runs along one of `source`."""
    if not result.size:
        return _Folded((None, slice(0)), tuple(range(source.ndim + 1)), result.shape)
    start, strides = _place(result)
    corner = np.unravel_index((start - source.ctypes.data) // source.itemsize, source.shape)
    key: list[int | slice] = [int(position) for position in corner]
    used = []
    for stride, length in zip(strides, [length for length in result.shape if length > 1]):
        axis = next(
            (axis for axis, unit in enumerate(source.strides) if source.shape[axis] > 1 and unit <= abs(stride)), None
        )
        if axis is None or axis in used:
            return None
        first, step = int(corner[axis]), stride // source.strides[axis]
        key[axis] = slice(first, stop if (stop := first + step * length) >= 0 else None, step)
        used.append(axis)
    found = _Folded((*key, ...), tuple(map(sorted(used).index, used)), result.shape)
    again = source[found.key].transpose(found.axes)
    return found if again.shape == result.squeeze().shape and _place(again) == (start, strides) else None


@functools.lru_cache(maxsize=256)
def _folded(shape: Shape, dtype: DType, path: Path, index: int) -> _Folded | None:
    source = result = dummy_array(shape, dtype, dense_strides(shape, dtype.itemsize))
    for view in path:
        order = by_name(view.function, (result, *view.args), view.kwargs).get("order")
        try:
            # In the other orders, the layout decides which element goes where.
            if order not in (None, "C", "F") or not is_view(index, view, result):
                return None
        except ValueError:  # The op needs the real layout.
            return None
        result = view(result, index)
    return _as_slice(source, result) if result.dtype == dtype and dtype.itemsize else None


def _short_path(spec: TensorSpec, path: Path) -> Path | None:
    """Three views that equal `path` on every device, or `None` if there are none."""
    varies = any(view.varies for view in path)
    found = [_folded(shape, spec.dtype, path, index if varies else 0) for index, shape in enumerate(spec.shapes)]
    if None in found:
        return None
    varies |= not spec.uniform
    return tuple(
        view_of(function, (PerDevice(column) if varies else column[0],), {}, varies)
        for function, column in zip(_FUNCTIONS, zip(*found))
    )


def fold_views(tensor: Handle) -> None:
    """Give the end of a long chain an equal reference that is nearer to its base, if there is one."""
    ref = tensor._ref
    if ref.depth < DEEPEST or open_recorders or open_traces:  # Tapes and traces need the intermediate views.
        return
    value, chain = ref.get(), [ref]
    while len(chain) <= DEEPEST and (parent := chain[-1].parent) is not None and chain[-1].mixed is None:
        chain.append(parent)
    for skipped in range(len(chain) - 1, len(_FUNCTIONS), -1)[:_TRIES]:
        short = chain[skipped]
        base = short.get()
        if base.spec is None or (path := _short_path(base.spec, value.path[-skipped:])) is None:
            continue
        for view in path:
            assert base.spec is not None
            base = base.seen_through(view, outcome_of(view, base.spec).spec)
            parent, short = short, Reference(base)
            short.view, short.writable = view, chain[1].writable
            short.depth, short.parent = parent.depth + 1, parent
        short.writable = ref.writable
        tensor._ref = short
        return

"""The arithmetic of collectives, apart from how their data moves.

Each collective defines its result's shapes and dtype, which piece of a component each device needs, and how a device
assembles its pieces. They use only NumPy calls, so they work on any back end's arrays.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._ir.layout import along
from .._ir.metadata import listing
from .._ir.types import Array, Component, DType, Shape
from .._status import check_choice

REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "any": np.logical_or,
    "all": np.logical_and,
}
HALO_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")

Shapes = Sequence[Shape]
Pieces = Sequence[Component]
"""The pieces that one device has received, in the order of `Collective.sources`."""


def split_range(length: int, count: int, index: int) -> slice:
    """The slice that selects part `index` when ``np.array_split`` cuts `length` entries into `count` parts."""
    size, extra = divmod(length, count)
    start = index * size + min(index, extra)
    return slice(start, start + size + (index < extra))


def resized(shape: Shape, axis: int, length: int) -> Shape:
    axis = normalize_axis_index(axis, len(shape))
    return (*shape[:axis], length, *shape[axis + 1 :])


def _split_shape(shape: Shape, axis: int, count: int, index: int) -> Shape:
    part = split_range(shape[normalize_axis_index(axis, len(shape))], count, index)
    return resized(shape, axis, part.stop - part.start)


@functools.lru_cache(maxsize=256)
def reduction_dtypes(op: str, dtype: DType) -> tuple[DType, DType]:
    """The dtypes of the result and of the accumulator, as ``np.<op>`` has them."""
    result: DType = getattr(np, op)(np.zeros((1, 1), dtype), axis=0).dtype
    return result, np.dtype(np.float32) if op == "mean" and result == np.float16 else result


def reduce_in_order(op: str, arrays: Sequence[Component], out: Component = None) -> Component:
    """The reduction `op` of `arrays`, taken from left to right so that every run gives the same bits."""
    result, accumulator = reduction_dtypes(op, arrays[0].dtype)
    if out is not None and (accumulator != result or len(arrays) == 1):
        out[...] = reduce_in_order(op, arrays)
        return out
    if op in ("any", "all") and arrays[0].dtype.kind == "c":  # CuPy has no logical loops for these.
        arrays = [array != 0 for array in arrays]
    options = {} if out is None else {"out": out}
    typed = options if op in ("any", "all") or accumulator.kind in "mM" else {"dtype": accumulator, **options}
    total = arrays[0].astype(accumulator) if len(arrays) == 1 else arrays[0]
    for array in arrays[1:]:
        total = REDUCTIONS[op](total, array, **typed)
    if op == "mean":
        total = np.true_divide(total, np.intp(len(arrays)), **options)
    return total if total.dtype == result else total.astype(result)


def join(pieces: Pieces, axis: int, out: Component) -> Component:
    return np.concatenate(pieces, axis) if out is None else np.concatenate(pieces, axis, out=out)


@dataclass(frozen=True)
class Collective:
    """A collective with its parameters. In every method, `shapes` holds the input shape of each device."""

    name: ClassVar[str]
    always_replicates: ClassVar[bool] = False
    may_alias: ClassVar[bool] = False
    """True if the result may be one of the pieces itself, so that `out` is not used."""
    reduces_first: ClassVar[bool] = False
    """True if each device sends a partial reduction, and not its component."""
    is_planned: ClassVar[bool] = False
    """True if the client has worked out every piece. The devices then compare no shapes, and meet only their peers."""

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{each.name}={getattr(self, each.name)!r}' for each in fields(self))})"

    def replicates(self, shapes: Shapes) -> bool:
        """Whether every device gets the same value."""
        return self.always_replicates

    def needs_shapes(self) -> bool:
        """Whether `replicates` needs the real shapes, so that dispatch must wait for unknown ones."""
        return False

    def phases(self) -> tuple["Collective", ...]:
        """Two collectives with the same result on flat arrays and less traffic between many devices, or ``()``."""
        return ()

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        """The result's shapes and dtype. Raises if the components do not fit together."""
        raise NotImplementedError

    def prepare(self, component: Component) -> Component:
        """The array, or tuple of arrays, that a device computes from its component before any data moves."""
        return component

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        """The devices that `target` needs a piece from."""
        return range(len(shapes))

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        """The part of the prepared data of `source` that `target` needs."""
        return prepared

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        """The result on `target`, from its pieces. `out` is `None`, or an array that may be used for the result."""
        return pieces[0] if pieces else np.zeros_like(own)

    def combine(
        self, prepared: Sequence[Component], own: Component, target: int, shapes: Shapes, out: Component = None
    ) -> Component:
        """The result on `target`, computed directly from every device's prepared data."""
        pieces = [self.piece(prepared[source], source, target, shapes) for source in self.sources(target, shapes)]
        return self.assemble(pieces, own, target, shapes, out)

    def fill_share(self, shared: Array, prepared: Sequence[Array], index: int) -> None:
        """Write part `index` of the replicated result `shared`. Not called if `may_alias` is set."""
        raise NotImplementedError

    def require_equal(self, shapes: Shapes, names: Sequence[str], except_axis: int | None = None) -> None:
        ranks_agree = len(set(map(len, shapes))) == 1
        compared = shapes if except_axis is None or not ranks_agree else [resized(s, except_axis, 0) for s in shapes]
        if len(set(compared)) > 1:
            rule = "the same shape" if except_axis is None else f"shapes that differ only on axis {except_axis}"
            remedy = "" if except_axis is None else " Give it the axis along which the tensor was sharded."
            raise ValueError(f"{self.name} needs {rule} on every device: got {listing(names, shapes)}.{remedy}")


@dataclass(frozen=True)
class AllReduce(Collective):
    name = "all_reduce"
    always_replicates = True
    op: str

    def __post_init__(self) -> None:
        check_choice("op", self.op, REDUCTIONS)

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        self.require_equal(shapes, names)
        return shapes, reduction_dtypes(self.op, dtype)[0]

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        return reduce_in_order(self.op, pieces, out)

    def phases(self) -> tuple[Collective, ...]:
        return (ReduceScatter(self.op, 0), AllGather(0)) if self.always_replicates else ()

    def fill_share(self, shared: Array, prepared: Sequence[Array], index: int) -> None:
        arrays = [shared, *prepared]
        if all(array.flags.c_contiguous for array in arrays):
            arrays = [array.reshape(-1) for array in arrays]
        axis = arrays[0].shape.index(max(arrays[0].shape))
        out, *slices = (along(array, axis, split_range(array.shape[axis], len(prepared), index)) for array in arrays)
        reduce_in_order(self.op, slices, out)


@dataclass(frozen=True)
class ReduceScatter(AllReduce):
    name = "reduce_scatter"
    always_replicates = False
    axis: int

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        dtype = super().result(shapes, dtype, names)[1]
        return [_split_shape(shapes[0], self.axis, len(shapes), index) for index in range(len(shapes))], dtype

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        return along(prepared, self.axis, split_range(shapes[0][self.axis], len(shapes), target))


@dataclass(frozen=True)
class AllGather(Collective):
    name = "all_gather"
    always_replicates = True
    axis: int

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        stacked = shapes if any(shapes) else [(1,)] * len(shapes)
        self.require_equal(stacked, names, self.axis)
        return [resized(stacked[0], self.axis, sum(shape[self.axis] for shape in stacked))] * len(shapes), dtype

    def prepare(self, component: Component) -> Component:
        return component if component.shape else np.reshape(component, 1)

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        return join(pieces, self.axis, out)

    def fill_share(self, shared: Array, prepared: Sequence[Array], index: int) -> None:
        starts = [0, *itertools.accumulate(array.shape[self.axis] for array in prepared)]
        along(shared, self.axis, slice(starts[index], starts[index + 1]))[...] = prepared[index]


def _check_device(what: str, index: int, count: int) -> None:
    if not 0 <= index < count:
        raise ValueError(f"{what} must be a device index from 0 to {count - 1}: got {index}.")


@dataclass(frozen=True)
class Broadcast(Collective):
    name = "broadcast"
    always_replicates = may_alias = True
    root: int

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        _check_device("root", self.root + len(shapes) * (-len(shapes) <= self.root < 0), len(shapes))
        return [shapes[self.root]] * len(shapes), dtype

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return [self.root % len(shapes)]


@dataclass(frozen=True)
class AllToAll(Collective):
    name = "all_to_all"
    split_axis: int
    concat_axis: int

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        self.require_equal(shapes, names, self.concat_axis)
        count, ndim = len(shapes), len(shapes[0])
        if normalize_axis_index(self.split_axis, ndim) != normalize_axis_index(self.concat_axis, ndim):
            whole = resized(shapes[0], self.concat_axis, sum(shape[self.concat_axis] for shape in shapes))
            return [_split_shape(whole, self.split_axis, count, index) for index in range(count)], dtype
        lengths = [
            sum(_split_shape(shape, self.split_axis, count, index)[self.split_axis] for shape in shapes)
            for index in range(count)
        ]
        return [resized(shapes[0], self.concat_axis, length) for length in lengths], dtype

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        return along(prepared, self.split_axis, split_range(shapes[source][self.split_axis], len(shapes), target))

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        return join(pieces, self.concat_axis, out)


@dataclass(frozen=True)
class Permute(Collective):
    name = "collective_permute"
    may_alias = True
    pairs: tuple[tuple[int, int], ...]

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        senders: dict[int, int] = {}
        for source, target in self.pairs:
            _check_device("Each source in pairs", source, len(shapes))
            _check_device("Each target in pairs", target, len(shapes))
            if target in senders:
                raise ValueError(
                    f"A device can be the target of one pair at most: {senders[target]} and {source} send to {target}."
                )
            senders[target] = source
        return [shapes[senders.get(index, index)] for index in range(len(shapes))], dtype

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return [source for source, to in self.pairs if to == target]


@dataclass(frozen=True)
class Move(Collective):
    """Moves data between any bounds. Each device gets some runs of the components, joined."""

    name = "move"
    is_planned = True
    cut_axis: int
    join_axis: int
    routes: tuple[tuple[tuple[int, int, int], ...], ...]
    """For each device, in order: the source, start and stop of each of its pieces."""
    input_shapes: tuple[Shape, ...]

    def __str__(self) -> str:
        return self.name

    def runs(self, source: int, target: int) -> list[slice]:
        return [slice(start, stop) for at, start, stop in self.routes[target] if at == source]

    def piece_shape(self, source: int, start: int, stop: int) -> Shape:
        return resized(self.input_shapes[source], self.cut_axis, stop - start)

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        results = []
        for target, route in enumerate(self.routes):
            pieces = [self.piece_shape(*piece) for piece in route or [(target, 0, 0)]]
            results.append(resized(pieces[0], self.join_axis, sum(shape[self.join_axis] for shape in pieces)))
        return results, dtype

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return list(dict.fromkeys(source for source, _, _ in self.routes[target]))

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        return tuple(along(prepared, self.cut_axis, run) for run in self.runs(source, target))

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        received = dict(zip(self.sources(target, shapes), map(iter, pieces)))
        joined = [next(received[source]) for source, _, _ in self.routes[target]]
        return join(joined or [along(own, self.cut_axis, slice(0))], self.join_axis, out)


def _as_padding(constant: object, dtype: DType) -> Component:
    """`constant` cast to `dtype` as ``np.pad`` casts it, which accepts -1 for an unsigned array."""
    padding = np.empty(1, dtype)
    padding[:] = np.array(constant)[()]
    return padding[0]


@dataclass(frozen=True)
class Halo(Collective):
    name = "halo"
    includes_shard = True
    width: int
    axis: int
    mode: str
    constant_values: tuple[object, object]
    """The padding before the first entry, and after the last."""

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, HALO_MODES)
        if self.width < 0:
            raise ValueError(f"width must be zero or more: got {self.width}.")

    def result(self, shapes: Shapes, dtype: DType, names: Sequence[str]) -> tuple[Shapes, DType]:
        self.require_equal(shapes, names, self.axis)
        if self.mode != "constant" and self.width and not any(shape[self.axis] for shape in shapes):
            raise ValueError(f"halo cannot extend an empty axis in mode {self.mode!r}. Use mode 'constant'.")
        lengths = [2 * self.width + (shape[self.axis] if self.includes_shard else 0) for shape in shapes]
        return [resized(shape, self.axis, length) for shape, length in zip(shapes, lengths)], dtype

    def margins(self, target: int, shapes: Shapes) -> list[tuple[int, int] | None]:
        """The ``(device, index)`` of each entry before and then after the shard of `target`. `None` for padding."""
        starts = [0, *itertools.accumulate(shape[self.axis] for shape in shapes)]
        first, last, total = starts[target], starts[target + 1], starts[-1]
        found: list[tuple[int, int] | None] = []
        for position in (*range(first - self.width, first), *range(last, last + self.width)):
            if self.mode == "edge":
                position = min(max(position, 0), total - 1)
            elif self.mode == "wrap":
                position %= total
            elif self.mode == "reflect":
                period = max(2 * total - 2, 1)
                position = min(position % period, -position % period)
            elif self.mode == "symmetric":
                position = min(position % (2 * total), (-1 - position) % (2 * total))
            device = bisect.bisect_right(starts, position) - 1
            found.append((device, position - starts[device]) if 0 <= position < total else None)
        return found

    def _borrowed(self, target: int, shapes: Shapes) -> dict[int, list[int]]:
        """The positions that `target` needs of each device, in order of use."""
        positions: dict[int, list[int]] = {}
        for device, position in filter(None, self.margins(target, shapes)):
            positions.setdefault(device, []).append(position)
        return positions

    def sources(self, target: int, shapes: Shapes) -> Sequence[int]:
        return list(self._borrowed(target, shapes))

    def piece(self, prepared: Component, source: int, target: int, shapes: Shapes) -> Component:
        return along(prepared, self.axis, self._borrowed(target, shapes)[source])

    def assemble(self, pieces: Pieces, own: Component, target: int, shapes: Shapes, out: Component) -> Component:
        received = dict(zip(self.sources(target, shapes), pieces))
        used = dict.fromkeys(received, 0)
        margins = self.margins(target, shapes)
        sides: tuple[list[Component], list[Component]] = [], []
        for side, constant, entries in zip(sides, self.constant_values, (margins[: self.width], margins[self.width :])):
            for device, run in itertools.groupby(None if entry is None else entry[0] for entry in entries):
                length = len(list(run))
                if device is None:
                    shape = resized(shapes[target], self.axis, length)
                    side.append(np.full_like(own, _as_padding(constant, own.dtype), shape=shape))
                else:
                    side.append(along(received[device], self.axis, slice(used[device], used[device] + length)))
                    used[device] += length
        before, after = sides
        return join([*before, own, *after] if self.includes_shard else before + after, self.axis, out)


@dataclass(frozen=True)
class Margins(Halo):
    """A halo without the shard in its middle."""

    includes_shard = False

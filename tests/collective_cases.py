"""Each collective's definition in NumPy, and random calls to hold it to."""

import functools
import itertools
import warnings
from typing import NamedTuple

import numpy as np

import parallel_device as pdev

FOLDS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "any": np.logical_or,
    "all": np.logical_and,
}
GLOBAL_OPS = [*FOLDS, "var", "std", "argmin", "argmax"]
DTYPES = [np.dtype(code) for code in "?bhiqBHIQefdgFDG"]


def all_reduce(cs, op="sum"):
    dtype = getattr(np, op)(np.stack(cs), axis=0).dtype
    accumulator = np.float32 if op == "mean" and dtype == np.float16 else dtype
    total = functools.reduce(FOLDS[op], [c.astype(accumulator) for c in cs])
    return [np.asarray(total / np.intp(len(cs)) if op == "mean" else total).astype(dtype)] * len(cs)


def all_gather(cs, axis=0):
    return [np.concatenate([np.atleast_1d(c) for c in cs], axis)] * len(cs)


def broadcast(cs, root=0):
    return [cs[root]] * len(cs)


def reduce_scatter(cs, op="sum", axis=0):
    return np.array_split(all_reduce(cs, op)[0], len(cs), axis)


def all_to_all(cs, split_axis, concat_axis):
    return [np.concatenate(row, concat_axis) for row in zip(*(np.array_split(c, len(cs), split_axis) for c in cs))]


def collective_permute(cs, pairs):
    sources = {target: source for source, target in pairs}
    return [cs[sources[i]] if i in sources else np.zeros_like(c) for i, c in enumerate(cs)]


def halo(cs, width, axis=0, mode="constant", constant_values=0):
    widths = [(0, 0)] * cs[0].ndim
    widths[axis] = width, width
    options = {"constant_values": constant_values} if mode == "constant" else {}
    padded = np.pad(np.concatenate(cs, axis), widths, mode, **options)
    ends = itertools.accumulate((c.shape[axis] for c in cs), initial=0)
    return [padded.take(np.arange(start, stop + 2 * width), axis) for start, stop in itertools.pairwise(ends)]


def global_reduce(cs, op, axis=None, keepdims=False, shard_axis=0):
    whole = all_gather(cs, shard_axis)[0]
    is_sharded = axis is not None and shard_axis % whole.ndim not in np.atleast_1d(axis) % whole.ndim
    return [getattr(np, op)(c, axis, keepdims=keepdims) for c in (cs if is_sharded else [whole] * len(cs))]


DEFINITIONS = {
    f.__name__: f
    for f in (all_reduce, all_gather, broadcast, reduce_scatter, all_to_all, collective_permute, halo, global_reduce)
}


class Case(NamedTuple):
    name: str
    components: list
    options: dict

    def __repr__(self):
        return f"{self.name}({self.options}) of {self.components[0].dtype} {[c.shape for c in self.components]}"

    def call(self, x):
        return getattr(pdev, self.name)(x, **self.options)

    def check(self, results):
        with warnings.catch_warnings(action="ignore"):
            expected = DEFINITIONS[self.name](self.components, **self.options)
        for result, wanted in zip(results, expected, strict=True):
            result, wanted = np.asarray(result), np.asarray(wanted)
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), self
            is_rounded = self.name == "global_reduce" or (self.options.get("op") == "prod" and wanted.dtype.kind == "c")
            if is_rounded and wanted.dtype.kind in "fc":
                tolerance = 0.05 if wanted.dtype == np.float16 else 2000 * np.finfo(wanted.dtype).eps
                assert np.allclose(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True), self
            else:
                assert np.array_equal(result, wanted, equal_nan=True), self


def random_array(rng, shape, dtype):
    """Values near one, or small integers with ties, in a random layout."""
    if dtype.kind in "fc":
        values = rng.uniform(0.8, 1.2, shape) * rng.choice([-1, 1], shape)
        values = values + 0.1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else values
    else:
        values = rng.integers(-3 if dtype.kind == "i" else 0, 4, shape)
    array = np.asarray(values).astype(dtype)
    layout = rng.integers(4) if shape else 0
    if layout == 1:
        array = np.asfortranarray(array)
    elif layout == 2:
        array = np.repeat(array, 2, axis=-1)[..., ::2]
    elif layout == 3:
        array = array[::-1].copy()[::-1]
    array.flags.writeable = bool(rng.integers(2))
    return array


def random_case(rng, name, count, *, is_large=False, dtypes=DTYPES):
    """A valid call. In a large one, a component of full length is over 64 KB."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    dtype = pick(dtypes)
    ndim = int(rng.integers(is_large or name in ("reduce_scatter", "all_to_all", "halo"), 4))
    shape = [pick([1, 2, 3] if is_large else [0, 1, 2, 3, 3, 5, 11]) for _ in range(ndim)]
    rank = max(ndim, 1)
    axis, other = (int(each) for each in rng.integers(-rank, rank, 2))
    if is_large:
        long = rng.integers(ndim)
        shape[long] *= 2**16 // (dtype.itemsize * int(np.prod(shape))) + 2
    shapes = [list(shape) for _ in range(count)]
    if ndim and name not in ("all_reduce", "reduce_scatter"):
        for each in shapes[1:]:
            each[axis] = pick([0, 1, shape[axis], shape[axis] + 1])
        shapes = [shapes[index] for index in rng.permutation(count)]
    whole = list(shape) or [count]
    whole[axis] = sum(each[axis] for each in shapes) if ndim else count

    if name == "global_reduce":
        ops = [op for op in GLOBAL_OPS if all(whole) or op in ("sum", "prod", "any", "all")]
        op = pick([op for op in ops if not (is_large and dtype.kind in "fc" and op in ("sum", "prod"))])
        several = tuple(int(each) for each in rng.permutation(rank)[: rng.integers(1, rank + 1)])
        axes = pick([None, other] if op.startswith("arg") else [None, other, several])
        options = {"op": op, "axis": axes, "keepdims": pick([False, True]), "shard_axis": axis}
    elif name == "halo":
        mode = pick(["constant", "edge", "wrap", "reflect", "symmetric"]) if whole[axis] else "constant"
        width = pick([0, 1, 2] if is_large else [0, 1, 2, 7])
        options = {"width": width, "axis": axis, "mode": mode, "constant_values": pick([0, 3, (1, 2), -1, 2.5])}
    elif name == "collective_permute":
        targets = rng.permutation(count)[: rng.integers(count + 1)]
        options = {"pairs": [(int(rng.integers(count)), int(target)) for target in targets]}
    else:
        options = {
            "all_reduce": {"op": pick(list(FOLDS))},
            "all_gather": {"axis": axis},
            "broadcast": {"root": int(rng.integers(-count, count))},
            "reduce_scatter": {"op": pick(list(FOLDS)), "axis": axis},
            "all_to_all": {"split_axis": other, "concat_axis": axis},
        }[name]
    return Case(name, [random_array(rng, tuple(each), dtype) for each in shapes], options)

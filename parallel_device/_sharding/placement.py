"""Split arrays where other parts of the package need their parts: in ``dev.shard``, ``dev.join`` and trees."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._ir.trees import flatten
from .._tensor.plain_tensors import from_plain
from . import moves
from .array import SplitArray, is_split, joined, parts_of, whole_of
from .propagation import as_operand
from .spans import Split, consecutive, even_spans


def shard_split(x: SplitArray, axis: int) -> Any:
    return parts_of(x, Split(axis, even_spans(x.shape[axis], len(x.device)))).copy()


def join_parts(tensor: Any, axis: int) -> Any:
    axis = normalize_axis_index(axis, len(tensor.shapes[0]))
    lengths = [shape[axis] for shape in tensor.shapes]
    own = moves.cut(tensor, axis, [(0, length) for length in lengths]).copy()  # It is not marked as replicated.
    return joined(own, Split(axis, consecutive(lengths, range(len(lengths)))))


def split_like(tree: Any, model: Any) -> Any:
    """`tree`, with each array split as its counterpart in `model` is. One of another shape or dtype stays as it is."""
    likes, structure = flatten(model)
    try:
        leaves = structure.flatten_up_to(tree)
    except ValueError:  # The caller's own check says so in its own words.
        return tree

    def conformed(x: Any, like: Any) -> Any:
        if not is_split(like):
            return from_plain(whole_of(x), False) if is_split(x) else x
        if (x := as_operand(x)).shape != like.shape:
            return x
        parts = parts_of(np.atleast_1d(x), like._split, like.device)
        return SplitArray(parts, like._split, like._meta._replace(dtype=parts.dtype))

    return structure.unflatten(map(conformed, leaves, likes))

"""Rules for products. Each names its operands' axes, and the labels decide what is split."""

import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._ir.types import Function
from .._runtime.fallback import require
from .array import is_split
from .elementwise import assign
from .propagation import as_operand, by_labels, splits


def _check_lengths(name: str, a: Any, b: Any, first: Sequence[int], second: Sequence[int]) -> None:
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} do not match on the axes {first} and {second}.")


def _batch(ndim: int) -> list[Hashable]:
    """Labels for axes that broadcast."""
    return list(range(-ndim, 0))


@splits(np.matmul, operator.matmul, np.linalg.matmul, may_grow=True)
def _matmul(_: Function, x1: Any, x2: Any) -> Any:
    a, b = as_operand(x1), as_operand(x2)
    require(a.ndim and b.ndim and (is_split(a) or is_split(b) or min(a.ndim, b.ndim) > 1))
    _check_lengths("matmul", a, b, [-1], [-min(b.ndim, 2)])
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    labels = [*_batch(a.ndim - 2), *rows, "k"], [*_batch(b.ndim - 2), "k", *columns]
    return by_labels(np.matmul, [a, b], labels, [*_batch(max(a.ndim, b.ndim) - 2), *rows, *columns])


@splits(operator.imatmul)
def _matmul_in_place(_: Function, a: Any, b: Any) -> Any:
    product = a @ b
    require(product.shape == a.shape and np.can_cast(product.dtype, a.dtype, "same_kind"))
    assign(a, product)
    return a


def _contract(call: Function, a: Any, b: Any, first: Sequence[int], second: Sequence[int]) -> Any:
    """A product that sums over some pairs of axes, and has all the others in order."""
    _check_lengths(call.__name__, a, b, first, second)
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for one, other in zip(first, second):
        right[other] = left[one]
    counts = Counter([*left, *right])
    return by_labels(call, [a, b], [left, right], [label for label in counts if counts[label] == 1])


@splits(np.dot, np.inner, may_grow=True)
def _dot(function: Function, a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    if not (a.ndim and b.ndim):
        require(is_split(a) or is_split(b))
        return np.multiply(a, b)
    return _contract(function, a, b, [-1], [-min(b.ndim, 2) if function is np.dot else -1])


@splits(np.tensordot, may_grow=True)
def _tensordot(function: Function, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_operand(a), as_operand(b)
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    pairs = normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)

    def tensordot(*parts: Any) -> Any:
        return function(*parts, pairs)

    product = _contract(tensordot, a, b, *pairs)
    return product if product.ndim else product[...]


@splits(np.vdot)
def _vdot(function: Function, a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    a, b = (a, b) if a.shape == b.shape else (a.ravel(), b.ravel())
    return _contract(function, a, b, range(a.ndim), range(b.ndim))


@splits(np.vecdot)
def _vecdot(function: Function, x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = [np.moveaxis(as_operand(x), axis, -1) for x in (x1, x2)]
    _check_lengths("vecdot", a, b, [-1], [-1])
    return by_labels(function, [a, b], [[*_batch(x.ndim - 1), "k"] for x in (a, b)], _batch(max(a.ndim, b.ndim) - 1))


@splits(np.outer, may_grow=True)
def _outer(function: Function, a: Any, b: Any) -> Any:
    return _contract(function, as_operand(a).ravel(), as_operand(b).ravel(), [], [])


@splits("ufunc.outer", may_grow=True)
def _ufunc_outer(function: Function, a: Any, b: Any) -> Any:
    return _contract(function, as_operand(a), as_operand(b), [], [])


def _labels(subscripts: str, ndim: int) -> list[Hashable]:
    before, dots, after = subscripts.partition("...")
    labels = [*before, *_batch(ndim - len(before + after) if dots else 0), *after]
    require(len(labels) == ndim and "." not in labels)
    return labels


@splits(np.einsum, may_grow=True)
def _einsum(function: Function, subscripts: Any, *operands: Any, **options: Any) -> Any:
    require(isinstance(subscripts, str) and options.keys() <= {"optimize", "dtype", "casting"})
    arrays = list(map(as_operand, operands))
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    require(inputs.count(",") + 1 == len(arrays))
    labels = [_labels(each, x.ndim) for each, x in zip(inputs.split(","), arrays)]
    counts = Counter([label for own in labels for label in own])
    letters = sorted([label for label in counts if isinstance(label, str)])
    if not arrow:
        output = "..." + "".join([letter for letter in letters if counts[letter] == 1])
    result = _labels(output, len(output.replace("...", "")) + len(counts) - len(letters))
    require(len(set(result)) == len(result) and counts.keys() >= set(result))
    if len(arrays) == 1 and len(result) == len(counts):  # It sums nothing, so NumPy gives a view.
        require(len(result) == arrays[0].ndim and "dtype" not in options)
        return np.transpose(arrays[0], list(map(labels[0].index, result)))
    repeated = [label for own in labels for label in own if own.count(label) > 1]
    return by_labels(lambda *parts: function(subscripts, *parts, **options), arrays, labels, result, repeated)


@splits(np.cov)
def _cov(_: Function, m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    given = [as_operand(each) for each in (m, y) if each is not None]
    require(all([0 < x.ndim <= 2 and (rowvar or x.ndim == 1 or len(x) > 1) for x in given]))
    tables = [x[:, None] if x.ndim == 1 else x.T if rowvar else x for x in given]
    table = tables[0] if len(tables) == 1 else np.concatenate(tables, 1)
    table = table.astype(np.result_type(table.dtype, np.float64), copy=False)
    freedom = len(table) - (int(not bias) if ddof is None else ddof)
    require(freedom > 0 and freedom == int(freedom))
    centred = table - table.mean(0)
    return np.squeeze((centred.T @ centred.conj()) * (1 / freedom))


@splits(np.corrcoef)
def _corrcoef(_: Function, x: Any, y: Any = None, rowvar: bool = True) -> Any:
    c = _cov(np.cov, x, y, rowvar)
    if not c.ndim:
        return c / c
    require(c.dtype.kind == "f")
    deviations = np.sqrt(c[np.arange(len(c)), np.arange(len(c))])
    return np.clip(c / deviations[:, None] / deviations, -1, 1)

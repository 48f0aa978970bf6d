"""Parallel elementwise ops: ufuncs and casts that no kernel covers, and functions such as ``where`` and ``round``."""

import math
import sys
import warnings
from typing import Any

import numpy as np

from .._ir.layout import is_row_major, normalized, overlaps_itself
from .._ir.types import Args, Array, DType, Function, Kwargs, Shape
from .._ops.callables import Cast
from .._ops.record import functions_of
from .._runtime.thread_pool import ThreadPool
from .._thresholds import thresholds
from .axes import has_negative_zero
from .partition import (
    NUMBERS,
    allocate_like,
    corner,
    declining_on_error,
    is_array,
    is_number,
    parallelizes,
    piece,
    require,
    split_keys,
    task_count,
)

_ERRSTATE_NAMES = {"divide by zero": "divide", "overflow": "over", "underflow": "under", "invalid value": "invalid"}
"""The ``errstate`` name for each of NumPy's floating-point messages, in the order in which NumPy reports them."""


class _FlagLog(set[str]):
    """Collects the pieces' floating-point errors to report them once, since NumPy cannot repeat a write to do so."""

    def write(self, line: str) -> None:
        self.add(line.removeprefix("Warning: ").strip())

    def logging(self) -> np.errstate:
        modes: Kwargs = {flag: "log" for flag, mode in np.geterr().items() if mode != "ignore"}
        return np.errstate(call=self, **modes)

    def report(self) -> None:
        for words, flag in _ERRSTATE_NAMES.items():
            for message in sorted(line for line in self if line.startswith(words)):
                if np.geterr()[flag] == "raise":  # type: ignore[literal-required]
                    raise FloatingPointError(message)
                if np.geterr()[flag] == "log":  # type: ignore[literal-required]
                    np.geterrcall().write(f"Warning: {message}\n")  # type: ignore[union-attr]
                else:
                    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _common_shape(operands: Args) -> Shape:
    arrays = [operand for operand in operands if not (operand is None or is_number(operand))]
    require(arrays and all(is_array(array, NUMBERS) for array in arrays))
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    require(math.prod(shape) >= 4 * thresholds.block)
    return shape


def is_apart(target: Array, *sources: object) -> bool:
    """Whether pieces of `target` can be written in any order: each source is disjoint from it or is the same view."""
    if not target.flags.writeable or overlaps_itself(target.shape, target.strides, target.itemsize):
        return False
    return all(
        (source.shape, source.strides, source.itemsize) == (target.shape, target.strides, target.itemsize)
        and source.ctypes.data == target.ctypes.data
        for source in sources
        if isinstance(source, np.ndarray) and np.may_share_memory(source, target)
    )


def _check_ufunc(ufunc: np.ufunc, args: Args, kwargs: Kwargs, outs: Args, shape: Shape) -> None:
    require(ufunc.signature is None and len(args) == ufunc.nin and kwargs.keys() <= {"out", "where", "dtype"})
    require(outs or "where" not in kwargs)
    arrays = [operand for operand in (*args, *outs) if is_array(operand)]
    if any(array.dtype.kind in "fc" for array in arrays):  # Loops over negative strides may round differently.
        require(all(min(array.strides) >= 0 for array in arrays))
    if ufunc is np.power:
        # Its loop has fast paths for a scalar exponent, which buffering may hide, and raises midway for integers.
        require(is_number(args[1]) or (args[1].shape == shape and all(args[1].strides)))
        require(not outs or np.result_type(*args).kind in "fc")
    if getattr(np, ufunc.__name__, None) is not ufunc and (special := sys.modules.get("scipy.special")):
        # SciPy's error state belongs to a thread.
        require(all(mode == "ignore" for flag, mode in special.geterr().items() if flag != "memory"))


def _opposes_zeros(pool: ThreadPool, args: Args, result: Array, dtype: DType) -> bool:
    """Whether a zero of one of two operands meets a zero of the other sign, once both have `dtype`."""

    def task(key: tuple[slice, ...]) -> bool:
        a, b = (np.asarray(piece(arg, key), dtype) for arg in args)
        if not (has_negative_zero(a) or has_negative_zero(b)):
            return False
        return bool(((a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))).any())

    with np.errstate(all="ignore"):
        if any(is_number(arg) and np.asarray(arg, dtype) != 0 for arg in args):
            return False
        return any(pool.map(task, split_keys(result, task_count(pool, result.size))))


def _prepare_outputs(pool: ThreadPool, function: Function, args: Args, kwargs: Kwargs, outs: Args) -> Args:
    """The output arrays: `outs`, or new ones. Declines if the call should not run in parallel."""
    mask = kwargs.get("where")
    shape = _common_shape((*args, *outs, mask))
    if isinstance(function, np.ufunc):
        _check_ufunc(function, args, kwargs, outs, shape)
    else:
        target = outs[0].dtype if outs else function.dtype  # type: ignore[attr-defined]
        require(len(args) == 1 and target.kind in NUMBERS and (target.kind == "c" or not np.iscomplexobj(args[0])))
        require(math.prod(shape) * target.itemsize >= thresholds.parallel_bytes)
    for place, out in enumerate(outs):
        require(is_array(out) and out.shape == shape and is_apart(out, *args, mask))
        require(not any(np.may_share_memory(out, other) for other in outs[:place]))
    options = {name: corner(value) for name, value in kwargs.items()}
    if outs:
        scratch = tuple(corner(out).copy() for out in outs)
        options["out"] = scratch if len(outs) > 1 else scratch[0]
    found = function(*map(corner, args), **options)
    examples = found if type(found) is tuple else (found,)
    require(all(is_array(example, NUMBERS) for example in examples))
    results: tuple[Any, ...] = outs or tuple(allocate_like(pool, example, shape) for example in examples)
    if function in (np.fmax, np.fmin):
        # Their vector loop and its scalar tail pick different zeros, and a piece has its tails elsewhere.
        dtype = np.result_type(*args) if kwargs.get("dtype") is None else np.dtype(kwargs["dtype"])
        require(dtype.kind != "f" or not _opposes_zeros(pool, args, results[0], dtype))
    return results


@parallelizes(np.ufunc, Cast, writes=True)
def _call_with_out(pool: ThreadPool, function: Function, /, *args: Any, **kwargs: Any) -> object:
    """The rule for elementwise ops that accept ``out``: each piece is written in place."""
    require(set(np.geterr().values()) <= {"ignore", "warn", "log", "raise"})
    out = kwargs.get("out")
    with declining_on_error():
        outs = _prepare_outputs(
            pool, function, args, kwargs, out if type(out) is tuple else () if out is None else (out,)
        )

    def task(key: tuple[slice, ...]) -> None:
        options = {name: piece(value, key) for name, value in kwargs.items()}
        options["out"] = tuple(out[key] for out in outs) if len(outs) > 1 else outs[0][key]
        function(*[piece(arg, key) for arg in args], **options)

    errors = _FlagLog()
    with errors.logging():
        pool.map(task, split_keys(outs[0], task_count(pool, outs[0].size)))
    errors.report()
    return outs if len(outs) > 1 else outs[0]


def _call_blockwise(pool: ThreadPool, function: Function, args: Args, kwargs: Kwargs) -> Array:
    """Run an elementwise op that allocates its result: each cache-sized block is computed, then copied into place."""
    operands = (*args, *kwargs.values())
    require("out" not in kwargs)
    shape = _common_shape(operands)
    arrays = [operand for operand in operands if is_array(operand)]
    # Where layouts disagree, that of the result depends on whether NumPy reuses a temporary.
    require(len(arrays) == 1 or all(is_row_major(normalized(array.shape, array.strides)) for array in arrays))

    def call(part: Function, *extra: object, **out: Array) -> Any:
        named = {name: part(value, *extra) for name, value in kwargs.items()}
        return function(*[part(arg, *extra) for arg in args], **named, **out)

    example = call(corner)
    require(is_array(example, NUMBERS))
    result = allocate_like(pool, example, shape)
    keys = split_keys(result, max(result.size // (4 * thresholds.block), pool.size))
    if function in (np.round, np.around, np.clip):  # As quick as the copy, which their `out` saves.
        pool.map(lambda key: call(piece, key, out=result[key]), keys)
    else:
        pool.map(lambda key: np.copyto(result[key], call(piece, key)), keys)
    return result


_OUT_POSITION: dict[object, int] = {np.clip: 3, np.round: 2, np.around: 2, np.fix: 1, np.isposinf: 1, np.isneginf: 1}
"""The position of ``out`` among each function's arguments."""


@parallelizes(*functions_of("where clip round around fix nan_to_num isclose isposinf isneginf angle sinc i0"))
def _call_composite(pool: ThreadPool, function: Function, /, *args: Any, **kwargs: Any) -> Array:
    require(all(arg is None for arg in args[_OUT_POSITION.get(function, len(args)) :]))
    kwargs = {name: value for name, value in kwargs.items() if name != "out" or value is not None}
    require("where" not in kwargs)
    if function is np.nan_to_num:
        require(args[1] if len(args) > 1 else kwargs.get("copy", True))
    if function in (np.round, np.around):
        require(is_array(args[0], "fc"))  # Integers may come back as they are.
    if function is np.isclose:  # It warns of other tolerances.
        tolerances = [*args[2:], *(value for name, value in kwargs.items() if name.endswith("tol"))]
        require(all(is_number(value) and np.isfinite(value) for value in tolerances))
    if function is np.clip:  # Between zeros of both signs, its loops for arrays and for numbers choose differently.
        require(not any(map(is_array, (*args[1:], *kwargs.values()))))
    return _call_blockwise(pool, function, args, kwargs)

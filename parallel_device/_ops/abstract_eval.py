"""Abstract evaluation: the shape, dtype and layout of a call's result, found without its data.

Most shape rules make the call on small dummy arrays, so the errors that they raise are NumPy's own.
"""

import contextvars
import functools
import math
import operator
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .._ir.layout import dense_strides, order_of, overlaps_itself, refuse_uneven
from .._ir.metadata import ArrayMeta, TensorSpec, dense_meta, meta_of, spec_of
from .._ir.program import Instruction
from .._ir.template import PerDevice, fill, leaves_of, substitute
from .._ir.types import Args, Function, Kwargs, Shape
from .._runtime.imports import import_on_use
from .arguments import by_name
from .callables import as_component
from .dummy_arrays import FILLINGS, broadcast_dummy, filled_dummy
from .record import ShapeRule, op_of

if TYPE_CHECKING:
    import optree

    from .._ir.trees import flatten
else:
    import_on_use(globals(), "", "optree")
    import_on_use(globals(), ".._ir.trees", "flatten")

_LARGEST_DUMMY = 2**22


def metas_in(args: Args, kwargs: Kwargs) -> list[ArrayMeta]:
    return [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is ArrayMeta]


def call_on(make_dummy: Callable[[ArrayMeta], object], function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call `function` with ``make_dummy(meta)`` in place of each `ArrayMeta`, ignoring floating-point errors."""
    args, kwargs = substitute((args, kwargs), lambda leaf: make_dummy(leaf) if type(leaf) is ArrayMeta else leaf)
    # In a copy of the context, so that Ctrl-C cannot leave the caller's floating-point errors switched off.
    return contextvars.copy_context().run(_call_quietly, function, args, kwargs)


def _call_quietly(function: Function, args: Args, kwargs: Kwargs) -> Any:
    np.seterr(all="ignore")
    return function(*args, **kwargs)


def moves_in_order(metas: Sequence[ArrayMeta]) -> bool:
    """Whether a copy that keeps the operands' order of axes comes out in C order."""
    return all(meta.is_row_major and not overlaps_itself(meta.shape, meta.strides or (), 1) for meta in metas)


def _call_on_small_dummies(
    function: Function, args: Args, kwargs: Kwargs, kept: Shape = (0, 1)
) -> tuple[Any, dict[int, int]]:
    """Call `function` on small dummy arrays. Lengths not in `kept` shrink, but keep their relative order.

    Returns the result, or `None` if even the dummies are too large, and a dict from small lengths to real ones.
    """
    metas, sample = metas_in(args, kwargs), op_of(function).sample
    real = sorted({length for meta in metas for length in meta.shape}.difference(kept))
    small = {length: length for length in kept} | {length: 2 + rank for rank, length in enumerate(real)}
    if any(math.prod(map(small.__getitem__, meta.shape)) > _LARGEST_DUMMY for meta in metas):
        return None, {}

    def make_dummy(meta: ArrayMeta) -> object:
        shape = tuple(small[length] for length in meta.shape)
        strides = meta.strides if meta.strides is not None and 0 not in meta.shape else dense_strides(shape, 1)
        array = sample(shape, meta.dtype, strides)
        return array[()] if meta.scalar else array

    return call_on(make_dummy, function, args, kwargs), {short: long for long, short in small.items()}


def infer_on_dummies(
    function: Function, args: Args, kwargs: Kwargs, kept: Shape = (0, 1), flattens: bool = False
) -> list[ArrayMeta] | None:
    """The shape rule for ops whose every result length is an operand's. With `flattens`, a result may be raveled."""
    results, lengths = _call_on_small_dummies(function, args, kwargs, kept)
    if results is None:
        return None
    operands = metas_in(args, kwargs)
    # Order "A" depends on contiguity, and a small dummy is contiguous even if the real array is not.
    laid_out = all(meta.strides is not None for meta in operands) and not any(
        isinstance(leaf, str) and leaf.upper() == "A" for leaf in (*args, *kwargs.values())
    )
    metas = []
    for result in [results] if isinstance(results, np.ndarray | np.generic) else optree.tree_leaves(results):
        array, scalar = np.asarray(result), not isinstance(result, np.ndarray)
        is_flat = flattens and array.ndim != len(operands[0].shape)
        shape = (operands[0].size,) if is_flat else tuple(lengths[length] for length in array.shape)
        is_dense = array.base is None or (array.flags.c_contiguous and array.base.nbytes == array.nbytes)
        if laid_out and is_dense and array.flags.writeable:
            strides = dense_strides(shape, array.itemsize, order_of(array.strides))
            metas.append(ArrayMeta(shape, array.dtype, strides, scalar))
        else:
            metas.append(dense_meta(shape, array.dtype, row_major=False, scalar=scalar))
    return metas


def infer_or_raise(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    """`infer_on_dummies` for ops that check shapes first. A ValueError is raised again with the real lengths."""
    try:
        return infer_on_dummies(function, args, kwargs)
    except ValueError:
        pass
    call_on(broadcast_dummy, function, args, kwargs)
    return None


def try_infer(function: Function, args: Args, kwargs: Kwargs) -> list[ArrayMeta] | None:
    """`infer_on_dummies`, but `None` if the call fails, since the dummy arrays may be the cause."""
    named = by_name(function, args, kwargs)
    if any(named.get(name) is not None for name in ("shape", "offset")):
        return None
    sequences = {id(arg) for arg in (*args, *kwargs.values()) if type(arg) in (list, tuple, range)}
    if sequences - {id(named.get(name)) for name in ("axis", "axes", "shift")}:
        return None  # A small dummy would not match the length of a sequence of data.
    try:
        return infer_on_dummies(function, args, kwargs)
    except (ValueError, TypeError, LookupError):
        return None


def scalar_key(scalar: object) -> int | str | type:
    """A cache key for a scalar operand of an elementwise op: its type, or for an int, how many bits it needs."""
    if type(scalar) is int:
        return scalar.bit_length() if scalar >= 0 else -1 - (~scalar).bit_length()
    return scalar.dtype.str if isinstance(scalar, np.generic) else type(scalar)


@dataclass(unsafe_hash=True)
class _Scalars:
    """Scalar operands that compare by `scalar_key`. The values are kept because NumPy's errors quote them."""

    keys: tuple[int | str | type, ...]
    values: Sequence[object] = field(compare=False)


def infer(
    instruction: Instruction,
    specs: Sequence[TensorSpec],
    scalars: Sequence[object],
    count: int,
    rule: ShapeRule | None = None,
) -> Sequence[TensorSpec] | None:
    """The specs of an instruction's results on `count` devices, or `None` if unknown. Raises what NumPy would."""
    if (rule := rule or op_of(instruction.function).infer) is None:
        return None
    run = _infer_per_device if instruction.is_data else _infer_per_device.__wrapped__
    return run(rule, instruction, _Scalars(tuple(map(scalar_key, scalars)), scalars), count, *specs)


@functools.lru_cache(maxsize=4096)
def _infer_per_device(
    rule: ShapeRule, instruction: Instruction, scalars: _Scalars, count: int, *specs: TensorSpec
) -> Sequence[TensorSpec] | None:
    """The result specs, from one call of `rule` for each distinct set of arguments among the devices."""
    arguments = instruction.args, instruction.kwargs
    varies = any(type(leaf) is PerDevice for leaf in leaves_of(arguments))
    cases: dict[Hashable, list[ArrayMeta] | None] = {}
    columns: list[list[ArrayMeta]] = []
    for index in range(count):
        metas = tuple(spec.metas[index] for spec in specs)
        case = index if varies else metas
        if case not in cases:
            cases[case] = rule(instruction.function, *fill(arguments, [*metas, *scalars.values], index))
        if (found := cases[case]) is None or (columns and len(found) != len(columns[0])):
            return None
        columns.append(found)
    results = tuple(map(spec_of, zip(*columns)))
    # Mixed and object dtypes are left to fail at run time, where the error can name the devices.
    is_sound = all(meta.dtype == spec.dtype and not meta.dtype.hasobject for spec in results for meta in spec.metas)
    return results if is_sound else None


def result_metas(instruction: Instruction, operands: Sequence[object]) -> list[ArrayMeta] | None:
    """Like `infer` for one device: the results' metadata, from operands given as metadata or scalars."""
    rule = op_of(instruction.function).infer
    args, kwargs = fill((instruction.args, instruction.kwargs), operands, 0)
    return None if rule is None else rule(instruction.function, args, kwargs)


def structure_of(instruction: Instruction, specs: Sequence[TensorSpec]) -> "optree.PyTreeSpec | None":
    """The pytree structure of an op's results, or `None` if a call on small dummy arrays cannot tell."""
    metas = [max(spec.metas, key=lambda meta: meta.size) for spec in specs]
    arguments = fill((instruction.args, instruction.kwargs), metas, 0)
    if trial := op_of(instruction.function).trial:
        arguments = trial(*arguments)
    if arguments is None or any(len(set(map(len, spec.shapes))) > 1 for spec in specs):
        return None
    try:
        result, _ = _call_on_small_dummies(instruction.function, *arguments)
    except Exception:  # The real call reports it, unless the dummy arrays were the cause.
        return None
    return None if result is None else optree.tree_structure(result)


def as_shape(shape: Any) -> Shape:
    """A ``shape`` argument as a tuple of ints."""
    refuse_uneven(shape)
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)


def metas_by_evaluation(
    function: Function, args: Args, kwargs: Kwargs, with_zeros: bool
) -> "Iterator[tuple[optree.PyTreeSpec, list[ArrayMeta]]]":
    """Yield the structure and metadata of a call's results on full-size dummy arrays, for each filling it accepts."""
    for filling in FILLINGS[: None if with_zeros else -1]:
        try:
            with warnings.catch_warnings(action="ignore"):
                leaves, structure = flatten(call_on(functools.partial(filled_dummy, filling), function, args, kwargs))
            metas = [meta_of(as_component(leaf)) for leaf in leaves]
        except Exception:  # The data may be to blame. If the call is, running it reports that.
            continue
        yield structure, metas

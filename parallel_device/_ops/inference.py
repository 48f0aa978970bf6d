"""The shape, dtype and layout of a call's result, found without its data: what the families' shape rules share.

Most rules ask NumPy itself, by making the call on tiny stand-ins, so errors are NumPy's own.
"""

import contextvars
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree

from .._program.layout import dense_strides, hollow, is_row_major, order_of, overlaps_itself, refuse_uneven
from .._program.program import Instruction
from .._program.spec import Form, Spec, dense_form, spec_of
from .._program.template import PerDevice, fill, leaves_of, substitute
from .._program.types import Args, Array, Function, Kwargs, Shape
from .arguments import by_name
from .record import ShapeRule, op_of

_LARGEST_MINIATURE = 2**22


def forms_in(args: Args, kwargs: Kwargs) -> list[Form]:
    return [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is Form]


def call_on(stand_in: Callable[[Form], object], function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make the call with a stand-in for each form."""
    args, kwargs = substitute((args, kwargs), lambda leaf: stand_in(leaf) if type(leaf) is Form else leaf)
    # In a copy of the context, so that Ctrl-C cannot leave the caller's floating-point errors switched off.
    return contextvars.copy_context().run(_call_quietly, function, args, kwargs)


def _call_quietly(function: Function, args: Args, kwargs: Kwargs) -> Any:
    np.seterr(all="ignore")
    return function(*args, **kwargs)


def flat_stand_in(form: Form) -> Array:
    """An array of the real shape, all of whose entries are one zero in memory."""
    return hollow(form.shape, form.dtype, (0,) * len(form.shape))


def empty_stand_in(form: Form) -> Array:
    return np.empty(0, form.dtype)


def in_c_order(form: Form) -> bool:
    return form.strides is not None and is_row_major(form.strides)


def moves_in_order(forms: Sequence[Form]) -> bool:
    """Whether a copy that keeps the operands' order of axes comes out in C order."""
    return all(in_c_order(form) and not overlaps_itself(form.shape, form.strides or (), 1) for form in forms)


def _try_small(function: Function, args: Args, kwargs: Kwargs, kept: Shape = (0, 1)) -> tuple[Any, dict[int, int]]:
    """Make the call with a small length, in the same order, for each that is not `kept`.

    Returns its result, or `None` if even that is too large, and the real length for each small one.
    """
    forms, sample = forms_in(args, kwargs), op_of(function).sample
    real = sorted({length for form in forms for length in form.shape}.difference(kept))
    small = {length: length for length in kept} | {length: 2 + rank for rank, length in enumerate(real)}
    if any(math.prod(map(small.__getitem__, form.shape)) > _LARGEST_MINIATURE for form in forms):
        return None, {}

    def stand_in(form: Form) -> object:
        shape = tuple(small[length] for length in form.shape)
        strides = form.strides if form.strides is not None and 0 not in form.shape else dense_strides(shape, 1)
        array = sample(shape, form.dtype, strides)
        return array[()] if form.scalar else array

    return call_on(stand_in, function, args, kwargs), {short: long for long, short in small.items()}


def by_miniature(
    function: Function, args: Args, kwargs: Kwargs, kept: Shape = (0, 1), flattens: bool = False
) -> list[Form] | None:
    """For results whose every length is an operand's. One that `flattens` may instead lose its axes but one."""
    results, lengths = _try_small(function, args, kwargs, kept)
    if results is None:
        return None
    operands = forms_in(args, kwargs)
    # A miniature has no gaps, which order "A" looks at.
    laid_out = all(form.strides is not None for form in operands) and not any(
        isinstance(leaf, str) and leaf.upper() == "A" for leaf in (*args, *kwargs.values())
    )
    forms = []
    for result in optree.tree_leaves(results):
        array, scalar = np.asarray(result), not isinstance(result, np.ndarray)
        is_flat = flattens and array.ndim != len(operands[0].shape)
        shape = (math.prod(operands[0].shape),) if is_flat else tuple(lengths[length] for length in array.shape)
        is_dense = array.base is None or (array.flags.c_contiguous and array.base.nbytes == array.nbytes)
        if laid_out and is_dense and array.flags.writeable:
            strides = dense_strides(shape, array.itemsize, order_of(array.strides))
            forms.append(Form(shape, array.dtype, strides, scalar))
        else:
            forms.append(dense_form(shape, array.dtype, row_major=False, scalar=scalar))
    return forms


def checked(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """`by_miniature` for calls that check shapes first, so that an error can quote the real lengths."""
    try:
        return by_miniature(function, args, kwargs)
    except ValueError:
        pass
    call_on(flat_stand_in, function, args, kwargs)
    return None


def if_possible(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """`by_miniature` for calls where a failure may be the miniature's own fault."""
    named = by_name(function, args, kwargs)
    if any(named.get(name) is not None for name in ("shape", "offset")):
        return None
    sequences = {id(arg) for arg in (*args, *kwargs.values()) if type(arg) in (list, tuple, range)}
    if sequences - {id(named.get(name)) for name in ("axis", "axes", "shift")}:
        return None  # A miniature would not match the length of a sequence of data.
    try:
        return by_miniature(function, args, kwargs)
    except (ValueError, TypeError, LookupError):
        return None


def scalar_key(scalar: object) -> int | str | type:
    """What an elementwise result can depend on in a scalar operand: its type, and whether an int fits."""
    if type(scalar) is int:
        return scalar.bit_length() if scalar >= 0 else -1 - (~scalar).bit_length()
    return scalar.dtype.str if isinstance(scalar, np.generic) else type(scalar)


@dataclass(unsafe_hash=True)
class _Scalars:
    """Scalars that are equal if their keys are. The values are kept, since NumPy's errors quote them."""

    keys: tuple[int | str | type, ...]
    values: Sequence[object] = field(compare=False)


def infer(
    instruction: Instruction,
    specs: Sequence[Spec],
    scalars: Sequence[object],
    count: int,
    rule: ShapeRule | None = None,
) -> Sequence[Spec] | None:
    """The specs of an instruction's results on `count` devices, if they can be told. Raises what NumPy would."""
    if (rule := rule or op_of(instruction.function).infer) is None:
        return None
    run = _on_each_device if instruction.is_data else _on_each_device.__wrapped__
    return run(rule, instruction, _Scalars(tuple(map(scalar_key, scalars)), scalars), count, *specs)


@functools.lru_cache(maxsize=4096)
def _on_each_device(
    rule: ShapeRule, instruction: Instruction, scalars: _Scalars, count: int, *specs: Spec
) -> Sequence[Spec] | None:
    """Apply a rule once for each distinct case."""
    arguments = instruction.args, instruction.kwargs
    varies = any(type(leaf) is PerDevice for leaf in leaves_of(arguments))
    cases: dict[Hashable, list[Form] | None] = {}
    columns: list[list[Form]] = []
    for index in range(count):
        forms = tuple(spec.forms[index] for spec in specs)
        case = index if varies else forms
        if case not in cases:
            cases[case] = rule(instruction.function, *fill(arguments, [*forms, *scalars.values], index))
        if (found := cases[case]) is None or (columns and len(found) != len(columns[0])):
            return None
        columns.append(found)
    results = tuple(map(spec_of, zip(*columns)))
    # Anything odd is left to fail where it runs, with the names of the devices.
    is_sound = all(form.dtype == spec.dtype and not form.dtype.hasobject for spec in results for form in spec.forms)
    return results if is_sound else None


def result_forms(instruction: Instruction, operands: Sequence[object]) -> list[Form] | None:
    """The forms of an instruction's results on one device, from its operands' forms and scalars. Raises as `infer`."""
    rule = op_of(instruction.function).infer
    args, kwargs = fill((instruction.args, instruction.kwargs), operands, 0)
    return None if rule is None else rule(instruction.function, args, kwargs)


def structure_of(instruction: Instruction, specs: Sequence[Spec]) -> optree.PyTreeSpec | None:
    """How the results of an op that has several are nested, if a small trial can tell."""
    forms = [max(spec.forms, key=lambda form: math.prod(form.shape)) for spec in specs]
    arguments = fill((instruction.args, instruction.kwargs), forms, 0)
    if trial := op_of(instruction.function).trial:
        arguments = trial(*arguments)
    if arguments is None or any(len(set(map(len, spec.shapes))) > 1 for spec in specs):
        return None
    try:
        result, _ = _try_small(instruction.function, *arguments)
    except Exception:  # The real call reports it, unless it is the stand-ins' fault.
        return None
    return None if result is None else optree.tree_structure(result)


def as_shape(shape: Any) -> Shape:
    """A ``shape`` argument as a tuple of ints."""
    refuse_uneven(shape)
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)

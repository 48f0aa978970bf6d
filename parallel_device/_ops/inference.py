"""The shape, dtype and layout of a call's result, found without its data.

Most rules ask NumPy itself, by making the call on tiny stand-ins, so errors are NumPy's own.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._program.layout import dense_strides, hollow, is_row_major, miniature, order_of, overlaps_itself, refuse_uneven
from .._program.program import Instruction
from .._program.spec import Form, Spec, dense_form, spec_of
from .._program.template import Operand, PerDevice, fill, leaves_of, substitute
from .._program.types import Args, Function, Kwargs
from . import catalog
from .call import Call, Kind, Method, identity, scalar_power

Rule = Callable[[Function, Args, Kwargs], list[Form] | None]
"""From a call on forms to the forms of its results, or `None` if they cannot be told."""

_LARGEST_MINIATURE = 2**22
_CACHE_SIZE = 4096
_SEQUENCES = (list, tuple, range)


def _forms_in(args: Args, kwargs: Kwargs) -> list[Form]:
    return [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is Form]


def call_on(stand_in: Callable[[Form], Any], function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make the call with a stand-in for each form."""
    args, kwargs = substitute((args, kwargs), lambda leaf: stand_in(leaf) if type(leaf) is Form else leaf)
    with np.errstate(all="ignore"):
        return function(*args, **kwargs)


def flat_stand_in(form: Form) -> Any:
    """An array of the real shape, all of whose entries are one zero in memory."""
    return hollow(form.shape, form.dtype, (0,) * len(form.shape))


class _Trial(NamedTuple):
    result: Any
    lengths: dict[int, int]
    """From each stand-in length to the real one."""


def _try_small(function: Function, args: Args, kwargs: Kwargs) -> _Trial | None:
    """Make the call with each distinct length replaced by a small one, keeping their order."""
    forms = _forms_in(args, kwargs)
    is_statistic = function in catalog.STATISTICS
    kept = {1} if is_statistic else {0, 1}
    real = sorted({length for form in forms for length in form.shape} - kept)
    small = {length: length for length in kept} | {length: 2 + rank for rank, length in enumerate(real)}
    if any(math.prod(map(small.__getitem__, form.shape)) > _LARGEST_MINIATURE for form in forms):
        return None
    if is_statistic:
        kwargs = {name: value for name, value in kwargs.items() if name not in ("ddof", "correction")}

    def stand_in(form: Form) -> Any:
        shape = tuple(small[length] for length in form.shape)
        strides = form.strides if form.strides is not None and 0 not in form.shape else dense_strides(shape, 1)
        is_index = function in (np.take_along_axis, np.unravel_index) and form.dtype.kind in "iu"
        array = miniature(shape, form.dtype, strides, np.zeros if is_index else np.ones)
        if getattr(function, "__module__", None) == "numpy.linalg" and len(shape) >= 2:
            array = np.array(array)
            array[...] = np.eye(shape[-2], shape[-1])  # Ones would be singular.
        return array[()] if form.scalar else array

    return _Trial(call_on(stand_in, function, args, kwargs), {short: long for long, short in small.items()})


def _by_miniature(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """For results whose every length is an operand's."""
    if (trial := _try_small(function, args, kwargs)) is None:
        return None
    operands = _forms_in(args, kwargs)
    # A miniature has no gaps, which order "A" looks at.
    laid_out = all(form.strides is not None for form in operands) and not any(
        isinstance(leaf, str) and leaf.upper() == "A" for leaf in (*args, *kwargs.values())
    )
    forms = []
    for result in optree.tree_leaves(trial.result):
        array = np.asarray(result)
        if function in catalog.FLATTENING and array.ndim != len(operands[0].shape):
            shape: tuple[int, ...] = (math.prod(operands[0].shape),)
        else:
            shape = tuple(trial.lengths[length] for length in array.shape)
        is_dense = array.base is None or (array.flags.c_contiguous and array.base.nbytes == array.nbytes)
        if laid_out and is_dense and array.flags.writeable:
            strides = dense_strides(shape, array.itemsize, order_of(array.strides))
            forms.append(Form(shape, array.dtype, strides, not isinstance(result, np.ndarray)))
        else:
            forms.append(dense_form(shape, array.dtype, row_major=False, scalar=not isinstance(result, np.ndarray)))
    return forms


def _checked(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """`_by_miniature` for calls that check shapes first, so that an error can quote the real lengths."""
    try:
        return _by_miniature(function, args, kwargs)
    except ValueError:
        pass
    call_on(flat_stand_in, function, args, kwargs)
    return None


def _if_possible(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """`_by_miniature` for calls where a failure may be the miniature's own fault."""
    named = catalog.by_name(function, args, kwargs)
    if any(named.get(name) is not None for name in ("shape", "offset")) or not _has_only_axes(named, args):
        return None
    if function == Method("astype") and args[0].dtype.kind in "SU" and args[1].kind in "mM":
        return None  # The text may decide the unit.
    try:
        return _by_miniature(function, args, kwargs)
    except (ValueError, TypeError, LookupError):
        return None


def _has_only_axes(named: Kwargs, args: Args) -> bool:
    """Whether no argument is a sequence of data, whose length a miniature would not match."""
    axes = [named.get(name) for name in ("axis", "axes", "shift")]
    return all(type(arg) not in _SEQUENCES or any(arg is each for each in axes) for arg in (*args, *named.values()))


def _elementwise(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    operands = [arg for arg in args if type(arg) is Form]
    if kwargs or not isinstance(function, np.ufunc) or not all(map(_is_row_major, operands)):
        return _checked(function, args, kwargs)
    try:
        shape = np.broadcast_shapes(*(form.shape for form in operands))
    except ValueError:
        return _checked(function, args, kwargs)
    results = call_on(lambda form: np.empty(0, form.dtype), function, args, kwargs)
    return [dense_form(shape, result.dtype) for result in (results if function.nout > 1 else [results])]


def _is_row_major(form: Form) -> bool:
    return form.strides is not None and is_row_major(form.strides)


def _moves_in_order(forms: Sequence[Form]) -> bool:
    """Whether a copy that keeps the operands' order of axes comes out in C order."""
    return all(_is_row_major(form) and not overlaps_itself(form.shape, form.strides or (), 1) for form in forms)


def _sizeless(form: Form) -> Any:
    return np.empty(form.shape, np.dtype([]))


def _joined(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    operands = leaves_of(args[:2] if function is np.append else args[0])
    if any(type(leaf) is not Form for leaf in operands) or operands != _forms_in(args, kwargs):
        return None
    if not all(form.dtype.isnative for form in operands):
        return None  # Whether the byte order is kept depends on the path that NumPy takes.
    options = {name: value for name, value in kwargs.items() if name not in ("dtype", "casting")}
    shape = call_on(_sizeless, function, args, options).shape
    typing = {name: value for name, value in kwargs.items() if name in ("dtype", "casting")}
    dtype = np.concatenate([np.empty(0, form.dtype) for form in operands], **typing).dtype
    return [dense_form(shape, dtype, row_major=_moves_in_order(operands), scalar=False)]


def _rearranged(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    if _forms_in(args, kwargs) != [args[0]] or not args[0].dtype.isnative:
        return None
    if function is np.pad:
        args, kwargs = (args[0], catalog.by_name(function, args, kwargs)["pad_width"], "empty"), {}
    shape = call_on(_sizeless, function, args, kwargs).shape
    return [dense_form(shape, args[0].dtype, row_major=_moves_in_order(args[:1]), scalar=False)]


def _along_axis(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """``take``, ``repeat`` and ``diff``, which replace one axis."""
    source, named = args[0], catalog.by_name(function, args, kwargs)
    if type(source) is not Form or not source.shape:
        return None
    axis = named.get("axis", -1 if function is np.diff else None)
    shape = (math.prod(source.shape),) if axis is None else source.shape
    axis = normalize_axis_index(axis or 0, len(shape))
    if function is np.take:
        indices = named["indices"]
        if type(indices) is not Form and _forms_in((indices,), {}):
            return None
        replacement = indices.shape if type(indices) is Form else np.shape(indices)
    elif function is np.repeat and type(named["repeats"]) is int and named["repeats"] >= 0:
        replacement = (shape[axis] * named["repeats"],)
    elif function is np.diff and named.keys() <= {"a", "n", "axis"} and source.dtype.kind in "biufc":
        if type(order := named.get("n", 1)) is not int or order < 1 or named.get("axis", -1) is None:
            return None
        replacement = (max(shape[axis] - order, 0),)
    else:
        return None
    dtype = source.dtype.newbyteorder("=") if function is np.diff else source.dtype
    shape = (*shape[:axis], *replacement, *shape[axis + 1 :])
    return [dense_form(shape, dtype, row_major=function is not np.diff or _moves_in_order([source]))]


def _transformed(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """The Fourier transforms, which set the lengths of their axes and halve or double the last."""
    named = catalog.by_name(function, args, kwargs)
    if type(source := named["a"]) is not Form or not source.shape:
        return None
    axes: Any
    lengths: Any
    if "axis" in catalog.parameters(function):
        axes, lengths = [named.get("axis", -1)], None if named.get("n") is None else [named["n"]]
    else:
        axes, lengths = named.get("axes", (-2, -1) if function.__name__.endswith("2") else None), named.get("s")
        if axes is None and lengths is not None:
            return None  # NumPy warns of this form.
        axes = range(len(source.shape)) if axes is None else axes
    try:
        axes = normalize_axis_tuple(axes, len(source.shape))
        shape, lengths = list(source.shape), None if lengths is None else as_shape(lengths)
    except (ValueError, TypeError):
        return None
    if not axes or (lengths is not None and (len(lengths) != len(axes) or named.get("n") == -1)):
        return None
    for axis, length in zip(axes, lengths or ()):
        shape[axis] = shape[axis] if length == -1 else length
    if function in catalog.FROM_HALF_SPECTRUM and lengths is None:
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    if (least := min(shape[axis] for axis in axes)) < 1:
        raise ValueError(f"Invalid number of FFT data points ({least}) specified.")
    if function in catalog.TO_HALF_SPECTRUM:
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    options = {name: value for name, value in named.items() if name in ("axis", "axes", "norm")}
    dtype = function(np.ones((2,) * len(shape), source.dtype), **options).dtype
    in_order = _moves_in_order([source]) and 0 not in source.shape
    return [dense_form(tuple(shape), dtype, row_major=in_order)]


def _chained(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    is_known = type(args[0]) in (list, tuple) and all(type(each) is Form for each in args[0])
    return _checked(function, args, kwargs) if is_known else None


def _crossed(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    if kwargs or len(args) != 2 or any(type(arg) is not Form or arg.shape[-1:] != (3,) for arg in args):
        return None
    return [dense_form(np.broadcast_shapes(args[0].shape, args[1].shape), np.result_type(args[0].dtype, args[1].dtype))]


def _diagonal_matrix(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    source, offset = args[0], catalog.by_name(function, args, kwargs).get("k", 0)
    if type(source) is not Form or len(source.shape) != 1 or type(offset) is not int:
        return None
    return [dense_form((source.shape[0] + abs(offset),) * 2, source.dtype)]


def _outer(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    if len(args) != 2 or any(type(arg) is not Form for arg in args):
        return None
    dtype = np.result_type(*(form.dtype for form in args))
    return [dense_form(tuple(math.prod(form.shape) for form in args), dtype)]


def _created(function: Function, args: Args, kwargs: Kwargs) -> list[Form] | None:
    """``zeros``, ``ones`` and ``full``, given their shape as a tuple."""
    shape = args[0]
    if _forms_in((shape,), {}) or any(form.shape for form in _forms_in(args, kwargs)):
        return None
    example = call_on(flat_stand_in, function, (tuple(min(length, 2) for length in shape), *args[1:]), kwargs)
    if example.ndim != len(shape):  # A dtype with a shape of its own.
        return None
    return [Form(shape, example.dtype, dense_strides(shape, example.itemsize, order_of(example.strides)))]


def written_by_ufunc(function: Function, args: Args, kwargs: Kwargs) -> list[Form]:
    """Raises what NumPy would for a ufunc with ``out``. There are no new results."""
    assert isinstance(function, np.ufunc)
    outs = kwargs["out"] if type(kwargs["out"]) is tuple else (kwargs["out"],)
    if function.signature is None:
        call_on(lambda form: np.empty(0, form.dtype), function, args, kwargs)
        shapes = [np.broadcast_shapes(*(form.shape for form in _forms_in(args, kwargs)))] * len(outs)
    else:
        results = _checked(function, args, {name: value for name, value in kwargs.items() if name != "out"}) or []
        shapes = [np.broadcast_shapes(result.shape, out.shape) for result, out in zip(results, outs)]
        for result, out in zip(results, outs):
            np.copyto(np.empty(0, out.dtype), np.empty(0, result.dtype), kwargs.get("casting", "same_kind"))
    for out, shape in zip(outs, shapes):
        if out.shape != shape:
            raise ValueError(f"The output of {function.__name__} has shape {out.shape}, but the result has {shape}.")
    return []


_RULES: dict[Function, Rule] = {
    **dict.fromkeys(catalog.LENGTH_PRESERVING, _if_possible),
    **dict.fromkeys(catalog.TRANSFORMS, _transformed),
    **dict.fromkeys(catalog.REDUCTIONS | catalog.FLATTENING, _by_miniature),
    **dict.fromkeys(catalog.PRODUCTS, _checked),
    **dict.fromkeys(catalog.JOINS, _joined),
    **dict.fromkeys([*catalog.REARRANGING, np.pad], _rearranged),
    **dict.fromkeys([np.take, np.repeat, np.diff], _along_axis),
    **dict.fromkeys([np.zeros, np.ones, np.full], _created),
    np.outer: _outer,
    np.diag: _diagonal_matrix,
    np.linalg.multi_dot: _chained,
    np.cross: _crossed,
    np.linalg.cross: _crossed,
    scalar_power: _by_miniature,
    identity: lambda function, args, kwargs: [args[0]],
}


def _rule_for(function: Function, args: Args) -> Rule | None:
    if isinstance(function, np.ufunc):
        return _checked if function.signature else _elementwise
    if catalog.is_elementwise(function):
        return None if function is np.where and len(args) != 3 else _elementwise
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return _by_miniature if function.__name__ in ("reduce", "accumulate", "outer") else None
    return _RULES.get(function)


def scalar_key(scalar: Any) -> Any:
    """What an elementwise result can depend on in a scalar operand: its type, and whether an int fits."""
    if type(scalar) is int:
        return scalar.bit_length() if scalar >= 0 else -1 - (~scalar).bit_length()
    return scalar.dtype.str if isinstance(scalar, np.generic) else type(scalar)


def _frozen(template: Any) -> Any:
    kind = type(template)
    if kind is Operand:
        return int(template.position)
    if kind is tuple or kind is list:
        return kind, *map(_frozen, template)
    if kind is dict:
        return kind, *template, *map(_frozen, template.values())
    return kind, template.values if kind is PerDevice else template


_cache: dict[Hashable, list[Spec] | None] = {}


def infer(call: Call | Instruction, specs: Sequence[Spec], count: int, rule: Rule | None = None) -> list[Spec] | None:
    """The specs of a call's results on `count` devices, if they can be told. Raises what NumPy would."""
    if getattr(call, "kind", None) is Kind.ELEMENTWISE:
        arguments: Hashable = tuple([arg.position if type(arg) is Operand else (scalar_key(arg),) for arg in call.args])
    else:
        arguments = _frozen(call.args)
    key: Hashable = call.function, arguments, _frozen(call.kwargs) if call.kwargs else None, count, rule, *specs
    try:
        return _cache[key]
    except KeyError:
        pass
    except TypeError:
        key = None
    rule = rule or _rule_for(call.function, call.args)
    results = None if rule is None else infer_with(rule, call, specs, count)
    if key is not None:
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        _cache[key] = results
    return results


def infer_with(rule: Rule, call: Call | Instruction, specs: Sequence[Spec], count: int) -> list[Spec] | None:
    """Apply a rule to each device, once for each distinct case."""
    varies = any(type(leaf) is PerDevice for leaf in leaves_of((call.args, call.kwargs)))
    cases: dict[Hashable, list[Form] | None] = {}
    columns = []
    for index in range(count):
        forms = tuple(spec.forms[index] for spec in specs)
        case = index if varies else forms
        if case not in cases:
            cases[case] = rule(call.function, fill(call.args, forms, index), fill(call.kwargs, forms, index))
        if (found := cases[case]) is None:
            return None
        columns.append(found)
    if any(len(column) != len(columns[0]) for column in columns):
        return None
    results = [spec_of(forms) for forms in zip(*columns)]
    # Anything odd is left to fail where it runs, with the names of the devices.
    is_sound = all(form.dtype == spec.dtype and not form.dtype.hasobject for spec in results for form in spec.forms)
    return results if is_sound else None


def result_forms(instruction: Instruction, operands: Sequence[object]) -> list[Form] | None:
    """The forms of an instruction's results on one device, from its operands' forms and scalars. Raises as `infer`."""
    rule = _rule_for(instruction.function, instruction.args)
    args, kwargs = fill((instruction.args, instruction.kwargs), operands, 0)
    return None if rule is None else rule(instruction.function, args, kwargs)


def structure_of(call: Call, specs: Sequence[Spec]) -> optree.PyTreeSpec | None:
    """How the results of a function of `SEVERAL_RESULTS` are nested, if a small trial can tell."""
    if call.function is np.polyfit or any(len({len(shape) for shape in spec.shapes}) > 1 for spec in specs):
        return None  # A fit to a few equal points would warn.
    forms = [max(spec.forms, key=lambda form: math.prod(form.shape)) for spec in specs]
    args, kwargs = fill((call.args, call.kwargs), forms, 0)
    if call.function is np.linspace:  # Its trial would be as large as the real thing.
        args, kwargs = args[:2], catalog.rest_by_name(np.linspace, args, kwargs, 2)[1] | {"num": 2}
    try:
        trial = _try_small(call.function, args, kwargs)
    except Exception:
        return None
    return None if trial is None else optree.tree_structure(trial.result)


def as_shape(shape: Any) -> tuple[int, ...]:
    """A ``shape`` argument as a tuple of ints."""
    refuse_uneven(shape)
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)

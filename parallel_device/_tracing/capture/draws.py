"""Tracing random draws. A call on a scratch generator gives the result's spec, so recording consumes no numbers."""

import math
from typing import Any

import numpy as np

from ..._api.default import default_device
from ..._api.device import opened
from ..._dispatch import tape_hook, trace_hook
from ..._dispatch.value import Request
from ..._ir.metadata import meta_of, spec_of, without_layout
from ..._ir.program import Instruction
from ..._ir.template import substitute
from ..._ir.types import Args, Kwargs
from ..._numpy.convert import tree_to_host
from ..._numpy.random.routines import OUT_POSITION, SIZE_POSITION
from ..._numpy.random.streams import StreamDraw, as_component, call_method, stream_of
from ..._ops.dummy_arrays import filled_dummy
from ..._tensor.handle import Handle
from ..._tensor.host_escapes import check_escape
from ..._tensor.operands import Capture, as_array, target
from ..._tensor.writes import assign
from .weak_scalar import PYTHON_NUMBERS, WeakScalar

_REARRANGE = ("permutation", "permuted", "shuffle")
_PARAMETERS = SIZE_POSITION | dict.fromkeys(_REARRANGE, 1) | {"randint": 2, "random_integers": 2}
"""How many of a method's first arguments may be tensors."""
_OPTIONS = frozenset("size dtype endpoint method axis replace shuffle check_valid tol".split())
_CHOICE = ("a", "size", "replace", "p")
_VALID: dict[str, dict[str, float]] = {
    **{name: {"low": 1, "high": 2} for name in ("integers", "randint", "random_integers")},
    "logseries": {"p": 0.5},
    "multinomial": {"n": 1, "pvals": 0},
    "multivariate_hypergeometric": {"colors": 1, "nsample": 0},
    "multivariate_normal": {"mean": 1, "cov": 1},
    "triangular": {"left": 0, "mode": 1, "right": 1},
    "zipf": {"a": 2},
}
"""Parameters, in order, with values that NumPy accepts. For the other distributions, ones will do."""

Arguments = dict[int | str, Any]
"""A call's arguments, by position or name."""


def _split(given: Arguments) -> tuple[Args, Kwargs]:
    args = tuple([value for key, value in given.items() if isinstance(key, int)])
    return args, {key: value for key, value in given.items() if isinstance(key, str)}


def _normalize(method: str, args: Args, kwargs: Kwargs) -> Arguments:
    """A method's arguments, with its output under ``out`` (or 0 for a shuffle), and those of ``choice`` by name."""
    given: Arguments = dict([*enumerate(args), *kwargs.items()])
    moves: dict[Any, int | str] = {OUT_POSITION.get(method): "out"}
    if method in _REARRANGE:
        moves = {"x": 0}
    elif method == "choice":
        moves = dict(enumerate((*_CHOICE, "axis", "shuffle")))
    return {key if moves.get(key) in given else moves.get(key, key): value for key, value in given.items()}


def _is_parameter(method: str, key: int | str, value: object) -> bool:
    return value is not None and (key < _PARAMETERS.get(method, 0) if isinstance(key, int) else key not in _OPTIONS)


def _ones_like(thing: Any) -> Any:
    """Ones with the metadata of a tensor. Anything else is left as it is."""
    if not isinstance(thing, Handle):
        return thing
    return np.array(filled_dummy(lambda meta: np.ones((), meta.dtype), thing._spec().metas[0]))


def _for_choice(given: Arguments) -> Arguments:
    sample = {key: _ones_like(value) for key, value in given.items()}
    if isinstance(given.get("p"), Handle):
        sample["p"] = np.full(sample["p"].shape, 1 / max(sample["p"].size, 1))
    if isinstance(given.get("a"), Handle) and not sample["a"].ndim:
        size, weights = given.get("size"), sample.get("p")
        sample["a"] = math.prod(np.atleast_1d(1 if size is None else size)) if weights is None else len(weights)
    return sample


def _sample(method: str, given: Arguments) -> Arguments:
    """Host arguments that NumPy accepts, and that give a result with the same metadata as `given` would."""
    if method == "choice":
        return _for_choice(given)
    if method == "permutation" and not np.ndim(given.get(0, ())):
        return {key: tree_to_host(value) for key, value in given.items()}  # The number is the result's length.
    sample = {key: _ones_like(value) for key, value in given.items()}
    if method in _REARRANGE or not _has_unknowns(given):
        return sample
    valid = _VALID.get(method, {})
    for key, value in sample.items():
        if key != "out" and _is_parameter(method, key, value):
            name = list(valid)[key] if valid and isinstance(key, int) else str(key)
            shape, number = np.shape(value), valid.get(name, 1)
            sample[key] = np.eye(*shape) if name == "cov" and len(shape) == 2 else np.full(shape, number)[()]
    return sample


def _has_unknowns(given: Arguments) -> bool:
    return any(isinstance(value, Handle) for key, value in given.items() if key != "out")


def record_draw(trace: Any, generator: Any, method: str, args: Args, kwargs: Kwargs) -> Any:
    """Record a call of a generator's method. Returns its tensor, or what NumPy returns if the method writes one."""
    if method == "bytes":
        trace_hook.refuse("Python's bytes cannot be drawn", "Draw integers with dtype=np.uint8.")
    given = _normalize(method, args, kwargs)
    written = given.get(0 if method == "shuffle" else "out")
    if isinstance(written, Handle):
        target(written)
    elif written is not None:
        trace_hook.refuse(f"{method} cannot write to a host {type(written).__name__}", "Give it a tensor.")
    for key, value in given.items():
        given[key] = value = as_array(value) if _is_parameter(method, key, value) else tree_to_host(value)
        if isinstance(value, Handle):
            value._replicated_value(f"A parameter of {method}")
            check_escape(value, f"A parameter of {method}")

    is_legacy = isinstance(generator, np.random.RandomState)
    scratch = np.random.RandomState(0) if is_legacy else np.random.default_rng(0)
    if method == "choice" and np.asarray(_ones_like(given.get("a", 0))).dtype.hasobject:
        trace_hook.refuse("Python objects cannot be chosen", "Draw an index.")
    example = call_method(scratch, method, *_split(_sample(method, given)))
    meta = meta_of(as_component(example))
    if meta.dtype.hasobject:
        trace_hook.refuse("Python objects cannot be permuted", "Permute their indices.")

    # Untraced, a scalar is a number and a write goes to its tensor, so neither belongs to the default device.
    device = opened[id(trace.dispatcher)] if meta.scalar or written is not None else default_device()
    dispatcher = device._dispatcher
    trace.meet(dispatcher)
    stream, capture = stream_of(dispatcher, generator), Capture(device)
    capture.add(state := stream.get())
    template = substitute(_split(given), capture)
    spec = dispatcher.backend.trusted(spec_of([meta] * dispatcher.count))
    if method in (*_REARRANGE, "choice") and not all(value.spec and value.spec.laid_out for value in capture.values):
        spec = without_layout(spec)
    is_tried = method in _REARRANGE or not _has_unknowns(given)
    draw = StreamDraw(type(stream.bits), is_legacy, method, template[0], template[1], is_tried)
    request = Request(method, Instruction(draw, (), {}), capture.values, [state.spec, spec], [True, True])
    request.is_builtin, request.rebinds = True, [(0, stream)]
    with tape_hook.paused():  # To a tape, a draw is a constant, as it is untraced.
        numbers = device._wrap(dispatcher.dispatch(request)[1])
    if written is None:
        return WeakScalar.of(numbers) if type(example) in PYTHON_NUMBERS else numbers
    assign(written, numbers)
    return None if method == "shuffle" else written

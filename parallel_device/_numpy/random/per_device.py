"""``dev.default_rng``: one random stream per device."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._dispatch.results import on_host, read
from ..._dispatch.value import Request, Value
from ..._ir.layout import refuse_uneven
from ..._ir.metadata import TensorSpec, dense_meta, spec_of
from ..._ir.program import Instruction
from ..._ir.template import Operand, PerDevice, fill, leaves_of, substitute
from ..._ir.types import Kwargs
from ..._ops.abstract_eval import as_shape
from ..._runtime.step import Storage
from ..._runtime.waiting import locked
from ..._status import NotReplicatedError
from ..._tensor.apply import apply
from ..._tensor.handle import Handle
from ..._tensor.operands import Capture, concrete, has_tensor, target
from ..._tensor.writes import assign
from .routines import OUT_POSITION, SIZE_POSITION, Draw, in_memory_order, state_of

if TYPE_CHECKING:
    from ..._api.device import ParallelDevice
    from ..._tensor.tensor import ParallelTensor

_dummy_generator = np.random.default_rng(0)

_spawning = threading.RLock()
"""``SeedSequence.spawn`` counts its children only after making them, so two threads could get the same ones."""


def _unlock_in_child() -> None:
    global _spawning
    _spawning = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


def spawn(seed: Any, count: int) -> list[np.random.Generator]:
    """Independent generators. A SeedSequence gives new ones each time, on any thread."""
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return [np.random.default_rng(child) for child in locked(_spawning, sequence.spawn, count)]


def _check_out(method: str, out: object) -> None:
    if method not in OUT_POSITION and method != "permuted":
        raise TypeError(f"{method} does not take out.")
    if not isinstance(out, Handle):
        raise NotReplicatedError(
            f"out must be a tensor, since each device draws its own numbers: got {type(out).__name__}. "
            "Use dev.gather() on the result."
        )
    target(out)


def _check_fits(method: str, spec: TensorSpec | None, out: "ParallelTensor") -> None:
    if method != "permuted" and not out.flags.forc:
        raise ValueError("Supplied output array must be contiguous. Assign the draw instead: x[...] = draw.")
    if spec is not None and spec.dtype != out.dtype:
        raise TypeError(f"Supplied output array has the wrong type. Expected {spec.dtype}, got {out.dtype}.")
    if spec is not None and spec.shapes != out.shapes:
        raise ValueError(f"size must match the shape of out: got {spec.shapes} for {out.shapes}.")


class Generator:
    """The drawing methods of ``np.random.Generator``, on every device. None of them waits.

    In place of ``size``, ``like=x`` gives each device the shape of its component of `x`.
    """

    def __init__(self, device: "ParallelDevice", generators: Sequence[np.random.Generator]) -> None:
        self._device = device
        self._state = Value(Storage(list(generators)), None, False)

    def __getattr__(self, name: str) -> Callable[..., "ParallelTensor"]:
        if name not in SIZE_POSITION and name not in ("permutation", "permuted"):
            raise AttributeError(f"The generator of a ParallelDevice has only drawing methods, and no {name!r}.")
        return lambda *args, **kwargs: self._draw(name, list(args), kwargs)

    def __dir__(self) -> list[str]:
        return [*SIZE_POSITION, "bytes", "permutation", "permuted", "shuffle"]

    def shuffle(self, x: "ParallelTensor", axis: int = 0) -> None:
        """Shuffle each component of `x` in place. Waits only if its shape is not known yet."""
        if not isinstance(x, Handle):
            raise TypeError(f"shuffle takes a tensor, since each device shuffles differently: got {type(x).__name__}.")
        target(x)
        assign(x, self._draw("permutation", [x], {"axis": axis}))

    def bytes(self, length: int) -> "ParallelTensor":
        """Random bytes, as a tensor of uint8. Does not wait."""
        return self._draw("integers", [0, 2**32, -(-length // 4)], {"dtype": np.uint32}).view(np.uint8)[:length]

    def _draw(self, method: str, args: list[Any], kwargs: Kwargs) -> "ParallelTensor":
        position, like, out = SIZE_POSITION.get(method), kwargs.pop("like", None), kwargs.pop("out", None)
        if len(args) == OUT_POSITION.get(method, -2) + 1:
            out = args.pop()
        if out is not None:
            _check_out(method, out)
        spec = None
        if position is not None:
            is_positional = len(args) > position
            size = concrete(args[position] if is_positional else kwargs.get("size"))
            refuse_uneven(size)
            if like is not None and size is not None:
                raise TypeError(f"{method} takes size or like, not both.")
            if (model := out if like is None and size is None else like) is not None:
                size = PerDevice(model.shapes) if isinstance(model, Handle) else np.shape(model)  # type: ignore[attr-defined]

            def sized(size: object) -> tuple[list[Any], Kwargs]:
                if is_positional:
                    return [*args[:position], size, *args[position + 1 :]], kwargs
                return args, kwargs | {"size": size}

            spec = self._spec_of(method, *sized(None if size is None else 0), size)
            args, kwargs = sized(size)
        elif like is not None:
            raise TypeError(f"{method} has no size, so it does not take like.")
        if out is not None:
            _check_fits(method, spec, out)
        capture = Capture(self._device)
        capture.add(self._state)
        draw = Draw(method, substitute(tuple(args), capture), substitute(kwargs, capture), spec)
        request = Request(method, Instruction(draw, (), {}), capture.values, [spec], [False])
        result = self._device._wrap(capture.dispatcher.dispatch(request)[0])
        if out is None:
            return result
        if method in OUT_POSITION and not out.flags.c_contiguous:  # NumPy fills it in the order of its memory.
            result = apply(self._device, in_memory_order, (result, out), name=method)
        assign(out, result)
        return out  # type: ignore[no-any-return]

    def _spec_of(self, method: str, args: list[Any], kwargs: Kwargs, size: object) -> TensorSpec | None:
        """A draw's spec, or `None` if a parameter is an array. An empty draw checks them and gives the dtype."""
        if any(has_tensor(each) or np.ndim(each) for each in (*args, *kwargs.values())):
            return None
        dtype = np.asarray(getattr(_dummy_generator, method)(*args, **kwargs)).dtype
        shapes = [() if size is None else as_shape(fill(size, (), index)) for index in range(len(self._device))]
        if min(leaves_of(shapes), default=0) < 0:
            raise ValueError("negative dimensions are not allowed")
        spec = spec_of([dense_meta(each, dtype, scalar=size is None) for each in shapes])
        return self._device._dispatcher.backend.trusted(spec)

    def _states(self) -> list[object]:
        """Each device's state after the draws dispatched so far. Waits."""
        dispatcher = self._device._dispatcher
        request = Request("generator state", Instruction(state_of, (Operand(0),), {}), [self._state], [None], [False])
        parts = read(dispatcher, dispatcher.dispatch(request))
        return [json.loads(on_host(dispatcher, part, index).tobytes()) for index, (part,) in enumerate(parts)]

    def __repr__(self) -> str:
        return f"<Generator on {self._device!r}>"

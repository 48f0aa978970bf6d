"""The kernels of random draws. Each device's generator is a component that its own worker advances."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._program.template import fill
from .._runtime.step import Slot
from .call import adopt

SIZE_POSITION = {
    name: position
    for position, names in enumerate(
        [
            "random standard_cauchy standard_exponential standard_normal",
            "chisquare choice dirichlet exponential geometric logseries pareto poisson power rayleigh standard_gamma "
            "standard_t weibull zipf",
            "beta binomial f gamma gumbel integers laplace logistic lognormal multinomial multivariate_hypergeometric "
            "multivariate_normal negative_binomial noncentral_chisquare normal uniform vonmises wald",
            "hypergeometric noncentral_f triangular",
        ]
    )
    for name in names.split()
}
"""The methods of ``np.random.Generator`` that take a ``size``, and how many parameters come before it."""

OUT_POSITION = {"random": 2, "standard_normal": 2, "standard_exponential": 3, "standard_gamma": 3}
"""Those that can fill an ``out``, and how many parameters come before it."""

_FILL_IN_PLACE = ("random", "standard_exponential", "standard_normal")


@dataclass(frozen=True)
class Draw:
    """Calls a method of the generator, which is the first input."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, slot: Slot, arrays: list[Any]) -> Sequence[Any]:
        generator, device = arrays[0], slot.device
        on_host = [generator, *map(device.to_host, arrays[1:])]
        args, kwargs = fill((self.args, self.kwargs), on_host, slot.index)
        spec = slot.step.specs[0] if slot.step.specs else None
        if self.method in _FILL_IN_PLACE and spec is not None and not spec.scalar:
            kwargs["out"] = slot.allocate(spec.shapes[slot.index], spec.dtype)
        return [adopt(getattr(generator, self.method)(*args, **kwargs), device)]


def in_memory_order(drawn: Any, out: Any) -> Any:
    """The numbers, placed as a draw straight into `out` would place them."""
    return drawn if out.flags.c_contiguous else drawn.reshape(-1).reshape(drawn.shape, order="F")


def state_of(slot: Slot, arrays: list[Any]) -> Sequence[Any]:
    """A generator's state, as the bytes of its JSON."""
    text = json.dumps(arrays[0].bit_generator.state)
    return [adopt(np.frombuffer(text.encode(), np.uint8).copy(), slot.device)]

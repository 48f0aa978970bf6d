"""The routines of random draws. Each device's generator is a component that its own worker advances."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._ir.metadata import TensorSpec
from ..._ir.template import fill
from ..._ir.types import Args, Array, Component, Function, Kwargs
from ..._ops.retry import is_array_allocation
from ..._runtime.buffer_pool import release_pools
from ..._runtime.imports import import_on_use
from ..._runtime.slot import Routine, Slot

if TYPE_CHECKING:
    import json
else:
    import_on_use(globals(), "", "json")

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
"""The methods that take an ``out``, and how many parameters come before it."""

_FILL_IN_PLACE = ("random", "standard_exponential", "standard_normal")
_ALLOCATE_FIRST = {*SIZE_POSITION, "rand", "randn", "randint", "random_sample"} - {
    "choice",
    "multivariate_hypergeometric",
    "multivariate_normal",
}
"""The methods that make all their arrays before they draw a number."""


def retrying_draw(method: Function, /, *args: object, **kwargs: object) -> Any:
    """Make a draw. If memory runs out, empty the pools, and try again if the generator cannot have advanced."""
    try:
        return method(*args, **kwargs)
    except MemoryError as error:
        release_pools()
        if method.__name__ not in _ALLOCATE_FIRST or not is_array_allocation(error):
            raise
    return method(*args, **kwargs)


@dataclass(frozen=True)
class Draw(Routine):
    """A routine that calls a method of the generator, which is its first input."""

    method: str
    args: Args
    kwargs: Kwargs
    spec: TensorSpec | None

    @property
    def can_fail(self) -> bool:
        return self.spec is None  # Otherwise an empty draw has checked its parameters.

    def __call__(self, slot: Slot, arrays: list[Component]) -> Sequence[Component]:
        generator, spec = arrays[0], self.spec
        on_host = [generator, *map(slot.to_host, arrays[1:])]
        args, kwargs = fill((self.args, self.kwargs), on_host, slot.index)
        if self.method in _FILL_IN_PLACE and spec is not None and not spec.scalar:
            kwargs["out"] = slot.allocate(spec.shapes[slot.index], spec.dtype)
        return [slot.adopt(retrying_draw(getattr(generator, self.method), *args, **kwargs))]


def in_memory_order(drawn: Component, out: Component) -> Component:
    """The drawn numbers, arranged as a draw straight into `out` would arrange them."""
    return drawn if out.flags.c_contiguous else drawn.reshape(-1).reshape(drawn.shape, order="F")


def state_of(generator: np.random.Generator) -> Array:
    """A generator's state, as the bytes of its JSON."""
    return np.frombuffer(json.dumps(generator.bit_generator.state).encode(), np.uint8).copy()

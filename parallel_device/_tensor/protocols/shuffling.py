"""Keeps NumPy's own ``shuffle`` from losing the rows of a tensor.

It shuffles what is not an ``ndarray`` with ``x[i], x[j] = x[j], x[i]``, which overwrites a row if rows are views. It
has no protocol that a tensor could override, and its writes look like any others. But it first asks whether `x` is a
`Sequence`, and uses that name for nothing else, so its two modules get a `Sequence` that raises for such a tensor.
"""

from collections.abc import Sequence
from types import ModuleType

from ..._runtime.imports import when_imported
from ..handle import Handle


class _RefusesRows(type):
    def __instancecheck__(cls, x: object) -> bool:
        if isinstance(x, Handle) and (max(map(len, (spec := x._spec()).shapes)) > 1 or spec.dtype.kind == "V"):
            raise TypeError(
                f"NumPy's own shuffle swaps rows through views, so it would lose rows of this tensor: got shapes "
                f"{spec.shapes} and dtype {spec.dtype}. Shuffle with parallel_device.numpy.random or "
                "dev.default_rng(), or write x[...] = x[rng.permutation(len(x))]."
            )
        return isinstance(x, Sequence)


def _guard(random: ModuleType) -> None:
    for module in (random._generator, random.mtrand):
        vars(module)["Sequence"] = _RefusesRows("Sequence", (), {})


def guard_numpys_shuffle() -> None:
    """Make NumPy's ``shuffle`` raise for a tensor that has rows, whether it is imported before or after this call."""
    when_imported("numpy.random", _guard)

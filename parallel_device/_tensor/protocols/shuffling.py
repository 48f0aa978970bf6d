"""Keeps NumPy's own ``shuffle`` from losing the rows of a tensor.

It shuffles what is not an ``ndarray`` with ``x[i], x[j] = x[j], x[i]``, which overwrites a row if rows are views. It
has no protocol that a tensor could override, and its writes look like any others. But it first asks whether `x` is a
`Sequence`, and uses that name for nothing else, so its two modules get a `Sequence` that raises for such a tensor.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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


class _GuardingLoader:
    """The loader of ``numpy.random``, made to guard the module before the program gets it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _guard(module)


class _GuardingFinder:
    """Finds ``numpy.random`` as the finders after it do. That module is too slow to import just in case."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "numpy.random":
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    spec.loader = _GuardingLoader(spec.loader)
                    return spec  # type: ignore[no-any-return]
        return None


def guard_numpys_shuffle() -> None:
    """Make NumPy's ``shuffle`` raise for a tensor that has rows, whether it is imported before or after this call."""
    sys.meta_path.insert(0, _GuardingFinder())
    if "numpy.random" in sys.modules:
        _guard(importlib.import_module("numpy.random"))  # This waits if another thread is still importing it.

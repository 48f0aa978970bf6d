"""Modules that mirror NumPy's, wrapping each name on first use, and the importer that makes them."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .._api.default import default_device
from .._native.core import EagerFunction
from .._runtime.imports import import_on_use, when_imported
from .classes import ndarray, nditer
from .convert import DISPATCHER, is_plain, placed
from .functions import giving_tensors, taking_tensors, vectorize
from .namespace import INDEX_TRICKS, IndexTrick

if TYPE_CHECKING:
    from .._sharding import creation
    from . import numba_types
    from .random.generators import wrap_attribute
else:
    import_on_use(globals(), ".._sharding", "creation")
    import_on_use(globals(), ".", "numba_types")
    import_on_use(globals(), ".random.generators", "wrap_attribute")

PREFIX = "parallel_device."

_GIVE_TENSORS = frozenset(
    """numpy numpy.linalg numpy.fft numpy.strings numpy.lib.stride_tricks numpy.lib.scimath numpy.lib.npyio""".split()
)
"""The functions of other modules, such as ``ma``, ``polynomial`` and ``testing``, give NumPy's own results."""

_CALL_THEIR_ARGUMENTS = frozenset("assert_raises assert_raises_regex assert_warns assert_no_warnings".split())


class _DenseGrid(IndexTrick):
    def __getitem__(self, key: Any) -> Any:
        if type(key) is tuple and not is_plain() and (device := default_device())._splits:
            if (grid := creation.grid(device, np.ogrid[key])) is not None:
                return grid
        return super().__getitem__(key)


def _wrap_attribute(source: ModuleType, name: str, found: Any) -> Any:
    """The object that the one import exposes for the attribute `name` of a NumPy module."""
    if name.startswith("_") or name in _CALL_THEIR_ARGUMENTS:
        return found
    if isinstance(found, ModuleType):
        return importlib.import_module(PREFIX + found.__name__) if found.__name__.startswith("numpy.") else found
    if source is np and name in INDEX_TRICKS:
        return (_DenseGrid if name == "mgrid" else IndexTrick)(name, lambda box: box[0] if is_plain() else placed(box))
    if found is np.vectorize:
        return vectorize
    if source.__name__ == "numpy.random":
        return wrap_attribute(name, found)
    if found is np.nditer:
        return nditer
    if isinstance(found, type):
        return ndarray if source is np and found is np.ndarray else found
    if not (inspect.isfunction(found) or inspect.isbuiltin(found) or isinstance(found, DISPATCHER)):
        return found
    return (giving_tensors if source.__name__ in _GIVE_TENSORS else taking_tensors)(found)


def mirror(name: str) -> None:
    """Make the module `name` mirror the NumPy module that its name ends with."""
    module, source = sys.modules[name], importlib.import_module(name.removeprefix(PREFIX))

    def look_up(attribute: str) -> Any:
        if attribute == "__path__":
            raise AttributeError(f"module {name!r} is not a package")
        found = getattr(source, attribute)
        if (wrapped := _wrap_attribute(source, attribute, found)) is not found and isinstance(
            wrapped, FunctionType | EagerFunction
        ):
            wrapped.__module__, wrapped.__qualname__ = name, attribute  # So that it pickles.
        return vars(module).setdefault(attribute, wrapped)

    public = getattr(source, "__all__", None) or [each for each in vars(source) if not each.startswith("_")]
    vars(module).update(__getattr__=look_up, __dir__=lambda: dir(source), __all__=list(public))


class _Importer:
    """An importer that gives ``parallel_device.numpy`` a submodule for each of the installed NumPy's."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not fullname.startswith(f"{PREFIX}numpy."):
            return None
        name = fullname.removeprefix(PREFIX)
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            return None
        loader: Any = self  # The base classes in ``importlib.abc`` are slow to import.
        return ModuleSpec(fullname, loader, is_package=hasattr(importlib.import_module(name), "__path__"))

    def create_module(self, spec: ModuleSpec) -> None:
        """Ask for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        mirror(module.__name__)


# It goes first, or the folders of type stubs would be imported as empty packages.
sys.meta_path.insert(0, _Importer())
when_imported("numba", lambda _: numba_types.register())

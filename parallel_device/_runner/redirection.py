"""Making ``import numpy`` give ``parallel_device.numpy`` in some modules. No source or bytecode is changed."""

import builtins
import functools
import os
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._native.core import redirecting_import
from .._runtime.call_sites import LIBRARIES
from .._runtime.imports import load, when_imported

MAIN = ("__main__", "__mp_main__")
"""The names of a script, and of its copy in a process that ``multiprocessing`` has spawned."""
_STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__)) + os.sep
_INSTALLED = frozenset({"site-packages", "dist-packages"})

_packages: set[str] = set()
_folders: set[str] = set()
_namespaces: list[dict[str, Any]] = []


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Whether a file is Python's own or an installed package's, even in an environment inside the user's folder."""
    if file.startswith("<"):
        return file.startswith("<frozen")
    real = os.path.realpath(file)
    return (
        file.startswith(LIBRARIES)
        or real.startswith(_STANDARD_LIBRARY)
        or not _INSTALLED.isdisjoint(real.split(os.sep))
    )


def is_in_packages(module: object) -> bool:
    """Whether the name of a module is that of a redirected package, or lies in one."""
    return any([f"{module}.".startswith(f"{package}.") for package in _packages])


def _is_redirected(namespace: dict[str, Any]) -> bool:
    if is_in_packages(namespace.get("__name__")) or any([namespace is each for each in _namespaces]):
        return True
    if not isinstance(file := namespace.get("__file__"), str) or is_library(file):
        return False
    places = os.path.abspath(file), os.path.realpath(file)  # A link in the folder counts, and so does one to it.
    return any([place.startswith(tuple(_folders)) for place in places])


def _redirect(module: ModuleType, args: tuple[Any, ...]) -> Any:
    """The result of an import statement, given the usual one and its arguments for ``__import__``."""
    if len(args) < 5 or args[4] or not args[0].startswith("numpy"):
        return module
    name, namespace = args[:2]
    if name.partition(".")[0] != "numpy" or "._" in name or namespace is None or not _is_redirected(namespace):
        return module
    load(f"parallel_device.{name}")
    return sys.modules[f"parallel_device.{name}" if module is sys.modules[name] else "parallel_device.numpy"]


class _Inherited:
    """Unpickling this repeats the redirection, which a spawned process does before it imports the script."""

    def __reduce__(self) -> tuple[object, ...]:
        return redirect, (sorted(_packages), sorted(_folders))


def _pass_to_children(spawn: Any) -> None:
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {"parallel_device": _Inherited()}


@functools.cache
def _take_over_imports() -> None:
    builtins.__import__ = redirecting_import(builtins.__import__, _redirect)
    when_imported("multiprocessing.spawn", _pass_to_children)
    # The fork server would import the script before it has been told of the redirection.
    when_imported("multiprocessing.forkserver", lambda server: server.set_forkserver_preload([]))


def redirect(packages: Iterable[str] = (), folders: Iterable[str] = ()) -> None:
    """Redirect the later imports of some packages, and of the modules under some folders."""
    _packages.update(packages)
    _folders.update([os.path.join(os.path.realpath(folder), "") for folder in folders])
    _take_over_imports()


def check_package(name: object) -> str:
    if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
        raise ValueError(f"A package is given by the name that imports it, such as 'my_model': got {name!r}.")
    if name.partition(".")[0] in ("numpy", "parallel_device"):
        raise ValueError(f"{name} needs the real NumPy. Name the package of yours that imports it.")
    return name


def install(*packages: str) -> None:
    """Make ``numpy`` mean ``parallel_device.numpy`` in these packages, from their next import on. Does not wait."""
    if not packages:
        raise TypeError("install takes the names of packages, as in install('my_model').")
    redirect(list(map(check_package, packages)))
    if late := [name for name in packages if name in sys.modules]:
        message = f"{', '.join(late)} has been imported already, and keeps the NumPy that it has. Call install first."
        warnings.warn(message, stacklevel=2)


def load_ipython_extension(shell: Any) -> None:
    """For ``%load_ext parallel_device``."""
    _namespaces.append(shell.user_global_ns)
    _take_over_imports()
    if held := [
        name for name, value in shell.user_global_ns.items() if value is sys.modules["numpy"] and name[0] != "_"
    ]:
        print(f"{held[0]} is still NumPy. Run its import again.", file=sys.stderr)


def unload_ipython_extension(shell: Any) -> None:
    _namespaces[:] = [each for each in _namespaces if each is not shell.user_global_ns]

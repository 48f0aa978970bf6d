"""Importing a module when it is first used, so that a program starts with little more than the core.

Any thread may be the first, even one that holds the dispatch lock. So these imports take turns, and nothing that
could use a device or leave a module half made runs inside one: no garbage collection, no Ctrl-C and no fork.
"""

import contextvars
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .waiting import locked, shielded

_importing = threading.RLock()


def _without_collection(importer: Callable[[], Any]) -> Any:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return contextvars.Context().run(importer)  # The caller's ``errstate`` or trace must not apply to a module.
    finally:
        if was_enabled:
            gc.enable()


def _safely(importer: Callable[[], Any]) -> Any:
    return locked(_importing, shielded, _without_collection, importer)


def _import_name(namespace: dict[str, Any], module: str, name: str) -> Any:
    if not module:
        return importlib.import_module(name)
    path = module.lstrip(".")
    return getattr(__import__(path, namespace, None, [name], len(module) - len(path)), name)


def load(module: str, package: str | None = None) -> Any:
    """``importlib.import_module``, made safe at any point of a program."""
    return _safely(partial(importlib.import_module, module, package))


class _Placeholder:
    """A global that stands for an imported name, and replaces itself with the real thing on first use."""

    def __init__(self, namespace: dict[str, Any], module: str, name: str) -> None:
        self.__source = namespace, module, name
        self.__target: Any = None

    def __resolve(self) -> Any:
        if self.__target is None:
            namespace, module, name = self.__source
            self.__target = _safely(partial(_import_name, namespace, module, name))
            if namespace[name] is self:
                namespace[name] = self.__target
        return self.__target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__resolve()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__resolve(), name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__resolve())


def import_on_use(namespace: dict[str, Any], module: str, names: str) -> None:
    """Do ``from module import names`` for each name when it is first used. With no `module`, do ``import names``.

    Until then a name can be called, asked for an attribute or given to `isinstance`, but not compared or hashed.
    """
    namespace.update({name: _Placeholder(namespace, module, name) for name in names.split()})


_callbacks: dict[str, Callable[[ModuleType], None]] = {}


class _CallingLoader:
    """A module's loader, made to call the module's callback before the program gets the module."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _callbacks[module.__name__](module)


class _CallingFinder:
    """Finds the modules that have callbacks, as the finders after it do."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _callbacks:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    spec.loader = _CallingLoader(spec.loader)
                    return spec  # type: ignore[no-any-return]
        return None


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with a module that is too slow to import just in case: now, or once the program imports it."""
    _callbacks[name] = callback
    if sys.modules.get(name) is not None:
        callback(importlib.import_module(name))  # This waits if another thread is still importing it.


sys.meta_path.insert(0, _CallingFinder())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )

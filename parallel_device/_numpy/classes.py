"""``ndarray`` and the scalar types, as classes for which ``isinstance`` treats a tensor like its NumPy value.

Each is a subclass of NumPy's, which is what lets NumPy take it as a dtype. It equals NumPy's class, and calling
or subclassing it uses that.
"""

import abc
import copyreg
import functools
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from .._dispatch import tape_hook, trace_hook
from .._runtime.imports import import_on_use
from .._tensor.handle import Handle
from .._tensor.host_escapes import is_watched
from .._tensor.protocols.functions import astype

if TYPE_CHECKING:
    import pkgutil
else:
    import_on_use(globals(), "", "pkgutil")


class _Classifier(abc.ABCMeta):
    """The metaclass of these classes. It is an `ABCMeta` so that a user's class may derive from an array and an ABC."""

    _numpy_class: type

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        bases = tuple(map(_numpy_class, bases))
        return types.prepare_class(name, bases)[0](name, bases, namespace, **options)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        own = cls._numpy_class
        if len(args) == 1 and isinstance(tensor := args[0], Handle) and own is not np.ndarray:
            if any(tensor._spec().shapes):  # NumPy converts an array, and returns it if it has the dtype.
                return astype(tensor, own, copy=False)
            if trace_hook.current() is not None or (issubclass(own, np.inexact) and is_watched(tensor)):
                converted: Any = astype(tensor, own)
                return converted[()]
            with tape_hook.paused():  # It is not watched, or it becomes a whole number or text.
                return own(tensor._on_host(f"np.{own.__name__}()"))
        return own(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        if not isinstance(instance, Handle):
            return isinstance(instance, cls._numpy_class)
        spec = instance._spec()
        return issubclass(spec.dtype.type if spec.scalar else np.ndarray, cls._numpy_class)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls._numpy_class)

    def __eq__(cls, other: object) -> bool:
        return cls._numpy_class is _numpy_class(other) if isinstance(other, type) else NotImplemented

    def __hash__(cls) -> int:
        return hash(cls._numpy_class)

    def __repr__(cls) -> str:
        return repr(cls._numpy_class)


def _numpy_class(kind: type) -> type:
    return kind._numpy_class if type(kind) is _Classifier else kind


copyreg.pickle(_Classifier, lambda kind: (pkgutil.resolve_name, (f"numpy:{kind.__name__}",)))

_AS_PLAIN_ARRAY = {
    "__repr__": lambda self: repr(np.asarray(self)),
    "__reduce_ex__": lambda self, protocol: np.asarray(self).__reduce_ex__(protocol),
    "__array_wrap__": lambda self, array, context=None, return_scalar=False: array[()] if return_scalar else array,
}
"""Methods that make an instance act as a plain array. ``host.view(np.ndarray)`` makes one without calling the class."""


@functools.cache
def classifying(own: type) -> type:
    """The replacement for a NumPy class, or the class itself if no tensor can be an instance of it."""
    # NumPy would keep a subclass of `void` as the type of a dtype's scalars.
    if own is not np.ndarray and (not issubclass(own, np.generic) or issubclass(own, np.void | np.object_)):
        return own
    bases = (np.generic,) if own in (np.flexible, np.character) else (own,)  # These two cannot be subclassed.
    namespace = {"__slots__": (), "__module__": "parallel_device.numpy", "__doc__": own.__doc__, "_numpy_class": own}
    return type.__new__(_Classifier, own.__name__, bases, namespace | (_AS_PLAIN_ARRAY if own is np.ndarray else {}))

"""Stand-ins for the classes of NumPy's that must take tensors: ``ndarray`` and ``nditer``.

Each equals NumPy's class, and calling or subclassing it uses that.
"""

import abc
import copyreg
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from .._runtime.imports import import_on_use
from .._tensor.handle import Handle
from .convert import tree_to_host

if TYPE_CHECKING:
    import pkgutil
else:
    import_on_use(globals(), "", "pkgutil")


class _StandIn(abc.ABCMeta):
    """The metaclass of these classes. It is an `ABCMeta` so that a user's class may derive from an array and an ABC."""

    _numpy_class: type

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        bases = tuple(map(_numpy_class, bases))
        return types.prepare_class(name, bases)[0](name, bases, namespace, **options)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._numpy_class(*tree_to_host(args), **tree_to_host(kwargs))

    def __instancecheck__(cls, instance: object) -> bool:
        if isinstance(instance, Handle):
            return cls is ndarray and not instance._is_scalar
        return isinstance(instance, cls._numpy_class)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls._numpy_class)

    def __eq__(cls, other: object) -> bool:
        return cls._numpy_class is _numpy_class(other) if isinstance(other, type) else NotImplemented

    def __hash__(cls) -> int:
        return hash(cls._numpy_class)

    def __repr__(cls) -> str:
        return repr(cls._numpy_class)


def _numpy_class(kind: type) -> type:
    return kind._numpy_class if type(kind) is _StandIn else kind


copyreg.pickle(_StandIn, lambda kind: (pkgutil.resolve_name, (f"numpy:{kind.__name__}",)))


def _stand_in(own: type, base: type, **methods: object) -> type:
    namespace = {"__slots__": (), "__module__": "parallel_device.numpy", "__doc__": own.__doc__, "_numpy_class": own}
    return type.__new__(_StandIn, own.__name__, (base,), namespace | methods)


# ``host.view(np.ndarray)`` makes an instance without calling the class. These methods make that act as a plain array.
ndarray = _stand_in(
    np.ndarray,
    np.ndarray,
    __repr__=lambda self: repr(np.asarray(self)),
    __reduce_ex__=lambda self, protocol: np.asarray(self).__reduce_ex__(protocol),
    __array_wrap__=lambda self, array, context=None, return_scalar=False: array[()] if return_scalar else array,
)
nditer = _stand_in(np.nditer, object)

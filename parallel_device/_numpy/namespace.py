"""``dev.numpy``: NumPy's namespace, with every array that it makes placed on the device."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .._ir.template import PerDevice, leaves_of, substitute
from .._ir.types import Args, Function, Kwargs
from .._native.core import EagerFunction, has_array, hooks
from .._ops.abstract_eval import as_shape
from .._ops.joins import concatenated
from .._ops.quantities import refuse_units
from .._ops.record import functions_of
from .._ops.retry import retrying
from .._ops.views import contiguous
from .._runtime.imports import import_on_use
from .._tensor.handle import DeviceCore, Handle
from .._tensor.operands import as_array, concrete, has_tensor, host_array
from .._tensor.plain_tensors import call_on_plain_tensors, from_plain, is_split
from .._tensor.protocols.deferral import to_host
from .._tensor.protocols.functions import ARRAY_API_VERSIONS, astype, call_function, check_placement, has_dtype
from .convert import DISPATCHER

if TYPE_CHECKING:
    import optree
    from numpy.typing import DTypeLike

    from .._tensor.apply import apply
    from .._tensor.views import take_view
    from . import array_api
else:
    import_on_use(globals(), "", "optree")
    import_on_use(globals(), ".._tensor.apply", "apply")
    import_on_use(globals(), ".._tensor.views", "take_view")
    import_on_use(globals(), ".", "array_api")

INDEX_TRICKS = ("mgrid", "ogrid", "r_", "c_")
_PER_DEVICE = functions_of("arange eye identity tri indices bartlett blackman hamming hanning kaiser")
"""Functions that do not dispatch on a tensor argument, but make sense per device. So do those of ``fft``."""


def _placed(device: DeviceCore, result: Any) -> object:
    """A host function's result, with its plain arrays replicated."""

    def place(leaf: object) -> object:
        return device.replicate(leaf) if type(leaf) is np.ndarray and not leaf.dtype.hasobject else leaf

    return optree.tree_map(place, result) if isinstance(result, tuple | list) else place(result)  # type: ignore[arg-type]


def _array(
    device: DeviceCore,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    **options: Any,
) -> Any:
    if not isinstance(object, Handle) and not has_tensor(object):
        refuse_units(object)
        data = host_array(object) if hasattr(object, "__dlpack__") and type(object) is not np.ndarray else object
        array = np.array(data, dtype, copy=None, order=order, ndmin=ndmin, **options)
        if copy is False:
            raise ValueError("Host data cannot become a tensor without a copy. Use dev.replicate(x, copy=False).")
        return device.replicate(array)
    given = tensor = as_array(object)
    tensor._value_on(device)
    if options:  # Such as ndmax. NumPy judges them on an empty array, or on the nested lists that it would have seen.
        sample = np.empty((0,) * tensor.ndim) if isinstance(object, Handle) else np.empty((1,) * tensor.ndim).tolist()
        np.array(sample, **options)
    order = (order or "K").upper()
    if tensor._is_scalar and copy is not False:  # With no copy, it is its own 0-d array.
        is_text = tensor.dtype.kind in "SU"  # Its scalars are indexed as Python's strings are.
        tensor = apply(device, np.array, (tensor, tensor.dtype)) if is_text else tensor[...]
    if order == "A" and not copy and (dtype is None or has_dtype(tensor, dtype)):
        order = "K"  # Unlike astype, it then takes any layout.
    if dtype is not None or order != "K":
        tensor = astype(tensor, tensor.dtype if dtype is None else dtype, order, copy=bool(copy))
    if copy is False and tensor is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if copy and tensor is given:
        tensor = tensor.copy("K")
    return tensor[(None,) * (ndmin - tensor.ndim)] if ndmin and ndmin > tensor.ndim else tensor


def _asarray(
    device: DeviceCore, a: object, dtype: Any = None, order: Any = None, *, copy: bool | None = None, **options: Any
) -> Any:
    return _array(device, a, dtype, copy=copy, order=order, **options)


def _contiguous(order: str) -> Function:
    def convert(device: DeviceCore, a: object, dtype: Any = None, **options: Any) -> object:
        return take_view(_array(device, a, dtype, copy=None, ndmin=1, **options), contiguous, order)

    return convert


def _require(
    device: DeviceCore, a: object, dtype: "DTypeLike | None" = None, requirements: Any = None, **options: Any
) -> object:
    np.require(np.empty(0), None, requirements, **options)
    letters = {name[0].upper() for name in requirements or ()}
    order = next(iter(letters & {"C", "F"}), "A")
    tensor = _array(device, a, dtype, copy=None, order=order)
    source: Any = a if isinstance(a, Handle) else tensor  # Where no copy was made, NumPy's result is `a` itself.
    return tensor if all(source.flags[letter] for letter in letters - {"C", "F", "E"}) else tensor.copy(order)


def _filled(
    function: Function, device: DeviceCore, shape: object, dtype: Any = None, order: str = "C", **options: Any
) -> object:
    if options:
        function(0, **options)  # So that a wrong one is refused at the call.
    return apply(device, function, (_shape(shape), np.dtype(dtype), order), options)


def _shape(shape: Any) -> object:
    shape = concrete(shape)
    if any(type(leaf) is PerDevice for leaf in leaves_of(shape)):
        return shape if np.iterable(shape) else PerDevice(tuple(map(as_shape, shape.values)))
    if min(shape := as_shape(shape), default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return shape


def _full(
    device: DeviceCore,
    shape: object,
    fill_value: object,
    dtype: "DTypeLike | None" = None,
    order: str = "C",
    **options: Any,
) -> object:
    if options:
        np.full(0, 0, **options)
    if not np.isscalar(fill_value):
        spread = take_view(_asarray(device, fill_value), np.broadcast_to, _shape(shape))
        return astype(spread, spread.dtype if dtype is None else dtype, order)
    return apply(device, np.full, (_shape(shape), fill_value, dtype, order), options)


OWN: dict[Function, Function] = {
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.from_dlpack: lambda device, x, /, *, copy=None, **options: _array(device, x, copy=copy, **options),
    np.ascontiguousarray: _contiguous("C"),
    np.asfortranarray: _contiguous("F"),
    np.require: _require,
    np.zeros: functools.partial(_filled, np.zeros),
    np.empty: functools.partial(_filled, np.zeros),
    np.ones: functools.partial(_filled, np.ones),
    np.full: _full,
    np.empty_like: lambda device, prototype, *args, **kw: np.empty_like(_asarray(device, prototype), *args, **kw),
    np.isscalar: lambda device, element: element._is_scalar if isinstance(element, Handle) else np.isscalar(element),
}
"""The functions that are reimplemented here, each taking the device first."""


def call_on_device(device: DeviceCore, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """The result of a NumPy function, with every array that it makes placed on `device`."""
    if function in OWN:
        return OWN[function](device, *args, **kwargs)
    if has_tensor((args, kwargs)):
        if isinstance(function, DISPATCHER):  # NumPy itself would not look inside lists.
            return call_function(device, function, args, kwargs)
        if function in _PER_DEVICE or getattr(function, "__module__", None) == "numpy.fft":
            return apply(device, function, *concrete((args, kwargs)))
    return _placed(device, retrying(function, *args, **kwargs))


def _bound(device: DeviceCore, function: Function) -> Function:
    dispatches = isinstance(function, DISPATCHER) and function not in OWN

    def call(*args: object, **kwargs: object) -> object:
        if has_array(args, kwargs):
            if device._splits and any(map(is_split, leaves_of((args, kwargs)))):
                result = hooks.call_on_arrays(call, args, function, args, kwargs)
                return from_plain(device.replicate(result)[()], False) if isinstance(result, np.generic) else result
            return call_on_plain_tensors(call, args, kwargs, gives_scalars=False)
        if dispatches and args and isinstance(args[0], Handle) and not kwargs:
            return call_function(device, function, args, kwargs)
        check_placement(device, kwargs.pop("device", None))
        kwargs.pop("like", None)
        return call_on_device(device, function, args, kwargs)

    extended = array_api.EXTENDED.get(function)
    bound: Any = functools.partial(extended, call) if extended else call
    functools.update_wrapper(bound, function)
    bound.__signature__ = array_api.signature_of(function)
    return bound  # type: ignore[no-any-return]


class IndexTrick:
    """``mgrid``, ``ogrid``, ``r_`` or ``c_``."""

    def __init__(self, name: str, place: Callable[[list[Any]], Any]) -> None:
        """`place` converts the arrays in a result to tensors. The result is passed as the only item of a list."""
        self._name, self._place = name, place

    def __getitem__(self, key: Any) -> Any:
        key = tuple(map(_with_host_bounds, key)) if type(key) is tuple else _with_host_bounds(key)
        tensor = next((leaf for leaf in leaves_of(key) if isinstance(leaf, Handle)), None)
        if tensor is None or self._name not in ("r_", "c_"):
            return self._place([getattr(np, self._name)[key]])
        return EagerFunction(None, functools.partial(_join, tensor._device), concatenated)(self._name, key)


def _join(device: DeviceCore, name: str, key: object) -> object:
    return apply(device, concatenated, (name, key), name=name)


def _with_host_bounds(entry: object) -> object:
    """An index entry, with replicated slice bounds read to the host, since they decide a length. Waits for them."""
    if type(entry) is not slice:
        return entry
    return substitute(entry, lambda end: to_host(end) if isinstance(end, Handle) and end._ref.get().replicated else end)


class Namespace:
    """A NumPy module whose functions make tensors on one device. Ufuncs, types and constants are NumPy's own."""

    __array_api_version__ = ARRAY_API_VERSIONS[-1]

    def __init__(self, device: DeviceCore, module: ModuleType = np) -> None:
        self._device = device
        self._module = module
        # Libraries know NumPy by this name, and would hand its arrays to compiled code.
        self.__name__ = f"parallel_device.ParallelDevice.{module.__name__}"

    def __array_namespace_info__(self) -> "array_api.Info":
        return array_api.Info(self._device)

    def __getattr__(self, name: str) -> Any:
        if name == "random":
            raise AttributeError(
                "dev.numpy has no random module, since every device would draw the same numbers. "
                "Use dev.default_rng(seed), which gives each device a stream of its own."
            )
        found = getattr(self._module, name)
        if name in ("linalg", "fft") and self._module is np:
            found = Namespace(self._device, found)
        elif name in INDEX_TRICKS:
            found = IndexTrick(name, lambda box: _placed(self._device, box[0]))
        elif callable(found) and not isinstance(found, type | np.ufunc) and not name.startswith("_"):
            found = _bound(self._device, found)
        self.__dict__[name] = found
        return found

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._module) if name != "random"]

    def __repr__(self) -> str:
        return f"<{self._module.__name__} on {self._device!r}>"

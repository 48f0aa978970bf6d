"""A stand-in for the parts of CuPy that the CUDA back end uses, whose calls really are asynchronous.

Each allocation has two buffers. A call runs at once on the *preview*, which only gives its shapes and errors, and
later, on its stream's thread, on the *device* buffer, which is what every read sees. A stream starts its work as
late as it may, when something waits for it, so a missing wait always reads rubbish. As in CuPy's pool, freed memory
is overwritten in the order of the stream that allocated it, whoever else is still reading it.

It also has the habits of CuPy 14 that would give wrong answers: new arrays are in C order, ``ravel`` is ``reshape``,
only elementwise ufuncs survive an output that overlaps an input, and some of NumPy's checks on data are not made.
"""

import contextlib
import functools
import math
import sys
import threading
import types
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optree
import pytest
from numpy.lib.array_utils import byte_bounds
from numpy.lib.mixins import NDArrayOperatorsMixin

GPUS = 2
RUBBISH = 0x5A

_MODULES = {"numpy", "numpy.linalg", "numpy.fft", "numpy.lib.stride_tricks"}
"""Those whose functions it takes over from NumPy."""
_KEEP_ORDER = {"copy", "astype", "asfortranarray", "empty_like", "zeros_like", "ones_like", "full_like"}
_WRITES = {"__setitem__", "copyto", "put", "putmask", "place", "put_along_axis", "at"}


class CUDARuntimeError(RuntimeError):
    pass


class _Current(threading.local):
    def __init__(self):
        self.devices = [0]
        self.linalg = "ignore"
        self.streams = [[Stream.null] for _ in range(GPUS)]


class Device:
    def __init__(self, id=None):
        self.id = _current.devices[-1] if id is None else id

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *error):
        _current.devices.pop()


class Stream:
    """Beyond CuPy's: `enqueue`, `error`, and `waits`, which names the thread of each blocking wait."""

    null = None

    def __init__(self, non_blocking=False):
        self.error = None
        self.waits = []
        self._tasks = deque()
        self._thread = ThreadPoolExecutor(1, "stream")

    def __enter__(self):
        _current.streams[Device().id].append(self)
        return self

    def __exit__(self, *error):
        _current.streams[Device().id].pop()

    def enqueue(self, task):
        """Have `task` called in its turn. It must hold `device_view`s, and no arrays. The null stream is never late."""
        if self is Stream.null:
            task()
        else:
            self._tasks.append(task)

    def _run_until(self, fired):
        while not fired.is_set():
            try:
                self._tasks.popleft()()
            except Exception as error:
                self.error = self.error or error

    def synchronize(self):
        event = Event()
        event.record(self)
        event.synchronize()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._stream = None

    def record(self, stream=None):
        self._stream, self._fired = stream or get_current_stream(), threading.Event()
        self._stream.enqueue(self._fired.set)

    def synchronize(self):
        if (stream := self._stream) is None or stream is Stream.null:
            return
        if not self._fired.is_set():
            stream.waits.append(threading.current_thread())
            try:
                stream._thread.submit(stream._run_until, self._fired)
            except RuntimeError:  # The interpreter is exiting.
                stream._run_until(self._fired)
            self._fired.wait()
        if stream.error is not None:  # As on a GPU, it is never cleared.
            raise CUDARuntimeError(str(stream.error))


Stream.null = Stream()
_current = _Current()


def get_current_stream():
    return _current.streams[Device().id][-1]


class Memory:
    def __init__(self, size):
        self.preview, self.buffer = np.full((2, size), RUBBISH, np.uint8)
        self.device, self._stream = Device(), get_current_stream()
        self.ptr, self.size = self.buffer.ctypes.data, size

    def __del__(self):
        self._stream.enqueue(functools.partial(self.buffer.fill, RUBBISH))


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        memory = owner.data.mem
        assert (ptr, size, device_id) == (memory.ptr, memory.size, memory.device.id)
        self.preview, self.buffer, self.device = memory.preview, memory.buffer, memory.device
        self.ptr, self.size, self._owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.offset = mem, offset

    ptr = property(lambda self: self.mem.buffer.ctypes.data + self.offset)

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.offset + offset)

    def copy_from_device_async(self, source, size, stream=None):
        here, there = slice(self.offset, self.offset + size), slice(source.offset, source.offset + size)
        self.mem.preview[here] = source.mem.preview[there]
        copy = functools.partial(np.copyto, self.mem.buffer[here], source.mem.buffer[there])
        (stream or get_current_stream()).enqueue(copy)


def _method(name):
    return lambda self, *args, **kwargs: launch(getattr(np.ndarray, name), self, *args, **kwargs)


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, shape, dtype, memptr, strides, *, base=None):
        self.shape, self.dtype, self.data, self.strides, self.base = shape, dtype, memptr, strides, base

    def _over(self, buffer):
        return np.ndarray(self.shape, self.dtype, buffer, self.data.offset, self.strides)

    preview = property(lambda self: self._over(self.data.mem.preview))
    device_view = property(lambda self: self._over(self.data.mem.buffer))
    device = property(lambda self: self.data.mem.device)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(np.transpose)
    real = property(np.real)
    imag = property(np.imag)
    __setitem__ = _method("__setitem__")

    @property
    def flags(self):
        layout = {name: getattr(self.preview.flags, name) for name in ("c_contiguous", "f_contiguous", "fnc", "forc")}
        return types.SimpleNamespace(**layout, owndata=self.base is None)

    def view(self, dtype=None, type=None):
        if type is not None:
            raise ValueError("The type must be a subclass of cupy.ndarray.")
        if dtype is np.ndarray:
            raise SystemError("CuPy takes this class for the dtype object, and reading the view crashes.")
        return launch(np.ndarray.view, self, self.dtype if dtype is None else dtype)

    def ravel(self, order="C"):
        return self.reshape(-1) if order == "C" and self.size else launch(np.ravel, self, order)

    def get(self, order="C"):
        get_current_stream().synchronize()
        return self.device_view.copy(order)

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self.preview)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if any(isinstance(arg, np.ndarray) for arg in args):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        return launch(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function.__module__ not in _MODULES:
            return NotImplemented
        if function is np.ravel:
            return ndarray.ravel(*args, **kwargs)
        result = launch(function, *args, **kwargs)
        if function is np.lib.stride_tricks.sliding_window_view:
            result.base = None  # CuPy makes it from a pointer.
        return result

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)  # The ellipsis keeps a single entry a view.
        return launch(np.ndarray.__getitem__, self, key if any(part is ... for part in key) else (*key, ...))


for _name in "all any astype copy fill flatten max mean min reshape squeeze sum swapaxes transpose".split():
    setattr(ndarray, _name, _method(_name))


def _allocate(like, order="K"):
    like = np.empty_like(like, order=order)
    return ndarray(like.shape, like.dtype, MemoryPointer(Memory(like.nbytes), 0), like.strides)


def _view_among(arrays, result):
    for array in arrays:
        memory = array.data.mem
        if result.size and np.may_share_memory(result, memory.preview):
            pointer = MemoryPointer(memory, result.ctypes.data - byte_bounds(memory.preview)[0])
            base = array if array.base is None else array.base
            return ndarray(result.shape, result.dtype, pointer, result.strides, base=base)
    return None


def _is_same(a, b):
    return (a.ctypes.data, a.shape, a.strides) == (b.ctypes.data, b.shape, b.strides)


def _raced(function, args, kwargs):
    """The array that a call leaves undefined, because it writes memory that it also reads."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    if name == "__call__" and owner.signature is None:
        return None
    target, sources = (args[0], args[1:]) if name in _WRITES else (kwargs.get("out"), args)
    target = target[0] if type(target) is tuple else target
    if name == "__setitem__" and np.may_share_memory(part := target[args[1]], target):
        if isinstance(args[2], np.ndarray) and _is_same(part, args[2]):
            return None
        target = part
    arrays = [each for each in optree.tree_leaves(sources) if isinstance(each, np.ndarray)]
    return target if target is not None and any(np.shares_memory(target, each) for each in arrays) else None


def _unchecked(function, args, kwargs, linalg):
    """Make the call. For data that NumPy refuses and CuPy does not, the result is that of other data."""
    name = function.__name__
    if getattr(function, "__self__", None) is np.power and np.result_type(args[0], args[-1]).kind == "i":
        args = (*args[:-1], args[-1] * (args[-1] > 0))
    elif name in ("percentile", "quantile") and not args[0].size:
        args = (np.ones(np.maximum(args[0].shape, 1)), *args[1:])
    elif name in ("nanargmin", "nanargmax"):
        args = (np.where(np.isnan(args[0]).all(kwargs.get("axis"), keepdims=True), 0, args[0]), *args[1:])
    try:
        return function(*args, **kwargs)
    except np.linalg.LinAlgError:
        if linalg == "raise" and np.isfinite(args[0]).all():
            raise
        return function(np.zeros_like(args[0]) + np.eye(*args[0].shape[-2:]), *args[1:], **kwargs)


def launch(function, *args, **kwargs):
    """Make a NumPy call on the current stream, and return its results before they are computed."""
    leaves, structure = optree.tree_flatten((args, kwargs))
    arrays = [leaf for leaf in leaves if isinstance(leaf, ndarray)]
    previews = [leaf.preview if isinstance(leaf, ndarray) else leaf for leaf in leaves]
    views = [leaf.device_view if isinstance(leaf, ndarray) else leaf for leaf in leaves]
    linalg = _current.linalg
    order = "K" if function.__name__ in _KEEP_ORDER or "order" in kwargs else "C"

    def call(operands):
        args, kwargs = structure.unflatten(operands)
        raced = _raced(function, args, kwargs)
        with np.errstate(all="ignore"):
            result = _unchecked(function, args, kwargs, linalg)
        if raced is not None:
            raced[...] = RUBBISH
        return optree.tree_flatten(result)

    results, outline = call(previews)
    targets, reads = {}, {array.device.id for array in arrays}
    for position, result in enumerate(results):
        if not isinstance(result, np.ndarray | np.generic):
            continue
        given = [leaf for leaf, preview in zip(leaves, previews) if preview is result and isinstance(leaf, ndarray)]
        if (array := given[0] if given else _view_among(arrays, np.asarray(result))) is None:
            if reads - {Device().id}:
                raise ValueError(f"The arrays are on the devices {reads}, and the current one is {Device().id}.")
            array = _allocate(result, order)
            array.preview[...], targets[position] = result, array.device_view
        results[position] = array

    def compute():
        computed, _ = call(views)
        for position, target in targets.items():
            target[...] = computed[position]

    get_current_stream().enqueue(compute)
    return outline.unflatten(results)


def empty(shape, dtype=float, order="C"):
    return _allocate(np.empty(shape, dtype, order))


def asarray(array, dtype=None, order=None, *, blocking=False):
    if isinstance(array, ndarray):
        return array.astype(dtype or array.dtype, order or "K", copy=False)
    result = launch(np.array(array, dtype).copy, order or ("F" if np.isfortran(np.asarray(array)) else "C"))
    if blocking:
        get_current_stream().synchronize()
    return result


def may_share_memory(a, b):
    return np.may_share_memory(a.preview, b.preview)


@contextlib.contextmanager
def errstate(*, linalg):
    """That of ``cupyx``."""
    before, _current.linalg = _current.linalg, linalg
    try:
        yield
    finally:
        _current.linalg = before


def __getattr__(name):
    """Any other function is NumPy's."""
    if name.startswith("_") or not callable(function := getattr(np, name, None)):
        raise AttributeError(f"The stand-in for CuPy has no {name}.")
    return function if isinstance(function, np.ufunc | type) else functools.partial(launch, function)


cuda = types.SimpleNamespace(
    Device=Device,
    Event=Event,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    get_current_stream=get_current_stream,
    is_available=lambda: True,
    runtime=types.SimpleNamespace(getDeviceCount=lambda: GPUS, CUDARuntimeError=CUDARuntimeError),
)


@contextlib.contextmanager
def installed():
    """A context in which ``import cupy`` and ``import cupyx`` give this module."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("cupy", "cupyx"):
            patch.setitem(sys.modules, name, sys.modules[__name__])
        yield sys.modules[__name__]

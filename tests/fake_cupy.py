"""A stand-in for the parts of CuPy that the CUDA back end uses, whose calls really are asynchronous.

Each allocation has two buffers. A call runs at once on the *preview*, which only gives its shapes and errors, and
later, on its stream's thread, on the *device* buffer, which is what every read sees. A stream starts its work as
late as it may, when something waits for it, so a missing wait always reads rubbish. As in CuPy's pool, freed memory
is overwritten in the order of the stream that allocated it, whoever else is still reading it.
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
from numpy.lib.array_utils import byte_bounds
from numpy.lib.mixins import NDArrayOperatorsMixin

GPUS = 2
RUBBISH = 0x5A


class CUDARuntimeError(RuntimeError):
    pass


class _Current(threading.local):
    def __init__(self):
        self.devices = [0]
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

    def __del__(self):
        self._stream.enqueue(functools.partial(self.buffer.fill, RUBBISH))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.offset = mem, offset

    ptr = property(lambda self: self.mem.buffer.ctypes.data + self.offset)

    def copy_from_device_async(self, source, size, stream=None):
        here, there = slice(self.offset, self.offset + size), slice(source.offset, source.offset + size)
        self.mem.preview[here] = source.mem.preview[there]
        copy = functools.partial(np.copyto, self.mem.buffer[here], source.mem.buffer[there])
        (stream or get_current_stream()).enqueue(copy)


def _method(name):
    return lambda self, *args, **kwargs: launch(getattr(np.ndarray, name), self, *args, **kwargs)


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, data, like, base=None):
        self.data, self.base = data, base
        self.shape, self.dtype, self.strides = like.shape, like.dtype, like.strides

    def _over(self, buffer):
        return np.ndarray(self.shape, self.dtype, buffer, self.data.offset, self.strides)

    preview = property(lambda self: self._over(self.data.mem.preview))
    device_view = property(lambda self: self._over(self.data.mem.buffer))
    device = property(lambda self: self.data.mem.device)
    flags = property(lambda self: self.preview.flags)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(np.transpose)
    real = property(np.real)
    imag = property(np.imag)
    __setitem__ = _method("__setitem__")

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
        return launch(function, *args, **kwargs)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)  # The ellipsis keeps a single entry a view.
        return launch(np.ndarray.__getitem__, self, key if any(part is ... for part in key) else (*key, ...))


for _name in "all any astype copy fill flatten max mean min ravel reshape squeeze sum swapaxes transpose view".split():
    setattr(ndarray, _name, _method(_name))


def _allocate(like):
    like = np.empty_like(like)
    return ndarray(MemoryPointer(Memory(like.nbytes), 0), like)


def _view_among(arrays, result):
    for array in arrays:
        memory = array.data.mem
        if result.size and np.may_share_memory(result, memory.preview):
            pointer = MemoryPointer(memory, result.ctypes.data - byte_bounds(memory.preview)[0])
            return ndarray(pointer, result, array if array.base is None else array.base)
    return None


def launch(function, *args, **kwargs):
    """Make a NumPy call on the current stream, and return its results before they are computed."""
    leaves, structure = optree.tree_flatten((args, kwargs))
    arrays = [leaf for leaf in leaves if isinstance(leaf, ndarray)]
    previews = [leaf.preview if isinstance(leaf, ndarray) else leaf for leaf in leaves]
    views = [leaf.device_view if isinstance(leaf, ndarray) else leaf for leaf in leaves]

    def call(operands):
        args, kwargs = structure.unflatten(operands)
        with np.errstate(all="ignore"):
            return optree.tree_flatten(function(*args, **kwargs))

    results, outline = call(previews)
    targets, reads = {}, {array.device.id for array in arrays}
    for position, result in enumerate(results):
        if not isinstance(result, np.ndarray | np.generic):
            continue
        given = [leaf for leaf, preview in zip(leaves, previews) if preview is result and isinstance(leaf, ndarray)]
        if (array := given[0] if given else _view_among(arrays, np.asarray(result))) is None:
            if reads - {Device().id}:
                raise ValueError(f"The arrays are on the devices {reads}, and the current one is {Device().id}.")
            array = _allocate(result)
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
    result = launch(np.array(array, dtype, order=order).copy, "K")
    if blocking:
        get_current_stream().synchronize()
    return result


def __getattr__(name):
    """Any other function is NumPy's."""
    if name.startswith("_") or not callable(function := getattr(np, name, None)):
        raise AttributeError(f"The stand-in for CuPy has no {name}.")
    return function if isinstance(function, np.ufunc | type) else functools.partial(launch, function)


cuda = types.SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    get_current_stream=get_current_stream,
    is_available=lambda: True,
    runtime=types.SimpleNamespace(getDeviceCount=lambda: GPUS, CUDARuntimeError=CUDARuntimeError),
)


@contextlib.contextmanager
def installed():
    """A context in which ``import cupy`` gives this module."""
    before = sys.modules.get("cupy")
    sys.modules["cupy"] = sys.modules[__name__]
    try:
        yield sys.modules[__name__]
    finally:
        del sys.modules["cupy"]
        if before is not None:
            sys.modules["cupy"] = before

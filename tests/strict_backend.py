"""A plug-in whose arrays, like a GPU's, do not convert to NumPy's or mix with those of another device."""

import contextlib
import threading

import numpy as np
import optree
from numpy.lib.mixins import NDArrayOperatorsMixin

from parallel_device.extend import Device


class StrictArray(NDArrayOperatorsMixin):
    def __init__(self, data, owner):
        self._data = np.asarray(data)
        self._owner = owner

    shape = property(lambda self: self._data.shape)
    strides = property(lambda self: self._data.strides)
    dtype = property(lambda self: self._data.dtype)

    def __array__(self, *args, **kwargs):
        raise TypeError(f"An array on {self._owner.name} was implicitly converted to NumPy's.")

    def __bool__(self):
        return bool(self._data)

    def _call(self, function, *args, **kwargs):
        def unwrap(leaf):
            if isinstance(leaf, StrictArray) and leaf._owner is self._owner:
                return leaf._data
            if isinstance(leaf, StrictArray | np.ndarray):
                raise TypeError(f"An array on {self._owner.name} met one from somewhere else.")
            return leaf

        def wrap(leaf):
            return StrictArray(leaf, self._owner) if isinstance(leaf, np.ndarray | np.generic) else leaf

        args, kwargs = optree.tree_map(unwrap, (args, kwargs))
        return optree.tree_map(wrap, function(*args, **kwargs))

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return self._call(getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return self._call(function, *args, **kwargs)

    def __getitem__(self, key):
        # The ellipsis keeps a single entry a view, as it is on a GPU.
        key = key if isinstance(key, tuple) else (key,)
        return self._call(np.ndarray.__getitem__, self, key if any(part is ... for part in key) else (*key, ...))

    def __setitem__(self, key, value):
        self._call(np.ndarray.__setitem__, self, key, value)

    def copy(self, *args, **kwargs):
        return self._call(np.ndarray.copy, self, *args, **kwargs)

    def astype(self, *args, **kwargs):
        return self._call(np.ndarray.astype, self, *args, **kwargs)


class StrictDevice(Device):
    def __init__(self, number):
        self.name = f"strict:{number}"
        self.thread = None

    @contextlib.contextmanager
    def activate(self):
        self.thread = threading.current_thread()
        yield
        self.thread = None

    def to_device(self, array):
        assert threading.current_thread() is self.thread
        assert isinstance(array, np.ndarray | np.generic)
        return StrictArray(np.array(array), self)

    def to_host(self, array):
        assert array._owner is self
        return array._data.copy()

    def synchronize(self, arrays):
        assert threading.current_thread() is self.thread
        assert all(array._owner is self for array in arrays)

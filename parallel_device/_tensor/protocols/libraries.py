"""Handing an `Array`'s alias to the libraries that would quietly treat anything but an ndarray in another way.

They find out with `isinstance`, which asks an object for its ``__class__``. Just to say ``ndarray`` would send the
Array on to compiled code that cannot take it. So the variables of the library's running functions that hold the Array
are also given its alias, and the call goes on as if the user had passed that.
"""

import functools
import os
import sys
from types import FrameType
from typing import Any

import numpy as np

from ..._native.core import ArrayBase, hooks
from ..._runtime.imports import when_imported

_WANT_NDARRAYS = (
    *("pandas.", "scipy.", "sklearn.", "skimage.", "statsmodels.", "seaborn.", "h5py."),
    *("numpy.testing.", "numpy.lib.recfunctions", "numpy.ma."),
)


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def wants_ndarrays(frame: FrameType) -> bool:
    """Whether a frame runs one of these libraries, and its switch for the array API, if it has one, is off."""
    module = _module_of(frame)
    if module.startswith("sklearn."):
        return not sys.modules["sklearn"].get_config()["array_api_dispatch"]
    if module.startswith("scipy.") and not module.startswith("scipy.ndimage._m"):  # Those take ``output`` arrays.
        return not os.environ.get("SCIPY_ARRAY_API")
    return module.startswith(_WANT_NDARRAYS)


def hand_over(array: object, frame: FrameType | None) -> None:
    """Put an alias in place of an `Array` in the variables of a library's frame, and of its callers in libraries."""
    alias = np.asarray(array)
    while frame is not None and wants_ndarrays(frame):
        variables = frame.f_locals
        for name in [name for name, value in variables.items() if value is array]:
            variables[name] = alias
        if sys.version_info < (3, 13):
            import ctypes

            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        frame = frame.f_back


def _alias_of(thing: object) -> object:
    return np.asarray(thing) if issubclass(type(thing), ArrayBase) else thing


def _convert_items(items: Any) -> Any:
    """A list that starts with an array, with aliases for its `Array`s. Anything else stays as it is."""
    has_arrays = type(items) is list and bool(items) and issubclass(type(items[0]), ArrayBase | np.ndarray | list)
    return list(map(_alias_of, items)) if has_arrays else items


def _convert_for_pandas(lib: Any) -> None:
    """This compiled test tells a list of arrays, for a ``MultiIndex``, from a list of labels."""
    own = lib.is_all_arraylike
    lib.is_all_arraylike = lambda items: own(_convert_items(items))


def _convert_for_arrow(pyarrow: Any) -> None:
    """``pyarrow.array`` is compiled, and passes none of its options on to ``__arrow_array__``."""
    own = pyarrow.array

    @functools.wraps(own)
    def array(obj: Any, *args: object, **kwargs: object) -> object:
        options = {name: _alias_of(value) for name, value in kwargs.items()}
        return own(_convert_items(_alias_of(obj)), *map(_alias_of, args), **options)

    array.__module__ = "pyarrow"  # So that it pickles.
    pyarrow.array = array


hooks.packages_that_want_ndarrays = _WANT_NDARRAYS
when_imported("pandas._libs.lib", _convert_for_pandas)
when_imported("pyarrow", _convert_for_arrow)

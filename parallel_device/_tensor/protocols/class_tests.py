"""The ``isinstance(x, numpy.ndarray)`` tests in other libraries that an `Array` must pass.

`isinstance` asks an object for its ``__class__``. To say ``ndarray`` everywhere would send Arrays to compiled code that
cannot take them, so it is said only where the other answer gives a wrong result or a needless error.
"""

from types import FrameType
from typing import Any

import numpy as np

from ..._runtime.imports import when_imported

_TESTS = {
    "pandas": {
        *("is_bool_indexer", "is_array_like_deprecate_non_pandas"),  # The first would take a mask for positions.
        *("get_grouper", "_convert_grouper", "Grouping.__init__", "DataFrame.set_index"),
        *("_ensure_arraylike", "factorize"),
    },
    "h5py": {"select", "PointSelection.from_mask"},
}
"""The functions that make such a test, and then treat an `Array` as they would an ndarray."""


def passes_for_ndarray(array: object, frame: FrameType) -> bool:
    """Whether an `Array` should claim to be an ndarray to the code that `frame` is running."""
    module = frame.f_globals.get("__name__") or ""
    if frame.f_code.co_qualname in _TESTS.get(module.partition(".")[0], ()):
        return True
    # SciPy would take it for a dtype, or ignore it.
    return module.startswith("scipy.ndimage.") and frame.f_locals.get("output") is array


def _convert_output_of_label(compiled: Any) -> None:
    """``ndimage.label`` alone hands its ``output`` to compiled code as it is."""
    label = compiled._label
    compiled._label = lambda image, structure, output: label(image, structure, np.asarray(output))


when_imported("scipy.ndimage._ni_label", _convert_output_of_label)

"""NumPy, on every core: ``import parallel_device.numpy as np``.

Functions that make or read arrays give replicated tensors on `parallel_device.default_device`.
"""

from .._numpy.modules import mirror as _mirror

_mirror(__name__)

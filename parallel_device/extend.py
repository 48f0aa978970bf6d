"""Adding a back end: subclass `Device`, and give its instances to ParallelDevice or register a name for them."""

from ._backends.registry import register_backend
from ._runtime.device import Device

__all__ = ["Device", "register_backend"]

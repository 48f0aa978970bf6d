"""Devices on a Dask cluster. Needs the extra ``dask``."""

from typing import TYPE_CHECKING

from ._status import import_extra

if TYPE_CHECKING:
    from distributed import Client

    from ._runtime.device import Device

__all__ = ["devices"]


def devices(client: "Client") -> "list[Device]":
    """One device per worker of the client's cluster, for ``ParallelDevice(devices(client))``."""
    import_extra("distributed", "dask")
    from ._backends.dask_device import devices_of

    return devices_of(client)

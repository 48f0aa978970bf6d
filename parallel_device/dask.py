"""Devices on a Dask cluster, and its arrays. Needs the extra ``dask``."""

from ._backends.registry import devices
from ._sharding.dask_arrays import to_dask

__all__ = ["devices", "to_dask"]

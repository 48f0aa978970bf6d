"""Devices on a Dask cluster. Needs the extra ``dask``."""

from ._backends.registry import devices

__all__ = ["devices"]

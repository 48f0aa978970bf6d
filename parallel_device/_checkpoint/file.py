"""The checkpoint file: named arrays and a description of their tree, in safetensors, with checksums."""

import contextlib
import io
import json
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from .._program.types import Array, DType, Shape
from .._status import CheckpointError, import_extra

FORMAT = "parallel_device"
VERSION = 1
LARGEST_HEADER = 100_000_000
"""In bytes. The safetensors library reads no more."""

PathLike = str | os.PathLike[str]
JsonObject = dict[str, Any]
"""Its values come from a file, so they may be anything."""

_STORED_AS_IS = {
    **{"|b1": "BOOL", "|i1": "I8", "|u1": "U8", "<i2": "I16", "<u2": "U16", "<i4": "I32", "<u4": "U32"},
    **{"<i8": "I64", "<u8": "U64", "<f2": "F16", "<f4": "F32", "<f8": "F64", "<c8": "C64"},
}
_MOST_AXES = 64
_DTYPE = re.compile(r"[<>|]([biufcSU][0-9]{1,9}|[mM]8(\[[0-9]{0,9}[a-zA-Z]{1,2}\])?)")


def _storage(dtype: DType) -> tuple[DType, Shape]:
    """The dtype that safetensors is given for `dtype`, and the axis that this adds."""
    little = dtype.newbyteorder("<")
    if little.str in _STORED_AS_IS:
        return little, ()
    return (np.dtype("<f8"), (2,)) if little.str == "<c16" else (np.dtype(np.uint8), (dtype.itemsize,))


def _precision(dtype: DType) -> int | None:
    """Long doubles of one size differ between processors."""
    return int(np.finfo(dtype).nmant) if dtype.char in "gG" else None


def _checksum(data: bytes | Array) -> str:
    return f"{zlib.crc32(data if isinstance(data, bytes) else data.data):08x}"


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def write_file(path: PathLike, arrays: dict[str, Array], tree: object) -> None:
    stored, entries = {}, {}
    for name, array in arrays.items():
        if not _DTYPE.fullmatch(array.dtype.str):
            raise TypeError(f"A checkpoint cannot hold {name!r}, of dtype {array.dtype}. Save its fields separately.")
        dtype, extra = _storage(array.dtype)
        # safetensors would silently save the wrong values for an array with gaps.
        dense = np.asarray(array, array.dtype.newbyteorder("<"), "C")
        stored[name] = _bytes_of(dense).view(dtype).reshape(array.shape + extra)
        entries[name] = {"dtype": array.dtype.str, "shape": array.shape, "crc32": _checksum(_bytes_of(dense))}
        if (precision := _precision(array.dtype)) is not None:
            entries[name]["precision"] = precision
    manifest = json.dumps({"tree": tree, "entries": entries}, separators=(",", ":"))
    metadata = {"format": FORMAT, "version": str(VERSION), "manifest": manifest, "crc32": _checksum(manifest.encode())}
    if len(json.dumps(metadata)) + sum(len(json.dumps(name)) + 100 for name in arrays) > LARGEST_HEADER:
        raise ValueError(
            f"A checkpoint's header can be at most {LARGEST_HEADER} bytes, and this tree needs more. "
            "Put long lists of numbers in arrays, or split the tree over several files."
        )
    _replace(os.fspath(path), import_extra("safetensors.numpy", "io").save(stored, metadata))


def _local(path: str) -> str | None:
    """The file on this machine that `path` names, or `None` if it is a URL of somewhere else."""
    path = re.sub("^(file|local)://", "", path)
    return None if "://" in path else os.path.expanduser(path)


def _replace(path: str, data: bytes) -> None:
    """Put `data` at `path`, so that a reader finds the old file or the new one, whatever happens meanwhile."""
    if (local := _local(path)) is None:
        filesystem, location = import_extra("fsspec", "io").url_to_fs(path, skip_instance_cache=True)
        with filesystem.transaction, filesystem.open(location, "wb") as file:
            file.write(data)
        return
    path = os.path.realpath(local)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # A private checkpoint stays private.
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise


def open_file(path: str) -> io.BufferedIOBase:
    if (local := _local(path)) is None:
        filesystem, location = import_extra("fsspec", "io").url_to_fs(path)
        return cast(io.BufferedIOBase, filesystem.open(location, "rb", cache_type="none"))
    return open(local, "rb")


@contextlib.contextmanager
def damage_in(path: str) -> Iterator[None]:
    """Whatever goes wrong in making sense of a file's contents is the file's fault."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is damaged, or was not written by parallel_device.save(): {type(error).__name__}: {error}"
        ) from error


class StoredArray(NamedTuple):
    dtype: DType
    shape: Shape
    start: int
    size: int
    checksum: str
    precision: int | None


def read_header(file: io.BufferedIOBase, path: str) -> tuple[dict[str, StoredArray], JsonObject]:
    """The entries and the description of the tree, checked against each other and the file's length."""
    length = file.seek(0, os.SEEK_END)
    file.seek(0)
    size = int.from_bytes(file.read(8), "little")
    with damage_in(path):
        if not 0 < size <= min(length - 8, LARGEST_HEADER):
            raise ValueError(f"a header of {size} bytes in a file of {length}; the limit is {LARGEST_HEADER}")
        header = json.loads(file.read(size).decode())
        metadata = header.pop("__metadata__")
        if metadata["format"] != FORMAT:
            raise ValueError(f"its format is {metadata['format']!r}")
        if (version := int(metadata["version"])) > VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade parallel-device."
            )
        if metadata["version"] != str(VERSION) or _checksum(metadata["manifest"].encode()) != metadata["crc32"]:
            raise ValueError("the checksum of its manifest does not match")
        manifest = json.loads(metadata["manifest"])
        entries = {name: _stored_array(each, header.pop(name), 8 + size) for name, each in manifest["entries"].items()}
        end = 8 + size
        for start, extent in sorted((entry.start, entry.size) for entry in entries.values()):
            end = end + extent if start == end else -1
        if header or end != length:
            raise ValueError("its arrays do not add up to its length")
        return entries, manifest["tree"]


def _stored_array(described: JsonObject, stored: JsonObject, origin: int) -> StoredArray:
    shape = tuple(described["shape"])
    if len(shape) > _MOST_AXES:
        raise ValueError(f"an array has {len(shape)} axes; the limit is {_MOST_AXES}")
    if not _DTYPE.fullmatch(described["dtype"]) or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"an array has dtype {described['dtype']!r} and shape {shape}")
    dtype = np.dtype(described["dtype"])
    (storage, extra), size, start = _storage(dtype), math.prod(shape) * dtype.itemsize, stored["data_offsets"][0]
    expected = {"dtype": _STORED_AS_IS[storage.str], "shape": [*shape, *extra], "data_offsets": [start, start + size]}
    if stored != expected or type(start) is not int:
        raise ValueError(f"an array is stored as {stored}, not as {expected}")
    return StoredArray(dtype, shape, origin + start, size, described["crc32"], described.get("precision"))


def read_array(file: io.BufferedIOBase, path: str, name: str, entry: StoredArray) -> Array:
    if entry.precision != _precision(entry.dtype):
        raise CheckpointError(f"{name!r} in {path} is a long double of another kind of processor.")
    file.seek(entry.start)
    data = np.empty(entry.size, np.uint8)
    if file.readinto(data.data) != entry.size or _checksum(data) != entry.checksum:
        raise CheckpointError(f"{path} is damaged: the checksum of {name!r} does not match. Use an earlier checkpoint.")
    with damage_in(path):
        return data.view(entry.dtype.newbyteorder("<")).reshape(entry.shape).astype(entry.dtype, copy=False)

"""The checkpoint file: named arrays and a description of their tree, in safetensors, with checksums."""

import contextlib
import functools
import io
import itertools
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._ir.types import Array, DType, Shape
from .._runtime.buffer_pool import retrying_pure
from .._status import CheckpointError
from . import dtypes
from .places import replace

FORMAT = "parallel_device"
VERSION = 2
LARGEST_HEADER = 100_000_000
"""In bytes. The safetensors library reads no more."""

PathLike = str | os.PathLike[str]
JsonObject = dict[str, Any]
"""A parsed JSON object. Its values come from a file, so they may be anything."""

_MOST_AXES = 64
_PIECE_BYTES = 2**22


def _checksum(pieces: Iterable[bytes | memoryview]) -> str:
    return f"{functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0):08x}"


def _pieces(array: Array) -> Iterator[memoryview]:
    """Yield an array's bytes, little-endian and in C order. Only one piece at a time is copied."""
    if array.nbytes > _PIECE_BYTES and array.size > 1:
        rows = max(len(array) * _PIECE_BYTES // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows] if rows > 1 else array[start, ...])
    else:
        little = array.dtype.newbyteorder("<") if array.dtype.str[0] == ">" else array.dtype
        yield np.asarray(array, little, "C").reshape(-1).view(np.uint8).data


def _verified_pieces(name: str, array: Array, checksum: str) -> Iterator[bytes]:
    """Yield `_pieces`, and raise if the array no longer has `checksum`: a bad file must not replace a good one."""
    so_far = 0
    for piece in map(bytes, _pieces(array)):
        so_far = zlib.crc32(piece, so_far)
        yield piece
    if f"{so_far:08x}" != checksum:
        raise RuntimeError(f"The host array {name!r} changed while it was being saved. Save a copy of it.")


def write_file(path: PathLike, arrays: dict[str, Array], tree: object) -> None:
    """Write a checkpoint atomically, piece by piece. The safetensors library would build it all in memory."""
    header: JsonObject = {}
    entries: dict[str, JsonObject] = {name: {} for name in arrays}
    widest_first, end = sorted(arrays, key=lambda name: -arrays[name].dtype.alignment), 0
    for name in widest_first:
        array = arrays[name]
        if (dtype := dtypes.name_of(array.dtype)) is None:
            raise TypeError(
                f"A checkpoint cannot hold {name!r}, of dtype {array.dtype}. Convert it, or save its fields separately."
            )
        header[name] = _as_stored(dtype, array.shape, end)
        entries[name] = {"dtype": dtype, "shape": array.shape, "crc32": _checksum(_pieces(array))}
        if (precision := dtypes.precision(array.dtype)) is not None:
            entries[name]["precision"] = precision
        end += array.nbytes
    manifest = json.dumps({"tree": tree, "entries": entries}, separators=(",", ":"))
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "manifest": manifest,
        "crc32": _checksum([manifest.encode()]),
    }
    text = json.dumps({"__metadata__": metadata} | header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise ValueError(
            f"A checkpoint's header can be at most {LARGEST_HEADER} bytes, and this tree needs more. "
            "Put long lists of numbers in arrays, or split the tree over several files."
        )
    body = itertools.chain.from_iterable(
        _verified_pieces(name, arrays[name], entries[name]["crc32"]) for name in widest_first
    )
    replace(os.fspath(path), itertools.chain([len(text).to_bytes(8, "little"), text], body))


def _as_stored(dtype: str, shape: Shape, start: int) -> JsonObject:
    """An array's entry in the safetensors header."""
    (code, extra), size = dtypes.storage(dtype), math.prod(shape) * dtypes.dtype_named(dtype).itemsize
    return {"dtype": code, "shape": [*shape, *extra], "data_offsets": [start, start + size]}


@contextlib.contextmanager
def damage_in(path: str) -> Iterator[None]:
    """Turn any error from parsing the contents of `path` into a `CheckpointError`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is damaged, or is no safetensors file: {type(error).__name__}: {error}"
        ) from error


class StoredArray(NamedTuple):
    """The metadata of one array in a file, and where its bytes lie."""

    dtype: DType
    shape: Shape
    start: int
    size: int
    checksum: str | None
    """Other programs' files have none."""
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
        metadata = header.pop("__metadata__", None) or {}
        # Either marker is enough, so that one damaged byte cannot switch the checksums off.
        is_ours = metadata.get("format") == FORMAT or _is_manifest(metadata.get("manifest", ""))
        manifest = _own_manifest(metadata, path) if is_ours else _foreign_manifest(header, path)
        entries = {name: _stored_array(each, header.pop(name), 8 + size) for name, each in manifest["entries"].items()}
        if is_ours and not all(isinstance(entry.checksum, str) for entry in entries.values()):
            raise ValueError("an array has no checksum")
        end = 8 + size
        for start, extent in sorted((entry.start, entry.size) for entry in entries.values()):
            end = end + extent if start == end else -1
        if header or end != length:
            raise ValueError("its arrays do not add up to its length")
        return entries, manifest["tree"]


def _is_manifest(text: str) -> bool:
    """Whether `text` is a manifest as `write_file` makes it. Other programs use the same metadata key."""
    try:
        found = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return False
    return isinstance(found, dict) and found.keys() == {"tree", "entries"}


def _own_manifest(metadata: JsonObject, path: str) -> JsonObject:
    if metadata["format"] != FORMAT:
        raise ValueError(f"its format is {metadata['format']!r}")
    if (version := int(metadata["version"])) > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade parallel-device."
        )
    if version < 1 or metadata["version"] != str(version):
        raise ValueError(f"its version is {metadata['version']!r}")
    if _checksum([metadata["manifest"].encode()]) != metadata["crc32"]:
        raise ValueError("the checksum of its manifest does not match")
    manifest: JsonObject = json.loads(metadata["manifest"])
    return manifest


def _foreign_manifest(header: JsonObject, path: str) -> JsonObject:
    """A manifest for another program's safetensors file: a flat dict of replicated tensors."""
    entries = {}
    for name, stored in header.items():
        if (dtype := dtypes.name_for_code(stored["dtype"])) is None:
            raise CheckpointError(f"{name!r} in {path} has dtype {stored['dtype']}, which NumPy has no arrays of.")
        entries[name] = {"dtype": dtype, "shape": stored["shape"]}
    tree = [[name, {"tensor": [name], "replicated": True, "variable": False}] for name in entries]
    return {"entries": entries, "tree": {"dict": tree}}


def _stored_array(described: JsonObject, stored: JsonObject, origin: int) -> StoredArray:
    shape, start = tuple(described["shape"]), stored["data_offsets"][0]
    if len(shape) > _MOST_AXES:
        raise ValueError(f"an array has {len(shape)} axes; the limit is {_MOST_AXES}")
    if not all(type(number) is int and number >= 0 for number in (*shape, start)):
        raise ValueError(f"an array has shape {shape}, and starts at {start}")
    expected, dtype = _as_stored(described["dtype"], shape, start), dtypes.dtype_named(described["dtype"])
    if any(stored[key] != each for key, each in expected.items()):
        raise ValueError(f"an array is stored as {stored}, not as {expected}")
    size = math.prod(shape) * dtype.itemsize
    return StoredArray(dtype, shape, origin + start, size, described.get("crc32"), described.get("precision"))


class ArrayReader:
    """Reads one array of an open file, whole or in consecutive blocks. Reading its end verifies its checksum."""

    def __init__(self, file: io.BufferedIOBase, path: str, name: str, entry: StoredArray) -> None:
        if entry.precision != dtypes.precision(entry.dtype):
            raise CheckpointError(f"{name!r} in {path} is a long double of another kind of processor.")
        self._file, self._path, self._name, self.entry = file, path, name, entry
        self._done = self._checksum = 0

    def read(self, shape: Shape) -> Array:
        """The next entries."""
        entry = self.entry
        self._file.seek(entry.start + self._done)
        data = retrying_pure(np.empty, math.prod(shape) * entry.dtype.itemsize, np.uint8)
        is_whole = self._file.readinto(data.data) == data.size
        self._done += data.size
        if entry.checksum is not None:
            self._checksum = zlib.crc32(data.data, self._checksum)
        if not is_whole or (self._done == entry.size and entry.checksum not in (None, f"{self._checksum:08x}")):
            raise CheckpointError(
                f"{self._path} is damaged: the checksum of {self._name!r} does not match. Use an earlier checkpoint."
            )
        with damage_in(self._path):
            array = data.view(entry.dtype).reshape(shape)
            return array.byteswap(inplace=True) if entry.dtype.str[0] == ">" else array

    def read_all(self) -> Array:
        return self.read(self.entry.shape)

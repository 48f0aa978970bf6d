"""``np.load`` and ``np.save`` of ``.npy`` files. Each device reads or writes its own part, if it can see the file."""

import io
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._api.functions import device_index, running_slot
from .._dispatch import trace_hook
from .._ir.types import Array, DType, Function, Shape
from .._runtime.fallback import require
from . import moves
from .array import is_split, joined, parts_of
from .propagation import splits
from .spans import Split, blocks, even_split, is_large, shape_of


class _NpyFile:
    """Where a C-ordered array lies in a file. A device that sees another file at the same path tells by its stamp."""

    def __init__(self, path: Any, offset: int, shape: Shape, dtype: DType, count: int) -> None:
        self.path, self.offset, self.shape, self.dtype = os.path.abspath(path), offset, shape, dtype
        self.split: Split = even_split(shape, count)
        self._stamp = self._present_stamp()

    def _present_stamp(self) -> tuple[int, int]:
        found = os.stat(self.path)
        return found.st_size, found.st_mtime_ns

    def is_visible(self) -> bool:
        return os.path.isfile(self.path) and self._present_stamp() == self._stamp

    def is_shared_by(self, device: Any) -> bool:
        return bool(device.gather(device.run(self.is_visible)).all())

    def _runs(self, file: io.BufferedIOBase, part: Array) -> Iterator[Array]:
        """The contiguous runs of this device's part, as bytes. The file is at the place of each as it is given."""
        axis, start = self.split.axis, self.split.spans[device_index()][0]
        row = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
        for number, run in enumerate(part.reshape(math.prod(self.shape[:axis]), math.prod(part.shape[axis:]))):
            file.seek(self.offset + (number * self.shape[axis] + start) * row)
            yield run.view(np.uint8)

    def read_part(self) -> Array:
        part = np.empty(self.split.shapes(self.shape)[device_index()], self.dtype)
        with open(self.path, "rb") as file:
            for run in self._runs(file, part):
                if file.readinto(run.data) != run.size:
                    raise ValueError(
                        f"{self.path} is shorter than its header says. Was it cut off while being written?"
                    )
        return part

    def write_part(self, part: Any) -> None:
        with open(self.path, "r+b") as file:
            for run in self._runs(file, np.ascontiguousarray(running_slot("np.save").to_host(part), self.dtype)):
                file.write(run.data)


def load(device: Any, file: Any, mmap_mode: Any = None, allow_pickle: bool = False) -> Any:
    """A large array from a path. With ``mmap_mode="r"`` it is read at once too, and is read-only."""
    require(isinstance(file, str | os.PathLike) and mmap_mode in (None, "r") and trace_hook.current() is None)
    with open(file, "rb") as opened:
        require(opened.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX)
    try:
        mapped = np.load(file, "r")  # This reads only the header.
    except ValueError:  # It holds objects, or is damaged, and NumPy's own call will say so.
        return None
    require(is_large(mapped.shape, mapped.itemsize))
    shape = mapped.shape[::-1] if mapped.flags.fnc else mapped.shape
    stored = _NpyFile(file, mapped.offset, shape, mapped.dtype, len(device))
    if stored.is_shared_by(device):
        parts = device.run(stored.read_part)
    else:
        with open(file, "rb") as opened:
            opened.seek(mapped.offset)

            def next_block(key: Any) -> Array:
                return np.fromfile(opened, mapped.dtype, math.prod(shape_of(key))).reshape(shape_of(key))

            parts = moves.scatter_blocks(device, shape, stored.split, next_block, mapped.itemsize)
    result = joined(parts, stored.split)
    result = result.T if mapped.flags.fnc else result
    result.setflags(write=mmap_mode is None)
    return result


def _write_header(file: Any, x: Any) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(x.dtype), "fortran_order": False, "shape": x.shape}
    np.lib.format.write_array_header_1_0(file, header)


def _write_blocks(file: Any, x: Any) -> None:
    for key in blocks(x.shape, x.itemsize):
        file.write(x[key]._constant("np.save").tobytes())


@splits(np.save)
def _save(_: Function, file: Any, arr: Any, allow_pickle: bool = True) -> None:
    require(is_split(arr) and arr.dtype.names is None)
    x = arr._frozen().wait()  # An error in computing it must leave an earlier file as it is.
    if hasattr(file, "write"):
        _write_header(file, x)
        return _write_blocks(file, x)
    path = os.fspath(file) if os.fspath(file).endswith(".npy") else os.fspath(file) + ".npy"
    with open(path, "wb") as opened:
        _write_header(opened, x)
        opened.flush()
        os.fsync(opened.fileno())
        stored = _NpyFile(path, opened.tell(), x.shape, x.dtype, len(x.device))
        if not stored.is_shared_by(x.device):
            return _write_blocks(opened, x)
    try:
        x.device.run(stored.write_part, parts_of(x, stored.split))
    except BaseException:
        os.truncate(path, stored.offset)  # A part that is missing would read as zeros.
        raise
    return None

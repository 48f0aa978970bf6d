"""Reading and atomically replacing checkpoint files, on the local disk or at fsspec URLs."""

import contextlib
import io
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from typing import Any, cast

from .._status import import_extra


def _local(path: str) -> str | None:
    """The local file that `path` names, or `None` if it is a remote URL."""
    path = re.sub("^(file|local):(//|(?=/))", "", path)
    if "://" in path:
        return None
    path = os.path.expanduser(path)
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"A checkpoint is a regular file, and {path} is a pipe, socket or device. Use another path.")
    return path


def _remote(url: str) -> Any:
    """The file system and path for `url`. It is not cached, since a cached one could remember a stale file length."""
    return import_extra("fsspec", "io").url_to_fs(url, skip_instance_cache=True)


def replace(path: str, data: Iterable[bytes | memoryview]) -> None:
    """Put `data` at `path`, so that a reader finds the old file or the new one, whatever happens meanwhile."""
    if (local := _local(path)) is None:
        filesystem, location = _remote(path)
        with filesystem.transaction, filesystem.open(location, "wb") as file:
            for piece in data:
                file.write(piece)
        return
    path = os.path.realpath(local)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # A private checkpoint stays private.
                shutil.copymode(path, temporary)
            file.writelines(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise


def open_file(path: str) -> io.BufferedIOBase:
    if (local := _local(path)) is None:
        filesystem, location = _remote(path)
        file = filesystem.open(location, "rb", cache_type="none")
        # The file system in memory gives every reader the same object, and so the same position.
        return io.BytesIO(file.getvalue()) if isinstance(file, io.BytesIO) else cast(io.BufferedIOBase, file)
    return open(local, "rb")

"""Keeps compiled kernels on disk, a file for each. Any thread of any process may use it at any time.

A file is a SHA-256 digest and then the entry. The digest also covers the file's name and the target machine, so a file
that is damaged, misplaced or made for another processor is a miss. So is whatever another user could have written.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import stat
import sys
import tempfile
from collections.abc import Hashable
from pathlib import Path

import numpy as np

VARIABLE = "PARALLEL_DEVICE_CACHE"
MOST_BYTES = 64 * 2**20
"""Beyond this, the entries that were used least recently are deleted."""

_DIGEST_BYTES = 32
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.kernel.*")
_NAMED_BY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def folder() -> Path | None:
    """Where the cache is, or `None` if it is turned off."""
    if (chosen := os.environ.get(VARIABLE)) is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    variable, usual = {"win32": ("LOCALAPPDATA", "~/AppData/Local"), "darwin": ("", "~/Library/Caches")}.get(
        sys.platform, ("XDG_CACHE_HOME", "~/.cache")
    )
    home = Path(os.environ.get(variable) or os.path.expanduser(usual))
    return home / "parallel_device" if home.is_absolute() else None


@functools.cache
def _environment() -> bytes:
    """A digest of all that machine code depends on, apart from its signature and the processor."""
    import llvmlite

    digest = hashlib.sha256(repr((llvmlite.__version__, np.__version__, sys.platform, platform.machine())).encode())
    package = Path(__file__).parents[1]
    for path in sorted([*package.glob("_compiler/**/*.py"), *package.glob("_ops/*.py")]):
        digest.update(path.read_bytes())
    return digest.digest()


def _describe(part: object) -> str:
    """A signature as text that is the same in every process. Two packages may have ufuncs of one name."""
    if isinstance(part, tuple):
        return f"{type(part).__name__}({','.join(map(_describe, part))})"
    if isinstance(part, np.ufunc):
        return f"{part.__name__} {getattr(np, part.__name__, None) is part}"
    return _NAMED_BY_ADDRESS.sub("", repr(part))


def _path_of(signature: Hashable) -> Path | None:
    if (where := folder()) is None:
        return None
    return where / f"{hashlib.sha256(_environment() + _describe(signature).encode()).hexdigest()}.kernel"


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # Its modes say nothing of other users, and the user's own folders are private.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(path: Path, target: str, entry: bytes) -> bytes:
    return hashlib.sha256(f"{path.name} {target} ".encode() + entry).digest()


def has(signature: Hashable) -> bool:
    """Whether `load` is likely to find an entry."""
    return (path := _path_of(signature)) is not None and os.path.isfile(path)


def load(signature: Hashable, target: str) -> bytes | None:
    """The entry that was stored for a signature and a target machine, if it is sound."""
    if (path := _path_of(signature)) is None or not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            if not (_is_private(path.parent.stat()) and _is_private(os.fstat(file.fileno()))):
                return None
            digest, entry = file.read(_DIGEST_BYTES), file.read(MOST_BYTES)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return entry if digest == _digest(path, target, entry) else None


def store(signature: Hashable, target: str, entry: bytes) -> None:
    """Keep an entry, if the folder can be written and is private."""
    if (path := _path_of(signature)) is None:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(path.parent.stat()):
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, delete=False) as file:
                file.write(_digest(path, target, entry) + entry)
            os.replace(file.name, path)
            _evict(path.parent)


def _evict(where: Path) -> None:
    files = [(each.stat(), each.path) for each in os.scandir(where) if _OUR_FILES.fullmatch(each.name)]
    excess = sum(status.st_size for status, _ in files) - MOST_BYTES
    for status, path in sorted(files, key=lambda file: file[0].st_mtime):
        if excess <= 0:
            break
        os.unlink(path)
        excess -= status.st_size

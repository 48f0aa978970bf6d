"""The buffer pools of this process, which any thread empties when it runs out of memory."""

import weakref
from collections.abc import Callable

_releases: set[weakref.WeakMethod[Callable[[], None]]] = set()


def register_pool(release: Callable[[], None]) -> None:
    """Have `release_pools` call this method, for as long as its object lives."""
    _releases.add(weakref.WeakMethod(release, _releases.discard))


def release_pools() -> None:
    """Empty the buffer pool of every device in this process. The caller must hold the lock of none."""
    for reference in _releases.copy():
        if (release := reference()) is not None:
            release()

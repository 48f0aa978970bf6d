"""Moves the sizes at which ops change paths, so that tiny arrays take the paths of large ones."""

import contextlib

import pytest

import parallel_device as pdev
from parallel_device._backends import local
from parallel_device._compiler import schedule
from parallel_device._compiler.launch import native
from parallel_device._compiler.passes import lower, tiled_groups, tiles
from parallel_device._dispatch.window import Window
from parallel_device._thresholds import thresholds

COUNTS = (1, 2, 3, 8)

_QUEUED = dict.fromkeys("eager eager_sharded inline_step inline_call lazy largest_lazy".split(), 0)
_PARALLEL = _QUEUED | {
    **{"parallel": 2, "parallel_bytes": 16, "parallel_vector": 64, "parallel_product_nanoseconds": 1},
    **{"block": 2, "piece_bytes": 128, "scan_block_bytes": 256, "run": 1, "run_bytes": 8},
}
_FUSED = _PARALLEL | {
    **{"kernel": 16, "group_bytes": 256, "long_search": 2**62},
    # NumPy sums up to 128 values without halving, so no tile may be shorter.
    **{"tile": 256, "native_tile": 128, "numpy_tile": 128, "tile_grain": 64},
    **{"tile_bytes": 0, "shared_seconds": 0, "asking_seconds": 0},
}
_SETTINGS = {
    "eager": {},
    "queued": _QUEUED,
    "parallel": _PARALLEL,
    "fused": _FUSED,
    "compiled": _FUSED | {"hot": 0},
    "lazy": {name: value for name, value in _FUSED.items() if name not in _QUEUED} | {"hot": 0, "lazy": 1},
}
PATHS = tuple(_SETTINGS)


def open_with_threads(count, **options):
    """A device with a pool of `count` threads, however few cores there are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "usable_cores", lambda: count)
        return pdev.ParallelDevice(count, **options)


@contextlib.contextmanager
def patient_window():
    """No pause in dispatch ends a batch, so a busy machine does not change the kernels. A wait still does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Window, "has_waited", lambda self, is_silent: False)
        yield


def _forget_plans():
    for cached in (lower.lower, schedule.lowered, tiles.shared_tiles, native.bind, tiled_groups.plan):
        cached.cache_clear()


@contextlib.contextmanager
def forced(path):
    """Within the block, tiny arrays take one of `PATHS`. Their ops must finish before it ends."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _SETTINGS[path].items():
            patch.setattr(thresholds, name, value)
        _forget_plans()
        try:
            yield
        finally:
            _forget_plans()


@contextlib.contextmanager
def calls_of(owner, name):
    """Lists the results of a function or method while the block runs, so that a test can see that its path ran."""
    function, results = getattr(owner, name), []

    def spy(*args, **kwargs):
        results.append(result := function(*args, **kwargs))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, spy)
        yield results

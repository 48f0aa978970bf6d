"""Moves the sizes at which ops change paths, so that tiny arrays take the paths of large ones."""

import contextlib
import sys

import pytest

import parallel_device as pdev
from parallel_device._backends import local, run
from parallel_device._compiler import bands, lower, native, tiles
from parallel_device._dispatch.window import Window
from parallel_device._ops.division import axes

COUNTS = (1, 2, 3, 8)

_QUEUED = {"_tensor": {"SMALL": 0, "SMALL_PARTS": 0, "TINY": 0, "SKETCHED": 0, "LARGEST": 0}}
_DIVIDED = _QUEUED | {
    "_backends.cpu": {"DIVIDED": 2},
    "_ops.division": {
        **{"BLOCK": 2, "LEAST_SIZE": 2, "LEAST_BYTES": 16, "PIECE_BYTES": 128, "_BLOCK_BYTES": 256, "_LEAST_PART": 2},
        **{"_SHORTEST_RUN": 1, "_LEAST_RUN_BYTES": 8, "_LEAST_NANOSECONDS": 1, "_LEAST_LINE": 64},
    },
}
_FUSED = _DIVIDED | {
    "_compiler": {"SMALLEST": 16, "BAND_BYTES": 256},  # A compiled sum needs that many.
    "_compiler.folds": {"_LONG_SEARCH": 2**62},
    "_compiler.blocked": {"_SHORTEST_COPY": 64},
    # NumPy sums up to 128 values without halving, so no tile may be shorter.
    "_compiler.tiles": {"TILE": 256, "_SHORTEST_NATIVE": 128, "_SHORTEST_CALL": 128, "_GRAIN": 64},
}
_SETTINGS = {
    "quick": {},
    "queued": _QUEUED,
    "divided": _DIVIDED,
    "fused": _FUSED,
    "compiled": _FUSED | {"_compiler.engine": {"HOT": 0}},
    "sketched": _FUSED | {"_compiler.engine": {"HOT": 0}, "_tensor": {"SKETCHED": 1}},
}
PATHS = tuple(_SETTINGS)


def open_team(count, **options):
    """A device with a team of `count` threads, however few cores there are."""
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
    for cached in (lower.lower, run.lowered, tiles.shared_tiles, native.bind, bands.plan):
        cached.cache_clear()


@contextlib.contextmanager
def forced(path):
    """Within the block, tiny arrays take one of `PATHS`. Their ops must finish before it ends."""
    modules = {name: module for name, module in list(sys.modules.items()) if name.startswith("parallel_device.")}
    with pytest.MonkeyPatch.context() as patch:
        for package, settings in _SETTINGS[path].items():
            for name, value in settings.items():
                prefix = f"parallel_device.{package}"
                holders = [each for key, each in modules.items() if key.startswith(prefix) and name in vars(each)]
                assert holders, f"{prefix} has no {name}"
                for module in holders:
                    patch.setattr(module, name, value)
        for function in (axes.free_parts, axes.along_free_axis):  # These took the threshold as a default.
            patch.setattr(function, "__defaults__", (axes._LEAST_RUN_BYTES, *function.__defaults__[1:]))
        _forget_plans()
        try:
            yield
        finally:
            _forget_plans()

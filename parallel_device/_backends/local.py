"""Putting together the worker threads of devices in this process."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._compiler.compiled import Compiler, is_installed
from .._compiler.pool import TOTAL_BYTES, Pool
from .._compiler.runner import StepRunner
from .._runtime.device import Device
from .._runtime.rendezvous import Group, LocalGroup
from .._runtime.step import Slot
from .._runtime.thread import DeviceThread, Report

FUSION_MODES = ("auto", "blocked", "off")


def compiler_for(fusion: str) -> Compiler | None:
    return Compiler() if fusion == "auto" and is_installed() else None


def device_thread(
    index: int,
    devices: Sequence[Device],
    *,
    group: Callable[[Slot], Group],
    home: Any,
    report: Report,
    fusion: str,
    compiler: Compiler | None,
    pool_bytes: int = TOTAL_BYTES,
) -> DeviceThread:
    pool = Pool(pool_bytes)
    slot = Slot(index, devices, group, pool.allocate, home)
    return DeviceThread(slot, StepRunner(slot, pool, fuses=fusion != "off", compiler=compiler), report)


def local_workers(dispatcher: Any, fusion: str, compiler: Compiler | None, timeout: float | None) -> list[DeviceThread]:
    """A thread for each of a dispatcher's devices, not yet started."""
    make = partial(
        device_thread,
        devices=dispatcher.devices,
        group=partial(LocalGroup, threading.Lock(), timeout),
        home=dispatcher,
        report=dispatcher.report,
        fusion=fusion,
        compiler=compiler,
        pool_bytes=TOTAL_BYTES // dispatcher.count,
    )
    return [make(index) for index in range(dispatcher.count)]

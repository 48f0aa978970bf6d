"""The usable cores, and the share of them that BLAS may use beside CPU devices."""

import math
import os
import threading
from pathlib import Path

import threadpoolctl

from .._runtime.waiting import locked


def quota_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota of this process's control groups, in cores."""

    def text(path: Path) -> str:
        try:
            return os.fsdecode(path.read_bytes())
        except OSError:
            return ""

    groups = {Path()}
    for line in text(membership).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            groups |= {group, *group.parents}
    limits = [text(root / group / "cpu.max").split() for group in groups]
    for folder in (root / "cpu" / group for group in groups):  # Version 1.
        limits.append(text(folder / "cpu.cfs_quota_us").split() + text(folder / "cpu.cfs_period_us").split())
    quotas = [each for each in limits if len(each) == 2 and all(word.isdigit() and int(word) for word in each)]
    return min((int(quota) / int(period) for quota, period in quotas), default=math.inf)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, quota_cores()))


class BlasBudget:
    """The process-wide limit on BLAS threads: the least that any open device asks for. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._claims: dict[object, int] = {}
        self._original: dict[str, int] = {}

    def claim(self, owner: object, slots: int) -> None:
        locked(self._lock, self._change, owner, max(usable_cores() // slots, 1))

    def release(self, owner: object) -> None:
        locked(self._lock, self._change, owner, None)

    def _change(self, owner: object, threads: int | None) -> None:
        if threads is not None:
            self._claims[owner] = threads
        elif self._claims.pop(owner, None) is None:
            return
        controller = threadpoolctl.ThreadpoolController().select(user_api="blas")
        # The first thread to set OpenBLAS's limit owns it until it leaves a limiter's block. This one is empty.
        with controller.select(user_api="none").limit():
            for library in controller.lib_controllers:
                original = self._original.setdefault(library.filepath, library.num_threads)
                if (wanted := min([original, *self._claims.values()])) != library.num_threads:
                    library.set_num_threads(wanted)
        if not self._claims:
            self._original.clear()

    def forget_claims(self) -> None:
        """In a forked child, whose inherited devices never close."""
        self._lock = threading.RLock()
        self._claims.clear()


blas_budget = BlasBudget()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=blas_budget.forget_claims)

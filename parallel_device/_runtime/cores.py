"""Counting the cores that this process may use, given its CPU affinity and control groups."""

import math
import os
from pathlib import Path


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

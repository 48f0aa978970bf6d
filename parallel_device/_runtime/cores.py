"""Counting the cores that this process may use, given its CPU affinity and control groups."""

import itertools
import math
import os

PathName = str | os.PathLike[str]
"""``pathlib`` takes longer to import than a device takes to open."""


def quota_cores(root: PathName = "/sys/fs/cgroup", membership: PathName = "/proc/self/cgroup") -> float:
    """The tightest CPU quota of this process's control groups, in cores."""

    def text(*path: PathName) -> str:
        try:
            with open(os.path.join(*path), "rb") as file:
                return os.fsdecode(file.read())
        except OSError:
            return ""

    groups = {""}
    for line in text(membership).splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups.update(itertools.accumulate(name.split("/"), os.path.join))  # The group and its ancestors.
    limits = [text(root, group, "cpu.max").split() for group in groups]
    for folder in (os.path.join(root, "cpu", group) for group in groups):  # Version 1.
        limits.append(text(folder, "cpu.cfs_quota_us").split() + text(folder, "cpu.cfs_period_us").split())
    quotas = [each for each in limits if len(each) == 2 and all(word.isdigit() and int(word) for word in each)]
    return min((int(quota) / int(period) for quota, period in quotas), default=math.inf)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, quota_cores()))

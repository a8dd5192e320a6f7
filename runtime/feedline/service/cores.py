"""How many cores this container may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """`os.cpu_count()` is the whole node's, which would start 96 processes in a pod limited to 4."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _quota(cgroups / "cpu.max") or _quota(
        cgroups / "cpu/cpu.cfs_quota_us", cgroups / "cpu/cpu.cfs_period_us"
    )
    return min(visible, quota or visible)


def _quota(*files: Path) -> int | None:
    # No limit is written as "max" under cgroup v2, and as -1 under v1.
    with suppress(OSError, ValueError):
        quota, period = (int(word) for file in files for word in file.read_text().split())
        return math.ceil(quota / period) if quota > 0 else None
    return None

"""How many cores this process may keep busy."""

import os
from pathlib import Path, PurePosixPath


def threads_for(rank: int, world_size: int) -> int:
    """This rank's share of the usable cores. The first ranks take what does not divide."""
    share, spare = divmod(usable_cores(), world_size)
    return max(1, share + (rank < spare))


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, or the cgroup's quota if that is smaller.

    A second thread on one core adds no vector units. A quota is rounded down, since a group that
    overdraws it is frozen for the rest of the period.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, int(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    """In cores, for this process's cgroups and their ancestors, in versions 1 and 2."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            match " ".join(_read(mount / folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    quotas.append(int(quota) / int(period))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

"""How much of the machine this process may use, container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

CACHE_SHARE = 0.25  # of the free memory, by default: a host has other tenants
# For cgroup v2 and v1: the limit, the usage, and the line of memory.stat that can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def total_memory(root: Path = Path("/")) -> int:
    """Bytes that are installed, or a cgroup's limit if that is less."""
    files = (group / names[0] for group in _cgroups(root, "memory") for names in _MEMORY_FILES)
    limits = (limit for file in files for limit in _numbers(file))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be used without swapping or passing a cgroup's limit."""
    kibibytes = _entry(root / "proc/meminfo", "MemAvailable:")
    room = [total_memory(root) // 2 if kibibytes is None else kibibytes * 1024]
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            if (limit := _numbers(group / limit_file)) and (usage := _numbers(group / usage_file)):
                cached = _entry(group / "memory.stat", reclaimable) or 0
                room.append(limit[0] - usage[0] + cached)
    return max(min(room), 0)


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, or the cgroup's quota if that is smaller.

    A second thread on one core adds no vector units. A quota is rounded down, since a group that
    overdraws it is frozen for the rest of the period.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_text(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    return max(min([cores, *_quotas(root)]), 1)


def numa_nodes(root: Path = Path("/")) -> list[set[int]]:
    """The usable CPUs of each that has any."""
    usable = os.sched_getaffinity(0)
    return [
        cpus
        for node in sorted(root.glob("sys/devices/system/node/node[0-9]*"))
        if (cpus := {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & usable)
    ]


def node_cpus(rank: int, ranks: int, root: Path = Path("/")) -> set[int] | None:
    """The usable CPUs of a rank's NUMA node, if the ranks divide evenly over several equal ones."""
    nodes = numa_nodes(root)
    if len(nodes) < 2 or ranks % len(nodes) or len(set(map(len, nodes))) > 1:
        return None
    return nodes[rank * len(nodes) // ranks]


def spin_seconds(root: Path = Path("/")) -> float:
    """How long a waiting thread stays awake.

    Long enough to outlast the Python between two steps, since waking is slow. But under a quota a
    spinning thread spends what the router needs, and cannot give it back by yielding.
    """
    return 0.0003 if list(_quotas(root)) else 0.002


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores."""
    for group in _cgroups(root, "cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [number for name in files for number in _numbers(group / name)]:
            case [quota, period]:
                yield quota // period


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. A container mounts its own as the top one."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """The words for no limit, "max" and -1, are left out."""
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _entry(file: Path, key: str) -> int | None:
    lines = (line.split() for line in _text(file).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [key]), None)


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""

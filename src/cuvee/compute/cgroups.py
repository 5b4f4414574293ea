"""The CPU and memory limits of this process's Linux control groups, in cgroup v1 and v2."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS_DIRECTORY = Path("/proc/self")


def read_cpu_limit() -> float:
    """Return the CPU quota in cores, or infinity if there is none."""

    def parse_v1(directory: Path) -> float:
        quota = int((directory / "cpu.cfs_quota_us").read_text())
        return quota / int((directory / "cpu.cfs_period_us").read_text())

    def parse_v2(directory: Path) -> float:
        quota, period = (directory / "cpu.max").read_text().split()
        return int(quota) / int(period)

    return _find_min_limit("cpu", parse_v1, parse_v2)


def read_memory_limit() -> float:
    """Return the memory limit in bytes, or infinity if there is none."""
    return _find_min_limit(
        "memory",
        lambda directory: int((directory / "memory.limit_in_bytes").read_text()),
        lambda directory: int((directory / "memory.max").read_text()),
    )


def _find_min_limit(controller: str, *parsers: Callable[[Path], float]) -> float:
    """Return the tightest limit in the hierarchy. A missing file, "max" and -1 mean no limit."""
    limits = []
    with suppress(OSError, ValueError):  # Other operating systems have no /proc.
        for directory in _iter_cgroup_directories(controller):
            for parse in parsers:
                with suppress(OSError, ValueError):
                    limits.append(parse(directory))
    return min((limit for limit in limits if limit > 0), default=math.inf)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its mounted ancestors, whose limits apply too."""
    cgroup_paths = {}
    for line in (_PROCESS_DIRECTORY / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = Path(path)
    for line in (_PROCESS_DIRECTORY / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        filesystem_type, *_, options = filesystem.split()
        is_relevant = filesystem_type == "cgroup2" or controller in options.split(",")
        if is_relevant and (cgroup := cgroup_paths.get(filesystem_type)):
            # A container often mounts only its own subtree, which starts at `root`.
            root, mount_point = mount.split()[3:5]
            relative = cgroup.relative_to(root) if cgroup.is_relative_to(root) else Path()
            yield from (mount_point / path for path in (relative, *relative.parents))

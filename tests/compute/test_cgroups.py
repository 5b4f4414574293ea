import math
import os

import psutil
import pytest

from cuvee.compute import cgroups, threads
from cuvee.compute.memory import get_available_memory

GIB = 1 << 30
V1_MOUNTS = [
    ("cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"),
    ("memory", "cgroup cgroup rw,memory"),
    ("unified", "cgroup2 cgroup2 rw"),
]
V2_MOUNTS = [("v2", "cgroup2 cgroup2 rw,nsdelegate")]


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)

    def write_files(membership, mounts, files, root="/"):
        mount_lines = ["20 1 8:1 / / rw - ext4 /dev/root rw"] + [
            f"36 20 0:32 {root} {tmp_path / name} rw shared:9 - {filesystem}"
            for name, filesystem in mounts
        ]
        for name, text in {
            "cgroup": membership,
            "mountinfo": "\n".join(mount_lines),
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


def read_limits():
    return cgroups.read_cpu_limit(), cgroups.read_memory_limit()


def test_nested_v2_takes_the_tightest_limit_of_any_ancestor(mock_cgroups):
    files = {
        "v2/slice/cpu.max": "150000 100000",
        "v2/slice/job/cpu.max": "max 100000",
        "v2/slice/memory.max": 8 * GIB,
        "v2/slice/job/memory.max": 2 * GIB,
        "v2/slice/sibling/memory.max": GIB,
    }
    mock_cgroups("0::/slice/job", V2_MOUNTS, files)
    assert read_limits() == (1.5, 2 * GIB)


@pytest.mark.parametrize(("root", "directory"), [("/", "docker/abc"), ("/docker/abc", ".")])
def test_v1_limits_are_read_on_the_host_and_in_a_container(mock_cgroups, root, directory):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 2**63 - 4096,
    } | {
        f"cpu,cpuacct/{directory}/cpu.cfs_quota_us": 150_000,
        f"cpu,cpuacct/{directory}/cpu.cfs_period_us": 50_000,
        f"memory/{directory}/memory.limit_in_bytes": GIB,
    }
    mock_cgroups("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/", V1_MOUNTS, files, root)
    assert read_limits() == (3, GIB)


def test_limits_are_infinite_without_cgroups_or_quotas(mock_cgroups):
    assert read_limits() == (math.inf, math.inf)
    mock_cgroups("0::/", V2_MOUNTS, {"v2/cpu.max": "max 100000", "v2/memory.max": "max"})
    assert read_limits() == (math.inf, math.inf)


def test_thread_count_and_available_memory_respect_the_limits(mock_cgroups, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    memory_limit = psutil.Process().memory_info().rss + (50 << 20)
    mock_cgroups("0::/", V2_MOUNTS, {"v2/cpu.max": "250000 100000", "v2/memory.max": memory_limit})
    assert threads._count_usable_cores.__wrapped__() == 3
    assert get_available_memory() == pytest.approx(50 << 20, rel=0.2)

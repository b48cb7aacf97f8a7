"""The memory that a process may use, in a container and out of one."""

import os

import pytest

from kvplug import memory

pytestmark = pytest.mark.fast
MIB = 2**20
MACHINE = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
MEMINFO = "MemTotal: 9999999 kB\nMemAvailable: 921600 kB\nSwapTotal: 51200 kB\nHugePages_Total: 0\n"
SYSTEMS = {
    "no cgroups": ({}, (MACHINE, 900 * MIB, MACHINE + 50 * MIB)),
    "no limit": ({"self/cgroup": "0::/\n", "memory.max": "max\n"}, (MACHINE, 900 * MIB, MACHINE + 50 * MIB)),
    "version 2, limited by a parent": (
        {
            "self/cgroup": "0::/pod/job\n",
            "pod/job/memory.max": 800 * MIB,
            "pod/job/memory.swap.max": 0,
            "pod/memory.max": 500 * MIB,
            "pod/memory.stat": f"anon {100 * MIB}\nfile {390 * MIB}\nshmem {10 * MIB}\n",
        },
        (500 * MIB, 390 * MIB, 500 * MIB),
    ),
    "version 1, with its own group as the root": (
        {
            "self/cgroup": "5:cpu,cpuacct:/docker/1a\n4:memory:/docker/1a\n",
            "memory/memory.limit_in_bytes": 500 * MIB,
            "memory/memory.memsw.limit_in_bytes": 520 * MIB,
            "memory/memory.stat": f"rss 1\ntotal_rss {100 * MIB}\n",
        },
        (500 * MIB, 400 * MIB, 520 * MIB),
    ),
}


@pytest.mark.parametrize("files, expected", SYSTEMS.values(), ids=SYSTEMS)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, files, expected):
    for name, content in (files | {"meminfo": MEMINFO}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert (memory.physical_bytes(), memory.available_bytes(), memory.memory_and_swap_bytes()) == expected

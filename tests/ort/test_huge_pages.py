import mmap
import platform
import re
from pathlib import Path

import pytest

from kvplug.ort import huge_pages
from kvplug.ort.huge_pages import on_huge_pages, without

SIZE = 32 << 20


def test_only_what_is_new_in_a_span_is_left():
    parts = without(range(10, 50), [range(0, 5), range(8, 12), range(20, 30), range(45, 60), range(70, 80)])
    assert [part for part in parts if part] == [range(12, 20), range(30, 45)]


def huge_bytes():
    return 1024 * int(re.search(r"AnonHugePages:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


def filled():
    memory = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
    memory[:: mmap.PAGESIZE] = b"x" * (SIZE // mmap.PAGESIZE)
    return memory


@pytest.mark.skipif(
    not huge_pages._is_on_request() or [*map(int, re.findall(r"\d+", platform.release())[:2])] < [6, 1],
    reason="the kernel does not make huge pages on request",
)
@pytest.mark.parametrize("policy, moves", [("always [madvise] never", True), ("always madvise [never]", False)])
def test_memory_that_is_mapped_meanwhile_moves_if_the_policy_allows(tmp_path, monkeypatch, policy, moves):
    (tmp_path / "policy").write_text(policy)
    monkeypatch.setattr(huge_pages, "POLICY", tmp_path / "policy")
    with filled():
        before = huge_bytes()
        with on_huge_pages():
            new = filled()
        gained = huge_bytes() - before
    assert (gained > SIZE // 2) == moves
    assert gained < 1.5 * SIZE
    assert set(new[:: mmap.PAGESIZE]) == {ord("x")}

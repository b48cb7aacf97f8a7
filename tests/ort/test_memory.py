"""What a step adds to the process's peak memory, measured in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

SCRIPT = """
import re
from pathlib import Path
from kvplug.backends.cpu import CpuModel, CpuRunner
from kvplug.model.step import Segment, pack_step
from kvplug.testing.backends import OnCpu
from kvplug.testing.inputs import attention_inputs

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

{setup}
Path("/proc/self/clear_refs").write_text("5")
before = peak()
{run}
print((peak() - before) / 1024)
"""


def extra_megabytes(setup, run):
    script = SCRIPT.format(setup=setup, run=run)
    return float(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent.parent))


def test_prefill_memory_does_not_grow_with_the_square_of_the_length():
    # One head's scores would take 4 GiB.
    setup = (
        "OnCpu()('XQAAttention', attention_inputs([1]))\n"
        "inputs = attention_inputs([32768], [32768], heads=(1, 1), sizes=(16, 16))"
    )
    assert extra_megabytes(setup, "OnCpu()('XQAAttention', inputs)") < 30


def test_a_step_does_not_touch_the_rest_of_the_pool(llama):
    # The pool is 4 GiB, and none of it is in memory before the step.
    setup = f"pool = CpuRunner(CpuModel(Path({str(llama)!r})), 2**20, 16)"
    assert extra_megabytes(setup, "pool.run(pack_step([Segment([1], 0, [777])], 16))") < 30


def test_a_short_request_takes_no_huge_page_in_each_cache():
    setup = "import numpy as np\nfrom kvplug.memory import cache_zeros"
    run = "caches = [cache_zeros((2**22,), np.dtype('f')) for _ in range(60)]\nfor cache in caches: cache[:9999] = 1"
    assert extra_megabytes(setup, run) < 10

"""`tools/on_gpu.py bench` goes on after whatever ends a process's use of the GPU."""

import json

from kvplug.testing.report import INTERRUPTED
from support.device import ROOT, finished, python

# A fault sticks to the process, as it does on a card. The emulator's do not.
WITH_FAULTS = """
import os, runpy, signal
from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.testing import selftest
from kvplug_bench.gpu import report, suite, supervisor
from kvplug_bench.gpu.workload import GpuWorkload

faults = []
def fault():
    faults.append(True)
    raise KvplugError("illegal address")
def good():
    assert not faults, "it ran in a process that had faulted"
def hang():
    os.kill(os.getppid(), signal.SIGUSR1)
    signal.pause()
def timed():
    good()
    return suite.benchmarks([work := GpuWorkload(2, 1, 64, context=16, queries=1)], 1)[work.title]()

# The supervisor waits for ever, until the hanging case tells it to lose patience.
from multiprocessing.connection import Connection
hung, poll = [], Connection.poll
signal.signal(signal.SIGUSR1, lambda *_: hung.append(True))
def poll_until_hung(self, timeout):
    assert timeout == supervisor.PATIENCE_SECONDS
    while not (ready := poll(self, 0.05)) and not hung:
        pass
    return ready or not hung.pop()
Connection.poll = poll_until_hung

crash = lambda: os.kill(os.getpid(), signal.SIGKILL)
driver.has_faulted = lambda: bool(faults)
suite.MAX_COPIES = 1
cases = {"first": good, "fault": fault, "second": good, "crash": crash, "hang": hang, "third": good}
selftest.gpu_suite = lambda *_, **__: (cases, {})
report.benchmarks = lambda *_: {"fault": fault, "one": timed, "crash": crash, "two": timed}
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
AS_IT_IS = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"


def test_a_fault_a_crash_and_a_hang_each_fail_one_case(cuda, tmp_path):
    arguments = (ROOT / "tools/on_gpu.py", "bench", "-o", tmp_path / "report.json")
    printed, _ = finished(python(WITH_FAULTS, *arguments, without=("torch",)), status=1)
    report = json.loads((tmp_path / "report.json").read_text())
    failures = {"fault": "illegal address", "crash": INTERRUPTED}
    assert report["selftest"] == {"cases": 6, "passed": 3, "failures": failures | {"hang": INTERRUPTED}}
    assert ([race["title"] for race in report["races"]], report["failed_races"]) == (["one", "two"], failures)
    assert (report["finished"], report["passed"]) == (True, False)
    assert "3 of 6 cases pass" in printed


def test_an_error_before_the_first_case_is_not_retried():
    process = python(AS_IT_IS, ROOT / "tools/on_gpu.py", "bench", driver=False, CUDA_VISIBLE_DEVICES="")
    (line,) = finished(process, status=1)[1].splitlines()
    assert line.startswith("kvplug: This needs an NVIDIA GPU")

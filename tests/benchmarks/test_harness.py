"""The harness and the host's clock. No test depends on a time."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from kvplug.machine import core_count
from kvplug.ort.library import multiply_add
from kvplug_bench import clocks
from kvplug_bench.harness import OURS, Implementation, Timings, measure

pytestmark = pytest.mark.fast

PAIR = {"a": Implementation(list), "b": Implementation(list, steps=2)}


def ticking():
    """Return a clock on which each run takes a second longer than the last."""
    seconds = count(1)
    return lambda _: next(seconds)


def test_each_round_runs_every_implementation_and_times_are_for_one_step():
    assert measure(PAIR, 2, ticking()) == {"a": [1, 3], "b": [1, 2]}


def test_implementations_can_alternate_in_going_first():
    assert measure(PAIR, 2, ticking(), alternate=True) == {"a": [2, 3], "b": [0.5, 2]}


def test_the_rounds_can_end_early():
    assert measure(PAIR, 9, ticking(), is_enough=lambda timings: len(timings["b"]) == 2)["a"] == [1, 3]


def test_a_speedup_is_the_median_of_the_rounds_ratios_to_the_fastest_peer():
    timings = Timings({OURS: [1, 2, 4], "fast": [3, 10, 2], "slow": [4, 4, 4]})
    assert timings.against_fastest(["slow", "fast"]) == {
        "fastest_peer": "fast",
        "speedup": 3,
        "speedup_range": [0.5, 5],
    }
    assert timings.against_fastest([])["speedup"] is None


def test_the_hosts_clock_does_not_count_preparation(monkeypatch):
    now = [0]
    monkeypatch.setattr(clocks, "others_running", lambda: False)
    monkeypatch.setattr(clocks.time, "perf_counter", lambda: sum(now))
    assert clocks.host_clock(Implementation(lambda: now.append(1), prepare=lambda: now.append(10))) == 1
    assert now == [0, 10, 1]


def test_a_busy_thread_is_seen():
    worker = threading.Thread(target=multiply_add, args=(10**10,))
    worker.start()
    seen = False
    while worker.is_alive() and not seen:
        seen = clocks.others_running()
    worker.join()
    assert seen


@pytest.mark.skipif(core_count() < 2, reason="there is one core")
def test_a_run_has_its_own_core_and_then_frees_the_others():
    cores = os.sched_getaffinity(0)
    during = []
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.get_native_id).result()
        clocks.host_clock(Implementation(lambda: during.extend(map(os.sched_getaffinity, (0, worker)))))
        assert during == [cores, cores - {min(cores)}]
        assert os.sched_getaffinity(worker) == cores

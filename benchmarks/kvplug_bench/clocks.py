"""The harness's clocks: the host's timer, and CUDA events."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug_bench.harness import Implementation

MAX_SETTLE_SECONDS = 0.1
WARM_UP_SECONDS = 0.05
THREADS = Path("/proc/self/task")


def host_clock(implementation: Implementation) -> float:
    """Time a run on the host, with a core to itself."""
    _settle()
    with _own_core():
        implementation.prepare()
        return _elapsed(implementation.run)


def runtime_clock(implementation: Implementation) -> float:
    """Time a run on the host, and leave its threads where they are. Some runtimes do no work on the calling one."""
    _settle()
    implementation.prepare()
    return _elapsed(implementation.run)


def cuda_clock(implementation: Implementation) -> float:
    """Time a run on the default stream with CUDA events, so that no time on the host counts."""
    start, end = (driver.call("cuEventCreate", 0) for _ in range(2))
    try:
        implementation.run()  # keeps the card busy while the timed run is being launched
        driver.call("cuEventRecord", start, 0)
        implementation.run()
        driver.call("cuEventRecord", end, 0)
        driver.call("cuEventSynchronize", end)
        return float(driver.call("cuEventElapsedTime", start, end)) / 1e3
    finally:
        for event in (start, end):
            driver.call("cuEventDestroy", event)


def capture_clock(implementation: Implementation) -> float:
    """Time `run(stream)` on the host, while the stream is captured into a CUDA graph that never runs.

    So no kernel's time counts, and no address need be real.
    """
    seconds: list[float] = []
    Graph(lambda stream: seconds.append(_elapsed(implementation.run, stream)))
    return seconds[0]


def warm_loop(step: Callable[[], object], steps: int) -> Implementation:
    """Return an implementation for the host's clock that repeats `step`, after a warm-up."""

    def warm_up() -> None:
        deadline = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < deadline:
            step()

    def run() -> None:
        for _ in range(steps):
            step()

    return Implementation(run, steps=steps, prepare=warm_up)


def others_running() -> bool:
    """Return whether another thread of this process wants a core. Where the system does not say, one may."""
    if not THREADS.exists():
        return True
    for thread in _other_threads():
        with suppress(OSError):  # it has ended
            if (THREADS / f"{thread}/stat").read_text().rpartition(") ")[2].startswith("R"):
                return True
    return False


def _settle() -> None:
    """Wait for a pool's threads, which spin for a while after a run and would take cores from the next."""
    deadline = time.perf_counter() + MAX_SETTLE_SECONDS
    while others_running() and time.perf_counter() < deadline:
        time.sleep(2e-4)


def _elapsed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@contextmanager
def _own_core() -> Iterator[None]:
    """Keep the other threads off this one's core. Linux may wake one there, and take milliseconds to move it."""
    cores = os.sched_getaffinity(0)
    others = _other_threads() if len(cores) > 1 and THREADS.exists() else set()
    _confine(others, cores - {min(cores)})
    os.sched_setaffinity(0, {min(cores)})
    os.sched_setaffinity(0, cores)  # it stays there, and a thread that it starts is free
    try:
        yield
    finally:
        _confine(others, cores)


def _other_threads() -> set[int]:
    return {int(thread.name) for thread in THREADS.iterdir()} - {threading.get_native_id()}


def _confine(threads: set[int], cores: set[int]) -> None:
    for thread in threads:
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(thread, cores)

"""A long run takes no more memory than a short one."""

import ctypes
import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import kvplug
from kvplug.backends.cpu import CpuRunner
from kvplug.runtime.sequence import Sequence

MODEL = Path(__file__).parent.parent / "stored/format1"
LIBC = ctypes.CDLL(None)
STEPS = 10_000
# The most that those steps may add: 4 bytes a step on the C heap, and less than one Python object a request.
FLAT = np.array([4 * STEPS, 200])
# A round, as the steps at which requests come. It repeats, with new tokens, so the cache keeps evicting.
ROUND = 250
ARRIVALS = {
    0: (1, {"max_new_tokens": 50}),
    40: (75, {"max_new_tokens": 40, "stop": "never said"}),
    80: (40, {"max_new_tokens": 20, "samples": 3, "temperature": 1.0, "top_p": 0.9, "seed": 0}),
    100: (150, {"max_new_tokens": 50}),
    150: (17, {"max_new_tokens": 180}),  # the round's end cancels it
}

pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


class MallInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def in_use():
    """The C heap's bytes and Python's blocks. In the resident size, a leak would hide in what other tests freed."""
    # NumPy keeps a few freed buffers of each size below 1 KiB. With that store full, a new shape adds nothing to it.
    [np.empty(size, np.uint8) for size in range(1024) for _ in range(8)]
    gc.collect()
    LIBC.mallinfo2.restype = MallInfo
    *_, mapped, _, _, on_heap, _, _ = LIBC.mallinfo2().fields
    return np.array([mapped + on_heap, sys.getallocatedblocks()])


def growth():
    """Of one batch that lives on, as a server's does."""
    batch, random = kvplug.LLM(MODEL, threads=1, cache_tokens=256, draft="lookup").batch(), np.random.default_rng(0)

    def run(steps):
        for _ in range(steps // ROUND):
            for step in range(ROUND):
                if step in ARRIVALS or not batch:
                    length, options = ARRIVALS.get(step, ARRIVALS[0])
                    last = batch.add(random.integers(3, 259, length), stop_tokens=[], **options)
                assert batch.step()
            batch.cancel(last)
        batch.add([3], max_new_tokens=1)  # its step drops what was cancelled
        batch.step()
        return in_use()

    run(ROUND)  # measuring has a first time too
    before = run(6 * ROUND)
    return run(STEPS) - before


def test_ten_thousand_decode_steps_leave_memory_flat():
    assert (growth() < FLAT).all()


@pytest.mark.exhaustive
def test_the_smallest_leaks_would_show(monkeypatch):
    """One byte a step from malloc, and one Python object a sequence."""
    run, start, kept = CpuRunner.run, Sequence.__init__, []
    monkeypatch.setattr(CpuRunner, "run", lambda *given: (LIBC.malloc(1), run(*given))[1])
    monkeypatch.setattr(Sequence, "__init__", lambda *given, **named: kept.append(object()) or start(*given, **named))
    assert (growth() > FLAT).all()

"""A long run takes no more memory than a short one."""

import ctypes
import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import kvplug

MODEL = Path(__file__).parent.parent / "stored/format1"
STEPS = 10_000


class MallInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def in_use():
    """The C heap's bytes and Python's blocks. In the resident size, a leak would hide in what other tests freed."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc 2.33")
    gc.collect()
    mallinfo.restype = MallInfo
    *_, mapped, _, _, on_heap, _, _ = mallinfo().fields
    return np.array([mapped + on_heap, sys.getallocatedblocks()])


def test_ten_thousand_decode_steps_leave_memory_flat():
    """Each round has new tokens, so blocks are evicted, but the same shapes, for which NumPy keeps small buffers."""
    llm, random = kvplug.LLM(MODEL, threads=1, cache_tokens=256), np.random.default_rng(0)

    def run(steps):
        for length in [1, 40, 75, 150] * (steps // 200):
            (answer,) = llm.generate([random.integers(3, 259, length)], max_new_tokens=51, stop_tokens=[])
            assert len(answer.tokens) == 51
        return in_use()

    before = run(600)
    heap_bytes, python_blocks = run(STEPS) - before
    # The smallest leaks that this finds: 32 bytes a step, or one Python object a request.
    assert heap_bytes < 4 * STEPS
    assert python_blocks < 200

"""`make sanitize` can fail: the library that it tests reports faults, and stops at them."""

import os
import subprocess
import sys

import pytest

from kvplug.ort import library_path

READ = """
import ctypes, sys
words, (start, count) = ctypes.create_string_buffer(4096), map(int, sys.argv[2:])
ctypes.CDLL(sys.argv[1]).kvplug_read_memory(ctypes.byref(words, start), ctypes.c_int64(count))
"""


@pytest.mark.skipif("KVPLUG_TEST_SANITIZED" not in os.environ, reason="`make sanitize` runs this")
@pytest.mark.parametrize(
    "start, count, report", [(0, 512, ""), (2048, 512, "heap-buffer-overflow"), (1, 256, "misaligned address")]
)
def test_a_stray_read_is_reported(start, count, report):
    command = [sys.executable, "-I", "-S", "-c", READ, library_path(), str(start), str(count)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert report in result.stderr
    assert bool(result.returncode) == bool(report)

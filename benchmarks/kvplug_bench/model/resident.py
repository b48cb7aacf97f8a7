"""Resident memory: a new process loads one model, answers one request, and prints its peak in bytes."""

import json
import re
import subprocess
import sys
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model.folder import is_model_folder
from kvplug_bench.model.peer import Request


def resident_bytes(path: Path, threads: int, vocab_size: int, request: Request) -> int:
    """Return kvplug's whole process, or what a peer adds to one: a program in C++ would have no Python around it."""
    job = json.dumps([str(path), threads, vocab_size, request])
    child = subprocess.run([sys.executable, "-m", __name__], input=job, capture_output=True, text=True)
    if child.returncode:
        raise KvplugError(f"The memory of {path} cannot be measured: {child.stderr.strip().rpartition(chr(10))[2]}")
    return int(child.stdout.split()[-1])


def _peak() -> int:
    # getrusage would count the parent's peak, which a new program inherits.
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def _measure(path: Path, threads: int, vocab_size: int, request: Request) -> int:
    if is_model_folder(path):
        from kvplug_bench.model.ours import Ours

        Ours(path, threads=threads).answer([request])
        return _peak()
    from kvplug_bench.peers.models import open_peer

    before = _peak()
    _, answer = next(open_peer(path, threads, vocab_size).ways_to_answer([request]))
    answer()
    return _peak() - before


if __name__ == "__main__":
    model, thread_count, vocabulary, fields = json.load(sys.stdin)
    print(_measure(Path(model), thread_count, vocabulary, Request(*fields)))

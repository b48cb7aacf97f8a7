"""Moving a session's weights to huge pages.

A step reads every weight once, so on small pages it misses the TLB every 4 KiB. ONNX Runtime takes the weights' memory
from malloc and does not say where it is, but it is nearly all that the process gains while the session loads.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAPS = Path("/proc/self/maps")
POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
MADV_COLLAPSE = 25  # from Linux 6.1
LEAST_BYTES = 16 << 20  # more than a thread's stack, which would only grow


@contextmanager
def on_huge_pages() -> Iterator[None]:
    """For the memory that is mapped meanwhile. It keeps its addresses and its content, even if the kernel declines."""
    if not _is_on_request():
        yield
        return
    before = _anonymous()
    yield
    for span in _anonymous():
        for new in without(span, before):
            if len(new) >= LEAST_BYTES:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(new.start), ctypes.c_size_t(len(new)), MADV_COLLAPSE)


def without(span: range, others: list[range]) -> Iterator[range]:
    """`others` are in order."""
    start = span.start
    for other in others:
        if other.start < span.stop and other.stop > start:
            yield range(start, other.start)
            start = other.stop
    yield range(start, span.stop)


def _is_on_request() -> bool:
    """With "always" the kernel has done it, and "never" is the administrator's choice."""
    try:
        return "[madvise]" in POLICY.read_text() and MAPS.exists()
    except OSError:
        return False


def _anonymous() -> list[range]:
    lines = [line.split() for line in MAPS.read_bytes().splitlines()]
    private = [fields[0] for fields in lines if fields[1] == b"rw-p" and fields[5:] in ([], [b"[heap]"])]
    return [range(*(int(address, 16) for address in span.split(b"-"))) for span in private]

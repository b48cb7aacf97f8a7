"""Moving a session's weights to huge pages.

A step reads every weight once, so on small pages it misses the TLB every 4 KiB.

This advises the kernel about memory that kvplug does not own, because there is no supported way. ONNX Runtime prepacks
the weights into memory from malloc, even those given with `add_initializer`, and its Python API neither says where that
is nor takes an allocator. glibc's `hugetlb` tunable must be set before the process starts. So the weights are taken to
be the large mappings that appear while the session loads. A wrong guess is harmless, since MADV_COLLAPSE changes
neither addresses nor contents.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAPS = Path("/proc/self/maps")
POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
MADV_COLLAPSE = 25  # from Linux 6.1
MIN_BYTES = 16 << 20  # more than a thread's stack, which would only grow


@contextmanager
def on_huge_pages() -> Iterator[None]:
    """Ask the kernel to move the anonymous memory that is mapped during this block to huge pages."""
    before = _anonymous() if _is_on_request() else None
    yield
    if before is not None:
        for new in (part for span in _anonymous() for part in without(span, before)):
            if len(new) >= MIN_BYTES:
                ctypes.CDLL(None).madvise(ctypes.c_void_p(new.start), ctypes.c_size_t(len(new)), MADV_COLLAPSE)


def without(span: range, others: list[range]) -> Iterator[range]:
    """Yield the parts of `span` that are in none of `others`, which must be sorted."""
    start = span.start
    for other in others:
        if other.start < span.stop and other.stop > start:
            yield range(start, other.start)
            start = other.stop
    yield range(start, span.stop)


def _is_on_request() -> bool:
    """Return whether the policy is "madvise". "always" needs no request, and "never" forbids one."""
    try:
        return "[madvise]" in POLICY.read_text() and MAPS.exists()
    except OSError:
        return False


def _anonymous() -> list[range]:
    """Return the address ranges of the process's private anonymous mappings."""
    lines = [line.split() for line in MAPS.read_bytes().splitlines()]
    private = [fields[0] for fields in lines if fields[1] == b"rw-p" and fields[5:] in ([], [b"[heap]"])]
    return [range(*(int(address, 16) for address in span.split(b"-"))) for span in private]

"""The number of threads that the stages of an export may use."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from numbers import Integral

from kvplug.errors import check_number

_threads: ContextVar[int | None] = ContextVar("threads", default=None)


def session_threads() -> int | None:
    """Return the threads for a new ONNX Runtime session, or None for its default."""
    return _threads.get()


@contextmanager
def limited_threads(threads: int | None) -> Iterator[None]:
    """In this block, new sessions get this many threads, and so does torch if it is loaded. None changes nothing."""
    with ExitStack() as undo:
        if threads is not None:
            check_number("threads", threads, Integral, 1, 1024)
            undo.callback(_threads.reset, _threads.set(int(threads)))
            if torch := sys.modules.get("torch"):
                undo.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(int(threads))
        yield

"""Letting clean-up run when a signal stops the process."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

TERMINATING = (signal.SIGTERM, signal.SIGHUP)


class _Unwinder:
    """A signal handler that raises SystemExit for the first signal. A second must not cut the clean-up short."""

    received: int | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = number
            raise SystemExit(128 + number)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the block, as Ctrl-C does, and then end the process by that signal.

    A signal that is ignored, as under nohup, or that has a handler, is left as it is.
    """
    unwinder = _Unwinder()
    numbers = [number for number in TERMINATING if signal.getsignal(number) is signal.SIG_DFL]
    try:
        with _handling(numbers, unwinder):
            yield
    finally:
        if unwinder.received is not None:
            signal.raise_signal(unwinder.received)


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Hold back the signals that would raise an exception, until the block ends. Yield those that have come."""
    pending: list[int] = []
    numbers = [number for number in (signal.SIGINT, *TERMINATING) if _would_raise(number)]
    try:
        with _handling(numbers, lambda number, frame: pending.append(number)):
            yield pending
    finally:
        if pending:
            signal.raise_signal(pending[0])


def _would_raise(number: int) -> bool:
    handler = signal.getsignal(number)
    return handler is signal.default_int_handler or isinstance(handler, _Unwinder)


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install a handler for the block. Python allows that, and runs handlers, in the main thread alone."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, restored in previous.items():
            if signal.getsignal(number) is handler:  # the program may have set its own meanwhile
                signal.signal(number, restored)

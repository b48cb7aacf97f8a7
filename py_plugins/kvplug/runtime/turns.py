"""Sharing one runner among threads, with no thread of its own."""

from collections import deque
from collections.abc import Callable
from threading import Condition


class Turns:
    """First come, first served. Unlike with a lock, a thread stops waiting once another's turn has done its work."""

    def __init__(self) -> None:
        self._changed, self._queue = Condition(), deque[object]()

    def take(self, work: Callable[[], object], unless: Callable[[], object] = lambda: False) -> None:
        ticket = object()
        try:
            with self._changed:
                self._queue.append(ticket)
                self._changed.wait_for(lambda: unless() or self._queue[0] is ticket)
                if unless():
                    return
            work()
        finally:
            with self._changed:
                if ticket in self._queue:  # Ctrl-C may have come first
                    if self._queue[0] is ticket:
                        self._changed.notify_all()
                    self._queue.remove(ticket)

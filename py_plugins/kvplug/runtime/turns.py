"""Sharing one runner among threads, with no thread of its own."""

import os
from collections import deque
from collections.abc import Callable
from threading import Condition

from kvplug.errors import KvplugError


class Turns:
    """First come, first served. Unlike with a lock, a thread stops waiting once another's turn has done its work."""

    def __init__(self) -> None:
        self._changed, self._queue = Condition(), deque[object]()
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that made it. The turn may be a thread's that is gone."""
        return self._pid != os.getpid()

    def take(self, work: Callable[[], object], unless: Callable[[], object] = lambda: False) -> None:
        if self.is_inherited:
            raise KvplugError("This batch or stream began before the process forked. Start a new one in the child.")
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

"""Sharing one runner among threads, with no thread of its own."""

from collections.abc import Callable
from threading import Condition


class Turns:
    """Unlike with a lock, a thread stops waiting as soon as another's turn has done its work for it."""

    def __init__(self) -> None:
        self._changed, self._taken = Condition(), False

    def take(self, work: Callable[[], object], unless: Callable[[], object] = lambda: False) -> None:
        is_ours = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: unless() or not self._taken)
                if unless():
                    return
                self._taken = is_ours = True
            work()
        finally:
            if is_ours:
                with self._changed:
                    self._taken = False
                    self._changed.notify_all()

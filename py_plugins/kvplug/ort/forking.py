"""Sessions in a forked child, where the threads of their pools do not exist."""

import ctypes
import os
from typing import Any
from weakref import WeakSet

_sessions: WeakSet[Any] = WeakSet()


def keep_after_fork(session: Any) -> None:
    """Keep a forked child from ever freeing the session, even as it exits: that would wait for the pool's threads."""
    _sessions.add(session)


def _leak_sessions() -> None:
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_leak_sessions)

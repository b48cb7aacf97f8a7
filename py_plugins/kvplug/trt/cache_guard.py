"""The guard against an engine that copies its caches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kvplug.cuda.launch import cache_copies
from kvplug.cuda.memory import DeviceView
from kvplug.errors import KvplugError

# Inside `updating_in_place`, each plugin adds the addresses that TensorRT gives it for its caches and state pools.
seen: ContextVar[set[int] | None] = ContextVar("seen", default=None)


@contextmanager
def updating_in_place(caches: Iterable[DeviceView]) -> Iterator[None]:
    """Raise unless the plugins that are enqueued in this block work on all of these caches, and on no others.

    It is not enough that a plugin's input and output have one address: with an alias declared, that can be a copy's.
    """
    addresses: set[int] = set()
    copies = cache_copies()
    token = seen.set(addresses)
    try:
        yield
    finally:
        seen.reset(token)
    if addresses != {cache.address for cache in caches} or cache_copies() != copies:
        raise KvplugError(
            "The engine copies a whole cache on every step: its plugins were not given the pool's own addresses. "
            "Each cache must go from the graph's input straight to the op that writes it, and from there to the graph's "
            "output. If it does, build the engine again: without --alias-caches if it had that, and otherwise with it."
        )

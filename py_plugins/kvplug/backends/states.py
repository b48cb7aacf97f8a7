"""Allocating and resizing a runner's caches and pools, on the host or on a device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from kvplug.dtypes import DType
from kvplug.memory import allocating_cache
from kvplug.model.spec import CacheSize, ModelSpec, Shape

Buffer = TypeVar("Buffer")
# Pairs of source and target, by the name of the size in `CacheSize` that counts them.
Moves = Mapping[str, Sequence[tuple[int, int]]]


class States(Generic[Buffer]):
    """A buffer for each of a model's caches and pools. Nothing in them is used before it is written."""

    def __init__(
        self, spec: ModelSpec, size: CacheSize, block_size: int, allocate: Callable[[Shape, DType], Buffer]
    ) -> None:
        self.size = size
        self._spec = spec
        self._block_size = block_size
        self._allocate = allocate
        shapes = self._shapes(size)
        with self._allocating(size):
            self.buffers = {state.name: allocate(shapes[state.name], state.element_type) for state in spec.all_states}

    @property
    def caches(self) -> dict[str, Buffer]:
        """The paged caches alone."""
        return {cache.name: self.buffers[cache.name] for cache in self._spec.states}

    def resize(
        self, size: CacheSize, moves: Moves, copy: Callable[[Buffer, Buffer, Sequence[tuple[int, int]]], None]
    ) -> None:
        """Replace the buffers whose size changes or whose blocks move. `copy` fills a new one from an old one.

        They are replaced one by one, and those that shrink first, so memory holds at most one of them twice.
        """
        old, new = self._shapes(self.size), self._shapes(size)
        with self._allocating(size):
            for state in sorted(self._spec.all_states, key=lambda state: new[state.name] > old[state.name]):
                own_moves = moves.get(state.counted_by, ())
                if own_moves or new[state.name] != old[state.name]:
                    buffer = self._allocate(new[state.name], state.element_type)
                    copy(buffer, self.buffers[state.name], own_moves)
                    self.buffers[state.name] = buffer
        self.size = size

    def _shapes(self, size: CacheSize) -> dict[str, Shape]:
        return self._spec.shapes(size._asdict() | {"block_size": self._block_size})

    @contextmanager
    def _allocating(self, size: CacheSize) -> Iterator[None]:
        spec = self._spec
        nbytes = sum(spec.unit_bytes(name, self._block_size) * count for name, count in size._asdict().items())
        tokens = max(size.num_blocks, size.num_window_blocks) * self._block_size
        with allocating_cache(tokens, -(-nbytes // tokens)):
            yield

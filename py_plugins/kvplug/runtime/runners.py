"""Keeping the runners of a model and its drafter at the size that the scheduler's cache has."""

import warnings

from kvplug.backends.base import Model, ModelRunner
from kvplug.errors import KvplugError
from kvplug.runtime.cache.cache import Cache
from kvplug.runtime.speculative.drafts import Drafter


class Runners:
    """Allocates the memory on first use, and resizes it after that."""

    def __init__(self, model: Model, drafter: Drafter | None) -> None:
        self._model = model
        self._drafter = drafter
        self.current: ModelRunner | None = None

    def follow(self, cache: Cache) -> ModelRunner | None:
        """Return the model's runner, with all the cache's blocks and slots.

        If there is no room to move what it holds, return None. The next call then allocates an empty one.
        """
        runner = self.current
        if runner and runner.size == cache.size and not cache.has_moves:
            return runner
        self.current = None  # one that is half resized must not be used
        if runner is None:
            cache.take_moves(cache.size)
            if self._drafter:
                self._drafter.allocate(cache.size)
            runner = self._model.runner(*cache.size)
        else:
            moves = cache.take_moves(runner.size)
            try:
                if self._drafter:
                    self._drafter.resize(cache.size, moves)
                runner.resize(cache.size, moves)
            except KvplugError:
                warnings.warn(
                    "There is no room to resize the cache, so running requests are computed again. "
                    "To avoid that, free some memory, or set a smaller cache_tokens (--cache-tokens).",
                    stacklevel=1,
                )
                return None
        self.current = runner
        return runner

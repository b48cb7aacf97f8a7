"""What the runtime needs of a model, on any back end."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvplug.dtypes import Array
from kvplug.model.folder import Manifest
from kvplug.model.step import Step

BLOCK_SIZE = 16


class Limits(NamedTuple):
    """The most that a pool or a step should have. An engine can take no more."""

    max_context: int
    max_blocks: int
    usual_blocks: int  # what a pool takes at most, unless one sequence needs more
    remedy: str  # for a sequence that needs more than max_blocks
    block_size: int = BLOCK_SIZE
    max_batch: int = 64
    max_tokens: int = 1024
    max_rows: int = 1024
    long_rope_after: int = 0

    def hides_length(self, end: int, length: int) -> bool:
        """Whether a step that ends at `end` would give short rotary factors to a sequence that needs the long ones."""
        return end <= self.long_rope_after < length

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class ModelRunner(Protocol):
    """A model with caches of its own, for one thread at a time."""

    num_blocks: int
    block_size: int

    def run(self, step: Step) -> Array:
        """The logits of the step's `logit_rows`. A bad step changes no cache."""

    def move_rows(self, moves: Sequence[tuple[int, int]]) -> None:
        """In every cache, copy from the first slot of each pair to the second. No later pair reads what one wrote."""


class Model(Protocol):
    """The weights. Any number of pools, in any threads, can share them."""

    manifest: Manifest

    @property
    def limits(self) -> Limits: ...

    def runner(self, num_blocks: int) -> ModelRunner: ...


def memory_limits(manifest: Manifest, available_bytes: int) -> Limits:
    max_blocks = available_bytes // (manifest.cache_bytes_per_token * BLOCK_SIZE)
    remedy = "That is all that memory can hold. Lower max_new_tokens, or shorten the prompt."
    limits = Limits(manifest.max_context, max_blocks, max_blocks // 2, remedy, long_rope_after=manifest.long_rope_after)
    return limits._replace(max_tokens=max(limits.max_tokens, manifest.long_rope_after + limits.max_batch))

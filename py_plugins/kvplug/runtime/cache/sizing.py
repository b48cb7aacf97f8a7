"""How large the pools are: at first, at most, and when full and window layers compete for the same memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from kvplug.backends.base import Limits
from kvplug.errors import check_number
from kvplug.model.spec import BLOCKS, WINDOW_BLOCKS, CacheSize, ModelSpec
from kvplug.model.step import MEMORY_BOUND_TOKENS
from kvplug.runtime.cache.window import PROMPT_TAIL

MIN_CACHE_BYTES = 1 << 30  # room for prefixes, however little the requests need
MIN_POOL_BYTES = 1 << 28  # of recurrent states, at first
SNAPSHOT_MIB = 1024
MAX_SNAPSHOTS = 1 << 14  # however small a state is
MIN_CHUNK_BLOCKS = 4  # the least that window layers must have for a prompt's step, beside the window


@dataclass(frozen=True)
class CachePlan:
    """The kinds of state that a model and its draft model have between them, and the bounds on their pools."""

    limits: Limits  # with the memory of the paged caches, as blocks in every layer
    block_bytes: int  # 0 if there are no full layers
    window_block_bytes: int  # 0 if there are no window layers
    window: int
    first_blocks: int  # the memory that paged caches may take even if it only keeps prefixes
    first_slots: int = 0  # 0 if there are no recurrent layers
    max_slots: int = 0
    max_snapshots: int = 0

    @property
    def min_window_blocks(self) -> int:
        """What a long sequence needs in window layers. With LongRoPE, its first chunk must pass the threshold."""
        chunk = max(MIN_CHUNK_BLOCKS, self.limits.blocks_for(self.limits.long_rope_after + 1))
        return self.limits.blocks_for(self.window - 1) + chunk

    @property
    def first_size(self) -> CacheSize:
        """Window layers start with what one sequence uses: its prompt's tail or a step, and a window on either side."""
        spans = (self.window, max(PROMPT_TAIL, self.limits.max_tokens), self.window)
        # A span that starts within a block takes one more.
        window_blocks = min(sum(self.limits.blocks_for(span) + 1 for span in spans), self.first_blocks)
        return CacheSize(
            self.first_blocks if self.block_bytes else 1,
            self.first_slots or 1,
            window_blocks if self.window_block_bytes else 1,
        )

    @property
    def longest_blocks(self) -> int:
        """The blocks of the longest sequence that fits alone."""
        limits = self.limits
        if self.window_block_bytes and limits.max_blocks < self.min_window_blocks:
            return limits.max_blocks
        if not self.block_bytes:
            return limits.blocks_for(limits.max_context)
        left = self.bytes_of(limits.max_blocks) - self.min_window_blocks * self.window_block_bytes
        return min(left // self.block_bytes, limits.pool_blocks)

    def bytes_of(self, blocks: int) -> int:
        """Return the memory of that many blocks in every layer."""
        return blocks * (self.block_bytes + self.window_block_bytes)

    def budget(self, tokens: int) -> int:
        """Return the memory that paged caches may take: the usual amount, or what that long a sequence needs alone."""
        blocks = self.limits.blocks_for(tokens)
        alone = blocks * self.block_bytes + min(blocks, self.min_window_blocks) * self.window_block_bytes
        return max(self.bytes_of(self.limits.usual_blocks), alone)


def plan_cache(
    specs: Sequence[ModelSpec], limits: Limits, cache_tokens: int | None, snapshot_mib: int, draft_tokens: int
) -> CachePlan:
    """Plan one cache for these models, which use the same block and slot numbers. The options are those of `LLM`."""
    size = limits.block_size
    if cache_tokens is None:
        all_contexts = limits.max_batch * limits.blocks_for(limits.max_context)
        token_bytes = next((spec.bytes_per_token for spec in specs if spec.states), 1)
        first_blocks = max(min(MIN_CACHE_BYTES // (token_bytes * size), all_contexts, limits.usual_blocks), 1)
    else:
        check_number("cache_tokens", cache_tokens, Integral, 1, limits.max_blocks * size)
        first_blocks = limits.blocks_for(int(cache_tokens))
        remedy = "Lower max_new_tokens, shorten the prompt, or raise cache_tokens."
        limits = limits._replace(max_blocks=first_blocks, usual_blocks=first_blocks, remedy=remedy)
    plan = CachePlan(
        limits,
        block_bytes=sum(spec.unit_bytes(BLOCKS, size) for spec in specs),
        window_block_bytes=sum(spec.unit_bytes(WINDOW_BLOCKS, size) for spec in specs),
        window=max(spec.window for spec in specs),
        first_blocks=first_blocks,
    )
    if not (slot_bytes := sum(spec.bytes_per_slot for spec in specs)):
        return plan
    snapshots = min(int(snapshot_mib) * 2**20 // slot_bytes, MAX_SNAPSHOTS, limits.max_slots)
    drafts = min(limits.max_batch * draft_tokens, MEMORY_BOUND_TOKENS)
    max_slots = min(limits.max_batch + snapshots + drafts, limits.max_slots)
    first_slots = min(max(MIN_POOL_BYTES // slot_bytes, 1), max_slots)
    return replace(plan, first_slots=first_slots, max_slots=max_slots, max_snapshots=snapshots)

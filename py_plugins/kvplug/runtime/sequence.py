"""The state of one sequence, from its prompt to its last token."""

import hashlib
from array import array
from dataclasses import dataclass, field
from time import perf_counter

from kvplug.runtime.results import Chunk, FinishReason, Stats
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.text.stream import TextStream


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One sample of a request. `InputProcessor.make_sequences` makes them."""

    tokens: list[int]  # the prompt, and then the generated tokens
    num_prompt_tokens: int
    max_cached: int  # the most tokens that it can come to have in the KV cache
    sampler: Sampler
    text_stream: TextStream | None = None
    request_index: int = 0
    sample_index: int = 0
    finished: bool = False  # any thread may set it, to cancel the sequence

    # The scheduler's state.
    blocks: list[int] = field(default_factory=list)
    num_cached: int = 0
    uses_long_rope: bool = False  # whether its cached keys were rotated with LongRoPE's long factors
    _hashes: dict[bool, list[bytes]] = field(default_factory=dict)  # by `uses_long_rope`

    # For `Stats`.
    prefix_hits: int | None = None  # the tokens that the prefix cache had when it first ran
    drafted: int = 0
    accepted: int = 0
    added_at: float = field(default_factory=perf_counter)
    first_token_seconds: float = 0.0

    def append(self, token: int) -> Chunk:
        """Add a generated token, and return its chunk, which says whether the sequence ends with it."""
        is_stop = token in (self.sampler.params.stop_tokens or ())
        is_full = len(self.tokens) == self.max_cached
        text = ""
        if self.text_stream:
            text = self.text_stream.push([] if is_stop else [token], last=is_stop or is_full)
            is_stop = is_stop or self.text_stream.stopped
        reason: FinishReason | None = "stop" if is_stop else "length" if is_full else None
        if len(self.tokens) == self.num_prompt_tokens:
            self.first_token_seconds = perf_counter() - self.added_at
        self.tokens.append(token)
        return Chunk(self.request_index, token, text, reason, self.sample_index, self._stats() if reason else None)

    def block_hashes(self, start: int, end: int, block_size: int) -> list[bytes]:
        """Return the prefix cache's hashes of the blocks that fill up between two positions."""
        hashes = self._hashes.setdefault(self.uses_long_rope, [])
        for first in range(len(hashes) * block_size, end - block_size + 1, block_size):
            parent = hashes[-1] if hashes else bytes([self.uses_long_rope])
            # The hash is cryptographic because a collision would hand one user's context to another.
            hashes.append(hashlib.sha256(parent + array("q", self.tokens[first : first + block_size])).digest())
        return hashes[start // block_size : end // block_size]

    def _stats(self) -> Stats:
        new_tokens = len(self.tokens) - self.num_prompt_tokens
        seconds = perf_counter() - self.added_at
        return Stats(
            prompt_tokens=self.num_prompt_tokens,
            cached_tokens=self.prefix_hits or 0,
            new_tokens=new_tokens,
            drafted=self.drafted,
            accepted=self.accepted,
            first_token_seconds=self.first_token_seconds,
            seconds=seconds,
            tokens_per_second=(new_tokens - 1) / (seconds - self.first_token_seconds) if new_tokens > 1 else 0.0,
        )

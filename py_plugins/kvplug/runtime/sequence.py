"""The state of one sequence, from its prompt to its last token."""

import hashlib
from array import array
from dataclasses import dataclass, field
from time import perf_counter

from kvplug.dtypes import Array
from kvplug.model.sampling import RowResult, Sample
from kvplug.runtime.results import Chunk, FinishReason, Logprob, PromptLogprobs, Stats
from kvplug.runtime.sampling.logprobs import logprob_of
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.text.stream import TextStream
from kvplug.runtime.text.tokenizer import Tokenizer


@dataclass(eq=False, frozen=True, slots=True)
class Request:
    """What the sequences of one call have in common. The scheduler is fair to requests, not to sequences."""

    is_short: bool = False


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
    tokenizer: Tokenizer | None = None  # for the text of logprobs
    request: Request = field(default_factory=Request)
    prompt_logprobs: PromptLogprobs | None = None  # those so far. The samples of a prompt fill one list.
    finished: bool = False  # any thread may set it, to cancel the sequence

    # The scheduler's state.
    blocks: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)
    draft_slots: list[int] = field(default_factory=list)  # for the recurrent state after each draft of its step
    num_cached: int = 0
    room: int = 0  # the tokens that its blocks hold
    diverges_at: int = 0  # where its prompt leaves those that came before it
    preempted_at: int = 0  # the most tokens that it had cached when it was pre-empted
    steps_blocked: int = 0  # for how long it has been next in line, with no room for it
    uses_long_rope: bool = False  # whether its cached keys were rotated with LongRoPE's long factors
    _hashes: dict[bool, list[bytes]] = field(default_factory=dict)  # by `uses_long_rope`

    # For `Stats`.
    prefix_hits: int | None = None  # the tokens that the prefix cache had when it first ran
    drafted: int = 0
    accepted: int = 0
    added_at: float = field(default_factory=perf_counter)
    first_token_seconds: float = 0.0

    @property
    def started(self) -> bool:
        return self.prefix_hits is not None

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still needed."""
        scored = self.prompt_logprobs
        return len(scored if scored and len(scored) < self.num_prompt_tokens else self.tokens) - 1

    def chunk_end(self, start: int, tokens: int, rows: int) -> int:
        """Return where a prefill chunk from `start` on ends, if it may have that many tokens and rows of logits."""
        return min(len(self.tokens), start + tokens, max(start, self.first_logit) + rows)

    def score_prompt(self, position: int, logits: Array) -> None:
        """Take the logprob of the prompt's next token from the logits at `position`, unless another sample has."""
        if self.prompt_logprobs and len(self.prompt_logprobs) == position + 1:
            alternatives = self.sampler.params.prompt_logprobs or 0
            self.prompt_logprobs.append(logprob_of(self.tokens[position + 1], logits, alternatives, self.tokenizer))

    def append(self, token: int, result: RowResult) -> Chunk:
        """Add the token that was sampled from `result`, and return its chunk, which says whether it is the last."""
        params = self.sampler.params
        is_first = len(self.tokens) == self.num_prompt_tokens
        is_stop = token in (params.stop_tokens or ())
        is_complete = bool(self.sampler.processors) and self.sampler.accept(token)
        is_full = len(self.tokens) == self.max_cached
        text = ""
        if self.text_stream:
            text = self.text_stream.push([] if is_stop else [token], is_stop or is_complete or is_full)
            is_stop = is_stop or self.text_stream.stopped
        logprob = None
        if params.logprobs is not None and not isinstance(result, Sample):
            logprob = logprob_of(token, result, params.logprobs, self.tokenizer)
        self.tokens.append(token)
        reason: FinishReason | None = "stop" if is_stop or is_complete else "length" if is_full else None
        return self._chunk(token, text, reason, logprob, is_first)

    def empty_chunk(self) -> Chunk:
        """Return the only chunk of a sequence that asks for no new token."""
        return self._chunk(None, "", "length", None, is_first=True)

    def block_hashes(self, start: int, end: int, block_size: int) -> list[bytes]:
        """Return the prefix cache's hashes of the blocks that fill up between two positions."""
        hashes = self._hashes.setdefault(self.uses_long_rope, [])
        for first in range(len(hashes) * block_size, end - block_size + 1, block_size):
            parent = hashes[-1] if hashes else bytes([self.uses_long_rope])
            # The hash is cryptographic because a collision would hand one user's context to another.
            hashes.append(hashlib.sha256(parent + array("q", self.tokens[first : first + block_size])).digest())
        return hashes[start // block_size : end // block_size]

    def _chunk(
        self, token: int | None, text: str, reason: FinishReason | None, logprob: Logprob | None, is_first: bool
    ) -> Chunk:
        prompt_logprobs = None
        if is_first:
            self.first_token_seconds = perf_counter() - self.added_at
            prompt_logprobs = self.prompt_logprobs and list(self.prompt_logprobs)
        stats = self._stats() if reason else None
        return Chunk(self.request_index, token, text, reason, self.sample_index, stats, logprob, prompt_logprobs)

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

"""Drafts by a smaller model with the same tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvplug.backends.base import Limits, Model, ModelRunner
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.request import Request
from kvplug.runtime.speculative.drafts import Branches, Drafter

# The least probability, by the small model, of a branch that is worth another of its steps, and of a second choice.
WORTH_A_STEP, WORTH_A_TOKEN = 0.3, 0.1


@dataclass
class _Guess:
    """The greedy chain, and second choices beside it."""

    chain: list[int] = field(default_factory=list)
    others: Branches = field(default_factory=list)
    chance: float = 1.0

    def extend(self, logits: Array) -> None:
        with np.errstate(invalid="ignore"):
            weights = np.exp(logits - logits.max())
        chances, best = self.chance * weights / weights.sum(), int(weights.argmax())
        self.chance, chances[best] = chances[best], 0
        if chances[second := int(chances.argmax())] >= WORTH_A_TOKEN:
            self.others.append([*self.chain, second])
        self.chain.append(best)


class DraftModel(Drafter):
    """Its cache has the model's own block numbers, so prefixes, pre-emption and eviction serve both at once."""

    def __init__(self, model: Model, target_vocab_size: int) -> None:
        self._model, self._limits = model, model.limits
        self._vocab_size = min(model.manifest.vocab_size, target_vocab_size)  # they may be padded differently
        self._runner: ModelRunner | None = None
        self._guesses: dict[Request, _Guess] = {}

    def narrowed(self, limits: Limits) -> Limits:
        own = self._limits
        if own.block_size != limits.block_size:
            raise KvplugError(
                f"The draft model has blocks of {own.block_size} tokens, but the model of {limits.block_size}. "
                "Build both with the same --block-size."
            )
        return limits._replace(
            max_blocks=min(limits.max_blocks, own.max_blocks),
            usual_blocks=min(limits.usual_blocks, own.usual_blocks),
            max_batch=min(limits.max_batch, own.max_batch),
        )

    def resize(self, num_blocks: int) -> None:
        self._runner = None  # so that there are never two
        self._runner = self._model.runner(num_blocks)

    def propose(self, step: Mapping[Request, Segment], budgets: Mapping[Request, int]) -> Mapping[Request, Branches]:
        self._guesses = {request: _Guess() for request in budgets if request.cached <= self._limits.max_context}
        while step:
            logits, step = self._run(step), {}
            for request in logits.keys() & self._guesses.keys():
                (guess := self._guesses[request]).extend(logits[request])
                end = request.cached + len(guess.chain)
                has_room = len(guess.chain) < budgets[request] and end <= self._limits.max_context
                if has_room and guess.chance >= WORTH_A_STEP:
                    step[request] = Segment(guess.chain[-1:], end - 1, request.blocks)
        return {request: [guess.chain, *guess.others] for request, guess in self._guesses.items()}

    def follow(self, last_nodes: Mapping[Request, int]) -> None:
        """It has cached its chain but for the end. So it lacks at most the last accepted token."""
        self._run(
            {
                request: Segment([request.tokens[request.cached - 1]], request.cached - 1, request.blocks)
                for request, guess in self._guesses.items()
                if last_nodes[request] >= len(guess.chain)
            }
        )

    def _run(self, step: Mapping[Request, Segment]) -> dict[Request, Array]:
        """The logits after each segment. What lies past its own context is left out."""
        context, last_token = self._limits.max_context, self._vocab_size - 1
        segments = {
            request: Segment([min(token, last_token) for token in tokens[: context - start]], start, blocks)
            for request, (tokens, start, blocks, *_) in step.items()
            if start < context
        }
        if self._runner is None:
            return {}
        logits: dict[Request, Array] = {}
        for piece in _pieces(segments, self._limits.max_tokens):
            rows = self._runner.run(pack_step(list(piece.values()), self._runner.block_size))
            logits.update(zip(piece, rows[:, : self._vocab_size], strict=True))
        return logits


def _pieces(step: Mapping[Request, Segment], most_tokens: int) -> Iterator[dict[Request, Segment]]:
    """They keep the step's order, in which a shared block is written before it is read."""
    piece, room = {}, most_tokens
    for request, (tokens, start, blocks, *_) in step.items():
        while taken := min(room, len(tokens)):
            piece[request] = Segment(tokens[:taken], start, blocks)
            tokens, start, room = tokens[taken:], start + taken, room - taken
            if not room:
                yield piece
                piece, room = {}, most_tokens
    if piece:
        yield piece

"""Drafts from a smaller model with the same tokenizer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvplug.backends.base import Limits, Model, ModelRunner
from kvplug.backends.states import Moves
from kvplug.errors import KvplugError
from kvplug.model.sampling import RowResult, RowSettings, Sample
from kvplug.model.spec import CacheSize, ModelSpec
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.drafts import Branches, Drafter, with_drafts

# Both are probabilities of a whole branch, by the draft model.
MIN_CHAIN_PROBABILITY = 0.3  # to be worth another step of the draft model
MIN_ALTERNATIVE_PROBABILITY = 0.1  # for a second choice to be worth a draft token


@dataclass
class _Proposal:
    """The greedy chain of drafts, and the second choices that branch off it."""

    root: Segment
    draft_slots: list[int]
    chain: list[int] = field(default_factory=list)
    alternatives: Branches = field(default_factory=list)
    probability: float = 1.0

    def extend(self, top: Sample) -> None:
        if self.probability * top.second_probability >= MIN_ALTERNATIVE_PROBABILITY:
            self.alternatives.append([*self.chain, top.second_token])
        self.probability *= top.probability
        self.chain.append(top.token)

    def segment(self, token: int, depth: int) -> Segment:
        """Return the segment of a token that is this many after the root, and follows the one before it."""
        return with_drafts(self.root, [token] * (depth + 1), self.draft_slots).part(depth, depth + 1)


class DraftModel(Drafter):
    """Drafts with a second model, whose cache uses the target's block and slot numbers.

    So the scheduler's prefix caching, pre-emption and eviction serve both caches at once.
    """

    def __init__(self, model: Model, target_vocab_size: int) -> None:
        self._model = model
        self._limits = model.limits
        self._vocab_size = min(model.manifest.vocab_size, target_vocab_size)  # they may be padded differently
        self._runner: ModelRunner | None = None
        self._proposals: dict[Sequence, _Proposal] = {}

    @property
    def specs(self) -> list[ModelSpec]:
        return [self._model.manifest.spec]

    def shared_limits(self, limits: Limits) -> Limits:
        own = self._limits
        if own.block_size != limits.block_size:
            raise KvplugError(
                f"The draft model has blocks of {own.block_size} tokens, but the model of {limits.block_size}. "
                "Build both with the same --block-size."
            )
        if limits.device_blocks and own.device_blocks:
            # Each model has counted on all of the GPU's free memory, but a block is needed in both caches.
            both = limits.device_blocks * own.device_blocks // (limits.device_blocks + own.device_blocks)
            own = own._replace(max_blocks=min(own.max_blocks, both), usual_blocks=min(own.usual_blocks, both // 2))
            own = own._replace(max_slots=max(limits.max_slots * own.max_slots // (limits.max_slots + own.max_slots), 1))
        return limits._replace(
            max_blocks=min(limits.max_blocks, own.max_blocks),
            usual_blocks=min(limits.usual_blocks, own.usual_blocks),
            max_batch=min(limits.max_batch, own.max_batch),
            max_slots=min(limits.max_slots, own.max_slots),
            pool_blocks=min(limits.pool_blocks, own.pool_blocks),
        )

    def allocate(self, size: CacheSize) -> None:
        self._runner = None  # frees the old cache before the new one is allocated
        self._runner = self._model.runner(*size)

    def resize(self, size: CacheSize, moves: Moves) -> None:
        assert self._runner, "the engine calls allocate first"
        self._runner.resize(size, moves)

    def propose(self, step: Mapping[Sequence, Segment], budgets: Mapping[Sequence, int]) -> Mapping[Sequence, Branches]:
        context = self._limits.max_context
        self._proposals = {
            sequence: _Proposal(step[sequence], list(sequence.draft_slots))
            for sequence in budgets
            if sequence.num_cached <= context
        }
        while step:
            results = self._run(step)
            step = {}
            for sequence in results.keys() & self._proposals.keys():
                proposal = self._proposals[sequence]
                proposal.extend(_top_two(results[sequence], self._vocab_size))
                end = sequence.num_cached + len(proposal.chain)
                has_room = len(proposal.chain) < budgets[sequence] and end <= context
                if has_room and proposal.probability >= MIN_CHAIN_PROBABILITY:
                    step[sequence] = proposal.segment(proposal.chain[-1], len(proposal.chain))
        return {sequence: [proposal.chain, *proposal.alternatives] for sequence, proposal in self._proposals.items()}

    def accept(self, last_nodes: Mapping[Sequence, int]) -> None:
        """Cache the last accepted token where it is missing. `propose` has cached all of a chain but its end."""
        self._run(
            {
                sequence: proposal.segment(
                    sequence.tokens[sequence.num_cached - 1], sequence.num_cached - 1 - proposal.root.start
                )
                for sequence, proposal in self._proposals.items()
                if last_nodes[sequence] >= len(proposal.chain)
            }
        )

    def _run(self, step: Mapping[Sequence, Segment]) -> dict[Sequence, RowResult]:
        """Return the result after each segment, leaving out what lies past the draft model's context."""
        assert self._runner, "the engine calls allocate before any step"
        context = self._limits.max_context
        last = self._vocab_size - 1
        segments = {
            sequence: segment._replace(tokens=[min(token, last) for token in segment.tokens[: context - segment.start]])
            for sequence, segment in step.items()
            if segment.start < context
        }
        settings = RowSettings(vocab_size=self._vocab_size, top_two=True)
        results: dict[Sequence, RowResult] = {}
        for part in _split(segments, self._limits.max_tokens):
            rows = self._runner.sample(pack_step(list(part.values()), self._runner.block_size), [settings] * len(part))
            results.update(zip(part, rows, strict=True))
        return results


def _top_two(result: RowResult, vocab_size: int) -> Sample:
    """Return the two likeliest tokens, which a GPU has found already."""
    if isinstance(result, Sample):
        return result
    logits = result[:vocab_size]
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max())
    probabilities = weights / weights.sum()
    best = int(weights.argmax())
    probability = float(probabilities[best])
    probabilities[best] = 0
    second = int(probabilities.argmax())
    return Sample(best, float(logits[best]), probability, second, float(probabilities[second]))


def _split(step: Mapping[Sequence, Segment], max_tokens: int) -> Iterable[dict[Sequence, Segment]]:
    """Split a step into smaller ones. They keep its order, in which a shared block is written before it is read."""
    parts: dict[int, dict[Sequence, Segment]] = {}
    packed = 0
    for sequence, segment in step.items():
        first = 0
        while first < len(segment.tokens):
            end = min(first + max_tokens - packed % max_tokens, len(segment.tokens))
            parts.setdefault(packed // max_tokens, {})[sequence] = segment.part(first, end)
            packed += end - first
            first = end
    return parts.values()

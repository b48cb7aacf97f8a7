"""Drafts from a smaller model with the same tokenizer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kvplug.backends.base import Limits, Model, ModelRunner
from kvplug.errors import KvplugError
from kvplug.model.sampling import RowResult, RowSettings, Sample
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.drafts import Branches, Drafter

# Both are probabilities of a whole branch, by the draft model.
MIN_CHAIN_PROBABILITY = 0.3  # to be worth another step of the draft model
MIN_ALTERNATIVE_PROBABILITY = 0.1  # for a second choice to be worth a draft token


@dataclass
class _Proposal:
    """The greedy chain of drafts, and the second choices that branch off it."""

    chain: list[int] = field(default_factory=list)
    alternatives: Branches = field(default_factory=list)
    probability: float = 1.0

    def extend(self, top: Sample) -> None:
        if self.probability * top.second_probability >= MIN_ALTERNATIVE_PROBABILITY:
            self.alternatives.append([*self.chain, top.second_token])
        self.probability *= top.probability
        self.chain.append(top.token)


class DraftModel(Drafter):
    """Drafts with a second model, whose cache uses the target's block numbers.

    So the scheduler's prefix caching, pre-emption and eviction serve both caches at once.
    """

    def __init__(self, model: Model, target_vocab_size: int) -> None:
        self._model = model
        self._limits = model.limits
        self._vocab_size = min(model.manifest.vocab_size, target_vocab_size)  # they may be padded differently
        self._runner: ModelRunner | None = None
        self._proposals: dict[Sequence, _Proposal] = {}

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
        return limits._replace(
            max_blocks=min(limits.max_blocks, own.max_blocks),
            usual_blocks=min(limits.usual_blocks, own.usual_blocks),
            max_batch=min(limits.max_batch, own.max_batch),
        )

    def resize(self, num_blocks: int, keep: bool) -> None:
        smaller = self._runner if keep else None
        self._runner = None  # frees a cache that is not kept before the new one is allocated
        self._runner = self._model.runner(num_blocks)
        if smaller:
            self._runner.take_blocks(smaller)

    def propose(self, step: Mapping[Sequence, Segment], budgets: Mapping[Sequence, int]) -> Mapping[Sequence, Branches]:
        context = self._limits.max_context
        self._proposals = {sequence: _Proposal() for sequence in budgets if sequence.num_cached <= context}
        while step:
            results = self._run(step)
            step = {}
            for sequence in results.keys() & self._proposals.keys():
                proposal = self._proposals[sequence]
                proposal.extend(_top_two(results[sequence], self._vocab_size))
                end = sequence.num_cached + len(proposal.chain)
                has_room = len(proposal.chain) < budgets[sequence] and end <= context
                if has_room and proposal.probability >= MIN_CHAIN_PROBABILITY:
                    step[sequence] = Segment(proposal.chain[-1:], end - 1, sequence.blocks)
        return {sequence: [proposal.chain, *proposal.alternatives] for sequence, proposal in self._proposals.items()}

    def accept(self, last_nodes: Mapping[Sequence, int]) -> None:
        """Cache the last accepted token where it is missing. `propose` has cached all of a chain but its end."""
        self._run(
            {
                sequence: Segment([sequence.tokens[sequence.num_cached - 1]], sequence.num_cached - 1, sequence.blocks)
                for sequence, proposal in self._proposals.items()
                if last_nodes[sequence] >= len(proposal.chain)
            }
        )

    def _run(self, step: Mapping[Sequence, Segment]) -> dict[Sequence, RowResult]:
        """Return the result after each segment, leaving out what lies past the draft model's context."""
        assert self._runner, "the engine calls resize before any step"
        context = self._limits.max_context
        segments = {
            sequence: Segment([min(token, self._vocab_size - 1) for token in tokens[: context - start]], start, blocks)
            for sequence, (tokens, start, blocks, *_) in step.items()
            if start < context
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
    for sequence, (tokens, start, blocks, *_) in step.items():
        while taken := tokens[: max_tokens - packed % max_tokens]:
            parts.setdefault(packed // max_tokens, {})[sequence] = Segment(taken, start, blocks)
            tokens = tokens[len(taken) :]
            start += len(taken)
            packed += len(taken)
    return parts.values()

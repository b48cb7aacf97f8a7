"""Any order of adding, stepping, cancelling, pre-empting, evicting and growing, over a tiny pool."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvplug.backends.cpu import CpuModel
from kvplug.runtime.cache.block_manager import BlockManager
from kvplug.runtime.engine import Engine
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.scheduler import Scheduler, _is_overdue
from kvplug.runtime.sequence import Request
from kvplug.runtime.speculative.draft_model import DraftModel
from kvplug.runtime.speculative.lookup import PromptLookup
from kvplug_export import export
from support.models import greedy, load_source
from support.toy_model import VOCAB_SIZE, Greedy, ToyModel, run_step

# Prompts are starts of these, so that they share prefixes.
TEXTS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(3, 40)).tolist()
TEXTS[1][:17] = TEXTS[0][:17]
PROMPTS = st.builds(lambda text, length: text[:length], st.sampled_from(TEXTS), st.integers(1, 40))


class Machine(RuleBasedStateMachine):
    def start(self, model, engine, alone):
        self.model, self.engine, self.alone, self.sequences, self.cancelled = model, engine, alone, [], set()

    def add_request(self, prompt, count, samples, is_short=False, penalty=0, is_scored=False):
        limits = self.engine.limits
        prompt = prompt[: limits.max_blocks * limits.block_size - count + 1]
        is_scored = is_scored and not 0 < limits.long_rope_after < len(prompt)
        shared = {"request": Request(is_short), "prompt_logprobs": [None] if is_scored else None}
        for _ in range(samples):
            self.sequences.append(Greedy(prompt, count, params=SamplingParams(frequency_penalty=penalty), **shared))
            self.engine.add(self.sequences[-1])

    @rule(prompt=PROMPTS, count=st.integers(1, 16), samples=st.integers(1, 3))
    def add(self, prompt, count, samples):
        self.add_request(prompt, count, samples)

    @rule(index=st.integers(0, 99), count=st.integers(1, 4))
    def go_on_from_an_answer(self, index, count):
        """As the next turn of a conversation does. Its hits are rows that drafts were moved into."""
        limits = self.engine.limits
        if self.sequences:
            tokens = self.sequences[index % len(self.sequences)].tokens
            room = min(limits.max_blocks * limits.block_size, limits.max_context) - count
            self.sequences.append(Greedy([*tokens[:room], 0], count))
            self.engine.add(self.sequences[-1])

    @rule(times=st.integers(1, 8))
    def step(self, times):
        for _ in range(times):
            run_step(self.engine)
            self.blocks_are_held_rightly()

    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        if unfinished := [sequence for sequence in self.sequences if not sequence.finished]:
            self.cancelled.add(sequence := unfinished[index % len(unfinished)])
            sequence.finished = True

    @rule(index=st.integers(0, 99))
    def preempt(self, index):
        if running := self.engine.scheduler.running:
            self.engine.scheduler.preempt(running[index % len(running)])

    @rule()
    def evict(self):
        self.engine.clear_cache()

    @invariant()
    def blocks_are_held_rightly(self):
        scheduler, size = self.engine.scheduler, self.engine.limits.block_size
        pool, uses = scheduler.block_manager, {}
        for sequence in scheduler.running:
            for index, block in enumerate(sequence.blocks):
                end = (index + 1) * size
                prefix = (*sequence.tokens[:end], sequence.uses_long_rope) if end <= sequence.num_cached else ()
                uses.setdefault(block, []).append(prefix)
        assert pool.ref_counts == [len(uses.get(block, ())) for block in range(len(pool.ref_counts))]
        assert sorted([*uses, *pool._free, *pool._evictable]) == list(range(len(pool.ref_counts)))
        for prefixes in uses.values():
            assert len(prefixes) == 1 or (len(set(prefixes)) == 1 and prefixes[0])
        assert not any(sequence.blocks for sequence in self.sequences if sequence not in scheduler.running)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        self.step(1)
        for _ in range(100 * len(self.sequences)):
            if not all(sequence.finished for sequence in self.sequences):
                self.step(1)
        for sequence in self.sequences:
            assert sequence.error is None
            count = len(sequence.answer) if sequence in self.cancelled else sequence.count
            penalty = sequence.sampler.params.frequency_penalty
            assert sequence.answer == self.alone(tuple(sequence.prompt), sequence.count, penalty or 0)[:count]
            self.seen.update(
                hit=bool(sequence.prefix_hits), accepted=sequence.accepted, rewound=sequence.drafted - sequence.accepted
            )
        assert self.engine.scheduler.block_manager.available == len(self.engine.scheduler.block_manager.ref_counts)


@pytest.fixture
def seen(monkeypatch):
    """What the runs got to, so that they cannot pass by missing it."""
    counts = Counter()

    def count(owner, method, name, when):
        original = getattr(owner, method)
        monkeypatch.setattr(
            owner,
            method,
            lambda self, *given, **named: counts.update({name: when(self)}) or original(self, *given, **named),
        )

    count(BlockManager, "allocate", "evicted", lambda pool: not pool._free)
    count(Scheduler, "preempt", "crowded out", lambda scheduler: not scheduler.block_manager.available)
    count(BlockManager, "grow", "grown", lambda pool: pool.available < pool.num_blocks)
    monkeypatch.setattr(Machine, "seen", counts, raising=False)
    return counts


EVENTS = {"hit", "accepted", "rewound", "evicted", "crowded out"}
TOY_EVENTS = {"moved", "grown", "for a short one", "overdue", "for a share", "scored across a pre-emption"}


def test_with_a_model_that_shows_any_wrong_row(seen, monkeypatch):
    monkeypatch.setattr("kvplug.runtime.engine.MIN_CACHE_BYTES", 2 * 4 * 12)
    monkeypatch.setattr("kvplug.runtime.scheduler.PATIENCE_STEPS", 2)
    must_give_way = Scheduler._must_give_way

    def counted(scheduler, waiting, is_urgent):
        if (candidates := must_give_way(scheduler, waiting, is_urgent)) and not scheduler._has_room([waiting]):
            seen["for a short one" if is_urgent else "overdue" if _is_overdue(waiting) else "for a share"] += 1
        return candidates

    monkeypatch.setattr(Scheduler, "_must_give_way", counted)

    class OnToy(Machine):
        @initialize(
            blocks=st.sampled_from([5, 8, 14, None]),
            max_tokens=st.sampled_from([64, 13, 3]),
            max_batch=st.sampled_from([8, 3]),
            long_rope_after=st.sampled_from([0, 10]),
            trees=st.booleans(),
            on_device=st.booleans(),
            draft=st.sampled_from(["model", "lookup", "short model", None]),
        )
        def open(self, blocks, max_tokens, max_batch, long_rope_after, trees, on_device, draft):
            limits = {"max_tokens": max(max_tokens, long_rope_after + 1), "max_batch": max_batch, "max_rows": 12}
            model, drafter = ToyModel(trees, on_device=on_device, long_rope_after=long_rope_after, **limits), None
            if draft == "lookup":
                drafter = PromptLookup()
            elif draft:
                drafter = DraftModel(ToyModel(noise=2, max_context=64 if draft == "model" else 18), VOCAB_SIZE)
            engine = Engine(model, blocks and 4 * blocks, drafter, draft_tokens=6)
            self.start(model, engine, cache(model.alone))

        @rule(
            prompt=PROMPTS,
            count=st.integers(1, 16),
            samples=st.integers(1, 5),
            is_short=st.booleans(),
            penalty=st.sampled_from([0, 1.5]),
            is_scored=st.booleans(),
        )
        def add_with_options(self, **options):
            self.add_request(**options)

        @rule(length=st.integers(14, 18))
        def preempt_a_prompt_that_is_being_scored(self, length):
            self.add_request(TEXTS[2][:length], count=1, samples=1, is_scored=True)
            self.step(1)
            if (sequence := self.sequences[-1]) in self.engine.scheduler.running:
                self.engine.scheduler.preempt(sequence)

        def teardown(self):
            super().teardown()
            for sequence in getattr(self, "sequences", ()):
                if sequence.prompt_logprobs and sequence.answer:
                    seen["scored across a pre-emption"] += 0 < sequence.preempted_at < len(sequence.prompt)
                    found = [entry.logprob for entry in sequence.prompt_logprobs[1:]]
                    np.testing.assert_allclose(found, self.model.logprobs(sequence.prompt), atol=1e-5)
            seen["moved"] += len(self.model.moves) if hasattr(self, "model") else 0

    run_state_machine_as_test(OnToy, settings=settings(max_examples=120, stateful_step_count=20, phases=["generate"]))
    assert set(+seen) == {*EVENTS, *TOY_EVENTS}


def test_with_an_exported_model_against_its_source(seen, llama_source, tmp_path, monkeypatch):
    export(llama_source, tmp_path / "model", speculative=True)
    model, source = CpuModel(tmp_path / "model"), load_source(llama_source)
    monkeypatch.setattr("kvplug.backends.cpu.BLOCK_SIZE", 4)
    monkeypatch.setattr(CpuModel, "limits", model.limits._replace(block_size=4, max_tokens=13))
    alone = cache(lambda prompt, count, _: greedy(source, list(prompt), count)[0])

    class OnLlama(Machine):
        @initialize(by_lookup=st.booleans())
        def open(self, by_lookup):
            drafter = PromptLookup() if by_lookup else DraftModel(model, model.manifest.vocab_size)
            self.start(model, Engine(model, 32, drafter, draft_tokens=4), alone)

    run_state_machine_as_test(OnLlama, settings=settings(max_examples=12, stateful_step_count=20))
    assert set(+seen) == EVENTS

"""Any order of adding, stepping, cancelling, pre-empting and evicting, over a tiny pool."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvplug.backends.cpu import CpuModel
from kvplug.runtime.cache.blocks import BlockPool
from kvplug.runtime.engine import Engine
from kvplug.runtime.scheduler import Scheduler
from kvplug.runtime.speculative.draft_model import DraftModel
from kvplug.runtime.speculative.lookup import PromptLookup
from kvplug_export import export
from support.models import greedy, load_source
from support.toy_model import VOCAB_SIZE, Greedy, ToyModel

# Prompts are starts of these, so that they share prefixes.
TEXTS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(3, 40)).tolist()
TEXTS[1][:17] = TEXTS[0][:17]


class Machine(RuleBasedStateMachine):
    def start(self, model, engine, alone):
        self.model, self.engine, self.alone, self.requests, self.cancelled = model, engine, alone, [], set()

    @rule(text=st.sampled_from(TEXTS), length=st.integers(1, 40), count=st.integers(1, 16), samples=st.integers(1, 3))
    def add(self, text, length, count, samples):
        limits = self.engine.limits
        length = min(length, limits.max_blocks * limits.block_size - count + 1)
        for _ in range(samples):
            self.requests.append(Greedy(text[:length], count))
            self.engine.add(self.requests[-1])

    @rule(index=st.integers(0, 99), count=st.integers(1, 4))
    def go_on_from_an_answer(self, index, count):
        """As the next turn of a conversation does. Its hits are rows that drafts were moved into."""
        limits = self.engine.limits
        if self.requests:
            tokens = self.requests[index % len(self.requests)].tokens
            room = min(limits.max_blocks * limits.block_size, limits.max_context) - count
            self.requests.append(Greedy([*tokens[:room], 0], count))
            self.engine.add(self.requests[-1])

    @rule(times=st.integers(1, 8))
    def step(self, times):
        for _ in range(times):
            self.engine.step()
            self.blocks_are_held_rightly()

    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        if unfinished := [request for request in self.requests if not request.finished]:
            self.cancelled.add(request := unfinished[index % len(unfinished)])
            request.finished = True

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
        pool, uses = scheduler.blocks, {}
        for request in scheduler.running:
            for index, block in enumerate(request.blocks):
                end = (index + 1) * size
                uses.setdefault(block, []).append((*request.tokens[:end], request.is_long) * (end <= request.cached))
        assert pool.holders == [len(uses.get(block, ())) for block in range(len(pool.holders))]
        assert sorted([*uses, *pool._free, *pool._idle]) == list(range(len(pool.holders)))
        for prefixes in uses.values():
            assert len(prefixes) == 1 or (len(set(prefixes)) == 1 and prefixes[0])
        assert not any(request.blocks for request in self.requests if request not in scheduler.running)

    def teardown(self):
        if not hasattr(self, "runner"):
            return
        self.step(1)
        for _ in range(100 * len(self.requests)):
            if not all(request.finished for request in self.requests):
                self.step(1)
        for request in self.requests:
            assert request.error is None
            count = len(request.answer) if request in self.cancelled else request.count
            assert request.answer == self.alone(tuple(request.prompt), request.count)[:count]
            self.seen.update(
                hit=bool(request.hits), accepted=request.accepted, rewound=request.drafted - request.accepted
            )
        assert self.engine.scheduler.blocks.available == len(self.engine.scheduler.blocks.holders)


@pytest.fixture
def seen(monkeypatch):
    """What the runs got to, so that they cannot pass by missing it."""
    counts = Counter()

    def count(owner, method, name, when):
        original = getattr(owner, method)
        monkeypatch.setattr(
            owner, method, lambda self, *given: counts.update({name: when(self)}) or original(self, *given)
        )

    count(BlockPool, "allocate", "evicted", lambda pool: not pool._free)
    count(Scheduler, "preempt", "crowded out", lambda scheduler: not scheduler.blocks.available)
    monkeypatch.setattr(Machine, "seen", counts, raising=False)
    return counts


EVENTS = {"hit", "accepted", "rewound", "evicted", "crowded out"}


def test_with_a_model_that_shows_any_wrong_row(seen):
    class OnToy(Machine):
        @initialize(
            blocks=st.sampled_from([5, 8, 14, None]),
            max_tokens=st.sampled_from([64, 13, 3]),
            max_batch=st.sampled_from([8, 3]),
            long_rope_after=st.sampled_from([0, 10]),
            trees=st.booleans(),
            draft=st.sampled_from(["model", "lookup", "short model", None]),
        )
        def open(self, blocks, max_tokens, max_batch, long_rope_after, trees, draft):
            limits = {"max_tokens": max(max_tokens, long_rope_after + 1), "max_batch": max_batch, "max_rows": 12}
            model, drafter = ToyModel(trees, long_rope_after=long_rope_after, **limits), None
            if draft == "lookup":
                drafter = PromptLookup()
            elif draft:
                drafter = DraftModel(ToyModel(noise=2, max_context=64 if draft == "model" else 18), VOCAB_SIZE)
            engine = Engine(model, blocks and 4 * blocks, drafter, draft_tokens=6)
            if not blocks:
                engine._least_blocks = 2  # so that it grows
            self.start(model, engine, cache(model.alone))

        def teardown(self):
            super().teardown()
            seen["moved"] += len(self.model.moves) if hasattr(self, "model") else 0

    run_state_machine_as_test(OnToy, settings=settings(max_examples=120, stateful_step_count=20))
    assert set(+seen) == {*EVENTS, "moved"}


def test_with_an_exported_model_against_its_source(seen, llama_source, tmp_path, monkeypatch):
    export(llama_source, tmp_path / "model", speculative=True)
    model, source = CpuModel(tmp_path / "model"), load_source(llama_source)
    monkeypatch.setattr("kvplug.backends.cpu.BLOCK_SIZE", 4)
    monkeypatch.setattr(CpuModel, "limits", model.limits._replace(block_size=4, max_tokens=13))
    alone = cache(lambda prompt, count: greedy(source, list(prompt), count)[0])

    class OnLlama(Machine):
        @initialize(by_lookup=st.booleans())
        def open(self, by_lookup):
            drafter = PromptLookup() if by_lookup else DraftModel(model, model.manifest.vocab_size)
            self.start(model, Engine(model, 32, drafter, draft_tokens=4), alone)

    run_state_machine_as_test(OnLlama, settings=settings(max_examples=12, stateful_step_count=20))
    assert set(+seen) == EVENTS

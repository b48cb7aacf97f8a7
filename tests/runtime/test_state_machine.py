"""Any order of adding, stepping, cancelling, pre-empting, evicting and growing, over a tiny pool."""

import inspect
import shutil
import textwrap
from collections import Counter
from functools import cache, partial
from random import Random

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvplug.backends.registry import open_model
from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView
from kvplug.model.spec import SLOTS
from kvplug.runtime.cache.block_manager import BlockManager
from kvplug.runtime.cache.cache import Cache
from kvplug.runtime.cache.recurrent import RecurrentManager
from kvplug.runtime.cache.window import WindowManager
from kvplug.runtime.engine import Engine
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.scheduler import Scheduler, _is_overdue
from kvplug.runtime.sequence import Request
from kvplug.runtime.speculative.draft_model import DraftModel
from kvplug.runtime.speculative.lookup import PromptLookup
from kvplug_export import export
from support.commands import run_json
from support.cuda_provider import cuda_provider
from support.families import save_family
from support.models import greedy, load_source
from support.toy_model import VOCAB_SIZE, Greedy, ToyModel, ToyRunner, run_step

# Prompts are starts of these, so that they share prefixes.
TEXTS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(3, 40)).tolist()
TEXTS[1][:17] = TEXTS[0][:17]
PROMPTS = st.builds(lambda text, length: text[:length], st.sampled_from(TEXTS), st.integers(1, 40))


def poison(buffer, blocks):
    if isinstance(buffer, DeviceView):
        poison(copy := buffer.download(), blocks)
        buffer.upload(copy)
        driver.call("cuStreamSynchronize", 0)
    else:
        buffer[blocks] = np.nan if buffer.dtype.kind == "f" else -7


class Machine(RuleBasedStateMachine):
    def start(self, model, engine, alone):
        self.model, self.engine, self.alone, self.sequences, self.cancelled = model, engine, alone, [], set()

    def add_request(self, prompt, count, samples, is_short=False, penalty=0, is_scored=False):
        limits = self.engine.limits
        prompt = prompt[: min(limits.max_blocks * limits.block_size, limits.max_context) - count + 1]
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
            self.poison_what_is_free()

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
        scheduler, plan = self.engine.scheduler, self.engine._plan
        for name, manager in scheduler.cache.managers.items():
            pool = manager.pool
            uses = self.uses_of_slots(manager) if name == SLOTS else self.uses_of_blocks(manager)
            assert pool.ref_counts == [len(uses.get(block, ())) for block in range(pool.num_blocks)]
            assert sorted([*uses, *pool._free, *pool._unlikely, *pool._evictable]) == list(range(pool.num_blocks))
            for prefixes in uses.values():
                assert len(prefixes) == 1 or (len(set(prefixes)) == 1 and prefixes[0])
            assert name != SLOTS or (pool.num_cached <= plan.max_snapshots and pool.num_blocks <= plan.max_slots)
        assert scheduler.cache.usage([])[1] <= plan.limits.max_blocks * plan.limits.block_size
        idle = [sequence for sequence in self.sequences if sequence not in scheduler.running]
        assert not any(sequence.blocks or sequence.window_blocks or sequence.draft_slots for sequence in idle)

    def uses_of_blocks(self, manager):
        uses = {}
        for sequence in self.engine.scheduler.running:
            for index, block in enumerate(manager.table(sequence)):
                end = (index + 1) * manager.block_size
                prefix = (*sequence.tokens[:end], sequence.uses_long_rope) if end <= sequence.num_cached else ()
                uses.setdefault(block, []).append(prefix)
        uses.pop(-1, None)
        return uses

    def uses_of_slots(self, manager):
        uses = {}
        for sequence in self.engine.scheduler.running:
            slots = manager._slots[sequence]
            uses.setdefault(slots.own, []).append(None)
            for snapshot in slots.held:
                uses.setdefault(snapshot, []).append(manager.pool._hash_of[snapshot])
        return uses

    def poison_what_is_free(self):
        """So that nothing can be right by reading what an earlier request left."""
        managers = self.engine.scheduler.cache.managers
        for runner in filter(None, [self.engine._runners.current, getattr(self.engine._drafter, "_runner", None)]):
            for state in runner.model.manifest.spec.all_states:
                poison(runner.states.buffers[state.name], managers[state.counted_by].pool._free)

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
        assert not any(manager.pool.used for manager in self.engine.scheduler.cache.managers.values())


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

    def after(owner, method, name, when):
        original = getattr(owner, method)

        def counted(*given):
            counts[name] += when(result := original(*given), *given)
            return result

        monkeypatch.setattr(owner, method, counted)

    count(BlockManager, "allocate", "evicted", lambda pool: not pool._free)
    count(
        Scheduler,
        "preempt",
        "crowded out",
        lambda scheduler: not all(m.pool.available for m in scheduler.cache.managers.values()),
    )
    count(BlockManager, "grow", "grown", lambda pool: pool.available < pool.num_blocks)
    after(BlockManager, "shrink", "shrunk", lambda moves, *_: bool(moves))
    after(Cache, "admit", "hit past a freed block", lambda _, __, sequence: -1 in sequence.window_blocks)
    after(Cache, "reserve_chunk", "chunk cut short", lambda reached, _, __, end: reached < end)
    after(Cache, "cached_tokens", "waited for a snapshot", lambda hits, *_: hits is None)
    after(
        RecurrentManager,
        "accept_drafts",
        "snapshot among drafts",
        lambda _, __, each, count: each.num_cached % 4 < count,
    )
    monkeypatch.setattr(Machine, "seen", counts, raising=False)
    return counts


EVENTS = {"hit", "accepted", "rewound", "evicted", "crowded out"}
TOY_EVENTS = {"moved", "grown", "for a short one", "overdue", "for a share", "scored across a pre-emption"}


LAYERS = {
    "full": {},
    "window": {"full": False, "window": 6},
    "full and window": {"window": 5},
    "recurrent": {"full": False, "recurrent": True},
    "hybrid": {"recurrent": True},
    "all three": {"window": 9, "recurrent": True},
}
WITH_WINDOWS = ["full and window", "window"]
WITH_STATES = ["hybrid", "recurrent", "all three"]
WINDOW_EVENTS = {"hit past a freed block", "shrunk", "chunk cut short"}
RECURRENT_EVENTS = {"waited for a snapshot", "snapshot among drafts"}


def run_toy_machine(kinds, seen, monkeypatch, examples):
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_CACHE_BYTES", 2 * 4 * 12)
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_POOL_BYTES", 8)
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_CHUNK_BLOCKS", 1)
    monkeypatch.setattr("kvplug.runtime.cache.sizing.PROMPT_TAIL", 8)
    monkeypatch.setattr("kvplug.runtime.cache.window.PROMPT_TAIL", 8)
    monkeypatch.setattr("kvplug.runtime.cache.recurrent.MIN_INTERVAL_BLOCKS", 2)
    monkeypatch.setattr("kvplug.runtime.cache.recurrent.PROMPT_END_MARGIN", 1)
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
            draft=st.sampled_from(["model", "lookup", "short model", "other model", None]),
            layers=st.sampled_from(kinds),
            other=st.sampled_from(kinds if kinds == ["full"] else list(LAYERS)),
            slots=st.sampled_from([(99, 20), (99, 2), (6, 6), (99, 0), (2, 2)]),
        )
        def open(self, blocks, max_tokens, max_batch, long_rope_after, trees, on_device, draft, layers, other, slots):
            limits = {"max_tokens": max(max_tokens, long_rope_after + 1), "max_batch": max_batch, "max_rows": 12}
            limits |= {"long_rope_after": long_rope_after, "max_slots": slots[0]}
            monkeypatch.setattr("kvplug.runtime.cache.sizing.MAX_SNAPSHOTS", slots[1])
            model, drafter = ToyModel(trees, on_device=on_device, **LAYERS[layers], **limits), None
            if draft == "lookup":
                drafter = PromptLookup()
            elif draft:
                own = LAYERS[other if draft == "other model" else layers]
                small = ToyModel(noise=2, max_context=18 if draft == "short model" else 64, max_tokens=11, **own)
                drafter = DraftModel(small, VOCAB_SIZE)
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

        @rule(prompt=PROMPTS, count=st.integers(6, 16))
        def go_on_as_an_answer_ends(self, prompt, count):
            """Its last snapshot, which a draft may have written, is still there."""
            self.add_request(prompt, count, samples=1)
            for _ in range(2 * count):
                if not self.sequences[-1].finished:
                    self.step(1)
            self.go_on_from_an_answer(-1, 4)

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

    run_state_machine_as_test(
        OnToy, settings=settings(max_examples=examples, stateful_step_count=20, phases=["generate"])
    )


def test_with_a_model_that_shows_any_wrong_row(seen, monkeypatch):
    run_toy_machine(["full"], seen, monkeypatch, 100)
    assert set(+seen) == {*EVENTS, *TOY_EVENTS}


def test_with_window_layers(seen, monkeypatch):
    run_toy_machine(WITH_WINDOWS, seen, monkeypatch, 80)
    assert set(+seen) >= {*EVENTS, *TOY_EVENTS, *WINDOW_EVENTS}


def test_with_recurrent_layers(seen, monkeypatch):
    run_toy_machine(WITH_STATES, seen, monkeypatch, 80)
    assert set(+seen) >= {*EVENTS, *TOY_EVENTS, *RECURRENT_EVENTS} - {"moved"}


RECURRENT_FAULTS = {
    "a new sequence reads what its slot held": (RecurrentManager.admit, "else -1", "else self.pool._free[-1]"),
    "a snapshot is a token late": (RecurrentManager.with_slots, "blocks * size - 1 -", "min(blocks * size, end - 1) -"),
    "a snapshot is read as it is written": (RecurrentManager.is_unwritten, "bool(prefix)", "False"),
    "rejected drafts stay in the state": (RecurrentManager.accept_drafts, "drafts[count - 1]", "drafts[-1]"),
    "the wrong draft becomes a snapshot": (RecurrentManager.accept_drafts, "1 - past_block", "1"),
    "a sequence keeps its slot": (RecurrentManager.release, "slots.own, ", ""),
    "snapshots pass their budget": (RecurrentManager._make_room_for_snapshot, "< self._max", "<= self._max"),
    "a pool grows without its contents": (ToyRunner.resize, "copy_blocks", "lambda *_: None"),
}
WINDOW_FAULTS = {
    "a block is freed within the window": (WindowManager._first_block, "self._behind", "self._behind + 1"),
    "a prefix matches without its window": (WindowManager.match, "self._behind", "self._behind + 1"),
    "a block behind the window stays in use": (WindowManager.begin_step, "[table[index]]", "[]"),
    "a pool shrinks without moving its blocks": (BlockManager.take_moves, "if old <", "if False and old <"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", RECURRENT_FAULTS | WINDOW_FAULTS)
def test_a_planted_fault_fails_the_machine(seen, monkeypatch, fault):
    method, right, wrong = (RECURRENT_FAULTS | WINDOW_FAULTS)[fault]
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1
    faulty = {}
    exec(source.replace(right, wrong), method.__globals__, faulty)
    monkeypatch.setattr(method, "__code__", faulty[method.__name__].__code__)
    with pytest.raises(AssertionError):
        run_toy_machine(WITH_WINDOWS if fault in WINDOW_FAULTS else WITH_STATES, seen, monkeypatch, 80)


# Gemma 4 has windows and shared caches, and Lara Mini a recurrent layer, a window layer and a full one.
# Ministral has windows too, and on the CPU its layers are single nodes.
GEMMA, LARA = "Gemma 4 E2B and E4B", "Lara Mini"
WITH_TREES = {"Ministral"}
EVENTS_OF = {
    "Ministral": EVENTS | {"hit past a freed block"},
    GEMMA: EVENTS | {"hit past a freed block"},
    LARA: EVENTS | RECURRENT_EVENTS | {"hit past a freed block"},
    "Qwen3.5": EVENTS | RECURRENT_EVENTS,
    "Falcon-H1": EVENTS | RECURRENT_EVENTS,
}


@pytest.fixture(scope="module")
def exported(exported_family, tmp_path_factory):
    @cache
    def exported(family):
        """Return its folder, and a function that gives transformers' tokens."""
        if family in WITH_TREES:
            root = tmp_path_factory.mktemp("machine")
            checkpoint, folder = save_family(root / "source", family), root / "model"
            export(checkpoint, folder, speculative=True)
        else:
            checkpoint, folder = exported_family(family)
        source = load_source(checkpoint)
        return folder, cache(lambda prompt, count, _: greedy(source, list(prompt), count)[0])

    return exported


def run_exported_machine(model, alone, monkeypatch, requests):
    """Take the rules in a seeded order. Hypothesis would spend a real model's few steps on trivial examples."""
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_POOL_BYTES", 1)
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_CHUNK_BLOCKS", 1)
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MAX_SNAPSHOTS", 6)
    monkeypatch.setattr("kvplug.runtime.cache.recurrent.PROMPT_END_MARGIN", 1)
    monkeypatch.setattr(type(model), "limits", model.limits._replace(block_size=4, max_tokens=13, max_batch=4))
    random = Random(0)
    for drafter in (DraftModel(model, model.manifest.vocab_size), PromptLookup()):
        machine = Machine()
        machine.start(model, Engine(model, 32, drafter, draft_tokens=3), alone)
        for index in range(requests):
            machine.add(random.choice(TEXTS)[: random.randint(2, 26)], random.randint(3, 9), samples=1 + index % 2)
            machine.step(random.randint(1, 4))
            for disturb in (machine.preempt, machine.cancel, partial(machine.go_on_from_an_answer, count=3)):
                if random.random() < 0.4:
                    disturb(random.randrange(99))
            machine.step(random.randint(1, 4))
            if index % 4 == 3:
                machine.evict()
        machine.teardown()
        assert machine.cancelled


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in ("Ministral", "Qwen3.5") else pytest.mark.exhaustive)
        for name in EVENTS_OF
    ],
)
def test_with_an_exported_model_against_its_source(seen, exported, monkeypatch, family):
    folder, alone = exported(family)
    monkeypatch.setattr("kvplug.backends.cpu.BLOCK_SIZE", 4)
    run_exported_machine(open_model(folder, threads=1), alone, monkeypatch, requests=16)
    assert set(+seen) >= EVENTS_OF[family]


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["cuda", "trt"])
@pytest.mark.parametrize("family", [GEMMA, LARA])
def test_with_an_exported_model_on_a_gpu(tensorrt, seen, exported, tmp_path, monkeypatch, family, backend):
    folder, alone = exported(family)
    monkeypatch.setattr("kvplug.backends.cuda.BLOCK_SIZE", 4)
    if backend == "trt":
        folder = shutil.copytree(folder, tmp_path / "model")
        run_json("build", folder, "--max-batch", 4, "--max-tokens", 13, "--max-context", 64, "--block-size", 4)
    with cuda_provider(monkeypatch):
        run_exported_machine(open_model(folder, backend), alone, monkeypatch, requests=6)
    assert set(+seen) >= EVENTS_OF[family]

"""Sharing the batch and the cache among requests, and growing the cache."""

from collections import Counter

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.model.spec import CacheSize
from kvplug.runtime.engine import Engine
from kvplug.runtime.results import EngineStats
from kvplug.runtime.sequence import Request
from kvplug.runtime.speculative.draft_model import DraftModel
from support.toy_model import VOCAB_SIZE, Greedy, ToyModel, ToyRunner, batch_of, run_step, run_to_the_end

TEXT, OTHER, THIRD = np.random.default_rng(1).integers(VOCAB_SIZE, size=(3, 64)).tolist()


def add(engine, prompt, count, samples=1, request=None):
    request = request or Request()
    sequences = [Greedy(prompt, count, request=request) for _ in range(samples)]
    for sequence in sequences:
        engine.add(sequence)
    return sequences


def run_steps(engine, count):
    for _ in range(count):
        run_step(engine)


def assert_all_finish_rightly(engine, model, sequences):
    for _ in range(3000):
        run_step(engine)
    assert [sequence.answer for sequence in sequences] == [model.alone(each.prompt, each.count) for each in sequences]


@pytest.mark.parametrize("max_new_tokens", [1, 1000])
@pytest.mark.parametrize("cache_tokens", [None, 1200])
def test_64_endless_samples_do_not_keep_a_request_waiting(tmp_path, max_new_tokens, cache_tokens):
    batch = batch_of(ToyModel(max_context=1100), tmp_path, cache_tokens=cache_tokens)
    batch.add(TEXT[:9], samples=64, max_new_tokens=100_000, temperature=3, seed=0)
    for _ in range(24):
        batch.step()
    stats = batch._shared.engine.stats()
    assert stats.preemptions if cache_tokens else stats.running == 64
    small = batch.add(OTHER[:30], max_new_tokens=max_new_tokens)
    assert small in [chunk.index for chunk in batch.step()]


def test_requests_come_to_equal_shares_of_the_batch():
    engine = Engine(model := ToyModel(max_batch=6))
    sequences = []
    for prompt, shares in ((TEXT, [6]), (OTHER, [3, 3]), (THIRD, [2, 2, 2])):
        sequences += add(engine, prompt[:5], 30, samples=7)
        run_steps(engine, 4)
        assert list(Counter(sequence.request for sequence in engine.scheduler.running).values()) == shares
    assert engine.stats().preemptions == 5
    assert_all_finish_rightly(engine, model, sequences)


@pytest.mark.parametrize("max_batch, cache_tokens, requests", [(8, None, 30), (8, 64, 1)], ids=["batch", "cache"])
def test_short_requests_pass_a_backlog_and_take_room_at_once(max_batch, cache_tokens, requests):
    engine = Engine(model := ToyModel(max_batch=max_batch), cache_tokens)
    sequences = [add(engine, TEXT[:57], 8)[0] for _ in range(requests)]
    run_steps(engine, 2)
    short = [add(engine, prompt[:9], 1, request=Request(is_short=True))[0] for prompt in (OTHER, THIRD)]
    run_step(engine)
    assert all(sequence.finished for sequence in short)
    assert_all_finish_rightly(engine, model, sequences + short)


def test_equal_requests_take_their_turns_without_preemption():
    engine = Engine(model := ToyModel(max_batch=3))
    sequences = [add(engine, TEXT[:length], 20)[0] for length in range(1, 12)]
    run_steps(engine, 21)
    assert [sequence.started for sequence in sequences] == [True] * 6 + [False] * 5
    assert_all_finish_rightly(engine, model, sequences)
    assert not engine.stats().preemptions


def test_a_request_that_has_waited_too_long_takes_the_oldest_ones_place(monkeypatch):
    monkeypatch.setattr("kvplug.runtime.scheduler.PATIENCE_STEPS", 10)
    engine = Engine(model := ToyModel(max_batch=2))
    sequences = [add(engine, prompt[:5], 50)[0] for prompt in (TEXT, OTHER, THIRD)]
    run_steps(engine, 12)
    assert [len(sequence.answer) for sequence in sequences] == [11, 12, 1]
    assert_all_finish_rightly(engine, model, sequences)


def test_endless_short_requests_do_not_starve_one_that_needs_the_whole_cache(monkeypatch):
    monkeypatch.setattr("kvplug.runtime.scheduler.PATIENCE_STEPS", 10)
    engine = Engine(model := ToyModel(max_batch=8, max_tokens=8), cache_tokens=32)
    (large,) = add(engine, TEXT[:29], 4)
    for step in range(400):
        if step % 2:
            add(engine, OTHER[:5], 4, request=Request(is_short=True))
        run_step(engine)
    assert large.answer == model.alone(large.prompt, 4)


def test_a_small_prompt_passes_a_long_one_but_the_long_ones_samples_wait_to_share_it():
    engine = Engine(model := ToyModel(max_tokens=12))
    sequences = add(engine, TEXT[:49], 2, samples=2)
    run_step(engine)
    sequences += add(engine, OTHER[:5], 3)
    run_step(engine)
    assert [len(sequence.answer) for sequence in sequences] == [0, 0, 1]
    assert_all_finish_rightly(engine, model, sequences)
    assert sequences[1].prefix_hits == 48


def test_the_stats_count_load_and_totals():
    engine = Engine(ToyModel(max_batch=2), cache_tokens=64)
    *_, cancelled = add(engine, TEXT[:9], 5, samples=4)
    assert engine.stats().waiting == 4
    cancelled.finished = True
    run_steps(engine, 2)
    assert engine.stats() == EngineStats(
        waiting=1,
        running=2,
        used_tokens=16,
        cache_tokens=64,
        steps=2,
        prompt_tokens=18,
        cached_tokens=8,
        new_tokens=4,
        preemptions=0,
    )


def growing(model, drafter=None):
    engine = Engine(model, drafter=drafter, draft_tokens=3)
    engine.scheduler.reset(CacheSize(1, 1, 1))
    return engine


def test_a_growing_cache_computes_nothing_again():
    engine = growing(model := ToyModel())
    sequences = add(engine, TEXT[:30], 20)
    run_steps(engine, 3)
    sequences += [add(engine, [number % VOCAB_SIZE], 12)[0] for number in range(40)]
    assert_all_finish_rightly(engine, model, sequences)
    assert sum(len(step.input_ids) for step in model.steps) == 49 + 40 * 12
    assert len(model.sizes) > 1


def test_the_cpus_caches_and_a_draft_models_keep_their_rows_as_they_grow(llama):
    model = CpuModel(llama)
    (expected,) = run_to_the_end(Engine(model), Greedy(range(3, 14), 70))
    (sequence,) = run_to_the_end(engine := growing(model, DraftModel(model, 259)), Greedy(range(3, 14), 70))
    assert (sequence.answer, engine.stats().cache_tokens) == (expected.answer, 128)
    assert sequence.accepted == sequence.drafted > 0


def test_without_room_for_two_caches_the_old_one_is_given_up_with_a_warning(monkeypatch):
    engine, resize = growing(model := ToyModel()), ToyRunner.resize
    sequences = add(engine, TEXT[:4], 4)
    run_step(engine)

    def refuse_once(*_):
        monkeypatch.setattr(ToyRunner, "resize", resize)
        raise KvplugError("There is not enough GPU memory.")

    monkeypatch.setattr(ToyRunner, "resize", refuse_once)
    with pytest.warns(UserWarning, match="computed again"):
        assert_all_finish_rightly(engine, model, sequences)

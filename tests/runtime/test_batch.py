"""The step-level API, samples, the prefix cache and speculation, through what users call."""

import gc
import pickle
import shutil
from collections import Counter
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import kvplug
from kvplug import KvplugError, RequestError
from kvplug.backends.cpu import CpuRunner
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.lookup import PromptLookup

PROMPT, OTHER = list(range(10, 50)), list(range(100, 107))
FREE = {"max_new_tokens": 12, "stop_tokens": []}


@pytest.fixture
def llm(llama):
    return kvplug.LLM(llama, cache_tokens=128)


def drained(batch):
    answers = {}
    while batch:
        for chunk in batch.step():
            answers.setdefault((chunk.index, chunk.sample), []).append(chunk.token)
    return answers


def alone(llm, prompt):
    return llm.generate([prompt], **FREE)[0].tokens


def test_requests_join_and_leave_between_steps(llm):
    batch = llm.batch()
    assert batch.step() == []
    assert [batch.add(PROMPT, **FREE), batch.add(OTHER, samples=2, **FREE)] == [0, 1]
    first = batch.step()
    assert [(chunk.index, chunk.sample) for chunk in first] == [(0, 0), (1, 0), (1, 1)]
    batch.cancel(1)
    batch.cancel(1)
    assert (batch.add(OTHER, **FREE), len(batch)) == (2, 2)
    assert drained(batch) == {(0, 0): alone(llm, PROMPT)[1:], (2, 0): alone(llm, OTHER)}


@pytest.mark.parametrize(
    "prompt, options, words",
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ([259], {}, "prompt holds 259, but a token id"),
        (OTHER, {"temperature": -1}, "temperature is -1"),
        (OTHER, {"temperature": 10**400}, "temperature is 1000"),
        (OTHER, {"samples": 0}, "samples is 0"),
        (OTHER, {"max_new_tokens": 123}, "needs a cache of 129 tokens, but there can be at most 128"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_disturbs_none(llm, prompt, options, words):
    batch = llm.batch()
    batch.add(PROMPT, **FREE)
    (first,) = batch.step()
    with pytest.raises(KvplugError, match=words):
        batch.add(prompt, **options)
    assert {(0, 0): alone(llm, PROMPT)[1:]} == drained(batch)
    assert first.token == alone(llm, PROMPT)[0]


def test_a_request_that_fails_raises_once_and_the_others_go_on(llm, monkeypatch):
    batch, run = llm.batch(), CpuRunner.run
    for prompt in (PROMPT, [5], OTHER):
        batch.add(prompt, **FREE)
    with monkeypatch.context() as patch:
        patch.setattr(CpuRunner, "run", lambda *given: run(*given) * np.float32([[1], [np.nan], [1]]))
        assert [chunk.index for chunk in batch.step()] == [0]
    with pytest.raises(RequestError, match="logit of nan") as caught:
        batch.step()
    assert caught.value.index == pickle.loads(pickle.dumps(caught.value)).index == 1
    assert drained(batch) == {(0, 0): alone(llm, PROMPT)[1:], (2, 0): alone(llm, OTHER)}


def test_ctrl_c_in_the_middle_of_a_last_token_leaves_no_request_open_for_ever(llm, monkeypatch):
    batch = llm.batch()
    batch.add(PROMPT, max_new_tokens=1)
    batch.add(OTHER, **FREE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sequence, "_stats", Mock(side_effect=KeyboardInterrupt))
        batch.step()
    with pytest.raises(RequestError, match="interrupted"):
        batch.step()
    assert drained(batch) == {(1, 0): alone(llm, OTHER)}


@pytest.mark.parametrize("kind", ["stream", "batch"])
def test_what_is_abandoned_stops_running(llm, kind):
    if kind == "stream":
        next(abandoned := llm.stream([PROMPT], **FREE))
    else:
        (abandoned := llm.batch()).add(PROMPT, **FREE)
        abandoned.step()
    (request,) = llm._shared.engine.scheduler.running
    del abandoned
    gc.collect(0)
    alone(llm, OTHER)
    assert (len(request.tokens), request.blocks, llm._shared._queues) == (len(PROMPT) + 1, [], {})


def test_samples_differ_repeat_with_their_seed_and_share_the_prompt(llm):
    options = {"temperature": 1.0, "seed": 3, **FREE}
    answers = llm.generate([PROMPT, OTHER], samples=3, **options)
    assert len({tuple(answer.tokens) for answer in answers}) == 6
    assert [answer.stats.cached_tokens for answer in answers] == [0, 32, 32, 0, 0, 0]
    assert llm.generate([PROMPT] * 3, **options) == answers[:3]
    batch = llm.batch()
    assert batch.add(OTHER, **options) == 0
    assert batch.add(OTHER, **options) == 1
    assert list(drained(batch).values()) == [answers[3].tokens] * 2


def test_the_next_turn_reuses_an_answer_whose_last_token_was_never_cached(llm):
    (first,) = llm.generate([PROMPT], max_new_tokens=8, stop_tokens=[])
    (second,) = llm.generate([conversation := PROMPT + first.tokens + OTHER], **FREE)
    llm.clear_cache()
    (fresh,) = llm.generate([conversation], **FREE)
    assert (second.stats.cached_tokens, fresh.stats.cached_tokens) == (32, 0)
    assert second == fresh


def test_an_answer_reports_its_counts_and_times(llm, monkeypatch):
    monkeypatch.setattr("kvplug.runtime.inputs.Sequence", partial(Sequence, added_at=100))
    monkeypatch.setattr("kvplug.runtime.sequence.perf_counter", iter([102, 102.5]).__next__)
    (answer,) = llm.generate([PROMPT], **FREE)
    assert answer.stats == kvplug.Stats(40, 0, 12, 0, 0, first_token_seconds=2, seconds=2.5, tokens_per_second=22)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "top_p": 0.9, "seed": 1, "samples": 4}], ids=str)
def test_drafts_change_no_answer_not_even_a_sampled_one(llm, llama, options):
    """The same draws from the same logits: so the distribution is the model's, exactly."""
    prompts, options = [PROMPT, [9, 8] * 10, "Hello, hello, hello"], {"max_new_tokens": 60, **options}
    expected, counts = llm.generate(prompts, **options), Counter()
    for draft in ("lookup", llama):
        answers = kvplug.LLM(llama, draft=draft).generate(prompts, **options)
        assert answers == expected
        counts[draft] = sum(answer.stats.accepted for answer in answers)
    assert min(counts.values()) > 0


@pytest.mark.parametrize("cut", ["stop", "length"])
def test_of_five_right_drafts_nothing_follows_the_second_when_it_ends_the_answer(llm, llama, monkeypatch, cut):
    first, *drafts = alone(llm, PROMPT)[:6]
    assert drafts[1] not in (first, drafts[0])
    monkeypatch.setattr(PromptLookup, "propose", lambda _, step, budgets: dict.fromkeys(budgets, (drafts,)))
    batch = kvplug.LLM(llama, draft="lookup", draft_tokens=5).batch()
    batch.add(PROMPT, **FREE | ({"stop_tokens": [drafts[1]]} if cut == "stop" else {"max_new_tokens": 3}))
    assert [chunk.token for chunk in batch.step()] == [first]
    chunks = batch.step()
    assert [(chunk.token, chunk.finish_reason) for chunk in chunks] == [(drafts[0], None), (drafts[1], cut)]
    assert (chunks[-1].stats.drafted, len(batch), batch.step()) == (5 if cut == "stop" else 1, 0, [])


@pytest.mark.parametrize(
    "options, words",
    [
        ({"draft": "look up"}, "draft is 'look up', but must be 'lookup' or a model folder"),
        ({"draft": 1}, "draft is 1"),
        ({"draft_tokens": 32}, "draft_tokens is 32, but must be an integer from 1 to 31"),
        ({"cache_tokens": 0}, "cache_tokens is 0"),
        ({"cache_tokens": 10**15}, "cache_tokens is 1000000000000000, but must be an integer from 1 to"),
    ],
)
def test_bad_settings_are_refused(llama, options, words):
    with pytest.raises(KvplugError, match=words):
        kvplug.LLM(llama, **options)


def test_too_large_a_tree_is_refused_before_the_model_is_opened(tmp_path):
    with pytest.raises(KvplugError, match="draft_tokens is 32"):
        kvplug.LLM(tmp_path / "nothing", draft="lookup", draft_tokens=32)


def test_a_draft_model_with_another_tokenizer_is_refused(llama, tmp_path):
    path = shutil.copytree(llama, tmp_path / "other") / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"aa":'))
    with pytest.raises(KvplugError, match="another tokenizer"):
        kvplug.LLM(llama, draft=path.parent)

"""Logprobs of new tokens and of prompts, against transformers' logits."""

import numpy as np
import pytest
import torch

import kvplug
from kvplug import InputError, RequestError
from kvplug.backends.cpu import CpuModel
from support.models import all_logits, load_source
from support.toy_model import ToyModel, batch_of
from support.vocabularies import byte_fallback, byte_level, opened

PROMPT = np.random.default_rng(0).integers(3, 259, 170).tolist()


@pytest.fixture(scope="module")
def source(llama_source):
    return load_source(llama_source)


def assert_as_transformers(source, prompt, answer, alternatives):
    tokens = prompt + answer.tokens
    expected = torch.log_softmax(torch.tensor(all_logits(source, tokens[:-1])), -1).numpy()
    first, *entries = [*answer.prompt_logprobs, *(answer.logprobs or ())]
    assert (first, [entry.token for entry in entries]) == (None, tokens[1:])
    for entry, row in zip(entries, expected, strict=True):
        found = [entry.logprob, *(other.logprob for other in entry.top)]
        np.testing.assert_allclose(found, [row[entry.token], *np.sort(row)[::-1][:alternatives]], atol=1e-4)
        np.testing.assert_allclose(found[1:], row[[other.token for other in entry.top]], atol=1e-4)


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 7}, {"max_rows": 3, "max_batch": 3}], ids=str)
def test_logprobs_are_the_raw_models_through_chunks_cached_prefixes_and_drafts(llama, source, monkeypatch, limit):
    monkeypatch.setattr(CpuModel, "limits", CpuModel(llama).limits._replace(**limit))
    llm = kvplug.LLM(llama, draft=llama)
    llm.generate([PROMPT], max_new_tokens=1)
    prompts = [PROMPT, PROMPT[:70], PROMPT[:1]]
    options = {"temperature": 0.3, "seed": 0, "repetition_penalty": 1.3, "logit_bias": {5: 3}, "ignore_eos": True}
    answers = llm.generate(prompts, samples=2, max_new_tokens=9, logprobs=3, prompt_logprobs=3, **options)
    for number, answer in enumerate(answers):
        assert_as_transformers(source, prompts[number // 2], answer, 3)
    assert answers == llm.generate(prompts, samples=2, max_new_tokens=9, **options)


def test_a_prompt_can_be_scored_with_no_new_token_even_if_it_fills_the_context(llama, source):
    llm = kvplug.LLM(llama)
    (answer,) = llm.generate([prompt := (PROMPT * 2)[:200]], max_new_tokens=0, prompt_logprobs=1)
    assert (answer.tokens, answer.text, answer.finish_reason, answer.stats.new_tokens) == ([], "", "length", 0)
    assert_as_transformers(source, prompt, answer, 1)
    assert llm.generate([prompt], max_new_tokens=1)[0].stats.cached_tokens == 192


def test_a_nan_in_a_prompts_logits_fails_its_request_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "support.toy_model._logits", lambda rows, _: np.float32([0, 1, np.nan if len(rows) == 2 else 0])
    )
    batch = batch_of(ToyModel(), tmp_path)
    batch.add([0, 1, 2], max_new_tokens=1)
    batch.add([0, 1, 2], max_new_tokens=1, prompt_logprobs=0)
    assert [chunk.index for chunk in batch.step()] == [0]
    with pytest.raises(RequestError, match="logit of nan"):
        batch.step()


def test_prompt_logprobs_past_long_ropes_threshold_are_refused(tmp_path):
    with pytest.raises(InputError, match="prompt_logprobs takes prompts of up to 10 tokens"):
        batch_of(ToyModel(long_rope_after=10), tmp_path).add([0] * 11, prompt_logprobs=0)


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_the_bytes_of_tokens_join_to_their_text(kind, tmp_path):
    raw, text = kind(), " a  é 😀😀\n\x00\N{REPLACEMENT CHARACTER}<|open|>"
    tokenizer = opened(raw, tmp_path)
    assert b"".join(map(tokenizer.token_bytes, raw.encode(text).ids)) == text.encode()
    assert tokenizer.token_bytes(raw.get_vocab_size()) == b""

"""Penalties, biases and minimum lengths, against transformers, and the model's generation config."""

import json
import shutil
from collections import Counter

import pytest
import torch

import kvplug
from kvplug import InputError, KvplugError, SamplingParams
from kvplug.runtime.sampling.generation_config import read_generation_config
from kvplug.runtime.text.stream import TextStream
from kvplug_export.io.user_edits import keep_edits
from support.models import all_logits, load_source
from support.vocabularies import byte_level, opened

PROMPT = [*range(40, 100), 7, 7, 9]
COUNT = 40
FREE = {"max_new_tokens": COUNT, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(llama):
    return kvplug.LLM(llama)


@pytest.fixture(scope="module")
def source(llama_source):
    return load_source(llama_source)


@pytest.fixture(scope="module")
def plain(llm):
    return tokens(llm, **FREE)


def tokens(llm, *params, **options):
    return llm.generate([PROMPT], *params, **options)[0].tokens


def of_transformers(source, **options):
    options = {"max_new_tokens": COUNT, "do_sample": False, "eos_token_id": None, **options}
    mask = torch.ones(1, len(PROMPT), dtype=torch.int64)
    return source.generate(torch.tensor([PROMPT]), attention_mask=mask, **options)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("penalty", [0.7, 1.2, 2.0])
def test_a_repetition_penalty_gives_transformers_tokens(llm, source, plain, penalty):
    assert (
        plain != tokens(llm, repetition_penalty=penalty, **FREE) == of_transformers(source, repetition_penalty=penalty)
    )


def test_a_bias_comes_before_the_penalty_as_in_transformers(llm, source, plain):
    biases = {plain[0]: -100.0, 7: 6.0, 200: 3.0}
    expected = of_transformers(
        source, sequence_bias=[[[token], bias] for token, bias in biases.items()], repetition_penalty=1.5
    )
    assert tokens(llm, logit_bias=biases, repetition_penalty=1.5, **FREE) == expected
    assert 7 in expected


@pytest.mark.parametrize("count", [3, 4, 9])
def test_min_tokens_gives_transformers_tokens(llm, source, plain, count):
    expected = of_transformers(source, eos_token_id=[plain[3]], min_new_tokens=count, pad_token_id=0)
    assert tokens(llm, max_new_tokens=COUNT, stop_tokens=[plain[3]], min_tokens=count) == expected
    assert (expected == plain[:4]) == (count == 3)


def test_a_stop_string_counts_only_after_min_tokens(tmp_path):
    raw = byte_level()
    stream = TextStream(opened(raw, tmp_path), [], ["b"], min_tokens=2)
    assert [stream.push([token], False) for token in raw.encode("abab").ids] == ["a", "b", "a", ""]
    assert stream.stopped


@pytest.mark.parametrize("presence, frequency", [(1.5, 0), (0, -0.7), (-2, 0.6)])
def test_presence_and_frequency_penalties_follow_openais_formula(llm, source, plain, presence, frequency):
    answer = tokens(llm, presence_penalty=presence, frequency_penalty=frequency, **FREE)
    for at, logits in enumerate(all_logits(source, PROMPT + answer[:-1])[len(PROMPT) - 1 :]):
        for token, count in Counter(answer[:at]).items():
            logits[token] -= presence + frequency * count
        assert answer[at] == logits.argmax()
    assert answer != plain


def test_ignore_eos_goes_past_the_models_stop_tokens_but_not_the_callers(llm):
    options = {"logit_bias": {0: 100}, "max_new_tokens": 3}
    assert tokens(llm, **options) == tokens(llm, ignore_eos=True, stop_tokens=[0], **options) == [0]
    assert tokens(llm, ignore_eos=True, **options) == [0, 0, 0]


def test_special_tokens_can_stay_in_the_text_but_the_stop_token_does_not(llm):
    options = {"logit_bias": {1: 50, 0: 100}, "min_tokens": 2}
    assert llm.generate([PROMPT], **options)[0].text == ""
    assert llm.generate([PROMPT], skip_special_tokens=False, **options)[0].text == "<|user|><|user|>"


def test_processors_give_the_same_tokens_in_a_batch_and_with_drafts(llm, llama, plain):
    params = SamplingParams(
        temperature=0.4, min_p=0.2, seed=1, repetition_penalty=1.1, frequency_penalty=0.2, logit_bias={9: 1}, **FREE
    )
    batch = kvplug.LLM(llama, draft=llama).batch()
    batch.add(PROMPT, **FREE)
    batch.add(PROMPT, params)
    chunks = [chunk for _ in range(COUNT) for chunk in batch.step()]
    answers = [[chunk.token for chunk in chunks if chunk.index == index] for index in (0, 1)]
    assert answers == [plain, tokens(llm, params)]
    assert 0 < chunks[-1].stats.accepted < chunks[-1].stats.drafted


def test_keywords_replace_the_fields_of_params(llm, plain):
    assert tokens(llm, SamplingParams(temperature=1, **FREE), temperature=0) == plain


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": float("nan")},
        {"frequency_penalty": "1"},
        {"temperature": None},
        {"logit_bias": [1]},
        {"logit_bias": {259: 1}},
        {"logit_bias": {"5": 1}},
        {"logit_bias": {5: float("nan")}},
        {"min_tokens": 300},
        {"ignore_eos": "no"},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"regex": "a", "json_schema": {}},
        {"min_tokens": 1, "regex": "a"},
        {"tools": ["a"]},
        {"tools": [{"name": "a"}]},
        {"chat_template_kwargs": {"messages": []}},
    ],
    ids=str,
)
def test_a_bad_option_is_named(llm, options):
    with pytest.raises(InputError) as caught:
        llm.stream([PROMPT], **options)
    assert (caught.value.name, caught.value.index) == (next(iter(options)), None)


def test_variables_and_tools_reach_the_template(llama_copy):
    (llama_copy / "chat_template.jinja").write_text("{{ tools[0].name }}{{ messages[0].content }}{{ mode }}")
    llm = kvplug.LLM(llama_copy)
    (answer,) = llm.generate("b", tools=[{"name": "a"}], chat_template_kwargs={"mode": "c"}, prompt_logprobs=0)
    assert (answer.stats.prompt_tokens, [entry.text for entry in answer.prompt_logprobs[1:]]) == (3, ["b", "c"])


def test_the_models_penalty_applies_by_default_but_its_temperature_does_not(llama_copy, source, plain):
    config = {"repetition_penalty": 2.0, "do_sample": True, "temperature": 5.0, "top_k": 7}
    (llama_copy / "generation_config.json").write_text(json.dumps(config))
    llm = kvplug.LLM(llama_copy)
    assert tokens(llm, **FREE) == of_transformers(source, repetition_penalty=2.0) != plain
    assert tokens(llm, repetition_penalty=1, **FREE) == plain
    assert llm._inputs.sampling_defaults == {"temperature": 5.0, "top_k": 7}


def test_an_edit_of_the_exported_generation_config_is_kept_and_used(llama, llama_copy, plain, tmp_path):
    (llama_copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [plain[2], 10**6]}))
    (notice,) = keep_edits(llama_copy, exported := shutil.copytree(llama, tmp_path / "exported"))
    assert "generation_config.json is kept" in notice
    assert tokens(kvplug.LLM(exported)) == plain[:3]


@pytest.mark.parametrize(
    "text, sampling",
    [
        ('\ufeff{"top_k": -1, "top_p": null, "other": []}', {"top_k": 0}),
        ('{"do_sample": false, "temperature": 0.6, "min_p": 0.1}', {"temperature": 0, "min_p": 0.1}),
    ],
)
def test_a_generation_config_is_read_as_servers_read_it(tmp_path, text, sampling):
    (tmp_path / "generation_config.json").write_text(text)
    assert read_generation_config(tmp_path).sampling == sampling


@pytest.mark.parametrize(
    "data, words",
    [
        (b'{"top_p": ', "Expecting value"),
        (b"\xff{}", "decode"),
        (b"[]", "not a JSON object"),
        (b'{"repetition_penalty": "1.1"}', "repetition_penalty is '1.1', but must be a number"),
        (b'{"temperature": NaN}', "temperature is nan"),
        (b'{"do_sample": "false"}', "do_sample is 'false'"),
        (b'{"eos_token_id": ["</s>"]}', "eos_token_id is"),
    ],
)
def test_a_damaged_generation_config_is_named(tmp_path, data, words):
    (tmp_path / "generation_config.json").write_bytes(data)
    with pytest.raises(KvplugError, match=f"generation_config.json cannot be used: .*{words}.*Correct the file"):
        read_generation_config(tmp_path)

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvplug
from kvplug import KvplugError
from kvplug.backends import cpu
from kvplug.runtime.sampling.sampler import Sampler
from support.models import byte_tokenizer, greedy, load_source

PROMPTS = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (1, 70, 16, 33, 5)]
FREE = {"max_new_tokens": 20, "stop_tokens": []}


@pytest.fixture(scope="module")
def llm(llama):
    return kvplug.LLM(llama)


@pytest.fixture(scope="module")
def expected(llama_source):
    source = load_source(llama_source)
    return [greedy(source, prompt, 20)[0] for prompt in PROMPTS]


def tokens(completions):
    return [completion.tokens for completion in completions]


def test_greedy_tokens_equal_the_sources_alone_and_in_a_batch(llm, expected):
    assert tokens(llm.generate(PROMPTS, **FREE)) == expected
    assert [llm.generate([prompt], **FREE)[0].tokens for prompt in PROMPTS] == expected


@pytest.mark.parametrize("limit", [{"max_tokens": 7}, {"max_batch": 2}, {"usual_blocks": 1}], ids=str)
def test_chunking_queueing_and_reusing_blocks_change_nothing(llama, expected, monkeypatch, limit):
    monkeypatch.setattr(cpu.CpuModel, "limits", cpu.CpuModel(llama).limits._replace(**limit))
    assert tokens(kvplug.LLM(llama).generate(PROMPTS, **FREE)) == expected


def test_a_cache_larger_than_memory_is_refused(llama, monkeypatch):
    monkeypatch.setattr(cpu, "physical_bytes", lambda: 4096)
    with pytest.raises(KvplugError, match="Lower max_new_tokens"):
        kvplug.LLM(llama).generate(PROMPTS)


def test_streams_and_threads_do_not_disturb_each_other(llm, expected):
    pairs = list(zip(llm.stream(PROMPTS[:1], **FREE), llm.stream(PROMPTS[1:2], **FREE), strict=True))
    assert [[chunk.token for chunk in chunks] for chunks in zip(*pairs, strict=True)] == expected[:2]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate([prompt], **FREE)[0].tokens, PROMPTS)) == expected


def test_a_stream_adds_up_to_the_decoded_tokens(llm, expected):
    chunks = list(llm.stream(PROMPTS[1:2], **FREE))
    assert [chunk.finish_reason for chunk in chunks] == [None] * 19 + ["length"]
    assert "".join(chunk.text for chunk in chunks) == byte_tokenizer().decode(expected[1], skip_special_tokens=True)


def test_a_stop_token_ends_its_own_answer(llm, expected):
    stop = next(token for token in expected[0][3:] if token not in expected[1])
    first, second = llm.generate(PROMPTS[:2], max_new_tokens=20, stop_tokens=[stop])
    assert (first.tokens, first.finish_reason) == (expected[0][: expected[0].index(stop) + 1], "stop")
    assert (second.tokens, second.finish_reason) == (expected[1], "length")


def test_a_stop_string_ends_the_text_before_it(llm):
    (whole,) = llm.generate("Hello", **FREE)
    stop = next(character for character in whole.text[2:] if character.isascii())
    (cut,) = llm.generate("Hello", stop=stop, **FREE)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_a_stop_string_may_spell_a_control_token(llm, monkeypatch):
    monkeypatch.setattr(Sampler, "sample", lambda *_: 1)
    (answer,) = llm.generate("Hello", stop="<|user|>", **FREE)
    assert (answer.tokens, answer.finish_reason) == ([1], "stop")


@pytest.mark.parametrize("threads", [0, 2.0, "2"])
def test_threads_must_be_a_count(llama, threads):
    with pytest.raises(KvplugError, match="threads is"):
        kvplug.LLM(llama, threads=threads)


def test_a_string_is_a_users_message_unless_chat_is_off(llm):
    tokenizer, conversation = byte_tokenizer(), [{"role": "user", "content": "Grüße {{ 1 }}"}]
    templated = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
    text, messages, ids = llm.generate(["Grüße {{ 1 }}", conversation, templated], **FREE)
    assert text.tokens == messages.tokens == ids.tokens
    plain, plain_ids = llm.generate(["Grüße", tokenizer.encode("Grüße")], chat=False, **FREE)
    assert plain == plain_ids


def test_an_empty_string_is_a_prompt_where_the_template_gives_it_tokens(llm):
    assert llm.generate([""], **FREE) == llm.generate([[{"role": "user", "content": ""}]], **FREE)


def test_a_seed_repeats_in_any_batch_but_twins_differ(llm):
    options = {"temperature": 1.0, "top_p": 0.9, **FREE}
    (alone,) = llm.generate([PROMPTS[2]], seed=3, **options)
    _, first, twin = llm.generate([PROMPTS[1], PROMPTS[2], PROMPTS[2]], seed=3, **options)
    assert alone == first != twin
    assert llm.generate([PROMPTS[2]], seed=4, **options) != [alone]
    assert llm.generate([PROMPTS[2]], **options) != llm.generate([PROMPTS[2]], **options)


@pytest.mark.parametrize("length, room", [(195, 6), (200, 1)])
def test_an_answer_ends_with_the_context(llm, length, room):
    (answer,) = llm.generate([[9] * length], max_new_tokens=10**12, stop_tokens=[])
    assert (len(answer.tokens), answer.finish_reason) == (room, "length")


def test_no_prompts_give_no_answers(llm):
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    "prompts, options, words",
    [
        (["ok", [9] * 201], {}, "prompt 1 has 201 tokens, but the model's context is 200"),
        (["x" * 500], {}, "prompt 0 has 503 tokens"),
        (["x" * 10**5], {}, "prompt 0 has over 400 tokens, but the model's context is 200"),
        (["x" * 10**5], {"chat": False}, "prompt 0 has over 400 tokens"),
        ([""], {"chat": False}, "prompt 0 is empty"),
        ([[259]], {}, "prompt 0 holds 259, but a token id"),
        ([[1.5]], {}, "prompt 0 holds 1.5, but a token id"),
        ([1, 2], {}, "put it in a list"),
        ([{"role": "user", "content": "x"}], {}, "put it in a list"),
        ([[{"role": "user"}]], {}, "needs a string 'role' and a string 'content'"),
        (None, {}, "prompts is of type NoneType"),
        (["\udcff"], {}, "not valid Unicode"),
        (["\udcff"], {"chat": False}, "not valid Unicode"),
        (["x"], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        (["x"], {"temperature": float("nan")}, "temperature is nan"),
        (["x"], {"top_p": 1.5}, "top_p is 1.5"),
        (["x"], {"top_k": -1}, "top_k is -1"),
        (["x"], {"seed": "a"}, "seed is 'a'"),
        (["x"], {"stop": [""]}, "not empty"),
        (["x"], {"stop_tokens": ["end"]}, "stop_tokens holds 'end', but a token id"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(llm, prompts, options, words):
    with pytest.raises(KvplugError, match=words):
        llm.stream(prompts, **options)


def test_a_refused_prompt_is_named_in_the_errors_fields_which_survive_pickling(llm):
    with pytest.raises(KvplugError) as caught:
        llm.stream(["ok", []])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.name, error.index, error.problem, str(error)) == ("prompt", 1, "is empty.", "prompt 1 is empty.")


def test_an_unknown_option_is_answered_with_the_known_ones(llm):
    with pytest.raises(TypeError, match=r"max_tokens is not an option\. They are: max_new_tokens, temperature"):
        llm.generate("x", max_tokens=3)


def test_without_a_tokenizer_only_token_ids_work(llama_copy, expected):
    (llama_copy / "chat_template.jinja").unlink()
    with pytest.raises(KvplugError, match="no chat template"):
        kvplug.LLM(llama_copy).generate("x", chat=True)
    (llama_copy / "tokenizer.json").unlink()
    llm = kvplug.LLM(llama_copy)
    assert tokens(llm.generate(PROMPTS, **FREE)) == expected
    with pytest.raises(KvplugError, match="token ids only"):
        llm.generate("x")

"""The sampling options, logprobs and structured output, over HTTP."""

import json
import re

import openai
import pydantic
import pytest

import kvplug
from support.servers import HELLO, MODEL, model_with, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
PROMPT = [40, 41, 42, 41]


@pytest.fixture(scope="module")
def llm():
    return kvplug.LLM(MODEL, threads=1)


def text_of(served, **options):
    return served.complete(PROMPT, extra_body={"max_tokens": 60, "seed": 1} | options).choices[0].text


def runtimes(llm, **options):
    return llm.generate([PROMPT], **{"max_new_tokens": 60, "seed": 1, "temperature": 1} | options)[0].text


@pytest.mark.parametrize(
    ("base", "option"),
    [
        ({}, {"min_p": 0.3}),
        ({"temperature": 0}, {"repetition_penalty": 2.0}),
        ({"temperature": 0}, {"presence_penalty": 2}),
        ({"temperature": 0}, {"frequency_penalty": 2}),
        ({}, {"logit_bias": {70: 5}}),
        ({"logit_bias": {0: 6}}, {"ignore_eos": True}),
        ({"logit_bias": {0: 6}}, {"min_tokens": 20}),
        ({"logit_bias": {1: 6}}, {"skip_special_tokens": False}),
    ],
    ids=str,
)
def test_each_option_gives_the_runtimes_tokens(served, llm, base, option):
    assert text_of(served, **base, **option) == runtimes(llm, **base, **option) != runtimes(llm, **base)


def test_stop_token_ids_add_to_the_models_own(served):
    for likely in (0, 70):
        usage = served.complete(logit_bias={likely: 100}, extra_body={"stop_token_ids": [70]}).usage
        assert usage.completion_tokens == 1


def test_fields_that_are_left_out_take_the_generation_config(tmp_path, llm):
    folder = model_with(tmp_path / "m")
    config = {"temperature": 0.5, "top_k": 5, "repetition_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(config | {"do_sample": True}))
    with serving(folder) as served:
        assert text_of(served) == runtimes(llm, **config) != runtimes(llm)
        assert text_of(served, temperature=1, top_k=-1, repetition_penalty=1) == runtimes(llm)


def test_chat_logprobs_are_the_runtimes_whole_and_streamed(served, llm):
    (answer,) = llm.generate([HELLO], max_new_tokens=12, temperature=1, seed=2, logprobs=3)
    options = {"max_tokens": 12, "seed": 2, "logprobs": True, "top_logprobs": 3}
    whole = served.chat(**options)
    type(whole).model_validate(whole.to_dict())
    streamed = [event.choices[0].logprobs for event in served.chat(stream=True, **options)]
    for entries in (whole.choices[0].logprobs.content, [one for part in streamed if part for one in part.content]):
        for entry, expected in zip(entries, answer.logprobs, strict=True):
            pairs = list(zip([entry, *entry.top_logprobs], [expected, *expected.top], strict=True))
            assert len(pairs) == 4
            assert all(bytes(ours.bytes) == theirs.bytes for ours, theirs in pairs)
            assert all(ours.logprob == pytest.approx(theirs.logprob, abs=1e-5) for ours, theirs in pairs)


def test_echo_gives_the_prompt_with_its_tokens_and_offsets(served):
    options = {"echo": True, "logprobs": 0, "logit_bias": {68: 100}}
    (choice,) = served.complete("aéc", max_tokens=2, **options).choices
    assert (choice.text, choice.logprobs.text_offset) == ("aécbb", [0, 1, 2, 2, 3, 4])
    assert choice.logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "c", "b", "b"]
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    events = [event.choices[0] for event in served.complete("aéc", max_tokens=2, stream=True, **options)]
    assert "".join(event.text for event in events) == choice.text
    assert [offset for event in events for offset in event.logprobs.text_offset] == choice.logprobs.text_offset

    scored = served.complete("aéc", max_tokens=0, n=2, **options)
    assert (scored.usage.prompt_tokens, scored.usage.completion_tokens) == (4, 0)
    for other in scored.choices:
        assert (other.text, other.finish_reason) == ("aéc", "length")
        assert other.logprobs.token_logprobs[1:] == pytest.approx(choice.logprobs.token_logprobs[1:4], abs=1e-5)
    assert [(one.text, one.logprobs) for one in served.complete([67], max_tokens=0, echo=True).choices] == [("a", None)]


def test_an_evaluation_harness_gets_transformers_log_likelihoods(llama, llama_source):
    """These are the requests of lm-evaluation-harness's `local-completions`, read as it reads them."""
    import torch

    from support.models import greedy, load_source

    source = load_source(llama_source)
    context = list(range(50, 90))
    prompts = [[*context, *greedy(source, context, 3)[0]], [*context, 7, 8, 9], [*context, 200]]
    with serving(llama) as served:
        for _ in range(2):  # the second time, the prefix cache has the context
            choices = served.complete(prompts, temperature=0, max_tokens=1, logprobs=1, seed=1234, echo=True).choices
            for prompt, choice in zip(prompts, choices, strict=True):
                with torch.no_grad():
                    rows = source(torch.tensor([prompt])).logits[0].log_softmax(-1)
                expected = sum(float(rows[at - 1, prompt[at]]) for at in range(len(context), len(prompt)))
                logprobs = choice.logprobs.token_logprobs[len(context) : -1]
                best = [max(top.values()) for top in choice.logprobs.top_logprobs[len(context) : -1]]
                assert sum(logprobs) == pytest.approx(expected, abs=1e-3)
                assert (logprobs == best) == (prompt is prompts[0])


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=0, le=8)


def test_the_client_parses_answers_into_a_model(served):
    choices = served.client.chat.completions.parse(
        model="org/m", messages=HELLO, response_format=Pet, n=8, seed=0
    ).choices
    assert [type(choice.message.parsed) for choice in choices] == [Pet] * 8


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {95: 100}}, "{}"),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"grammar": 'start: "a" | "b"'}, "a|b"),
        ({"structured_outputs": {"choice": ['"yes"', "né"]}}, '"yes"|né'),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
    ],
    ids=str,
)
def test_each_constraint_is_followed(served, fields, pattern):
    assert re.fullmatch(pattern, text_of(served, **fields))


def nested(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def required(schema):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return {"tools": [tool], "tool_choice": "required"}


def test_a_bad_schema_is_a_400_that_names_the_cause_and_disturbs_no_one(endless):
    large = {"enum": [str(number) for number in range(30_000)]}
    second_bad = required({})
    second_bad["tools"].append({"type": "function", "function": {"name": "g", "parameters": {"type": "animal"}}})
    cases = [
        (formatted({"type": "animal"}), "response_format cannot be used: .*animal"),
        (formatted(nested(70)), "response_format is too deep"),
        (formatted(nested(300)), "response_format.json_schema.schema .* nested at most"),
        (formatted(large), "response_format is too large"),
        (second_bad, "tools cannot be used: in the parameters of 'g': Invalid type: animal$"),
        (required(nested(70)), r"tools\[0\].function.parameters is too deep"),
        (required(large), r"tools\[0\].function.parameters is too large"),
        ({"regex": "("}, "regex cannot be used"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs.grammar cannot be used"),
    ]
    with serving(endless, max_body_bytes=1 << 20) as served:
        alone = served.chat(temperature=0, max_tokens=100).choices[0].message.content[:-1]
        with served.chat(temperature=0, stream=True) as stream:
            for fields, cause in cases:
                with pytest.raises(openai.BadRequestError) as refused:
                    served.chat(stream=True, extra_body=fields)
                assert re.search(cause, refused.value.body["message"])
            text = ""
            while len(text) < len(alone):
                text += next(stream).choices[0].delta.content
            assert text.startswith(alone)
            assert served.sequences() == 1

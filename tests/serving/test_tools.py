"""Tool calls and reasoning through OpenAI's client, from a model that follows a script or only the grammar."""

import json
from contextlib import contextmanager

import pytest

from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.text.tokenizer import Tokenizer
from support.chat_templates import OPENS_THINKING, TEMPLATES, THINKING
from support.pages import ROOT, blocks
from support.servers import HELLO, model_with, serving

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Sky <|end|>", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture
def chatting(tmp_path, monkeypatch):
    """Serve a template. The model writes `served.script` if it is set, and `served.prompt` is its last prompt."""

    @contextmanager
    def chatting(template):
        folder = model_with(tmp_path / "m", template, max_context=4000)
        if template and "[ARGS]" in template:
            path = folder / "tokenizer.json"
            path.write_text(path.read_text().replace("<|user|>", "[TOOL_CALLS]").replace("<|assistant|>", "[ARGS]"))
        tokenizer = Tokenizer(folder, {})
        make_sequences = InputProcessor.make_sequences
        sample = Sampler.sample
        left = []

        def recording(inputs, prompts, params, **options):
            served.prompt = tokenizer.decode(prompts[0], skip_special_tokens=False)
            served.controls = sum(token < 3 for token in prompts[0])
            left[:] = [*tokenizer.encode(served.script), 0] if served.script else []
            return make_sequences(inputs, prompts, params, **options)

        def scripted(sampler, logits):
            logits = logits.copy()
            if left:
                logits[left.pop(0)] += 1000  # a grammar can still forbid it
            return sample(sampler, logits)

        monkeypatch.setattr(InputProcessor, "make_sequences", recording)
        monkeypatch.setattr(Sampler, "sample", scripted)
        with serving(folder) as served:
            served.script = None
            yield served

    return chatting


def both_ways(served, messages=HELLO, **options):
    """Return the choice of a whole answer, once the client has put the same one together from a stream."""

    def summary(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        reasoning = getattr(choice.message, "reasoning_content", None)
        return choice.message.content or "", reasoning, calls, choice.finish_reason

    whole = served.chat(messages, seed=1, **options)
    type(whole).model_validate(whole.to_dict())
    with served.client.chat.completions.stream(model="org/m", messages=messages, seed=1, **options) as stream:
        assert summary(stream.get_final_completion().choices[0]) == summary(whole.choices[0])
    return whole.choices[0]


def test_a_template_that_ignores_tools_gets_the_documented_prompt_and_a_round_trip(chatting):
    with chatting(None) as served:
        served.script = f"Wait.\n{CALL}\n{CALL}"
        choice = both_ways(served, tools=TOOLS)
        first, second = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
        assert (first.function.name, json.loads(first.function.arguments)) == ("weather", {"city": "Oslo"})
        assert first.id != second.id
        (documented,) = blocks(ROOT / "docs/serve.md", "text")
        assert all(line in served.prompt for line in documented.splitlines() if "..." not in line)

        served.script = "Sleet."
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Wet<|user|>"} for call in (first, second)]
        choice = both_ways(served, [*HELLO, choice.message, *results], tools=TOOLS)
        assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "Sleet.", None)
        result = "<tool_response>\nWet<|user|>\n</tool_response>"
        assert served.prompt.endswith(f"Wait.\n{CALL}\n{CALL}<|end|><|user|>{result}\n{result}<|end|><|assistant|>")
        assert served.controls == 8  # four ends of turns, and two each of the user and the assistant


@pytest.mark.parametrize("name", ["args", "xml"])
def test_required_and_named_calls_are_enforced_and_go_back_to_the_template(chatting, name):
    with chatting(TEMPLATES[name]) as served:
        choice = both_ways(served, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
        city = json.loads(call.function.arguments)["city"]
        served.chat([*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Wet"}], max_tokens=1)
        assert (f'[ARGS]{{"city": "{city}"}}' if name == "args" else f"<parameter=city>\n{city}\n") in served.prompt

        choices = served.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=24, seed=0).choices
        assert {call.function.name for choice in choices for call in choice.message.tool_calls} == {"weather", "time"}
        assert {(len(choice.message.tool_calls), choice.finish_reason) for choice in choices} == {(1, "tool_calls")}


def test_with_tool_choice_none_a_call_is_text_and_a_call_cut_short_says_so(chatting):
    with chatting(TEMPLATES["tagged"]) as served:
        served.script = CALL
        assert both_ways(served, tools=TOOLS, tool_choice="none").message.content == CALL
        (choice,) = served.chat(tools=TOOLS, max_tokens=CALL.index("Oslo")).choices
        assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "')
        (choice,) = served.chat(tools=TOOLS, stop="Oslo").choices
        assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("stop", '{"city": "')


@pytest.mark.parametrize(("template", "count"), [(TEMPLATES["tagged"], 2), (None, 1)], ids=["trained", "untrained"])
def test_only_a_model_that_knows_calls_may_repeat_a_required_one(chatting, template, count):
    with chatting(template) as served:
        served.script = f"{CALL}\n{CALL}"
        (choice,) = served.chat(tools=TOOLS, tool_choice="required").choices
        assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", count)


def test_reasoning_is_apart_from_the_answer_and_can_be_turned_off(chatting):
    with chatting(THINKING) as served:
        served.script = "<think>\nHm.\n</think>\n\nSo."
        message = both_ways(served).message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "So.")
        assert served.chat([*HELLO, message, *HELLO], max_tokens=1).choices
        served.chat(max_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        assert served.prompt.endswith("<think></think>")


def test_a_response_format_starts_after_reasoning_that_the_template_opened(chatting):
    with chatting(OPENS_THINKING) as served:
        served.script = "Hm.\n</think>\n\ntrue"
        response_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "boolean"}}}
        message = both_ways(served, response_format=response_format).message
        assert (message.reasoning_content, message.content) == ("Hm.", "true")
        served.script = "Hm.\n</think>\n\nmaybe"
        assert served.chat(response_format=response_format).choices[0].message.content in ("true", "false")


def test_the_manuals_clients(chatting, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {}
    with chatting(None) as served:
        scripts = ["Rayleigh.", '{"name": "Lima", "country": "Peru"}', CALL]
        for snippet, served.script in zip(blocks(ROOT / "docs/serve.md", "python"), scripts, strict=True):
            exec(snippet.replace("http://127.0.0.1:8000/v1", served.url).replace('"smol"', '"org/m"'), names)
    assert capsys.readouterr().out.startswith("Rayleigh.name='Lima' country='Peru'")
    assert "Oslo" in names["messages"][-1]["content"]

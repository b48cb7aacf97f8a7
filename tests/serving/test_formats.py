"""Each format of tool calls and reasoning is found from its template, read however it is cut, and enforced."""

import json
import re
from functools import cache
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from kvplug.errors import InputError
from kvplug.runtime.sampling.params import SamplingParams
from kvplug_serve.chat.markers import MarkedStream
from kvplug_serve.chat.plan import ChatPlanner, constrained
from kvplug_serve.chat.reader import OutputReader
from kvplug_serve.protocol import ApiError, Delta, ToolUse
from support.chat_templates import HARMONY, OPENS_THINKING, TEMPLATES, THINKING, TOKENS, UNKNOWN
from support.schemas import DIGIT, closed
from support.vocabularies import TURNS, byte_level, opened

SOURCES = TEMPLATES | {"harmony": HARMONY, "thinking": THINKING, "opens": OPENS_THINKING, "fallback": TURNS}
PARAMETERS = {
    "type": "object",
    "$defs": {"Unit": {"enum": ["c", "f"]}},
    "properties": {
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "city": {"type": "string", "maxLength": 40},
        "unit": {"$ref": "#/$defs/Unit"},
        "code": {"anyOf": [{"type": "string", "pattern": "^[0-9/]{2}$"}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city"],
}
FUNCTIONS = {"get": PARAMETERS, "get-time": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in FUNCTIONS.items()]
CALLS = [
    ("get", {"days": 3, "city": '7 "é" \\ }], x\n<', "unit": "c", "code": "12", "flags": [True]}),
    ("get-time", {}),
    ("get", {"city": "7", "code": None}),
]
QUESTION = {"role": "user", "content": "Weather?"}
AUTO = ToolUse(TOOLS)


class Model:
    """A tokenizer with a template. Its markers are plain text, added tokens or control tokens."""

    def __init__(self, folder, source, markers):
        self.raw = byte_level()
        if markers != "text":
            (self.raw.add_tokens if markers == "added" else self.raw.add_special_tokens)(
                [token for token in TOKENS if token in source or (source == HARMONY and token == "<|constrain|>")]
            )
        self.tokenizer = opened(self.raw, folder, source)
        self.planner = ChatPlanner(self.tokenizer, self.tokenizer.template)
        self.vocabulary = LLTokenizer(self.raw.to_str(), eos_token=self.raw.token_to_id("</s>"), slices=[])

    def plan(self, tool_use, messages=(QUESTION,), **options):
        messages, params = self.planner.prompt(list(messages), SamplingParams(**options), tool_use)
        prompt = self.tokenizer.encode_chat(messages, params.template_variables)
        return prompt, params, self.planner.layout(prompt, params, tool_use)

    def shown(self, tokens, layout):
        stream = MarkedStream(self.tokenizer, [], SamplingParams(), layout.markers)
        return "".join(stream.push([token], last=False) for token in tokens) + stream.push([], last=True)

    def read(self, text, tool_use=AUTO, **options):
        *_, layout = self.plan(tool_use, **options)
        return read(layout, self.shown(self.raw.encode(text).ids, layout))

    def random_output(self, seed, tool_use, **options):
        """Read the output of a model that picks at random among the tokens that the grammar allows."""
        _, params, layout = self.plan(tool_use, **options)
        matcher = LLMatcher(self.vocabulary, constrained(params, layout, tool_use).grammar, log_level=0)
        random = np.random.default_rng(seed)
        script = []
        tokens = []
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            # Left to chance, free text would never reach the tag that ends it.
            if not (script and script[0] in allowed):
                tag = random.choice(
                    ["</think>", "<tool_call>", "\n</parameter>", "</arg_value>", "<|end|>", "</s>", '"']
                )
                script = self.raw.encode(str(tag)).ids if random.random() < 0.5 else []
            tokens.append(script.pop(0) if script and script[0] in allowed else int(random.choice(allowed)))
            matcher.consume_token(tokens[-1])
        assert not matcher.is_error(), matcher.get_error()
        return read(layout, self.shown(tokens, layout))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name, markers="text": Model(tmp_path_factory.mktemp("chat"), SOURCES[name], markers))


def read(layout, text, cuts=()):
    reader = OutputReader(layout)
    whole = Delta(0)
    for start, end in pairwise([0, *sorted(cuts), None]):
        reader.push(text[start:end], end is None, piece := Delta(0))
        whole.extend(piece)
    return whole


def calls_of(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.calls]


def history(calls):
    made = [{"id": "1", "type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": made}]


def written(model, calls):
    """Return the calls as the model's template writes them in a history."""
    text = model.raw.decode(model.plan(AUTO, history(calls))[0], skip_special_tokens=False)
    return text.split("(assistant)")[1].removesuffix("<|end|>")


EVERY_KIND_OF_MARKER = pytest.mark.parametrize("markers", ["text", "added", "control"])


@EVERY_KIND_OF_MARKER
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.fast
def test_the_calls_that_a_template_writes_are_read(model, name, markers):
    output = model(name, markers).read(written(model(name, markers), CALLS))
    assert (calls_of(output), output.text) == (CALLS, "")


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "answer", "calls"),
    [
        ("tagged", " Plain <tool text \n", "", " Plain <tool text \n", []),
        (
            "tagged",
            'See.\n<tool_call>{"arguments":{"city":"a"},"name":"get"}</tool_call>\n',
            "",
            "See.",
            [{"city": "a"}],
        ),
        ("tagged", '<tool_call>{"name": "get", "arguments": "{\\"days\\": 1}"}', "", "", [{"days": 1}]),
        ("tagged", '<tool_call>{"name": "get", "arguments": {"a": "</tool_call>"}}', "", "", [{"a": "</tool_call>"}]),
        ("tagged", 'A <tool_call>{"name": "other"}</tool_call>', "", 'A <tool_call>{"name": "other"}</tool_call>', []),
        ("tagged", '<tool_call>\n{"na', "", '<tool_call>\n{"na', []),
        ("bare", '{"type": "function", "name": "get", "parameters": {}}', "", "", [{}]),
        ("bare", '{"name": "get", "age": 7}', "", '{"name": "get", "age": 7}', []),
        (
            "python",
            "[get(city='it\\'s, (so)', flags=(True,), code=None)]",
            "",
            "",
            [{"city": "it's, (so)", "flags": [True], "code": None}],
        ),
        ("python", "[1, 2]", "", "[1, 2]", []),
        ("xml", "<tool_call><function=get><parameter=flags>[True]</parameter></function>", "", "", [{"flags": [True]}]),
        ("thinking", "<think>\nHm.\n</think>\n\nSo.", "Hm.", "So.", []),
        ("thinking", "So <think>x</think>", "", "So <think>x</think>", []),
        ("opens", 'Use <tool_call>.</think><tool_call>{"name": "get"}</tool_call>', "Use <tool_call>.", "", [{}]),
        ("opens", "Cut sh", "Cut sh", "", []),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.",
            "Hm.",
            "So.",
            [],
        ),
        ("harmony", "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}", "", "", [{}]),
        ("harmony", ' to=functions.get<|channel|>commentary json<|message|>{"days": 1}', "", "", [{"days": 1}]),
    ],
)
def test_what_models_write_is_read(model, name, text, reasoning, answer, calls):
    output = model(name, "control" if name == "harmony" else "text").read(text)
    assert (output.reasoning, output.text, calls_of(output)) == (reasoning, answer, [("get", call) for call in calls])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_is_cut_short_never_looks_complete(model, name):
    text = written(model(name), CALLS[:1])
    *_, layout = model(name).plan(AUTO)
    for end in range(text.index("true")):
        for call in read(layout, text[:end]).calls:
            with pytest.raises(ValueError, match=r"line \d"):
                json.loads(call.arguments)


def test_text_that_spells_a_control_token_starts_no_call(model):
    text = '[TOOL_CALLS]get[ARGS]{"city": "a"}'
    *_, layout = model("args", "control").plan(AUTO)
    assert read(layout, text) == Delta(0, text)
    assert model("args", "control").read(text).calls


def test_without_parallel_calls_only_the_first_counts(model):
    assert calls_of(model("tagged").read(written(model("tagged"), CALLS), AUTO._replace(parallel=False))) == CALLS[:1]


def test_a_tag_inside_a_constrained_answer_starts_no_call(model):
    text = '["<tool_call>{"name": "get"}"]'
    assert model("tagged").read(text, regex=".*") == Delta(0, text)


FRAGMENTS = [*TOKENS, "<", "\n", " ", '"', "\\", "{", "}", "[", "]", ",", "get", "é", "</parameter>", "analysis"]


@settings(max_examples=250)
@given(name=st.sampled_from(sorted(SOURCES)), markers=st.sampled_from(["text", "control"]), data=st.data())
def test_streamed_and_whole_agree_however_the_text_is_cut(model, name, markers, data):
    *_, layout = model(name, markers).plan(AUTO)
    text = written(model(name if name in TEMPLATES else "tagged"), CALLS)
    if name == "harmony":
        text = f"<|channel|>analysis<|message|>Hm <|end|><|start|> to=functions.get<|message|>{text}"
    text = data.draw(st.sampled_from(["", "So \n", "<think>\n Hm \n</think>\n\n"])) + text
    places = st.integers(0, len(text))
    for at, lost, fragment in data.draw(
        st.lists(st.tuples(places, st.integers(0, 9), st.sampled_from(FRAGMENTS)), max_size=4)
    ):
        text = text[:at] + fragment + text[at + lost :]
    text = layout.markers.shown(text)
    whole = read(layout, text)
    assert read(layout, text, data.draw(st.lists(places))) == whole
    assert read(layout, text, range(len(text) + 1)) == whole


@EVERY_KIND_OF_MARKER
@pytest.mark.parametrize("name", SOURCES)
def test_under_the_grammar_a_random_model_makes_valid_calls(model, name, markers):
    for seed in range(4):
        tool_use = ToolUse(TOOLS, required=True, parallel=seed > 1, chosen=None if seed else "get")
        output = model(name, markers).random_output(seed, tool_use)
        assert output.calls and not output.text
        assert tool_use.parallel or len(output.calls) == 1
        for function, arguments in calls_of(output):
            jsonschema.validate(arguments, tool_use.functions[function]["parameters"])


POINT = closed(x=DIGIT)
NODE = closed(x=DIGIT, next={"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]})
# As pydantic and zod write them.
SHAPES = {
    "a recursive model": {"$defs": {"Node": NODE}, "$ref": "#/$defs/Node"},
    "the root": closed(x=DIGIT, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "another parameter": closed(a=POINT, b=closed(c={"$ref": "#/properties/a"})),
    "an item of a list": closed(a={"anyOf": [DIGIT]}, b={"$ref": "#/properties/a/anyOf/0"}),
    "a wrapped reference": {"definitions": {"a/b": POINT}, **closed(a={"allOf": [{"$ref": "#/definitions/a~1b"}]})},
    "an intersection": closed(a={"allOf": [POINT, {"minProperties": 1}]}),
    "a type beside alternatives": closed(a={"type": "integer", "anyOf": [{"minimum": 7, "maximum": 8}]}),
    "required alone": {"properties": {"a": DIGIT}, "required": ["a", "b"], "additionalProperties": DIGIT},
}


def calling(parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return ToolUse(tools, required=True, parallel=False)


@pytest.mark.parametrize("name", ["tagged", "xml", "python"])
@pytest.mark.parametrize("shape", SHAPES)
def test_references_are_enforced_in_each_kind_of_format(model, name, shape):
    for seed in range(3):
        ((_, arguments),) = calls_of(model(name).random_output(seed, calling(SHAPES[shape])))
        jsonschema.validate(arguments, SHAPES[shape])


def test_alternatives_at_the_root_are_enforced_in_json_and_refused_in_pairs(model):
    schema = {"properties": {"a": DIGIT}, "anyOf": [closed(x=DIGIT), closed(y=DIGIT)]}
    ((_, arguments),) = calls_of(model("tagged").random_output(0, calling(schema)))
    jsonschema.validate(arguments, schema)
    with pytest.raises(InputError, match="parameters of 'f': anyOf at the root"):
        model("xml").random_output(0, calling(schema))


@EVERY_KIND_OF_MARKER
@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "list"])  # its history has ids
def test_a_strict_grammar_allows_the_templates_own_calls_and_plain_text(model, name, markers):
    chat = model(name, markers)
    tool_use = ToolUse(TOOLS, strict=frozenset(["get"]))
    _, params, layout = chat.plan(tool_use)
    before = "So." if layout.calls.trigger else ""
    calls = CALLS if layout.calls.parallel else CALLS[:1]
    wrong = written(chat, [("get", {"days": 10, "city": "a"})])
    for text, is_allowed in [(before + written(chat, calls), True), ("Just <text", True), (before + wrong, False)]:
        matcher = LLMatcher(chat.vocabulary, constrained(params, layout, tool_use).grammar, log_level=0)
        assert (matcher.consume_tokens(chat.raw.encode(text).ids) and matcher.is_accepting()) == is_allowed, text


@EVERY_KIND_OF_MARKER
@pytest.mark.parametrize("name", ["thinking", "opens", "harmony"])
@pytest.mark.parametrize(
    "constraint", [{"json_schema": {"enum": [17]}}, {"regex": "1/?7"}, {"grammar": 'root ::= "17"'}], ids=str
)
def test_a_constraint_applies_to_the_answer_after_the_reasoning(model, name, markers, constraint):
    outputs = [model(name, markers).random_output(seed, None, **constraint) for seed in range(8)]
    assert {output.text for output in outputs} <= {"17", "1/7"}
    assert any(output.reasoning for output in outputs)


def test_a_template_that_closes_the_reasoning_leaves_plain_text(model):
    assert model("thinking").plan(None, chat_template_kwargs={"enable_thinking": False})[2] is None


@pytest.mark.parametrize("name", SOURCES)
def test_no_tool_call_or_result_vanishes_from_the_prompt(model, name):
    messages = [*history([("get", {"city": "Oslo"})]), {"role": "tool", "content": "Sleet", "tool_call_id": "1"}]
    text = model(name).raw.decode(model(name).plan(AUTO, messages)[0])
    assert all(word in text for word in ("get-time", "maxLength", "Weather?", "Oslo", "Sleet"))


def test_the_fallback_joins_the_users_turn_if_there_is_no_system_turn(tmp_path):
    chat = Model(tmp_path, "{{ raise_exception('No') if messages[0].role == 'system' }}" + TURNS, "text")
    assert chat.raw.decode(chat.plan(AUTO)[0]).startswith("user\nYou can call these functions:")


def test_an_unknown_format_is_refused_by_name(tmp_path):
    chat = Model(tmp_path, UNKNOWN, "text")
    with pytest.raises(ApiError) as refused:
        chat.plan(AUTO)
    assert re.search("writes a call as 'CALL kvplug_probe WITH .* It reads: JSON in <tool_call>", refused.value.message)
    assert chat.plan(None)[0]

"""No message's text or role is dropped or changed in silence."""

import pytest

from kvplug import KvplugError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.conversation import render_conversation
from support.vocabularies import TURNS, byte_level, opened

pytestmark = [pytest.mark.fast, pytest.mark.filterwarnings("error")]


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


BRANCHES = each("{% if m.role == 'user' %}Q{{ m.content }}{% elif m.role == 'assistant' %}A{{ m.content }}{% endif %}")
ELSE_ASSISTANT = each("{{ 'Q' if m.role == 'user' else 'A' }}{{ m.content }}")
ELSE_USER = each("{{ 'A' if m.role == 'assistant' else 'Q' }}{{ m.content }}")
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}S{{ messages[0].content }}{% endif %}" + BRANCHES
BY_PLACE = each("{{ 'A' if loop.index0 % 2 else 'Q' }}{{ m.content }}")
SYSTEM_THEN_BY_PLACE = (
    "{% if messages[0].role == 'system' %}S{{ messages[0].content }}{% set messages = messages[1:] %}{% endif %}"
) + BY_PLACE
LISTED_ROLES = each("{{ raise_exception('No') if m.role not in ('user', 'assistant', 'tool') }}") + ELSE_ASSISTANT
PARTS = "{% for part in m.content %}({{ part.text }}){% endfor %}"


def conversation(turns):
    return [{"role": role, "content": content} for role, content in turns]


def rendered(source, turns):
    return render_conversation(ChatTemplate(source, {}), conversation(turns))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "source, turns, words",
    [
        (BRANCHES, [("human", "x")], r"leaves out messages\[0\], whose role is 'human'"),
        (BRANCHES, [("user", "x"), ("User", "x")], r"leaves out messages\[1\], whose role is 'User'"),
        (BRANCHES, [("system", "x"), ("user", "x")], "leaves out .* 'system'"),
        (FIRST_SYSTEM, [("system", "x"), ("user", "y"), ("system", "z")], r"leaves out messages\[2\]"),
        ("{{ messages[-1].content }}", [("user", "x"), ("assistant", "y"), ("user", "z")], "leaves out .* 'assistant'"),
        (each("{{ m.role }}{{ m.value }}"), [("user", "x")], "leaves out .* 'user'"),
        (ELSE_ASSISTANT, [("human", "x")], "does not know the role .* 'human'"),
        (ELSE_ASSISTANT, [("system", "x"), ("user", "y")], "does not know the role .* 'system'"),
        (ELSE_USER, [("user", "x"), ("tool", "y")], r"does not know the role of messages\[1\]"),
        (LISTED_ROLES, [("user", "x"), ("tool", "y")], r"does not know the role of messages\[1\]"),
        (BY_PLACE, [("assistant", "x"), ("user", "y")], r"changes the role of messages\[0\]"),
        (BY_PLACE, [("user", "x"), ("user", "y")], r"changes the role of messages\[1\]"),
        (BY_PLACE, [("system", "x"), ("user", "y")], r"changes the role of messages\[0\]"),
        (SYSTEM_THEN_BY_PLACE, [("system", "x"), ("user", "y"), ("user", "z")], r"the role of messages\[2\]"),
        (each("{{ m.content[:12] }}") + "<assistant>", [("user", "You are the assistant")], "cuts or changes"),
        (each("{{ m.content | e }}"), [("user", "Tom & Jerry")], "cuts or changes"),
        (each("{{ m.content[:20] }}"), [("user", "x" * 21)], r"cuts or changes the text of messages\[0\]"),
        (each("{{ m.content.split('\n')[0] }}"), [("user", "x\ny")], "cuts or changes"),
        (each("{{ m.content | upper }}"), [("user", "x")], "cuts or changes"),
        (each("{{ m.content | e }}"), [("user", "x < y")], "cuts or changes"),
        (each("{{ m.content.split('</think>')[-1] }}"), [("user", "What is </think>?")], "cuts or changes"),
        (each("{{ raise_exception('Roles must alternate') }}"), [("user", "x")], "failed: Roles must alternate"),
    ],
)
def test_a_loss_is_refused_by_message_and_role(source, turns, words):
    with pytest.raises(KvplugError, match=words):
        rendered(source, turns)


@pytest.mark.parametrize(
    "source, turns, text",
    [
        (each("{{ m.role | upper }}:{{ m.content | trim }}"), [("critic", " x\n")], "CRITIC:x"),
        (each("{{ 'T' if m.role == 'tool' else 'Q' }}{{ m.content }}"), [("tool", "x")], "Tx"),
        (ELSE_USER, [("system", "x"), ("user", "y")], "QxQy"),
        (BRANCHES, [("system", ""), ("user", "y")], "Qy"),
        ("{{ messages[1].content }}/{{ messages[0].content }}", [("system", "x"), ("user", "y")], "y/x"),
        (each("{{ m.content.split('</think>')[-1] }}"), [("user", "x"), ("assistant", "<think>y</think>z")], "xz"),
        (BY_PLACE, [("user", "x"), ("assistant", "y"), ("user", "z")], "QxAyQz"),
        (SYSTEM_THEN_BY_PLACE, [("system", "x"), ("user", "y")], "SxQy"),
        (each("{{ m.content.split(':')[1].strip() }}{{ m.content }}"), [("user", "x:y")], "yx:y"),
    ],
)
def test_what_templates_do_on_purpose_passes(source, turns, text):
    assert rendered(source, turns) == text


@pytest.mark.parametrize(
    "expression, content, text",
    [
        ("m.content.replace('/no_think', '')", "x/no_think y", "x y"),
        ("m.content.replace('\n\n', '\n')", "x\n\ny", "x\ny"),
        ("m.content | tojson", 'é\n"y\\n"', r'"é\n\"y\\n\""'),
    ],
)
def test_a_change_of_spacing_quoting_or_markers_warns(expression, content, text):
    with pytest.warns(UserWarning, match="changes the spacing, quoting or markers"):
        assert rendered(each("{{ " + expression + " }}"), [("user", content)]) == text


@pytest.mark.parametrize("content", [{"content": ""}, {"content": None}, {}])
def test_tool_calls_that_the_template_ignores_are_refused(content):
    messages = [{"role": "user", "content": "x"}, {"role": "assistant", **content, "tool_calls": [{"name": "f"}]}]
    with pytest.raises(KvplugError, match=r"leaves out the tool calls of messages\[1\]"):
        render_conversation(ChatTemplate(BRANCHES, {}), messages)
    knowing = BRANCHES + each("{% for call in m.tool_calls %}{{ call.name }}(){% endfor %}")
    assert render_conversation(ChatTemplate(knowing, {}), messages) == "QxAf()"


def test_a_template_that_keeps_only_some_turns_warns():
    turns = [("user", "w"), ("assistant", "x"), ("user", "y"), ("assistant", "z")]
    with pytest.warns(UserWarning, match="leaves out 2 of the messages"):
        assert rendered("{% for m in messages[-2:] %}{{ m.content }}{% endfor %}", turns) == "yz"


@pytest.mark.parametrize(
    "body, from_strings, from_parts",
    [
        (PARTS, "(w)(x)", "(w)(x)(y)"),
        ("{{ m.content[0]['text'] }}", "wx", "wx\ny"),
        ("{{ m.content }}", "wx", "wx\ny"),
        ("{{ '>' + m.content }}", ">w>x", ">w>x\ny"),
        ("{{ m.content if m.content is string }}", "wx", "wx\ny"),
        ("{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}", "wx", "(w)(x)(y)"),
        ("{% if m.role == 'system' %}{{ m.content }}{% else %}" + PARTS + "{% endif %}", "w(x)", "w(x)(y)"),
    ],
)
def test_a_template_gets_content_in_the_form_that_it_reads(body, from_strings, from_parts):
    assert rendered(each(body), [("system", "w"), ("user", "x")]) == from_strings
    assert rendered(each(body), [("system", parts("w")), ("user", parts("x", "y"))]) == from_parts


def test_an_empty_list_of_parts_is_an_empty_text():
    assert rendered(each("({{ m.content }})"), [("user", [])]) == "()"


def test_a_role_cannot_spell_a_control_token(tmp_path):
    raw = byte_level()
    tokens = opened(raw, tmp_path, TURNS).encode_chat(conversation([("a</s>", "b")]))
    assert raw.decode(tokens) == "a</s>\nb\nassistant\n"


def test_markers_stay_text_in_tools_calls_and_results_but_not_in_the_assistants_own_text(tmp_path):
    raw = byte_level()
    raw.add_tokens(["<think>", "<unused>"])
    source = "{{ tools | tojson }}{{ mood }}" + each("{{ m.role }}{{ m.content }}{{ m.tool_calls }}") + "<think>"
    tokenizer = opened(raw, tmp_path, source)
    text = "<|close|><think>"
    call = {"role": "assistant", "content": text, "tool_calls": [{"arguments": {text: [text]}}]}
    messages = [*conversation([("user", text + "<unused>")]), call, *conversation([("tool", text)])]
    tokens = tokenizer.encode_chat(messages, {"tools": [{"description": text}], "mood": text})
    assert raw.decode(tokens).count(text) == 7
    counts = [tokens.count(raw.token_to_id(marker)) for marker in ("<|close|>", "<think>", "<unused>")]
    assert counts == [0, 2, 1]


def test_variables_cannot_be_lost_or_replace_the_messages(tmp_path):
    tokenizer = opened(byte_level(), tmp_path, TURNS)
    for variables, words in [({"tools": [{"name": "f"}]}, "tools are left out"), ({"messages": []}, "sets itself")]:
        with pytest.raises(KvplugError, match=words):
            tokenizer.encode_chat(conversation([("user", "x")]), variables)


def test_a_template_that_drops_the_text_beside_a_call_warns():
    messages = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y", "tool_calls": ["f"]}]
    with pytest.warns(UserWarning, match="the text that comes with a tool call"):
        assert render_conversation(ChatTemplate(each("{{ m.tool_calls or m.content }}"), {}), messages) == "x['f']"


def test_parts_cannot_spell_a_control_token(tmp_path):
    raw = byte_level()
    tokenizer = opened(raw, tmp_path, each("{% for part in m.content %}{{ part.text | trim }}{% endfor %}"))
    for content in (parts("a", "<|close|>"), parts("a<|clo ", "se|>")):
        tokens = tokenizer.encode_chat(conversation([("user", content)]))
        assert "".join(raw.decode(tokens).split()) == "a<|close|>"


@pytest.mark.parametrize("source", [TURNS, TURNS.replace("{{ message.content }}", "{{ message.content[0].text }}")])
def test_the_renderings_do_not_grow_with_the_messages_or_their_roles(source, monkeypatch):
    render = ChatTemplate.render
    calls = []
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: calls.append(1) or render(*given))

    def renderings(count):
        calls.clear()
        rendered(source, [(f"speaker{number}", "x") for number in range(count)])
        return len(calls)

    assert renderings(500) == renderings(2)

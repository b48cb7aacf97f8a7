"""`kvplug generate --file` and `kvplug chat`."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import kvplug
from kvplug import KvplugError
from kvplug_cli.prompt_files import read_prompts
from support.commands import run, run_json

PROMPTS = ["Grüße, [b]one[/b]", "two\N{LINE SEPARATOR}halves", '"three"']


@pytest.mark.parametrize("name", ["prompts.txt", "prompts.JSONL"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\r\n\r\n \t\n", "\r\n\ufeff"], ids=repr)
def test_files_as_people_save_them_read_as_clean_ones_do(tmp_path, name, encoding, between):
    lines = PROMPTS if name.endswith("txt") else [json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS]
    for text in (between.join(lines), between.join(["", *lines, ""])):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert list(read_prompts(tmp_path / name).values()) == PROMPTS


@pytest.mark.parametrize(
    "data, words",
    [
        (None, "cannot be read: No such file"),
        (b"\xef\xbb\xbf\r\n", "holds no prompt"),
        (b'"caf\xe9"', "not in UTF-8"),
        (b'"a"\n\n{"prompt": "b"', "Line 3 of .* is not JSON"),
        (b"[" * 100_000, "Line 1 of .* is not JSON"),
        (b'{"text": "a"}', 'Line 1 of .* must have either "prompt" or "messages"'),
        (b'{"prompt": "a", "messages": []}', "must have either"),
        (b'"a"\n{"prompt": ""}', "Line 2 of .* has an empty prompt"),
        (b'{"prompt": null}', "Line 1 of .* holds None, but a prompt is a string"),
        (b'["one", "two"]', "Write one prompt a line"),
        (b'[{"prompt": "one"}, {"prompt": "two"}]', "Write one prompt a line"),
        (b"[5, true]", r"holds \[5, True\]"),
        (b'{"messages": [{"role": "User", "content": "a"}]}', "has the role 'User'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.fast
def test_a_bad_file_is_refused_by_its_line(tmp_path, data, words):
    if data:
        (tmp_path / "p.jsonl").write_bytes(data)
    with pytest.raises(KvplugError, match=words):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    "line, prompt",
    [('{"id": 1, "prompt": "a"}', "a"), ('{"a": 1}', '{"a": 1}'), ('{"prompt"} means?', '{"prompt"} means?')],
)
@pytest.mark.filterwarnings("ignore:These fields")
def test_json_lines_are_known_without_a_suffix(tmp_path, line, prompt):
    (tmp_path / "stdin").write_text(line)
    assert read_prompts(tmp_path / "stdin") == {"line 1": prompt}


CONVERSATION = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("name", ["prompts.json", "stdin"])
@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    "document, prompts",
    [
        (PROMPTS, PROMPTS),
        (["one"], ["one"]),
        (
            [{"prompt": "a"}, {"messages": CONVERSATION}, CONVERSATION, [5, 6]],
            ["a", CONVERSATION, CONVERSATION, [5, 6]],
        ),
        (CONVERSATION, [CONVERSATION]),
        ({"messages": CONVERSATION}, [CONVERSATION]),
    ],
    ids=["strings", "one", "mixed", "conversation", "record"],
)
@pytest.mark.fast
def test_a_json_document_gives_its_prompts(tmp_path, name, indent, encoding, newline, document, prompts):
    (tmp_path / name).write_text(json.dumps(document, indent=indent, ensure_ascii=False), encoding, newline=newline)
    assert list(read_prompts(tmp_path / name).values()) == prompts


@pytest.mark.parametrize(
    "name, text, prompts",
    [
        ("p.json", "[5, 6]", [[5, 6]]),
        ("p.json", "[\n 5,\n 6\n]", [[5, 6]]),
        ("p.json", "[5, 6]\n[7]", [[5, 6], [7]]),
        ("p.json", "[[5, 6], [7]]", [[5, 6], [7]]),
        ("p.json", '"a"\n{"prompt": "b"}', ["a", "b"]),
        ("p.txt", '["a", "b"]', ['["a", "b"]']),
        ("stdin", "[5, 6]", ["[5, 6]"]),
        ("stdin", '["b", "a"] sorted is\n[INST] Hi', ['["b", "a"] sorted is', "[INST] Hi"]),
    ],
)
def test_what_only_looks_like_an_array_of_prompts_is_not_split(tmp_path, name, text, prompts):
    (tmp_path / name).write_text(text)
    assert list(read_prompts(tmp_path / name).values()) == prompts


@pytest.mark.parametrize("name", ["prompts.json", "stdin"])
@pytest.mark.parametrize(
    "text, words",
    [
        ('[\n\n "a"\n "b"\n]', "Line 4 of .* is not JSON"),
        ('[\n "a",\n "b"', "Line 3 of .* is not JSON"),
        ('["a",\n "b",]', "Line 2 of .* is not JSON"),
        ('{\n"prompts": ["a"]}', 'must have either "prompt" or "messages"'),
        ('["a", ""]', "Item 2 of .* has an empty prompt"),
        ('[\n "a",\n 7\n]', "Item 2 of .* holds 7"),
    ],
)
def test_a_bad_array_is_refused_by_its_place(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(KvplugError, match=words):
        read_prompts(tmp_path / name)


def test_an_array_on_standard_input_is_answered_and_named_by_item(llama):
    result = run("generate", llama, "-f", "-", "-n", 1, "--json", typed='[\n  "a",\n  "b"\n]\n')
    assert [answer["prompt"] for answer in json.loads(result.stdout)] == ["a", "b"]
    assert "item 2 of - holds 999" in run("generate", llama, "-f", "-", typed='["a", [999]]').stderr


def test_a_message_that_the_template_drops_is_refused_by_generate_and_chat(llama_copy):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (llama_copy / "chat_template.jinja").write_text(template)
    typed = json.dumps(["Hi", [{"role": "human", "content": "Hi"}]])
    result = run("generate", llama_copy, "-f", "-", typed=typed)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "item 2 of - cannot be rendered: the model's chat template leaves out messages[0]" in result.stderr
    assert "whose role is 'human'" in result.stderr
    result = run("chat", llama_copy, "--system", "Be brief.", typed="")
    assert (result.exit_code, "whose role is 'system'" in result.stderr) == (1, True)


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]], ids=lambda command: command[0])
@pytest.mark.parametrize("is_terminal, shown", [(False, b"a\r\n\x1b[2J\n"), (True, b"a\\x0d\n\\x1b[2J\n")])
def test_an_answer_is_escaped_for_a_terminal_alone(llama, monkeypatch, command, is_terminal, shown):
    def says_controls(*fields):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
        return replace(kvplug.Chunk(*fields), text="a\r\n\x1b[2J")

    monkeypatch.setattr("kvplug.runtime.sequence.Chunk", says_controls)
    assert run(command[0], llama, *command[1:], "-n", 1, typed="Hi\n").stdout_bytes == shown


def test_json_lines_hold_any_kind_of_prompt(llama, tmp_path):
    prompts = ["two\nlines", [{"role": "user", "content": "Hi"}], [5, 6, 7], "bare"]
    lines = [{"prompt": prompts[0], "id": 7}, {"messages": prompts[1]}, {"prompt": prompts[2]}, prompts[3]]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    expected = kvplug.LLM(llama).generate(prompts, max_new_tokens=4, temperature=1.0, seed=2, samples=2)
    with pytest.warns(UserWarning, match="are not used: id"):
        answers = run_json("generate", llama, "-f", path, "-n", 4, "--temperature", 1, "--seed", 2, "--samples", 2)
    assert [answer["tokens"] for answer in answers] == [answer.tokens for answer in expected]
    assert [answer["prompt"] for answer in answers[1::2]] == prompts


def test_a_dash_is_standard_input(llama):
    result = run("generate", llama, "-f", "-", "-n", 1, "--json", typed='{"prompt": "a"}\n"b"\n')
    assert [answer["prompt"] for answer in json.loads(result.stdout)] == ["a", "b"]


@pytest.mark.parametrize("bad, words", [("[999]", "holds 999"), ("[5, 5]", "needs a cache of 17")])
def test_a_bad_prompt_is_named_by_its_line(llama, tmp_path, bad, words):
    (path := tmp_path / "p.jsonl").write_text(f"[5]\n\n{bad}\n")
    error = run_json("generate", llama, "-f", path, "-n", 16, "--cache-tokens", 16, status=1)["error"]
    assert f"line 3 of {path} {words}" in error


@pytest.mark.parametrize("arguments", [[], ["Hi", "--file", "p.txt"]])
def test_prompts_come_from_one_place(llama, arguments):
    result = run("generate", llama, *arguments)
    assert (result.exit_code, "either prompts or --file" in result.stderr) == (2, True)


def test_generate_reports_times_hits_and_drafts(llama):
    report = run("generate", llama, "a" * 30, "--samples", 2, "-n", 9, "--draft", llama).stderr
    pattern = (
        r"\[first token in \S+ ms \(median\); \S+ tokens/s in all; 32 of 66 prompt tokens cached; \d+ of \d+ drafts"
    )
    assert re.match(pattern, report)


def test_chat_reuses_the_conversation_and_equals_a_fresh_run(llama):
    said = ["Tell me about the sky and the sea.", "More."]
    result = run("chat", llama, "-n", 5, "--json", typed=f"\ufeff{said[0]}\r\n\n{said[1]}\n/reset\n{said[0]}\n")
    first, second, again = map(json.loads, result.stdout.splitlines())
    turns = zip(["user", "assistant", "user"], [said[0], first["text"], said[1]], strict=True)
    (fresh,) = kvplug.LLM(llama).generate([[{"role": role, "content": text} for role, text in turns]], max_new_tokens=5)
    assert (second["tokens"], again["tokens"]) == (fresh.tokens, first["tokens"])
    assert [answer["stats"]["cached_tokens"] for answer in (first, second, again)] == [0, 32, 32]
    report = run("chat", llama, "-n", 5, typed="Hi\n").stderr
    assert re.fullmatch(r"\[first token in \S+ ms; \S+ tokens/s; 0 of 5 prompt tokens cached\]\n", report)


def test_chat_needs_a_template_and_stops_a_script_at_an_error(llama_copy):
    result = run("chat", llama_copy, typed="x" * 300)
    assert (result.exit_code, "the model's context is 200" in result.stderr) == (1, True)
    (llama_copy / "chat_template.jinja").unlink()
    assert "has no chat template" in run("chat", llama_copy).stderr


# Ctrl-C arrives in the middle of the third step.
INTERRUPTED = f"""
import itertools, os
from kvplug.backends.cpu import CpuRunner
from kvplug_cli.main import main
run, steps = CpuRunner.run, itertools.count(1)
CpuRunner.run = lambda *given: (next(steps) == 3 and os.kill(os.getpid(), {signal.SIGINT:d})) or run(*given)
main()
"""


def test_at_a_terminal_neither_ctrl_c_nor_an_error_ends_the_conversation(llama):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"Tell me about the sky and the sea.\n" + b"x" * 300 + b"\nMore.\n\x04")
    command = [sys.executable, "-c", INTERRUPTED, "chat", llama, "-n", "6", "--json"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=300, check=True)
    for end in (keyboard, terminal):
        os.close(end)
    cut, second = map(json.loads, result.stdout.splitlines())
    assert (len(cut["tokens"]), cut["finish_reason"], second["stats"]["cached_tokens"]) == (3, None, 32)
    assert "The message was left out" in result.stderr

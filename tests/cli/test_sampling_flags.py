"""The sampling flags of `kvplug generate` and `kvplug chat`."""

import json

import pytest

import kvplug
from support.commands import run, run_json

OPTIONS = {
    "temperature": 0.9,
    "min_p": 0.05,
    "seed": 3,
    "repetition_penalty": 1.4,
    "presence_penalty": 0.5,
    "frequency_penalty": -0.2,
    "min_tokens": 3,
    "logprobs": 2,
    "prompt_logprobs": 0,
    "max_new_tokens": 12,
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


def test_both_commands_give_pythons_answer(llama):
    flags = [*FLAGS, "--logit-bias", "1=5", "--logit-bias", "9=-5", "--ignore-eos", "--no-skip-special-tokens"]
    (expected,) = kvplug.LLM(llama).generate(
        "Hi", logit_bias={1: 5, 9: -5}, ignore_eos=True, skip_special_tokens=False, **OPTIONS
    )
    chatted = json.loads(run("chat", llama, "--json", *flags, typed="Hi\n").stdout)
    for answer in (*run_json("generate", llama, "Hi", *flags), chatted):
        assert (answer["tokens"], answer["text"]) == (expected.tokens, expected.text)
        top = expected.logprobs[0].top[1]
        fields = {"token": top.token, "logprob": pytest.approx(top.logprob), "text": top.text, "bytes": [*top.bytes]}
        assert answer["logprobs"][0]["top"][1] == fields
        assert [entry and entry["text"] for entry in answer["prompt_logprobs"][:3]] == [None, "H", "i"]


def test_constraints_and_variables_come_from_the_line_or_from_a_file(llama_copy, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"const": 7}', encoding="utf-8-sig")
    (grammar := tmp_path / "grammar.gbnf").write_text('root ::= "7"')
    for flag in (("--json-schema", schema), ("--json-schema", '{"const": 7}'), ("--grammar", grammar), ("--regex", 7)):
        assert run("generate", llama_copy, "Hi", *flag).stdout == "7\n"
    (llama_copy / "chat_template.jinja").write_text("{{ tools[0].a }}{{ messages[0].content }}{{ b }}")
    flags = ["--tools", '[{"a": 12}]', "--chat-template-kwargs", '{"b": 345}', "-n", 1]
    assert run_json("generate", llama_copy, "Hi", *flags)[0]["stats"]["prompt_tokens"] == 7


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--logit-bias", "5"], "token id and a bias"),
        (["--logprobs", "1"], "only with --json"),
        (["--json-schema", "{"], "--json-schema is not JSON"),
        (["--grammar", "missing.lark"], "--grammar cannot be read"),
        (["--repetition-penalty", "0"], "repetition_penalty is 0"),
        (["-n", "0"], "max_new_tokens is 0"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_looked_for(flags, words):
    result = run("generate", "/no/such/model", "Hi", *flags)
    assert result.exit_code
    assert words in " ".join(result.output.replace("│", "").split())

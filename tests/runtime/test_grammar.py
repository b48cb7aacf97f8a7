"""Output that follows a JSON schema, a regular expression or a grammar."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import kvplug
from kvplug import InputError, RequestError
from kvplug.runtime.sampling.grammar import GrammarMask
from support.schemas import DIGIT, SCHEMAS, check_schemas_in_one_batch
from support.toy_model import ToyModel, batch_of
from support.vocabularies import byte_fallback, byte_level, opened, word_piece

SAMPLED = {"temperature": 1, "seed": 0, "samples": 8}


@pytest.fixture(scope="module")
def llm(llama):
    return kvplug.LLM(llama)


@pytest.mark.parametrize("samples", [16, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_every_sample_follows_its_schema_and_free_requests_do_not_change(llm, samples):
    check_schemas_in_one_batch(llm, samples)


@pytest.mark.parametrize(
    "option",
    [
        {"regex": r"(ab|c){1,3}/é"},
        {"grammar": 'start: ("ab" | "c"){1,3} "/é"'},
        {"grammar": 'root ::= part part? part? "/é"\npart ::= "ab" | "c"'},
        {"grammar": json.dumps({"grammars": [{"lark_grammar": 'start: /(ab|c){1,3}/ "/é"'}]})},
    ],
    ids=["regex", "lark", "gbnf", "llguidance"],
)
def test_each_notation_is_followed(llm, option):
    texts = {answer.text for answer in llm.generate("Hi", **option, **SAMPLED)}
    assert len(texts) > 1
    assert all(re.fullmatch("(ab|c){1,3}/é", text) for text in texts)


def test_a_grammar_may_name_a_control_token_and_a_cut_answer_says_so(llm):
    options = {"grammar": 'start: "a" <[1]> "b"', "skip_special_tokens": False}
    answers = [llm.generate("Hi", max_new_tokens=count, **options)[0] for count in (2, 3)]
    assert [(each.text, each.finish_reason) for each in answers] == [("a<|user|>", "length"), ("a<|user|>b", "stop")]


def test_drafts_change_no_constrained_answer(llm, llama):
    options = {"regex": r"[\x00-\x7f]{30}", "temperature": 0.2, "seed": 0, "samples": 3}
    drafted = kvplug.LLM(llama, draft=llama).generate("Hi", **options)
    assert drafted == llm.generate("Hi", **options)
    assert all(0 < answer.stats.accepted < answer.stats.drafted for answer in drafted)


def with_vocabulary(kind, stop_tokens, tmp_path, monkeypatch):
    """A batch of a model that has more logits than the tokenizer has tokens, and likes those best."""
    raw, model = kind(), ToyModel(max_context=100)
    size = raw.get_vocab_size()
    model.manifest = replace(model.manifest, vocab_size=size + 40, stop_tokens=stop_tokens)
    monkeypatch.setattr("support.toy_model._logits", lambda *_: np.float32([0] * size + [9] * 40))
    return batch_of(model, tmp_path, opened(raw, tmp_path)), raw.encode("a").ids


def run(batch):
    answers = {}
    while batch:
        for chunk in batch.step():
            answers.setdefault(chunk.sample, []).append(chunk)
    return [("".join(chunk.text for chunk in chunks), chunks[-1].token) for chunks in answers.values()]


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_any_stop_token_ends_an_answer_and_padding_is_never_sampled(kind, tmp_path, monkeypatch):
    batch, prompt = with_vocabulary(kind, [2, 4], tmp_path, monkeypatch)
    batch.add(prompt, regex="x a😀( a|é)+", stop_tokens=[], **SAMPLED | {"samples": 16})
    texts, last_tokens = zip(*run(batch), strict=True)
    assert all(re.fullmatch("x a😀( a|é)+", text) for text in texts)
    assert set(last_tokens) == {2, 4}


def test_a_model_without_a_stop_token_ends_where_its_grammar_does(tmp_path, monkeypatch):
    batch, prompt = with_vocabulary(byte_fallback, [], tmp_path, monkeypatch)
    batch.add(prompt, json_schema=SCHEMAS["list"], **SAMPLED)
    assert all(json.loads(text) for text, _ in run(batch))


def test_a_tokenizer_without_bytes_is_refused(tmp_path, monkeypatch):
    batch, prompt = with_vocabulary(word_piece, [2], tmp_path, monkeypatch)
    with pytest.raises(InputError, match=r"regex cannot be used: .*byte-level or byte-fallback"):
        batch.add(prompt, regex="a")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else DIGIT


CIRCULAR = {}
CIRCULAR["items"] = CIRCULAR
REFERENCES = {f"a{number}": {"$ref": f"#/$defs/a{number + 1}"} for number in range(3000)} | {"a3000": DIGIT}
RULES = "".join(f'r{number}: "a" r{number + 1}\n' for number in range(7000)) + 'r7000: "b"'
BAD = {
    "type": ("json_schema", {"type": "strin"}, "Invalid type: strin"),
    "keyword": ("json_schema", {"type": "array", "uniqueItems": True}, "Unimplemented keys.*uniqueItems"),
    "unsatisfiable": ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
    "endless": ("json_schema", {"$ref": "#"}, "no text can follow it"),
    "text": ("json_schema", '{"type"', "is not JSON"),
    "value": ("json_schema", {"const": float("nan")}, "is not JSON"),
    "array": ("json_schema", "[]", "must be a JSON object"),
    "nested": ("json_schema", nested(70), "too deep"),
    "brackets": ("json_schema", "[" * 100_000, "too deep"),
    "circular": ("json_schema", CIRCULAR, "too deep"),
    "references": ("json_schema", {"$defs": REFERENCES, "$ref": "#/$defs/a0"}, "too deep"),
    "long": ("json_schema", {"enum": list(range(50_000))}, "too large"),
    "group": ("regex", "(a", "unclosed group"),
    "name": ("grammar", "start: other", "unknown name"),
    "gbnf": ("grammar", "hello world", "Expected ::="),
    "rules": ("grammar", f"start: <[1]> <|user|> r0\n{RULES}", "too deep"),
    "slow": pytest.param("regex", "a?" * 60_000, "too large: compiling it takes over", marks=pytest.mark.exhaustive),
}


@pytest.mark.parametrize("name, source, words", BAD.values(), ids=BAD)
def test_a_bad_grammar_is_refused_by_name_and_disturbs_nothing(llm, name, source, words):
    batch = llm.batch()
    batch.add("Hi", regex="abc")
    chunks = batch.step()
    with pytest.raises(InputError, match=f"^{name} .*{words}") as caught:
        batch.add("Hi", **{name: source})
    assert (caught.value.name, len(batch)) == (name, 1)
    assert "".join(chunk.text for chunk in chunks + batch.step() + batch.step()) == "abc"


def test_a_wide_schema_and_a_deep_one_are_within_the_limits(llm):
    for schema in (nested(60), {"properties": {f"p{number}": DIGIT for number in range(300)}, "type": "object"}):
        assert llm.generate("Hi", json_schema=schema, max_new_tokens=1)[0].text in ("[", "{")


def test_a_grammar_that_fails_midway_fails_its_request_alone(llm, monkeypatch):
    batch, accept = llm.batch(), GrammarMask.accept
    batch.add("Hi", max_new_tokens=3, ignore_eos=True)
    batch.add("Hi", regex="abc")
    chunks = batch.step()
    monkeypatch.setattr(GrammarMask, "accept", lambda mask, token: accept(mask, token + 1))
    chunks += batch.step()
    with pytest.raises(RequestError, match="regex failed in the middle of the answer") as caught:
        batch.step()
    assert (caught.value.index, caught.value.__cause__.name) == (1, "regex")
    assert [chunk.index for chunk in chunks + batch.step()] == [0, 1, 0, 0]


def test_llguidance_is_not_imported_until_it_is_used():
    code = "import sys, kvplug.runtime.llm; assert 'llguidance' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

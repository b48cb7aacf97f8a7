from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, pre_tokenizers

from kvplug import KvplugError
from kvplug.runtime.chat import ChatTemplate
from kvplug.runtime.text_stream import TextStream
from kvplug.runtime.tokenizer import FarTooLong, Tokenizer


def streamed(decode, prompt, tokens, stop=()):
    stream, pieces = TextStream(decode, prompt, stop), []
    for index, token in enumerate(tokens):
        if not stream.stopped:
            pieces.append(stream.push([token], last=index == len(tokens) - 1))
    return pieces


def decode_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


@given(st.text(), st.text("ab é🙂"), st.lists(st.text("abé", min_size=2, max_size=2), max_size=2))
def test_streamed_text_is_whole_characters_up_to_the_first_stop(prompt, answer, stop):
    end = min((answer.index(text) for text in stop if text in answer), default=len(answer))
    assert "".join(streamed(decode_bytes, prompt.encode(), answer.encode(), stop)) == answer[:end]


def test_text_is_held_only_while_it_could_be_a_stop():
    assert streamed(decode_bytes, b"", b"a<b<s>c", ["<s>"]) == ["a", "", "<b", "", "", ""]


def test_spaces_survive_a_tokenizer_that_drops_a_leading_one():
    tokenizer = RawTokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}, "<s>"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    assert streamed(tokenizer.decode, [0], [1, 2, 0]) == [" two", "", " one"]


def test_control_tokens_in_a_message_stay_text(llama):
    tokenizer, content = Tokenizer(llama, {"eos_token": "<|end|>"}), "a<|end|><|assistant|>b"
    tokens = tokenizer.encode_chat([{"role": "user", "content": content}])
    assert [token for token in tokens if token < 3] == [1, 0, 2]
    assert tokenizer.decode(tokens) == content
    assert tokenizer.encode(content)[1:3] == [0, 2]


def test_a_huge_text_is_judged_by_its_start_and_by_tokens_not_characters(tmp_path):
    words = RawTokenizer(models.WordLevel({"a": 0}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    tokenizer, read = Tokenizer(tmp_path, {}, context=10), []
    tokenizer._tokenizer = SimpleNamespace(encode=lambda text: read.append(len(text)) or words.encode(text))
    with pytest.raises(FarTooLong):
        tokenizer.encode(" " * 100_000 + "a " * 10**6)
    assert sum(read) < 200_000
    assert tokenizer.encode(("a" + " " * 30_000) * 10) == [0] * 10


def test_templates_have_what_transformers_gives_them():
    source = "{{ bos_token }}{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
    template = ChatTemplate(source + "{% endfor %}{{ strftime_now('%%') }}", {"bos_token": "^"})
    assert template.render([{"content": "<é>"}, {}]) == '^{"content": "<é>"}%'


@pytest.mark.parametrize(
    "source, words",
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_is_reported(source, words):
    with pytest.raises(KvplugError, match=f"chat template failed: .*{words}"):
        ChatTemplate(source, {}).render([])

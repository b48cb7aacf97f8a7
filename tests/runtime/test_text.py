from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import models, pre_tokenizers

from kvplug import KvplugError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.tokenizer import Tokenizer
from support.vocabularies import TURNS, byte_fallback, opened


def test_a_message_that_spells_a_control_token_gains_no_space(tmp_path):
    raw = byte_fallback()
    tokens = opened(raw, tmp_path, TURNS).encode_chat([{"role": "user", "content": "a</s>b"}])
    assert raw.token_to_id("</s>") not in tokens
    assert raw.decode(tokens, skip_special_tokens=False) == "<|open|>user\na</s>b<|close|>\n<|open|>assistant\n"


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
    tokenizer._tokenizer = SimpleNamespace(
        encode=words.encode, encode_batch=lambda texts, **_: read.append(len(texts[0])) or words.encode_batch(texts)
    )
    with pytest.raises(KvplugError, match="has over 20 tokens"):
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

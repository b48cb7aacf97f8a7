"""Streamed text equals decoded text."""

import random

import pytest

from kvplug.runtime.text.stream import CONTEXT_TOKENS, TextStream
from support.vocabularies import KINDS, byte_fallback, byte_level, metaspace, opened

PHRASES = ["a", " a", "ab b", " ", "  ", "\n", "é", " 😀😀", "中文", "🎉\n", "�", "a.", "</s>"]


def streamed(tokenizer, prompt, tokens, stop=()):
    stream = TextStream(tokenizer, prompt, stop)
    pieces = []
    for count, token in enumerate(tokens, 1):
        pieces.append(stream.push([token], last=count == len(tokens)))
        if stream.stopped:
            break
    return pieces


def encoded(raw, text):
    """Its tokens in the middle of a text."""
    return raw.encode(f"<s>{text}").ids[1:]


def drawn_answer(raw, generator):
    """Phrases, some cut short, and any ids at all: control tokens, stray bytes and ids past the tokenizer."""
    tokens = []
    for _ in range(generator.randint(1, 12)):
        phrase = encoded(raw, generator.choice(PHRASES))
        stray = generator.randrange(raw.get_vocab_size() * 9 // 8)
        tokens += generator.choice([phrase, phrase, phrase, phrase[:-1], [stray]])
    return tokens


def decoded(raw, prompt, answer):
    whole = raw.decode(prompt + answer)
    before = raw.decode(prompt)
    # Invalid bytes at the answer's start make byte fallback spoil the prompt's last characters too.
    return whole.removeprefix(before) if whole.startswith(before) else raw.decode(answer)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_the_pieces_join_to_the_decoded_text_up_to_the_first_stop(kind, tmp_path):
    raw = kind()
    tokenizer = opened(raw, tmp_path)
    generator = random.Random(0)
    for _ in range(600):
        prompt = raw.encode("".join(generator.choices(PHRASES, k=generator.randint(1, 8)))).ids
        answer = drawn_answer(raw, generator)
        assert "".join(streamed(tokenizer, prompt, answer)) == decoded(raw, prompt, answer)

        stop = generator.choice(["\n", "b ", "😀😀", "a a"])
        texts = [decoded(raw, prompt, answer[:count]) for count in range(1, len(answer) + 1)]
        count = next((count for count, text in enumerate(texts, 1) if stop in text), len(answer))
        pieces = streamed(tokenizer, prompt, answer, [stop])
        assert ("".join(pieces), len(pieces)) == (decoded(raw, prompt, answer[:count]).partition(stop)[0], count)


def test_bytes_after_a_prompt_that_ends_in_bytes(tmp_path):
    raw = byte_fallback()
    pieces = streamed(opened(raw, tmp_path), raw.encode("a 😀😀\n").ids, encoded(raw, "🎉\n a"))
    assert "".join(pieces) == "🎉\n a"


def test_a_character_is_given_as_soon_as_it_is_whole(tmp_path):
    raw = byte_level()
    assert streamed(opened(raw, tmp_path), [], encoded(raw, " 😀😀a")) == [" ", "", "", "😀", "", "", "😀", "a"]


def test_an_answer_completes_half_a_character_of_the_prompt(tmp_path):
    raw = byte_level()
    tokens = encoded(raw, "a😀b")
    assert streamed(opened(raw, tmp_path), tokens[:3], tokens[3:]) == ["", "😀", "b"]


def test_text_is_held_only_while_it_could_be_a_stop(tmp_path):
    raw = byte_level()
    assert streamed(opened(raw, tmp_path), [], encoded(raw, "a<b<t>c"), ["<t>"]) == ["a", "", "<b", "", "", ""]


def test_a_space_survives_any_number_of_control_tokens(tmp_path):
    raw = metaspace()
    word = raw.token_to_id("▁a")
    assert streamed(opened(raw, tmp_path), [word, *[1] * 20], [word, 1, word]) == [" a", "", " a"]


def test_the_work_for_a_token_does_not_grow_with_an_invalid_answer(tmp_path, monkeypatch):
    raw = byte_level()
    tokenizer = opened(raw, tmp_path)
    lengths = []
    monkeypatch.setattr(tokenizer, "decode", lambda tokens, **_: lengths.append(len(tokens)) or raw.decode(tokens))
    assert "".join(streamed(tokenizer, [], [raw.token_to_id("ð")] * 500)) == "�" * 500
    assert max(lengths) <= 2 * CONTEXT_TOKENS

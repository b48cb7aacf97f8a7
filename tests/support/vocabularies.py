"""A small tokenizer of each kind."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvplug.runtime.text import tokenizer as runtime

CONTROLS = ["<unk>", "<s>", "</s>", "<|open|>", "<|close|>"]
TURNS = (
    "{% for message in messages %}<|open|>{{ message.role }}\n{{ message.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def numbered(*pieces):
    return {piece: number for number, piece in enumerate([*CONTROLS, *pieces])}


def assembled(model, pre_tokenizer, decoder):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    if decoder:
        tokenizer.decoder = decoder
    tokenizer.add_special_tokens(CONTROLS)
    return tokenizer


def byte_level():
    """Its merges join two spaces, a space and the start of an emoji, and the end of one emoji and the next's start."""
    merges = [("Ġ", "Ġ"), ("Ġ", "ð"), ("Ģ", "ð")]
    vocabulary = numbered(*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges))
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return assembled(models.BPE(vocabulary, merges), splitter, decoders.ByteLevel())


def byte_fallback():
    vocabulary = numbered(*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase, "▁a", "�")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    splitter = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return assembled(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True), splitter, decoders.Sequence(steps))


def metaspace():
    pieces = [(piece, -1.0) for piece in numbered("▁", "a", "b", "▁a", "▁ab", "é", "▁▁")]
    return assembled(models.Unigram(pieces, 0), pre_tokenizers.Metaspace(), decoders.Metaspace())


def word_piece():
    model = models.WordPiece(numbered("a", "b", "##a", "##b", ".", "'", "n't", "'s", "do", "not"), unk_token="<unk>")
    return assembled(model, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece())


def word_ends():
    model = models.BPE(numbered("a", "b", "a</w>", "b</w>"), [], unk_token="<unk>", end_of_word_suffix="</w>")
    return assembled(model, pre_tokenizers.Whitespace(), decoders.BPEDecoder())


def whole_words():
    return assembled(models.WordLevel(numbered("a", "b", "ab"), "<unk>"), pre_tokenizers.Whitespace(), None)


KINDS = [byte_level, byte_fallback, metaspace, word_piece, word_ends, whole_words]


def opened(tokenizer, folder, template=None):
    """Open it as the runtime does."""
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return runtime.Tokenizer(folder, {})

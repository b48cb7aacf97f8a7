"""The passages that int4 weights are calibrated on. The default ones are model-written."""

import json
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model.folder import Manifest
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_export.verify.perplexity import PASSAGE
from kvplug_export.verify.sequences import tokenize

TEXT = Path(__file__).with_name("calibration.txt")
CONVERSATIONS = Path(__file__).with_name("conversations.json")
MOST_TOKENS = 6144


def calibration_passages(own: list[list[int]], folder: Path, manifest: Manifest) -> list[list[int]]:
    """Return the passages `own`, and then the default ones, up to MOST_TOKENS in all."""
    length = min(PASSAGE, manifest.max_context)
    start, body = (part.tolist() for part in tokenize(TEXT.read_text(encoding="utf-8"), folder, manifest.vocab_size))
    size = length - len(start)
    plain = [start + body[at : at + size] for at in range(0, len(body), size)]
    chats = [tokens[:length] for tokens in _conversations(folder, manifest) if tokens]
    passages = []
    room = MOST_TOKENS
    for tokens in (*own, *plain[:1], *chats, *plain[1:]):
        if len(tokens) <= room:
            passages.append(tokens)
            room -= len(tokens)
    return passages


def _conversations(folder: Path, manifest: Manifest) -> list[list[int]]:
    """Return the default conversations in the model's chat template, or none if it has no template that takes them."""
    try:
        tokenizer = Tokenizer(folder, manifest.special_tokens)
        chats = [tokenizer.encode_chat(messages) for messages in json.loads(CONVERSATIONS.read_bytes())]
    except KvplugError:
        return []
    return [[token for token in tokens if token < manifest.vocab_size] for tokens in chats]

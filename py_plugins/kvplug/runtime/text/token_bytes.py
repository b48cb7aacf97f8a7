"""The bytes that a single token stands for."""

import re

import tokenizers

BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# GPT-2's alphabet: a printable byte stands for itself, and the others follow from U+0100 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = sorted(set(range(256)) - set(PRINTABLE))
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {chr(code): byte for code, byte in enumerate(UNPRINTABLE, 256)}


def token_bytes(tokenizer: tokenizers.Tokenizer, token: int) -> bytes:
    """Return what a token adds in the middle of a text, which may be part of a character."""
    alone = tokenizer.decode([token], skip_special_tokens=False)
    if "\N{REPLACEMENT CHARACTER}" in alone:
        piece = tokenizer.id_to_token(token) or alone
        if BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if all(character in BYTE_OF for character in piece):
            return bytes(BYTE_OF[character] for character in piece)
    # It is decoded after a copy of itself, since some tokenizers drop a space at the very start.
    twice: str = tokenizer.decode([token, token], skip_special_tokens=False)
    return twice[len(alone) :].encode()

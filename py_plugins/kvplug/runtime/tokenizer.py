"""From prompts to tokens, and from tokens to text."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers

from kvplug.errors import KvplugError
from kvplug.folder import CHAT_TEMPLATE, TOKENIZER
from kvplug.runtime.chat import ChatTemplate, Message

# Texts up to here are tokenized whole, so that an error can give their length.
QUICK_CHARACTERS, CHARACTERS_PER_TOKEN = 1 << 16, 16


class FarTooLong(Exception):
    """The start of a text has more than twice the context's tokens."""


class Tokenizer:
    def __init__(self, folder: Path, special_tokens: Mapping[str, str], context: int | None = None) -> None:
        self._path, self._context = folder / TOKENIZER, context
        self._tokenizer = self._load()
        self._plain: tokenizers.Tokenizer | None = None
        added = self._tokenizer.get_added_tokens_decoder()
        self._control = {token: entry.content for token, entry in added.items() if entry.special}
        self.template = None
        if (path := folder / CHAT_TEMPLATE).is_file():
            self.template = ChatTemplate(path.read_text(encoding="utf-8-sig", errors="replace"), special_tokens)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(self._checked(text)).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Control tokens come from the template alone: in a message, `<|im_end|>` is just text."""
        if self.template is None:
            raise KvplugError("The model has no chat template, so it takes plain text only.")
        hidden = {
            control: str(secrets.randbits(128))
            for control in sorted(self._control.values(), key=len, reverse=True)
            if any(control in message["content"] for message in messages)
        }
        masked = [{**message, "content": _replace(message["content"], hidden)} for message in messages]
        text = self._checked(self.template.render(masked))
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        if not hidden:
            return list(encoding.ids)

        revealed = {mask: control for control, mask in hidden.items()}
        tokens, start = [], 0
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._control and self._control[token] in text[begin:end]:
                tokens += [*self._encode_plain(_replace(text[start:begin], revealed)), token]
                start = end
        return tokens + self._encode_plain(_replace(text[start:], revealed))

    def control_tokens(self, texts: Sequence[str]) -> list[int]:
        return [token for token, content in self._control.items() if content in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Added tokens aside, of which the models of one family may have more or fewer."""
        return bool(self._tokenizer.get_vocab(False) == other._tokenizer.get_vocab(False))

    def _checked(self, text: str) -> str:
        """A huge text is judged by its start, for all of it would take minutes and gigabytes, and hold the GIL."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise KvplugError("The prompt is not valid Unicode. Was it read in the wrong encoding?") from None
        if self._context:
            size = max(QUICK_CHARACTERS, CHARACTERS_PER_TOKEN * self._context)
            while size < len(text):
                if len(self._tokenizer.encode(text[:size])) > 2 * self._context:
                    raise FarTooLong
                size *= 2
        return text

    def _encode_plain(self, text: str) -> list[int]:
        if self._plain is None:
            plain = self._load()
            plain.encode_special_tokens = True
            self._plain = plain
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    def _load(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # tokenizers raises the bare class
            raise KvplugError(f"{self._path} cannot be read: {error}") from error
        # Some files ask for these, which would cut a long prompt short in silence.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _replace(text: str, replacements: Mapping[str, str]) -> str:
    if not replacements:
        return text
    return re.sub("|".join(map(re.escape, replacements)), lambda match: replacements[match[0]], text)

"""From prompts to tokens, and from tokens to text."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import tokenizers

from kvplug.errors import InputError, KvplugError
from kvplug.model.folder import CHAT_TEMPLATE, TOKENIZER
from kvplug.runtime.text.chat import MARKER, ChatTemplate
from kvplug.runtime.text.conversation import render_conversation
from kvplug.runtime.text.messages import Message, as_string, texts_of, with_texts
from kvplug.runtime.text.token_bytes import BYTE_TOKEN, token_bytes

# A text of up to this many bytes is tokenized whole, so that an error can give its length.
QUICK_BYTES = 1 << 16
PIECE_CHARACTERS = 1 << 14
MAX_TOKENS_FROM_CUTS = 4096  # a text's pieces can have a few more tokens than the text
GIL_CHARACTERS = 1 << 11  # a shorter text is tokenized in about a millisecond
# Stands for a control token in front of text that is tokenized by itself.
BOUNDARY = f"<{secrets.token_hex(16)}>"


class Tokenizer:
    """A model folder's tokenizer and chat template. With a `context`, it refuses a far longer text early."""

    def __init__(self, folder: Path, special_tokens: Mapping[str, str], context: int | None = None) -> None:
        self._path = folder / TOKENIZER
        self._context = context
        self._tokenizer = self._load()
        self._plain = cache(self._load_plain)
        added = self._tokenizer.get_added_tokens_decoder()
        self._control = {token: entry.content for token, entry in added.items() if entry.special}
        # These are asked for every new token.
        self._piece = cache(self._tokenizer.id_to_token)
        self.token_bytes = cache(partial(token_bytes, self._tokenizer))
        self.template = None
        if (path := folder / CHAT_TEMPLATE).is_file():
            self.template = ChatTemplate(path.read_text(encoding="utf-8-sig", errors="replace"), special_tokens)
        self.added_tokens = {entry.content: token for token, entry in added.items()}
        # The added tokens that give a conversation its structure: control tokens, and the template's such as <think>.
        source = self.template.source if self.template else ""
        self.markers = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or (MARKER.fullmatch(entry.content) and entry.content in source)
        }

    def encode(self, text: str) -> list[int]:
        return list(_encoding(self._tokenizer, self._checked(text), add_special_tokens=True).ids)

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> list[int]:
        """Render and tokenize a conversation. In a message or a variable, a marker such as `<|im_end|>` is text."""
        if self.template is None:
            raise KvplugError("The model has no chat template, so it takes plain text only.")
        contents = "\0".join(_strings([messages, variables]))
        # Random masks stand in for markers while the template is rendered.
        hidden = {
            marker: str(secrets.randbits(128))
            for marker in sorted(self.markers, key=len, reverse=True)
            if marker in contents
        }
        template = self.template.with_variables(_replace_within(variables or {}, hidden))
        text = self._checked(render_conversation(template, [self._masked(message, hidden) for message in messages]))
        encoding = _encoding(self._tokenizer, text)
        if not hidden:
            return list(encoding.ids)

        # Keep the template's markers, and tokenize the text between them again without the masks.
        revealed = {mask: marker for marker, mask in hidden.items()}
        spellings = {token: marker for marker, token in self.markers.items()}
        tokens = []
        start = 0
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in spellings and spellings[token] in text[begin:end]:
                tokens += [*self._encode_plain(_replace(text[start:begin], revealed), is_first=not start), token]
                start = end
        return tokens + self._encode_plain(_replace(text[start:], revealed), is_first=not start)

    def control_tokens(self, texts: Sequence[str]) -> list[int]:
        return [token for token, content in self._control.items() if content in texts]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens))

    def has_token(self, token: int) -> bool:
        """Tell whether the id is the tokenizer's. A model's vocabulary may be padded past them."""
        return self._piece(token) is not None

    def has_text(self, token: int) -> bool:
        """Tell whether `decode` uses the token by default. It skips control tokens, and ids that it lacks."""
        return token not in self._control and self._piece(token) is not None

    def is_byte(self, token: int) -> bool:
        """Tell whether it is a byte-fallback token, such as `<0x0A>`."""
        return bool(BYTE_TOKEN.fullmatch(self._piece(token) or ""))

    def vocab_size(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Tell whether the vocabularies are equal, apart from added tokens, which vary within a model family."""
        return bool(self._tokenizer.get_vocab(False) == other._tokenizer.get_vocab(False))

    def _checked(self, text: str) -> str:
        """Return the text, unless it is invalid or far too long.

        A huge text is counted in pieces, since the tokenizer needs hundreds of bytes of memory for each character.
        """
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise InputError("prompt", "is not valid Unicode.", "Was it read in the wrong encoding?") from None
        if self._context and size > max(QUICK_BYTES, self._context):
            limit = self._context + min(self._context, MAX_TOKENS_FROM_CUTS)
            count = 0
            for start in range(0, len(text), PIECE_CHARACTERS):
                count += len(_encoding(self._tokenizer, text[start : start + PIECE_CHARACTERS]))
                if count > limit:
                    raise InputError("prompt", f"has over {limit} tokens, but the model's context is {self._context}.")
        return text

    def _masked(self, message: Message, masks: Mapping[str, str]) -> Message:
        masked: Message = _replace_within(message, masks)
        if message["role"] == "assistant":
            # Its text is the model's own, in which a template looks for markers such as </think>.
            controls = {marker: mask for marker, mask in masks.items() if self.markers[marker] in self._control}
            masked = with_texts(masked, [_replace(text, controls) for text in texts_of(message)])
        if len(texts := texts_of(masked)) < 2:
            return masked
        # Parts that a template joins must not spell a marker between them.
        joined = "".join(text.strip() for text in texts)
        return as_string(masked) if any(marker in joined for marker in self.markers) else masked

    def _encode_plain(self, text: str, is_first: bool) -> list[int]:
        if is_first:
            return list(_encoding(self._plain(), text).ids)
        # Some tokenizers put a space before the start of a text, but not after a control token.
        return list(_encoding(self._plain(), BOUNDARY + text).ids[1:])

    def _load_plain(self) -> tokenizers.Tokenizer:
        """Copy the tokenizer, with markers read as text. Its file may have been replaced since it was loaded."""
        plain = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        plain.add_special_tokens([marker for marker, token in self.markers.items() if token not in self._control])
        plain.encode_special_tokens = True
        plain.add_tokens([tokenizers.AddedToken(BOUNDARY, normalized=False)])
        return plain

    def _load(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # tokenizers raises the bare class
            raise KvplugError(f"{self._path} cannot be read: {error}") from error
        # Some files ask for these, which would silently truncate a long prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _encoding(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
    if len(text) < GIL_CHARACTERS:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    # Unlike `encode`, this releases the GIL.
    (encoding,) = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
    return encoding


def _strings(value: object) -> Iterator[str]:
    """Yield every string in nested lists and mappings, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | Sequence):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _replace_within(value: Any, replacements: Mapping[str, str]) -> Any:
    if not replacements:
        return value
    if isinstance(value, str):
        return _replace(value, replacements)
    if isinstance(value, Mapping):
        return dict(_replace_within(item, replacements) for item in value.items())
    return [_replace_within(item, replacements) for item in value] if isinstance(value, Sequence) else value


def _replace(text: str, replacements: Mapping[str, str]) -> str:
    if not replacements:
        return text
    return re.sub("|".join(map(re.escape, replacements)), lambda match: replacements[match[0]], text)

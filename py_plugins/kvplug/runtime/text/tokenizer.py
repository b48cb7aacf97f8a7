"""From prompts to tokens, and from tokens to text."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import tokenizers

from kvplug.errors import InputError, KvplugError
from kvplug.model.folder import CHAT_TEMPLATE, TOKENIZER
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.conversation import render_conversation
from kvplug.runtime.text.messages import Message, as_string, texts_of, with_texts

# A text within either bound is tokenized whole, so that an error can give its length.
QUICK_CHARACTERS = 1 << 16
CHARACTERS_PER_TOKEN = 16
BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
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
        self.template = None
        if (path := folder / CHAT_TEMPLATE).is_file():
            self.template = ChatTemplate(path.read_text(encoding="utf-8-sig", errors="replace"), special_tokens)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(self._checked(text)).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Render and tokenize a conversation. In a message, a control token such as `<|im_end|>` is plain text."""
        if self.template is None:
            raise KvplugError("The model has no chat template, so it takes plain text only.")
        contents = "\0".join(text for message in messages for text in (message["role"], *texts_of(message)))
        # Random masks stand in for such tokens while the template is rendered.
        hidden = {
            control: str(secrets.randbits(128))
            for control in sorted(self._control.values(), key=len, reverse=True)
            if control in contents
        }
        masked = [self._masked(message, hidden) for message in messages]
        text = self._checked(render_conversation(self.template, masked))
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        if not hidden:
            return list(encoding.ids)

        # Keep the template's control tokens, and tokenize the text between them again without the masks.
        revealed = {mask: control for control, mask in hidden.items()}
        tokens = []
        start = 0
        for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._control and self._control[token] in text[begin:end]:
                tokens += [*self._encode_plain(_replace(text[start:begin], revealed), is_first=not start), token]
                start = end
        return tokens + self._encode_plain(_replace(text[start:], revealed), is_first=not start)

    def control_tokens(self, texts: Sequence[str]) -> list[int]:
        return [token for token, content in self._control.items() if content in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def has_text(self, token: int) -> bool:
        """Tell whether `decode` uses the token. It skips control tokens, and ids that the tokenizer lacks."""
        return token not in self._control and self._tokenizer.id_to_token(token) is not None

    def is_byte(self, token: int) -> bool:
        """Tell whether it is a byte-fallback token, such as `<0x0A>`."""
        return bool(BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Tell whether the vocabularies are equal, apart from added tokens, which vary within a model family."""
        return bool(self._tokenizer.get_vocab(False) == other._tokenizer.get_vocab(False))

    def _checked(self, text: str) -> str:
        """Return the text, unless it is invalid or far too long.

        A huge text is judged by its start, since all of it would take minutes and gigabytes, and hold the GIL.
        """
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("prompt", "is not valid Unicode.", "Was it read in the wrong encoding?") from None
        if self._context:
            size = max(QUICK_CHARACTERS, CHARACTERS_PER_TOKEN * self._context)
            while size < len(text):
                if len(self._tokenizer.encode(text[:size])) > 2 * self._context:
                    raise InputError(
                        "prompt", f"has over {2 * self._context} tokens, but the model's context is {self._context}."
                    )
                size *= 2
        return text

    def _masked(self, message: Message, masks: Mapping[str, str]) -> Message:
        texts = [_replace(text, masks) for text in texts_of(message)]
        masked = {**with_texts(message, texts), "role": _replace(message["role"], masks)}
        if len(texts) < 2:
            return masked
        # Parts that a template joins must not spell a control token between them.
        joined = "".join(text.strip() for text in texts)
        return as_string(masked) if any(control in joined for control in self._control.values()) else masked

    def _encode_plain(self, text: str, is_first: bool) -> list[int]:
        if is_first:
            return list(self._plain().encode(text, add_special_tokens=False).ids)
        # Some tokenizers put a space before the start of a text, but not after a control token.
        return list(self._plain().encode(BOUNDARY + text, add_special_tokens=False).ids[1:])

    def _load_plain(self) -> tokenizers.Tokenizer:
        """Load the tokenizer again, with control tokens read as text."""
        plain = self._load()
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


def _replace(text: str, replacements: Mapping[str, str]) -> str:
    if not replacements:
        return text
    return re.sub("|".join(map(re.escape, replacements)), lambda match: replacements[match[0]], text)

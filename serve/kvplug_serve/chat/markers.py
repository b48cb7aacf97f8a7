"""The tokens that formats are written with, in a model's output and in a grammar."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.text.stream import TextStream
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_serve.chat.formats import to_json

# A control token is shown as a surrogate, which no decoded text has. So text that spells the token is not taken for it.
FIRST_CODE = 0xD800
CODE = re.compile("[\ud800-\udfff]")


class Markers:
    """The added tokens that occur in some literals. `controls` are those that have no text when they are decoded."""

    def __init__(self, added: Mapping[str, int], controls: Collection[int], literals: Iterable[str]) -> None:
        words = "\n".join(literals)
        self._tokens = {text: token for text, token in added.items() if text[:1] in "<[" and text[1:] and text in words}
        used = [token for token in self._tokens.values() if token in controls]
        self.codes = {token: chr(FIRST_CODE + number) for number, token in enumerate(used)}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def shown(self, literal: str) -> str:
        """Return a literal as a `MarkedStream` would give it."""
        return self._pattern.sub(lambda match: self.codes.get(self._tokens[match[0]], match[0]), literal)

    def is_token(self, text: str) -> bool:
        return text in self._tokens

    def lark(self, literal: str) -> str:
        """Return a literal in a grammar's notation, in which no string matches an added token."""
        pieces = filter(None, self._pattern.split(literal))
        return " ".join(f"<[{self._tokens[piece]}]>" if self.is_token(piece) else to_json(piece) for piece in pieces)


class MarkedStream(TextStream):
    """A text stream that also shows the control tokens that have a code. Each starts the decoding afresh."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, markers: Markers) -> None:
        self._new_stream = partial(TextStream, tokenizer, prompt, params.stop)
        self._stream = self._new_stream(min_tokens=params.min_tokens)
        self._min_tokens = params.min_tokens  # those that are still to come
        self._codes = markers.codes
        self.stopped = False

    def push(self, tokens: Sequence[int], last: bool) -> str:
        """Add at most one token, and return the text that can be shown now."""
        code = self._codes.get(tokens[0]) if tokens else None
        text = self._stream.push(tokens, last or bool(code))
        self.stopped = self._stream.stopped
        self._min_tokens = max(self._min_tokens - len(tokens), 0)
        if self.stopped or not code:
            return text
        self._stream = self._new_stream(min_tokens=self._min_tokens)
        return text + code

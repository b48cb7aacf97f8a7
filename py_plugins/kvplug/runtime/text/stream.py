"""Incremental detokenizing.

`tokenizers.decoders.DecodeStream` is not used: it raises on an invalid run of byte tokens, cannot be flushed at the end
of a sequence, and takes no prompt in tokenizers 0.21.
"""

from collections.abc import Sequence

from kvplug.runtime.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 8


class TextStream:
    """Gives a sequence's text in pieces that join to what the tokenizer decodes, up to the first stop string.

    It holds back what a later token can still change: half a character, a run of byte-fallback tokens, and the
    possible start of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        # A token's text depends on what precedes it: some tokenizers drop a space at the very start.
        self._context = _end_of_prompt(tokenizer, prompt)
        self._context_text = tokenizer.decode(self._context)  # the part that is already shown or held
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, tokens: Sequence[int], last: bool) -> str:
        """Add tokens, and return the text that can be shown now."""
        self._pending += filter(self._tokenizer.has_text, tokens)
        # One invalid byte turns its whole run into replacement characters, so a run is final only once it ends.
        in_byte_run = bool(self._pending) and self._tokenizer.is_byte(self._pending[-1])
        if in_byte_run and not last and not self._stop:
            return ""
        new = self._decode_pending()
        is_incomplete = new.endswith(INCOMPLETE) and not last
        text = self._held + (new[:-1] if is_incomplete else new)
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if last:
            return text
        if in_byte_run or not self._pending:
            return ""
        self._advance(is_incomplete)
        shown = self._start_of_possible_stop(text)
        self._held = text[shown:]
        return text[:shown]

    def _decode_pending(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        # A prompt of token ids can end in half a character, which the output completes.
        for before in (self._context_text, self._context_text.removesuffix(INCOMPLETE)):
            if text.startswith(before):
                return text[len(before) :]
        # The output starts with invalid bytes, which spoil the run of bytes that ends the prompt.
        return self._tokenizer.decode(self._pending)

    def _advance(self, is_incomplete: bool) -> None:
        self._context = (self._context + self._pending)[-CONTEXT_TOKENS:]
        self._pending = []
        text = self._tokenizer.decode(self._context)
        self._context_text = text[:-1] if is_incomplete else text

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        return next(starts, len(text))


def _end_of_prompt(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """Return the last few tokens that have text. A run of bytes is taken whole, since a part of it may be invalid."""
    tokens: list[int] = []
    for token in filter(tokenizer.has_text, reversed(prompt)):
        tokens.append(token)
        if len(tokens) >= CONTEXT_TOKENS and not tokenizer.is_byte(token):
            break
    return tokens[::-1]

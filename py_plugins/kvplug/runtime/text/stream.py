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

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        skip_special_tokens: bool = True,
        min_tokens: int = 0,
    ) -> None:
        """Start after the prompt. Within the first `min_tokens` tokens, a stop string is plain text."""
        self._tokenizer = tokenizer
        self._tokens_before_stop = min_tokens
        self._stop = stop
        self._has_text = tokenizer.has_text if skip_special_tokens else tokenizer.has_token
        # A token's text depends on what precedes it: some tokenizers drop a space at the very start.
        self._context = _end_of_prompt(tokenizer, prompt)
        self._context_text = self._decode(self._context)  # the part that is already shown or held
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, tokens: Sequence[int], last: bool) -> str:
        """Add tokens, and return the text that can be shown now."""
        stops = self._stop if self._tokens_before_stop <= 0 else ()
        self._tokens_before_stop -= len(tokens)
        self._pending += filter(self._has_text, tokens)
        # One invalid byte turns its whole run into replacement characters, so a run is final only once it ends.
        in_byte_run = bool(self._pending) and self._tokenizer.is_byte(self._pending[-1])
        if in_byte_run and not last and not stops:
            return ""
        whole = self._decode(self._context + self._pending)
        new = self._new_part(whole)
        is_incomplete = new.endswith(INCOMPLETE) and not last
        text = self._held + (new[:-1] if is_incomplete else new)
        if stops and (found := [at for stop in stops if (at := text.find(stop)) >= 0]):
            self.stopped = True
            return text[: min(found)]
        if last:
            return text
        if in_byte_run or not self._pending:
            return ""
        self._advance(whole, is_incomplete)
        shown = _start_of_possible_stop(text, stops) if stops else len(text)
        self._held = text[shown:]
        return text[:shown]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _new_part(self, whole: str) -> str:
        """Return what the pending tokens add to the context's text."""
        # A prompt of token ids can end in half a character, which the output completes.
        for before in (self._context_text, self._context_text.removesuffix(INCOMPLETE)):
            if whole.startswith(before):
                return whole[len(before) :]
        # The output starts with invalid bytes, which spoil the run of bytes that ends the prompt.
        return self._decode(self._pending)

    def _advance(self, whole: str, is_incomplete: bool) -> None:
        self._context += self._pending
        self._pending = []
        if len(self._context) >= 2 * CONTEXT_TOKENS:  # not every time, since it costs another decoding
            del self._context[:-CONTEXT_TOKENS]
            whole = self._decode(self._context)
        self._context_text = whole[:-1] if is_incomplete else whole


def _start_of_possible_stop(text: str, stops: Sequence[str]) -> int:
    starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return next(starts, len(text))


def _end_of_prompt(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """Return the last few tokens that have text. A run of bytes is taken whole, since a part of it may be invalid."""
    tokens: list[int] = []
    for token in filter(tokenizer.has_text, reversed(prompt)):
        tokens.append(token)
        if len(tokens) >= CONTEXT_TOKENS and not tokenizer.is_byte(token):
            break
    return tokens[::-1]

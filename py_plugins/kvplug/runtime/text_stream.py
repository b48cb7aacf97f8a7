"""Turning tokens into text as they arrive."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 8


class TextStream:
    """Holds back half a character, and anything that may turn out to be the start of a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        # A token's text depends on what precedes it: some tokenizers drop a space at the very start.
        self._context = list(prompt[-CONTEXT_TOKENS:])
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, tokens: Sequence[int], last: bool) -> str:
        """The text that can be shown now."""
        self._pending += tokens
        text = self._held + self._take_decoded(last)
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        shown = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[shown:]
        return text[:shown]

    def _take_decoded(self, last: bool) -> str:
        before, text = self._decode(self._context), self._decode(self._context + self._pending)
        if text.endswith(INCOMPLETE) and not last and len(self._pending) < 4 * CONTEXT_TOKENS:
            return ""
        pending, self._pending = self._pending, []
        new = text[len(before) :] if text.startswith(before) else self._decode(pending)
        if new:
            self._context = pending
        return new

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        return next(starts, len(text))

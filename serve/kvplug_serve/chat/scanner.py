"""Scanning a text that arrives in pieces."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kvplug_serve.chat.markers import CODE, Markers

T = TypeVar("T")
Scan = Generator[None, None, T]  # yields whenever it needs more text
Sink = Callable[[str], object]
SPACE = re.compile(r"\s*")


class Scanner:
    """A position in a growing text. Each method waits until it can decide, so no result depends on the cuts."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self.text = ""
        self.position = 0
        self.ended = False

    def peek(self) -> Scan[str]:
        """Return the next character, or "" at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def span(self, characters: re.Pattern[str]) -> Scan[str]:
        """Take a run of characters, given as a pattern such as `[a-z]*`."""
        start = self.position
        while (yield from self.peek()) and (run := characters.match(self.text, self.position)) and run[0]:
            self.position = run.end()
        return self.text[start : self.position]

    def take(self, literal: str) -> Scan[bool]:
        """Take a literal if it comes next, with any spacing before and within it, and at most its own after it."""
        start = self.position
        for character in "".join(self._markers.shown(literal).split()):
            yield from self.span(SPACE)
            if (yield from self.peek()) != character:
                self.position = start
                return False
            self.position += 1
        for character in literal[len(literal.rstrip()) :]:
            if (yield from self.peek()) == character:
                self.position += 1
        return True

    def until(self, literals: Sequence[str], sink: Sink) -> Scan[bool]:
        """Give the sink the text before the first of the literals, and tell whether there is one."""
        stops = [self._markers.shown(literal) for literal in literals]
        while True:
            rest = self.text[self.position :]
            found = min((at for stop in stops if (at := rest.find(stop)) >= 0), default=len(rest))
            undecided = len(rest) if self.ended else _start_of_incomplete(rest, stops)
            self._give(self.position + min(found, undecided), sink)
            if found < undecided or self.ended:
                return found < len(rest)
            yield

    def value(self, sink: Sink, quotes: str = '"') -> Scan[None]:
        """Give the sink a JSON or Python value. It is delimited by its brackets and quotes, and not checked."""
        yield from self.span(SPACE)
        depth = 0
        quote = ""
        is_escaped = False
        while (yield from self.peek()):
            for at, character in enumerate(self.text[self.position :], self.position):
                if is_escaped:
                    is_escaped = False
                elif quote:
                    is_escaped = character == "\\"
                    quote = "" if character == quote else quote
                elif character in quotes:
                    quote = character
                elif character == "<" or CODE.match(character) or (character in ",)]}" and not depth):
                    return self._give(at, sink)
                elif character in "([{":
                    depth += 1
                elif character in ")]}" and not (depth := depth - 1):
                    return self._give(at + 1, sink)
            self._give(len(self.text), sink)

    def whole_value(self, quotes: str = '"') -> Scan[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append, quotes)
        return "".join(pieces).strip()

    def _give(self, end: int, sink: Sink) -> None:
        if text := CODE.sub("", self.text[self.position : end]):
            sink(text)
        self.position = end


def _start_of_incomplete(text: str, stops: Sequence[str]) -> int:
    """Return where the text ends in the first part of a stop, or its length."""
    first = max(0, len(text) - max(map(len, stops), default=0))
    ends = (text[at:] for at in range(first, len(text)))
    incomplete = (end for end in ends if any(stop != end and stop.startswith(end) for stop in stops))
    return len(text) - len(next(incomplete, ""))

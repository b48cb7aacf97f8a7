"""Splitting a model's output into its reasoning, its answer and its tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from kvplug_serve.chat.calls import CallReader
from kvplug_serve.chat.formats import HARMONY_ENDS, HARMONY_REASONING, CallFormat, Reasoning
from kvplug_serve.chat.markers import CODE, Markers
from kvplug_serve.chat.scanner import SPACE, Scan, Scanner, Sink
from kvplug_serve.protocol import CallDelta, Delta, Json

NEWLINES = re.compile("\n*")
RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")


@dataclass(frozen=True)
class Layout:
    """What one request's output may hold."""

    markers: Markers
    reasoning: Reasoning | None = None
    in_reasoning: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    functions: Mapping[str, Json] = field(default_factory=dict)
    parallel: bool = True
    is_constrained: bool = False  # the answer follows a grammar, so a tag within it starts no call


def _discard(_: str) -> None:
    pass


class _Trimmed:
    """Holds back the spacing at the end of a text, until more text follows."""

    def __init__(self) -> None:
        self.held = ""

    def add(self, text: str) -> str:
        text = self.held + text
        shown = text.rstrip()
        self.held = text[len(shown) :]
        return shown


class OutputReader:
    """Reads one choice's output, piece by piece. What does not turn out to be a call is part of the answer."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._scanner = Scanner(layout.markers)
        self._delta = Delta(0)
        self._answer = _Trimmed()
        self._reasoning = _Trimmed()
        self._reading = self._read_messages() if layout.reasoning == HARMONY_REASONING else self._read()
        self._arguments: list[list[str]] = []  # the pieces of each call's

    def push(self, text: str, last: bool, delta: Delta) -> None:
        """Read more of the output, and add to the delta whatever is now certain."""
        self._delta = delta
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        if last and not self._arguments:
            delta.text += self._answer.held

    def has_whole_calls(self) -> bool:
        """Tell whether there are calls, and a client can parse the arguments of each."""
        try:
            parsed = [json.loads("".join(pieces)) for pieces in self._arguments]
        except (ValueError, RecursionError):
            return False
        return bool(parsed) and all(isinstance(arguments, dict) for arguments in parsed)

    def _read(self) -> Scan[None]:
        scanner = self._scanner
        layout = self._layout
        if layout.reasoning and (layout.in_reasoning or (yield from scanner.take(layout.reasoning.opening))):
            yield from scanner.take(layout.reasoning.opening)  # some models repeat the prompt's
            yield from scanner.span(SPACE)
            yield from scanner.until([layout.reasoning.closing], self._add_reasoning)
            yield from scanner.take(layout.reasoning.closing)
            yield from scanner.span(NEWLINES)
        if layout.calls:
            calls = CallReader(scanner, layout.calls, layout.functions, self._start_call)
            yield from calls.read()
            trigger = None if layout.is_constrained else layout.calls.trigger
            while trigger and (yield from scanner.until([trigger], self._add_text)):
                if not (yield from calls.read()):
                    yield from scanner.take(trigger)
                    self._add_text(trigger)
        yield from scanner.until([], self._add_text)

    def _read_messages(self) -> Scan[None]:
        """Read Harmony's messages, and send each where its header says."""
        scanner = self._scanner
        while True:
            start = scanner.position
            has_message = yield from scanner.until(["<|message|>"], _discard)
            header = scanner.text[start : scanner.position]
            if not has_message:
                break
            yield from scanner.take("<|message|>")
            if (recipient := RECIPIENT.search(header)) and recipient[1] in self._layout.functions:
                yield from scanner.value(self._start_call(recipient[1]))
            else:
                yield from scanner.until(HARMONY_ENDS, self._add_reasoning if "analysis" in header else self._add_text)
        if not start and self._layout.markers.shown("<|channel|>") not in header:
            self._add_text(CODE.sub("", header))  # the model wrote no header

    def _add_text(self, text: str) -> None:
        self._delta.text += self._answer.add(text)

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += self._reasoning.add(text)

    def _start_call(self, name: str) -> Sink:
        if self._arguments and not self._layout.parallel:
            return _discard
        index = len(self._arguments)
        self._arguments.append([])
        self._delta.add_call(CallDelta(index, name))
        return partial(self._add_arguments, index)

    def _add_arguments(self, index: int, text: str) -> None:
        self._arguments[index].append(text)
        self._delta.add_call(CallDelta(index, None, text))

"""Reading tool calls from a model's output."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvplug_serve.chat.formats import CallFormat, Pairs, to_json
from kvplug_serve.chat.scanner import SPACE, Scan, Scanner, Sink
from kvplug_serve.chat.schemas import branches, properties
from kvplug_serve.chat.values import read_bare, read_literal
from kvplug_serve.protocol import Json

NAME = re.compile(r"[\w.-]*")
KEY = re.compile('[^<>=()"\n\ud800-\udfff]*')


@dataclass(frozen=True)
class CallReader:
    """Reads calls of known functions. `start_call` gets each name, and returns the sink of its arguments in JSON."""

    scanner: Scanner
    format: CallFormat
    functions: Mapping[str, Json]
    start_call: Callable[[str], Sink]

    def read(self) -> Scan[bool]:
        """Take the calls that come next, and tell whether there were any."""
        scanner = self.scanner
        start = scanner.position
        if not ((yield from scanner.take(self.format.opening)) and (yield from self._call(""))):
            scanner.position = start
            return False
        while (yield from self._call(self.format.separator)):
            pass
        yield from scanner.take(self.format.closing)
        yield from scanner.span(SPACE)
        return True

    def _call(self, separator: str) -> Scan[bool]:
        start = self.scanner.position
        read_call = self._object_call if self.format.object_key else self._named_call
        if (yield from self.scanner.take(separator + self.format.begin)) and (yield from read_call()):
            return True
        self.scanner.position = start
        return False

    def _object_call(self) -> Scan[bool]:
        """Read an object with a name and arguments, in either order. Arguments after the name go out as they come."""
        scanner = self.scanner
        if not (yield from scanner.take("{")):
            return False
        name = ""
        held = ""
        is_started = False
        while key := (yield from self._object_key()):
            is_arguments = key in ("arguments", "parameters") and not is_started
            if is_arguments and name and (yield from scanner.peek()) == "{":
                is_started = True
                yield from scanner.value(self.start_call(name))
            else:
                text = yield from scanner.whole_value()
                if is_arguments:
                    held = text
                elif key == "name" and not name and (name := text.strip('"')) not in self.functions:
                    return False
            yield from scanner.take(",")
        is_closed = yield from scanner.take("}")
        if not is_started:
            # Without a tag, only its arguments tell a call from other JSON.
            if not (name and is_closed and (held or self.format.trigger)):
                return False
            arguments = read_literal(held or "{}")  # some models put them in a string
            self.start_call(name)(arguments if isinstance(arguments, str) else to_json(arguments))
        yield from scanner.take(self.format.end)
        return True

    def _object_key(self) -> Scan[str]:
        if not (yield from self.scanner.take('"')):
            return ""
        key = yield from self.scanner.span(NAME)
        if not (yield from self.scanner.take('":')):
            return ""
        yield from self.scanner.span(SPACE)
        return key

    def _named_call(self) -> Scan[bool]:
        scanner = self.scanner
        yield from scanner.span(SPACE)
        name = yield from scanner.span(NAME)
        if name not in self.functions or not (yield from scanner.take(self.format.after_name)):
            return False
        sink = self.start_call(name)
        if not self.format.pairs:
            yield from scanner.value(sink)
            yield from scanner.take(self.format.end)
            return True
        sink("{")
        yield from self._pairs(self.format.pairs, self.functions[name], sink)
        # Arguments that were cut short stay open, so that they do not look complete.
        first_tag, _, other_tags = self.format.end.partition("\n")
        if (yield from scanner.take(first_tag)):
            sink("}")
        yield from scanner.take(other_tags)
        return True

    def _pairs(self, pairs: Pairs, function: Json, sink: Sink) -> Scan[None]:
        comma = ""
        while key := (yield from self._pair_key(pairs)):
            sink(f"{comma}{to_json(key)}: ")
            comma = ", "
            if pairs.after_value:
                yield from self._bare_value(pairs.after_value, function, key, sink)
            else:
                sink(to_json(read_literal((yield from self.scanner.whole_value(quotes="\"'")))))
            yield from self.scanner.take(pairs.separator)

    def _pair_key(self, pairs: Pairs) -> Scan[str]:
        scanner = self.scanner
        start = scanner.position
        if (yield from scanner.take(pairs.before_key)):
            key = (yield from scanner.span(KEY)).strip()
            if key and (yield from scanner.take(pairs.before_value)):
                return key
        scanner.position = start
        return ""

    def _bare_value(self, after: str, function: Json, key: str, sink: Sink) -> Scan[None]:
        ends = [after.rstrip(), after.strip()]
        types = [branch.get("type") for branch in branches(function, properties(function).get(key))]
        if all(name == "string" for name in types):
            sink('"')
            if (yield from self.scanner.until(ends, lambda text: sink(to_json(text)[1:-1]))):
                sink('"')
        else:
            pieces: list[str] = []
            yield from self.scanner.until(ends, pieces.append)
            sink(to_json(read_bare("".join(pieces), types)))
        yield from self.scanner.take(after)

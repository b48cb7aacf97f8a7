"""The grammar of a whole output: its reasoning, and then tool calls or an answer. The notation is llguidance's Lark."""

import json
import re
from collections.abc import Iterable

from kvplug.errors import InputError
from kvplug.runtime.sampling.grammar_source import JSON_LAYOUT
from kvplug_serve.chat.formats import HARMONY_ANSWER, HARMONY_REASONING, TAG, CallFormat, Pairs, to_json
from kvplug_serve.chat.reader import Layout
from kvplug_serve.chat.schemas import arguments_schema, branches, properties, required_names, standalone
from kvplug_serve.protocol import Json, ToolUse

ANY_TEXT = "/(?s:.*)/"
NEWLINES = r"/\n{1,2}/?"
NOT_A_CALL = r"/\s*[^\s{\[](?s:.*)/"  # for formats whose calls start with a bracket, and have no tag
ANSWER = "kvplug_answer"
# Without `strict`, a keyword that no grammar can enforce is passed over, as OpenAI does.
LENIENT = {"lenient": True, "coerce_one_of": True}
COMBINATIONS = ("allOf", "anyOf", "oneOf", "$ref")
SCHEMA_ERROR = re.compile(r"cannot be used: at (\d+)\(\d+\): failed to compile JSON schema: (.*)")
COMMENT = " // "


def output_grammar(layout: Layout, tool_use: ToolUse | None, answer: str | None) -> str:
    """Return the grammar in llguidance's JSON form. `answer` is in that form or Lark, or None for any text."""
    builder = _Builder(layout, tool_use.strict if tool_use else frozenset())
    is_harmony = layout.reasoning == HARMONY_REASONING
    endings = []
    if not (tool_use and tool_use.required):
        text = ANY_TEXT if is_harmony or not layout.calls else builder.text_without_calls(layout.calls)
        endings.append(
            f"{layout.markers.lark(HARMONY_ANSWER if is_harmony else '')} {f'@{ANSWER}' if answer else text}"
        )
    if tool_use and layout.calls:
        endings.append(builder.calls(layout.calls, after_text=not (tool_use.required or answer or is_harmony)))
    start = f"start: {builder.reasoning()} {_any_of(endings)}"
    grammars = [{"lark_grammar": "\n".join([start, *builder.rules])}]
    if answer:
        first, *others = (
            json.loads(answer)["grammars"] if answer.lstrip().startswith("{") else [{"lark_grammar": answer}]
        )
        grammars += [first | {"name": ANSWER}, *others]
    return to_json({"grammars": grammars})


def naming_the_function(error: InputError, grammar: str) -> InputError:
    """Reword llguidance's refusal of a line of `output_grammar`, which the client never saw, if it holds a schema."""
    if found := SCHEMA_ERROR.match(error.problem):
        lines = json.loads(grammar)["grammars"][0]["lark_grammar"].split("\n")
        return _unusable(lines[int(found[1]) - 1].rpartition(COMMENT)[2], found[2])
    return error


def _unusable(name: str, cause: str) -> InputError:
    return InputError("tools", f"cannot be used: in the parameters of {name!r}: {cause}")


class _Builder:
    """Collects named rules. Each method returns an expression that uses them."""

    def __init__(self, layout: Layout, strict: frozenset[str]) -> None:
        self._layout = layout
        self._strict = strict
        self._literal = layout.markers.lark
        self.rules: list[str] = []

    def reasoning(self) -> str:
        if not (reasoning := self._layout.reasoning):
            return ""
        rest = f"{self._text_then(reasoning.closing)} {'' if reasoning == HARMONY_REASONING else NEWLINES}"
        return rest if self._layout.in_reasoning else f"({self._literal(reasoning.opening)} {rest})?"

    def text_without_calls(self, format: CallFormat) -> str:
        return self._terminal(_without(ANY_TEXT, format.trigger)) if format.trigger else NOT_A_CALL

    def calls(self, format: CallFormat, after_text: bool) -> str:
        call = self._rule(_any_of(self._call(format, function) for function in self._layout.functions.values()))
        head = format.opening + format.begin
        first = self._text_then(head) if after_text and format.trigger else self._literal(head)
        has_more = self._layout.parallel and format.parallel
        more = f"({self._literal(format.separator + format.begin)} {call})*" if has_more else ""
        return f"{first} {call} {more} {self._literal(format.closing)}"

    def _call(self, format: CallFormat, function: Json) -> str:
        name = function["name"]
        if format.object_key:
            before = f'{{"name": "{name}", "{format.object_key}": '
            after = "}" + format.end
        else:
            before = name + format.after_name
            after = format.end
        arguments = self._pairs(format.pairs, function) if format.pairs else self._json(function, _closed(function))
        return f"{self._literal(before)} {arguments} {self._literal(after)}"

    def _pairs(self, pairs: Pairs, function: Json) -> str:
        """Return the parameters in their schema's order. They are built from the last, with and without a separator."""
        if combined := arguments_schema(function).keys() & COMBINATIONS:
            cause = f"{min(combined)} at the root cannot be enforced in this model's format. List the properties there."
            raise _unusable(function["name"], cause)
        required = set(required_names(function))
        as_first = as_later = ""
        for key, schema in reversed(properties(function).items()):
            before = self._literal(pairs.before_key + key + pairs.before_value)
            pair = self._rule(f"{before} {self._value(pairs, function, schema)}")
            separated = f"{self._literal(pairs.separator)} {pair}"
            if key in required:
                as_first = f"{pair} {as_later}"
                as_later = self._rule(f"{separated} {as_later}")
            else:
                as_first = self._rule(f"{pair} {as_later} | {as_first}" if as_first else f"({pair} {as_later})?")
                as_later = self._rule(f"({separated})? {as_later}")
        return as_first

    def _value(self, pairs: Pairs, function: Json, schema: object) -> str:
        if not pairs.after_value:
            return self._json(function, standalone(function, schema) if isinstance(schema, dict) else {})
        return _any_of(self._bare_value(function, branch, pairs.after_value) for branch in branches(function, schema))

    def _bare_value(self, function: Json, schema: Json, after: str) -> str:
        if "$ref" in schema or schema.get("type", "string") != "string":
            return f"{self._json(function, standalone(function, schema))} {self._literal(after)}"
        if "const" in schema:
            return self._literal(schema["const"] + after)
        return self._text_then(after, _string_pattern(schema))

    def _json(self, function: Json, schema: Json) -> str:
        options = JSON_LAYOUT if function["name"] in self._strict else JSON_LAYOUT | LENIENT
        return self._rule(f"%json {to_json(schema | {'x-guidance': options})}{COMMENT}{function['name']}")

    def _text_then(self, literal: str, pattern: str = ANY_TEXT) -> str:
        """Return text up to the first tag of a literal, and then the literal."""
        tag = TAG.search(literal)
        assert tag, "a literal that ends a text has a tag"
        text = _without(pattern, tag[0])
        end = tag.start() if self._layout.markers.is_token(tag[0]) else tag.end()
        # The lexer does not backtrack, so the text and the characters that end it are one terminal.
        terminal = self._terminal(f"({text}) {to_json(literal[:end])}" if end else text)
        return f"{terminal} {self._literal(literal[end:])}"

    def _rule(self, expression: str, prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self.rules)}"
        self.rules.append(f"{name}: {expression}")
        return name

    def _terminal(self, expression: str) -> str:
        return self._rule(expression, "TEXT")


def _closed(function: Json) -> Json:
    """Return the schema of the arguments, closed if it lists them: a model that may add any key often goes on."""
    schema: Json = {"type": "object"} | function["parameters"]
    listed = schema.get("properties")
    if not isinstance(listed, dict) or schema.keys() & COMBINATIONS or set(required_names(function)) - listed.keys():
        return schema
    return {"additionalProperties": False} | schema


def _any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _without(pattern: str, text: str) -> str:
    return f"{pattern} & ~({ANY_TEXT} {to_json(text)} {ANY_TEXT})"


def _string_pattern(schema: Json) -> str:
    """Return the terminal of a string that has no quotes, from the keywords of its schema."""
    low, high = (schema.get(name) for name in ("minLength", "maxLength"))
    patterns = [f"/(?s:.{{{low if isinstance(low, int) else 0},{high if isinstance(high, int) else ''}}})/"]
    if isinstance(pattern := schema.get("pattern"), str):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        inner = re.sub(r"\\.|[/\n]", _escaped, pattern.removeprefix("^").removesuffix("$"))
        patterns.append(f"/{before}(?:{inner}){after}/")
    return " & ".join(patterns)


def _escaped(match: re.Match[str]) -> str:
    return {"/": r"\/", "\n": r"\n"}.get(match[0], match[0])

"""The formats in which models write tool calls and reasoning.

A reader takes any spacing where a format has some. A grammar asks for the spacing that is written here.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvplug_serve.protocol import Json

TAG = re.compile(r"<[^>]+>|\[[A-Z_]+\]")


class Reasoning(NamedTuple):
    opening: str
    closing: str


class Pairs(NamedTuple):
    """Arguments as keys and values. Strings are bare if there is an `after_value`, and otherwise Python literals."""

    before_key: str
    before_value: str
    after_value: str
    separator: str = ""


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `opening`, then each between `begin` and `end` with a `separator` between, then `closing`.

    With an `object_key`, a call is a JSON object of its name and its arguments. Otherwise it is its name, `after_name`,
    and its arguments as `pairs` or else in JSON.
    """

    name: str
    opening: str = ""
    begin: str = ""
    object_key: str = ""
    after_name: str = ""
    pairs: Pairs | None = None
    end: str = ""
    separator: str = ""
    closing: str = ""
    parallel: bool = True

    @property
    def trigger(self) -> str | None:
        """The tag that starts the calls anywhere in an answer. Without one, they can only start the answer."""
        tag = TAG.match(self.opening + self.begin)
        return tag[0] if tag else None

    @property
    def literals(self) -> list[str]:
        return [self.opening, self.begin, self.after_name, *(self.pairs or ()), self.end, self.closing]

    def write(self, calls: Iterable[tuple[str, Json]]) -> str:
        """Return the text of calls, each given as its name and arguments."""
        written = (self.begin + self._call(name, arguments) + self.end for name, arguments in calls)
        return self.opening + self.separator.join(written) + self.closing

    def _call(self, name: str, arguments: Json) -> str:
        if self.object_key:
            return to_json({"name": name, self.object_key: arguments})
        return name + self.after_name + (_pairs(self.pairs, arguments) if self.pairs else to_json(arguments))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _pairs(pairs: Pairs, arguments: Json) -> str:
    def pair(key: str, value: object) -> str:
        text = value if isinstance(value, str) and pairs.after_value else to_json(value)
        return pairs.before_key + key + pairs.before_value + text + pairs.after_value

    return pairs.separator.join(pair(key, value) for key, value in arguments.items())


TAGGED_JSON = CallFormat(
    "JSON in <tool_call> tags", begin="<tool_call>\n", object_key="arguments", end="\n</tool_call>", separator="\n"
)
JSON_LIST = CallFormat(
    "a JSON list after [TOOL_CALLS]", opening="[TOOL_CALLS][", object_key="arguments", separator=", ", closing="]"
)
KEY_TAGS = CallFormat(
    "<arg_key> and <arg_value> tags",
    begin="<tool_call>",
    pairs=Pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    end="</tool_call>",
)
SECTION = CallFormat(
    "a section of calls between tokens",
    opening="<｜tool▁calls▁begin｜>",  # noqa: RUF001
    begin="<｜tool▁call▁begin｜>",  # noqa: RUF001
    after_name="<｜tool▁sep｜>",  # noqa: RUF001
    end="<｜tool▁call▁end｜>",  # noqa: RUF001
    closing="<｜tool▁calls▁end｜>",  # noqa: RUF001
)
PYTHON_LIST = CallFormat(
    "Python calls", opening="[", after_name="(", pairs=Pairs("", "=", "", ", "), end=")", separator=", ", closing="]"
)
CALL_FORMATS = [
    TAGGED_JSON,
    CallFormat("bare JSON", object_key="parameters", separator="; ", parallel=False),
    JSON_LIST,
    replace(JSON_LIST, opening="[TOOL_CALLS] ["),
    CallFormat("[TOOL_CALLS] and [ARGS]", begin="[TOOL_CALLS]", after_name="[ARGS]"),
    CallFormat(
        "<function=> and <parameter=> tags",
        begin="<tool_call>\n<function=",
        after_name=">\n",
        pairs=Pairs("<parameter=", ">\n", "\n</parameter>\n"),
        end="</function>\n</tool_call>",
        separator="\n",
    ),
    KEY_TAGS,
    replace(
        KEY_TAGS,
        after_name="\n",
        pairs=Pairs("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        separator="\n",
    ),
    SECTION,
    replace(
        SECTION,
        begin=f"{SECTION.begin}function{SECTION.after_name}",
        after_name="\n```json\n",
        end=f"\n```{SECTION.end}",
        separator="\n",
    ),
    PYTHON_LIST,
    replace(PYTHON_LIST, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),
    replace(PYTHON_LIST, opening="<function_calls>", separator="\n", closing="</function_calls>"),
]
REASONING_FORMATS = [
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<seed:think>", "</seed:think>"),
]

# In Harmony, an answer is a series of messages, whose headers name a channel and perhaps a function.
HARMONY_CALLS = CallFormat(
    "Harmony",
    begin="<|channel|>commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    parallel=False,
)
HARMONY_REASONING = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_ANSWER = "<|channel|>final<|message|>"
HARMONY_ENDS = ["<|end|>", "<|call|>", "<|return|>"]

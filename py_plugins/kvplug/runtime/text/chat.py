"""Rendering messages with a model's chat template."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvplug.errors import InputError, KvplugError
from kvplug.runtime.text.messages import Message

# A string in a template that starts with a sign and has a word in it, such as "</think>" or "/no_think".
MARKER = re.compile(r"[^\w\s]\S*[^\W\d]\S*")
RESERVED = ("messages", "add_generation_prompt", "raise_exception", "strftime_now")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # A template comes with a downloaded model, so it runs in a sandbox.
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self._environment.filters["tojson"] = _to_json
        self.source = source
        # Not cached_property: on Python 3.11 it takes a lock, which a forked child could inherit held.
        self._template = cache(lambda: self._environment.from_string(source))
        self._markers = cache(self._find_markers)
        self.variables: Mapping[str, Any] = {
            **special_tokens,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            "tools": None,
            "documents": None,
        }

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """Return the same template with more variables, such as `tools` or `enable_thinking`."""
        if reserved := variables.keys() & RESERVED:
            raise InputError("chat_template_kwargs", f"has {min(reserved)}, which kvplug sets itself.", "Leave it out.")
        template = copy.copy(self)
        template.variables = {**self.variables, **variables}
        return template

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        try:
            template = self._template()
            return template.render(self.variables, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # the template's own expressions can raise anything
            raise KvplugError(f"The model's chat template failed: {error}") from error

    def split_at_markers(self, text: str) -> list[str]:
        """Split a message's text at the markers that the template knows, and may therefore act on."""
        markers = self._markers()
        return markers.split(text) if markers else [text]

    def _find_markers(self) -> re.Pattern[str] | None:
        constants = self._environment.parse(self.source).find_all(jinja2.nodes.Const)
        strings = {constant.value.strip() for constant in constants if isinstance(constant.value, str)}
        markers = sorted(filter(MARKER.fullmatch, strings), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, markers))) if markers else None

"""The values of arguments that are not written in JSON."""

import ast
import json
from contextlib import suppress

from kvplug_serve.chat.schemas import JSON_TYPES

JSON_NAMES = {"true": True, "false": False, "null": None}


def read_bare(text: str, types: list[object]) -> object:
    """Read a value whose strings have no quotes, so that only the types of its schema tell "7" from 7."""
    value = read_literal(text)
    kind = JSON_TYPES.get(type(value))
    is_allowed = kind in types or (kind == "integer" and "number" in types) or "string" not in types
    return value if kind and is_allowed else text


def read_literal(text: str) -> object:
    """Read a JSON or Python literal. Anything else is a string."""
    for read in (json.loads, _read_python):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # Writing it refuses NaN, sets and halves of surrogate pairs, and makes lists of tuples.
            return json.loads(json.dumps(read(text), ensure_ascii=False, allow_nan=False).encode())
    return text


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_NAMES[node.id]) if node.id in JSON_NAMES else node


def _read_python(text: str) -> object:
    return ast.literal_eval(_JsonNames().visit(ast.parse(text.strip(), mode="eval")))

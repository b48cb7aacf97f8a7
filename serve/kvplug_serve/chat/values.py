"""The values of arguments that are not written in JSON."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kvplug_serve.protocol import Json

MAX_BRANCHES = 256  # references can form a cycle
JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
JSON_NAMES = {"true": True, "false": False, "null": None}


def properties(function: Json) -> Json:
    found = function.get("parameters", {}).get("properties")
    return found if isinstance(found, dict) else {}


def branches(function: Json, key: str) -> list[Json]:
    """Return the alternatives of a parameter's schema, with references followed and lists of types split."""
    found = []
    pending = [properties(function).get(key)]
    for _ in range(MAX_BRANCHES):
        if not pending:
            break
        schema = pending.pop(0)
        if not isinstance(schema, dict):
            found.append({})
        elif isinstance(reference := schema.get("$ref"), str):
            pending.append(_resolve(function["parameters"], reference))
        elif isinstance(alternatives := schema.get("anyOf") or schema.get("oneOf"), list):
            pending += alternatives
        else:
            found += _by_type(schema)
    return found


def _resolve(root: Any, reference: str) -> object:
    for name in reference.split("/")[1:]:
        root = root.get(name) if isinstance(root, dict) else None
    return root


def _by_type(schema: Json) -> Iterator[Json]:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        yield from ({"type": JSON_TYPES.get(type(value), "string"), "const": value} for value in values)
    elif isinstance(types := schema.get("type"), list):
        yield from (schema | {"type": name} for name in types)
    else:
        yield schema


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

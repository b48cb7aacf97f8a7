"""Reading the JSON schema of a function's parameters, for formats that write each argument by itself."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from kvplug_serve.protocol import Json

MAX_STEPS = 256  # references can form a cycle
JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
LOCAL_REFERENCE = re.compile(r'("\$ref": "#)(?=["/])')


def arguments_schema(function: Json) -> Json:
    """Return the schema of all the arguments. A recursive model's is only a reference, which is followed."""
    root = function.get("parameters", {})
    return _inlined(root, root)


def required_names(function: Json) -> list[str]:
    names = arguments_schema(function).get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def properties(function: Json) -> Json:
    """Return each parameter's schema, with those that only `required` names."""
    schema = arguments_schema(function)
    found = dict(schema["properties"]) if isinstance(schema.get("properties"), dict) else {}
    for name in required_names(function):
        found.setdefault(name, schema.get("additionalProperties"))
    return found


def branches(function: Json, parameter: object) -> list[Json]:
    """Return the alternatives of a parameter's schema, with references followed and lists of types split."""
    root = function.get("parameters", {})
    found: list[Json] = []
    pending = [parameter]
    for _ in range(MAX_STEPS):
        if not pending:
            break
        schema = _inlined(root, pending.pop(0))
        if isinstance(alternatives := schema.get("anyOf") or schema.get("oneOf"), list):
            shared = _without(schema, "anyOf", "oneOf")
            pending += (shared | _inlined(root, alternative) for alternative in alternatives)
        else:
            found += _by_type(root, schema)
    return found


def standalone(function: Json, part: Json) -> Json:
    """Return a part of the function's schema as a document of its own, in which its references still hold."""
    if not LOCAL_REFERENCE.search(json.dumps(part)):
        return part
    document = part | {"$defs": {"parameters": _without(function["parameters"], "$id")}}
    return dict(json.loads(LOCAL_REFERENCE.sub(r"\1/$defs/parameters", json.dumps(document))))


def _inlined(root: Json, given: object) -> Json:
    """Replace a `$ref`, or an `allOf` of one schema, by what it stands for. A broken one is left for llguidance."""
    schema = given if isinstance(given, dict) else {}
    for _ in range(MAX_STEPS):
        match schema:
            case {"$ref": str(reference)} if isinstance(target := _resolve(root, reference), dict):
                schema = target | _without(schema, "$ref")
            case {"allOf": [dict(only)]}:
                schema = only | _without(schema, "allOf")
            case _:
                break
    return schema


def _resolve(root: Json, reference: str) -> object:
    """Return what a JSON pointer within the document points to, or None."""
    start, *steps = unquote(reference).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _by_type(root: Json, schema: Json) -> Iterator[Json]:
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        yield from ({"type": JSON_TYPES.get(type(value), "string"), "const": value} for value in values)
    elif isinstance(types := schema.get("type"), list):
        yield from (schema | {"type": name} for name in types)
    elif types is None and isinstance(members := schema.get("allOf"), list):
        typed = (member for member in (_inlined(root, member) for member in members) if "type" in member)
        yield next((schema | {"type": member["type"]} for member in typed), schema)
    else:
        yield schema


def _without(schema: Json, *keywords: str) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}

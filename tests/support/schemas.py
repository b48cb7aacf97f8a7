"""JSON schemas whose every instance is short, so that even a random model finishes one."""

import json
from collections import defaultdict

import jsonschema


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "record": closed(name={"type": "string", "maxLength": 8}, age={"type": "integer", "minimum": -5, "maximum": 120}),
    "list": {"type": "array", "items": {"enum": ["red", "grün", "😀", None, 1.5]}, "minItems": 1, "maxItems": 4},
    "references": {"$defs": {"point": closed(x=DIGIT)}, **closed(a={"$ref": "#/$defs/point"}, b={"type": "boolean"})},
    "union": {"anyOf": [closed(kind={"const": "cat"}, lives=DIGIT), closed(kind={"const": "dog"}), DIGIT]},
    "patterns": closed(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, id={"format": "ipv4", "type": "string"}
    ),
}


def check_schemas_in_one_batch(llm, samples):
    """Sample under each schema, beside free requests that must give the tokens that they give alone."""
    free = [{"temperature": heat, "seed": 1, "max_new_tokens": 30, "ignore_eos": True} for heat in (0, 0.7, 1)]
    alone = [llm.generate("Hello", **options)[0].tokens for options in free]
    batch = llm.batch()
    indexes = [batch.add("Hello", **options) for options in free]
    sampled = {"temperature": 1, "seed": 0, "samples": samples, "max_new_tokens": 150}
    schemas = {batch.add("Write JSON.", json_schema=schema, **sampled): schema for schema in SCHEMAS.values()}
    answers = defaultdict(list)
    while batch:
        for chunk in batch.step():
            answers[chunk.index, chunk.sample].append(chunk)
    for index, schema in schemas.items():
        texts = ["".join(chunk.text for chunk in answers[index, sample]) for sample in range(samples)]
        for sample, text in enumerate(texts):
            assert answers[index, sample][-1].finish_reason == "stop"
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        assert len(set(texts)) > 2
    assert [[chunk.token for chunk in answers[index, 0]] for index in indexes] == alone

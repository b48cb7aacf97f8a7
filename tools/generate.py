"""Write what is derived from the op schemas: the native library's tables, and the reference page."""

from collections.abc import Iterable
from pathlib import Path

from kvplug.ops import OPSET, REGISTRY
from kvplug.ops.cpu import CPU_OPS
from kvplug.ops.fused import FUSED_OPS
from kvplug.ops.schema import INT32_MAX, Attribute, Dim, Op, Tensor

ROOT = Path(__file__).parent.parent
HEADER = ROOT / "plugins/ort/schemas.gen.h"
PAGE = ROOT / "docs/ops.md"
MARK = "<!-- The rest is written by tools/generate.py, from the schemas. -->\n"


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def quoted(text: str) -> str:
    return f'"{text}"'


def native_tensor(tensor: Tensor) -> str:
    group = braces([quoted(tensor.group.name), braces(f"ElementType::{dtype}" for dtype in tensor.group.dtypes)])
    dims = braces(braces([quoted(dim.name), dim.minimum, dim.maximum, dim.plus]) for dim in tensor.dims)
    placement = [quoted(tensor.strided_by and f"{tensor.strided_by}_{part}") for part in ("strides", "offset")]
    required = str(tensor.required).lower()
    return braces(
        [quoted(tensor.name), group, dims, required, quoted(tensor.present_if), *placement, quoted(tensor.updates)]
    )


def native_attribute(attribute: Attribute) -> str:
    return braces(
        [
            quoted(attribute.name),
            str(attribute.kind is float).lower(),
            "std::nullopt" if attribute.default is None else attribute.default,
            *attribute.range,
            next((length for length in attribute.lengths if isinstance(length, int)), 0),
            quoted(next((length.name for length in attribute.lengths if isinstance(length, Dim)), "")),
            quoted(attribute.scales),
            str(attribute.required).lower(),
        ]
    )


def native_op(op: Op) -> str:
    tables = [map(native_tensor, op.inputs), map(native_tensor, op.outputs), map(native_attribute, op.attributes)]
    body = "".join("    {\n" + "".join(f"      {row},\n" for row in table) + "    },\n" for table in tables)
    identity = f"    {quoted(op.name)},\n    {op.since_version},\n"
    return f"inline OpSchema {op.name}_v{op.since_version}() {{\n  return {{\n{identity}{body}  }};\n}}\n"


def header() -> str:
    return (
        "// Written by tools/generate.py from py_plugins/kvplug/ops. Do not edit.\n// clang-format off\n"
        '#pragma once\n\n#include "ort/schema.h"\n\nnamespace kvplug::ort::schemas {\n\n'
        + f"constexpr int kOpset = {OPSET};\n\n"
        + "\n".join(map(native_op, [*REGISTRY.values(), *CPU_OPS.values(), *FUSED_OPS.values()]))
        + "\ninline std::vector<OpSchema> fused() {\n  return {\n"
        + "".join(f"    {op.name}_v{op.since_version}(),\n" for op in FUSED_OPS.values())
        + "  };\n}\n"
        + "\n}  // namespace kvplug::ort::schemas\n"
    )


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    titles = list(heading)
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [titles, ["---"] * len(titles), *rows])


def tensor_row(tensor: Tensor) -> list[str]:
    dtypes = tensor.group.dtypes
    when = "Optional. " if tensor.optional else f"With `{tensor.present_if}`. " if tensor.present_if else ""
    kind = tensor.group.name if len(dtypes) > 1 else str(dtypes[0])
    return [f"`{tensor.name}`", kind, f"`{tensor.layout}`", when + tensor.doc]


def attribute_row(attribute: Attribute) -> list[object]:
    lengths = " or ".join(f"`{length}`" for length in attribute.lengths)
    default = "required" if attribute.required else "" if attribute.default is None else f"{attribute.default:g}"
    return [f"`{attribute.name}`", attribute.kind_name + (lengths and f" ({lengths})"), default, attribute.doc]


def section(op: Op) -> str:
    limited = {dim: None for tensor in op.inputs for dim in tensor.dims if dim.minimum < dim.maximum < INT32_MAX}
    parts = [
        f"## {op.name}{f' (since opset {op.since_version})' if op.since_version > 1 else ''}\n",
        " ".join([op.doc, *(f"`{dim}` is at most {dim.maximum:,}." for dim in limited)]) + "\n",
        table(["input", "type", "shape", "meaning"], map(tensor_row, op.inputs)),
        table(["output", "type", "shape", "meaning"], map(tensor_row, op.outputs)),
    ]
    if op.attributes:
        parts.append(table(["attribute", "type", "default", "meaning"], map(attribute_row, op.attributes)))
    return "\n".join(parts)


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "".join(f"\n{section(op)}" for op in REGISTRY.values())


def generated() -> dict[Path, str]:
    return {HEADER: header(), PAGE: page()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")

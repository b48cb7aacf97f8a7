"""Reading nodes, and rewiring their inputs."""

from collections.abc import Collection, Iterable
from typing import Any

import onnx_ir as ir

from kvplug.errors import KvplugError


class Refusal(KvplugError):
    """A node does something that kvplug's ops cannot express."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(f"{describe(node)} {reason}")


def describe(node: ir.Node) -> str:
    return f"{node.op_type} '{name_of(node)}'"


def name_of(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or ""


def kind(node: ir.Node | None) -> str:
    """Return the op type, prefixed by its domain unless that is ONNX's own, or "" for no node."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """Return an input that may be absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return a required input."""
    if (value := optional(node, index)) is None:
        raise Refusal(node, f"lacks its input {index}.")
    return value


def producer_of(value: ir.Value) -> ir.Node:
    """Return the producer of a value that is known to have one."""
    node = value.producer()
    assert node is not None
    return node


def constant_of(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer or of a Constant node's output."""
    return ir.convenience.get_const_tensor(value)


def present(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    """Leave out the absent optional inputs."""
    return [value for value in values if value is not None]


def readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read a value's data, and not only its shape."""
    return [node for node in value.consumers() if kind(node) not in ("Shape", "Size")]


def check_supported(node: ir.Node, attributes: Collection[str], inputs: Collection[int]) -> None:
    """Refuse any other attribute or input. Fused ops gain options with each release, and none may be ignored."""
    if unknown := node.attributes.keys() - attributes:
        raise Refusal(node, f"has the attribute {min(unknown)}, which kvplug does not reproduce.")
    for index, value in enumerate(node.inputs):
        if value is not None and index not in inputs:
            raise Refusal(node, f"has input {index} ('{value.name}'), which kvplug does not reproduce.")


def redirect(uses: Iterable[tuple[ir.Node, int]], new: ir.Value) -> None:
    """Make these node inputs read `new`."""
    for node, index in uses:
        node.replace_input_with(index, new)


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Make every use of `old` read `new`. A graph output keeps its name."""
    if old.is_graph_output():
        new.name, old.name = old.name, new.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def take_over(old: ir.Value, new: ir.Value, uses: Iterable[tuple[ir.Node, int]]) -> None:
    """Give `new`, which is computed from `old`, the name, shape and graph outputs of `old`, and these of its uses."""
    new.name, old.name = old.name, new.name
    new.shape = old.shape
    redirect(uses, new)
    assert old.graph is not None
    for index, output in enumerate(old.graph.outputs):
        if output is old:
            old.graph.outputs[index] = new

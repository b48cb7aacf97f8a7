"""Reading, making and refusing nodes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.errors import KvplugError

MICROSOFT = "com.microsoft."


class Refusal(KvplugError):
    """What the graph does cannot be expressed with our ops."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(f"{describe(node)} {reason}")


def describe(node: ir.Node) -> str:
    return f"{node.op_type} '{name_of(node)}'"


def name_of(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or ""


def kind(node: ir.Node | None) -> str:
    """The op's type, after its domain unless that is ONNX's own."""
    return "" if node is None else f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    if (value := optional(node, index)) is None:
        raise Refusal(node, f"lacks its input {index}.")
    return value


def maker_of(value: ir.Value) -> ir.Node:
    """For a value that is known to be a node's output."""
    node = value.producer()
    assert node is not None
    return node


def constant_of(value: ir.Value) -> ir.TensorProtocol | None:
    return ir.convenience.get_const_tensor(value)


def present(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read its data, and not only its shape."""
    return [node for node in value.consumers() if kind(node) not in ("Shape", "Size")]


def replace(old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output():
        new.name, old.name = old.name, new.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


class Builder:
    """Adds nodes to a graph, at its end unless told where. Numbers and arrays become constants."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        # An earlier builder may have been at work on this graph.
        names = [*graph.initializers, *(value.name or "" for node in graph for value in node.outputs)]
        taken = {name.partition(".")[0] for name in names}
        self._prefix = next(prefix for n in count() if (prefix := f"kvplug{n or ''}") not in taken)
        self._place: ir.Node | None = None
        self._added: list[ir.Node] = []
        self._constants: dict[object, ir.Value] = {}
        self._numbers = count()

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.many(op, 1, *inputs, **attributes)[0]

    def many(self, op: str, outputs: int, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        domain, _, op_type = op.rpartition(".")
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        name = self._name(op_type)
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}.{index}"
        if self._place is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._place, node)
            self._added.append(node)
        return node.outputs

    def constant(self, content: Any) -> ir.Value:
        array = np.asarray(content, np.float32 if type(content) is float else None)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self.initializer(ir.tensor(array.copy()))
        return self._constants[key]

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = self._name("constant")
        self.graph.register_initializer(value := ir.val(tensor.name, const_value=tensor))
        return value

    def cast(self, value: ir.Value, found: ir.DataType, wanted: ir.DataType) -> ir.Value:
        return value if found == wanted else self("Cast", value, to=wanted)

    @contextmanager
    def before(self, node: ir.Node) -> Iterator[None]:
        self._place, self._added = node, []
        try:
            yield
        finally:
            self._place = None

    def substitute(self, node: ir.Node, make: Callable[[], Sequence[ir.Value | None]]) -> list[ir.Node]:
        """`make` gives what takes the place of each of the node's outputs. Returns the nodes that it added."""
        with self.before(node):
            made = make()
        for index, old in enumerate(node.outputs):
            if index < len(made) and (new := made[index]) is not None:
                replace(old, new)
            elif old.uses() or old.is_graph_output():
                raise Refusal(node, f"has its output {index} in use, which kvplug does not reproduce.")
        self.graph.remove(node, safe=True)
        return self._added

    def _name(self, what: str) -> str:
        return f"{self._prefix}.{what}_{next(self._numbers)}"

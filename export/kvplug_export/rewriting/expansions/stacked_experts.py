"""Experts in the fixed-shape form of an export: every expert takes every token, and each token picks its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.graph.metadata import EXPERTS_KEY, FIRST_MATMUL, PICK
from kvplug.graph.toolkit import ELEMENTWISE, Builder, Refusal, constant_of, kind, operand, present, producer_of
from kvplug_export.rewriting.expansions.contrib_ops import ACTIVATIONS

STACKABLE = {*ELEMENTWISE, *ACTIVATIONS} - {"DequantizeLinear", "QuantizeLinear"}


class Stack(ir.LazyTensor):
    """A stack of tensors that is saved one part at a time, so that it is never whole in memory."""

    def __init__(self, parts: Sequence[ir.TensorProtocol], shape: Sequence[int]) -> None:
        self._parts: Sequence[Any] = parts
        whole = (len(parts), *shape)
        super().__init__(
            lambda: ir.tensor(np.stack([part.numpy() for part in parts]).reshape(whole)),
            parts[0].dtype,
            ir.Shape(whole),
        )

    def tofile(self, file: Any) -> None:
        for part in self._parts:
            if isinstance(part, ir.ExternalTensor):
                part.tofile(file)
            else:
                file.write(part.tobytes())  # NumPy's tofile would hide a full disk


def stack(op: Builder, bodies: Sequence[Sequence[ir.Node]], hidden: ir.Value) -> ir.Value:
    """Run all experts on all of `hidden`, and return `[experts, tokens, size]`. `bodies` has each one's nodes."""
    for body in bodies:
        if _signature(body) != _signature(bodies[0]):
            raise Refusal(body[0], "begins an expert that differs from the first in more than its weights.")
    stacked: dict[ir.Value | None, ir.Value] = {operand(bodies[0][0], 0): hidden}
    for peers in zip(*bodies, strict=True):
        node = peers[0]
        is_matmul = kind(node) == "MatMul" and operand(node, 1) not in stacked
        if not is_matmul and (kind(node) not in STACKABLE or hidden in map(stacked.get, node.inputs)):
            raise Refusal(
                node,
                "is in an expert, where only float products and what works element by element can be expressed. "
                "If the experts are quantised, rewrite the float model with --weights.",
            )
        inputs = [value and (stacked.get(value) or _constant(op, peers, at)) for at, value in enumerate(node.inputs)]
        stacked[node.outputs[0]] = op(kind(node), *inputs, **node.attributes)
        if hidden in inputs:
            mark(stacked[node.outputs[0]], FIRST_MATMUL)
    return stacked[bodies[0][-1].outputs[0]]


def pick(op: Builder, results: ir.Value, chosen: ir.Value) -> ir.Value:
    """Select each token's results as `[tokens, top_k, size]`, in a form that visibly keeps the tokens apart."""
    by_token = op("Transpose", results, perm=[1, 0, 2])
    return mark(op("GatherND", by_token, op("Unsqueeze", chosen, [2]), batch_dims=1), PICK)


def pick_by_row(op: Builder, node: ir.Node, size: int) -> None:
    """Turn a `pick` into an export's form. That uses the step's length, which is only allowed after packing."""
    results, chosen = (operand(producer_of(value), 0) for value in present(node.inputs))
    tokens = op("Squeeze", op("Shape", chosen, end=1))
    rows = op("Add", op("Mul", chosen, tokens), op("Unsqueeze", op("Range", 0, tokens, 1), [1]))
    op.substitute(node, lambda: [mark(op("Gather", op("Reshape", results, [-1, size]), rows), PICK)])


def mark(value: ir.Value, role: str) -> ir.Value:
    """Mark the node that makes the value, so that the pass that routes experts finds it."""
    producer_of(value).metadata_props[EXPERTS_KEY] = role
    return value


def _signature(body: Sequence[ir.Node]) -> list[object]:
    """Describe an expert's nodes, leaving out the contents of their constants."""
    places = {value: at for at, value in enumerate([operand(body[0], 0), *(node.outputs[0] for node in body)])}

    def source(value: ir.Value | None) -> object:
        tensor = value and constant_of(value)
        return (tensor.dtype, tensor.shape) if tensor is not None else value and places.get(value)

    return [
        (kind(node), {name: item.value for name, item in node.attributes.items()}, [*map(source, node.inputs)])
        for node in body
    ]


def _constant(op: Builder, peers: Sequence[ir.Node], index: int) -> ir.Value:
    """Stack one input of the same node of each expert: a matrix or a bias. A number must be the same in all."""
    node = peers[0]
    parts = [tensor for peer in peers if (tensor := constant_of(operand(peer, index))) is not None]
    shape = parts[0].shape.numpy()
    is_matrix = (kind(node), index) == ("MatMul", 1)
    if not shape and all(part.tobytes() == parts[0].tobytes() for part in parts):
        return operand(node, index)
    if len(shape) != (2 if is_matrix else 1):
        raise Refusal(node, "is in an expert, and has a constant that is no matrix, bias or shared number.")
    return op.initializer(Stack(parts, shape if is_matrix else (1, *shape)))

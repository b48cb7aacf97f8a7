"""Making a layer's experts compute one row for each choice of a token, whichever expert that is.

Unlike graph/passes/experts.py this keeps one copy of the nodes, since RoutedLinear groups the rows by expert itself.
"""

import onnx_ir as ir

from kvplug.graph.metadata import EXPERTS_KEY
from kvplug.graph.passes.experts import expert_nodes, picks, stack_of
from kvplug.graph.passes.matmuls.matrices import matrices_of
from kvplug.graph.passes.matmuls.writer import Writer
from kvplug.graph.toolkit import kind, matmul_weight, operand, present


def use_routed_products(writer: Writer) -> None:
    for pick in picks(writer.graph):
        body = expert_nodes(writer.graph, pick)
        if all(map(_can_route, body)):
            with writer.op.before(pick):
                _route(writer, pick, body)


def _can_route(node: ir.Node) -> bool:
    """Apart from its matrices, an expert may have single rows of its own, such as biases."""
    if kind(node) == "MatMul":
        return bool(matrices_of(matmul_weight(node), rank=3))
    return all(stack.shape[1] == 1 for stack in map(stack_of, node.inputs) if stack)


def _route(writer: Writer, pick: ir.Node, body: list[ir.Node]) -> None:
    op = writer.op
    hidden, choices = operand(body[0], 0), operand(pick, 1)
    # A row of the stored results is expert * tokens + token.
    rows = op("Reshape", choices, [-1])
    tokens = op.size(hidden, 0)
    experts = op("Div", rows, tokens)
    # The nodes' axis attributes count the axis of experts, so it stays, with a size of 1.
    copies = {hidden: op("Gather", hidden, op("Unsqueeze", op("Sub", rows, op("Mul", experts, tokens)), [0]))}
    for node in body:
        if kind(node) == "MatMul":
            matrices = matrices_of(matmul_weight(node), rank=3)
            inputs = writer.flat(copies[operand(node, 0)], matrices[0].inputs)
            product = writer.add("RoutedLinear", matrices, matrices[0].outputs, inputs, experts)
            copies[node.outputs[0]] = op("Unsqueeze", product, [0])
            continue
        for value in present(node.inputs):
            if value not in copies and stack_of(value):
                copies[value] = op("Transpose", op("Gather", value, experts), perm=[1, 0, 2])
        operands = [value and copies.get(value, value) for value in node.inputs]
        copies |= zip(node.outputs, op.many(kind(node), len(node.outputs), *operands, **node.attributes), strict=True)
    pick.replace_input_with(0, op("Squeeze", copies[body[-1].outputs[0]], [0]))
    pick.replace_input_with(1, op("Reshape", op.arange(op("Shape", rows)), op("Shape", choices)))
    del pick.metadata_props[EXPERTS_KEY]

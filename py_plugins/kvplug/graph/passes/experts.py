"""Expert routing: making each expert of an exported model compute for its own tokens alone.

In the file, every expert takes every token and a Gather selects among the results, so that no shape depends on a value.
ONNX Runtime allows such shapes. So this pass sorts the tokens by expert, and gives each expert a copy of the nodes.
An expert with no token multiplies an empty matrix, and does not read its weights.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.errors import KvplugError
from kvplug.graph.metadata import EXPERTS_KEY, FIRST_MATMUL, PICK
from kvplug.graph.toolkit import INT64, Builder, operand, present


def route_experts(model: ir.Model) -> None:
    """Route the tokens of every layer with experts, in place. External weights stay in their file."""
    op = Builder(model.graph)
    for pick in [node for node in model.graph if node.metadata_props.get(EXPERTS_KEY) == PICK]:
        with op.before(pick):
            _route(op, pick)
    RemoveUnusedNodesPass()(model)


def _route(op: Builder, pick: ir.Node) -> None:
    body = _expert_nodes(op.graph, pick)
    hidden, weights = body[0].inputs
    assert hidden is not None and weights is not None and weights.const_value is not None
    num_experts = weights.const_value.shape.numpy()[0]

    # A row of the results is expert * tokens + token, so sorting the rows groups them by expert.
    rows = pick.inputs[1]
    tokens = op.size(hidden, 0)
    flat_rows = op("Reshape", rows, [-1])
    num_rows = op("Shape", flat_rows)
    sorted_rows, order = op.many("TopK", 2, flat_rows, num_rows, largest=0)
    experts = op("Div", sorted_rows, tokens)
    # This is Equal, which older CUDA providers lack at the exports' opset.
    differs = op.cast(op("Sub", experts, [[expert] for expert in range(num_experts)]), ir.DataType.BOOL)
    one_hot = op("Not", differs)
    counts = op("ReduceSum", op.cast(one_hot, INT64), [1], keepdims=0)
    # The nodes' axis attributes count the axis of experts, so it stays, with a size of 1.
    sorted_hidden = op("Gather", hidden, op("Unsqueeze", op("Sub", sorted_rows, op("Mul", experts, tokens)), [0]))
    inputs = op.many("Split", num_experts, sorted_hidden, counts, axis=1)
    results = [_copy_expert(op, body, expert, own_rows) for expert, own_rows in enumerate(inputs)]

    _, inverse_order = op.many("TopK", 2, order, num_rows, largest=0)
    joined = op("Squeeze", op("Concat", *results, axis=1), [0])
    if dtype := operand(pick, 0).dtype:
        joined = op.cast(joined, dtype, results[0].dtype)
    pick.replace_input_with(0, joined)
    pick.replace_input_with(1, op("Reshape", inverse_order, op("Shape", rows)))
    del pick.metadata_props[EXPERTS_KEY]


def _copy_expert(op: Builder, body: list[ir.Node], expert: int, rows: ir.Value) -> ir.Value:
    """Copy the nodes for one expert, with its own rows and its own slice of each weight, and return its result."""
    copies = {body[0].inputs[0]: rows}
    for node in body:
        for value in present(node.inputs):
            if value not in copies and value.const_value and len(value.const_value.shape) == 3:
                copies[value] = op.initializer(_slice(value.const_value, expert))
        inputs = [copies.get(value, value) for value in node.inputs]
        outputs = op.many(node.op_type, len(node.outputs), *inputs, **node.attributes)
        for output, copy in zip(node.outputs, outputs, strict=True):
            copy.type = output.type
            copies[output] = copy
    return copies[body[-1].outputs[0]]


def _expert_nodes(graph: ir.Graph, pick: ir.Node) -> list[ir.Node]:
    """Return the nodes from the first matmul to the results. Each takes only constants and the others' outputs."""
    refusal = KvplugError(
        f"The experts before node '{pick.name}' are not as they were exported. Export the model again, or remove "
        f"the nodes' {EXPERTS_KEY} metadata to run every expert on every token."
    )

    def producer(value: ir.Value | None) -> ir.Node:
        if value is None or (node := value.producer()) is None:
            raise refusal
        return node

    last = producer(pick.inputs[0])
    while last.op_type in ("Cast", "Reshape"):
        last = producer(last.inputs[0])
    found = set[ir.Node]()
    pending = {last}
    while pending:
        node = pending.pop()
        found.add(node)
        inputs = node.inputs[1:] if node.metadata_props.get(EXPERTS_KEY) == FIRST_MATMUL else node.inputs
        pending |= {producer(value) for value in present(inputs) if not value.is_initializer()} - found
    body = [node for node in graph if node in found]
    if body[0].metadata_props.get(EXPERTS_KEY) != FIRST_MATMUL:
        raise refusal
    return body


def _slice(stack: ir.TensorProtocol, index: int) -> ir.TensorProtocol:
    """Return one expert's matrix without copying it. ONNX Runtime prepacks only weights of two dimensions."""
    count, *shape = stack.shape.numpy()
    if not isinstance(stack, ir.ExternalTensor):
        return ir.tensor(stack.numpy()[index])
    size = stack.nbytes // count
    offset = (stack.offset or 0) + index * size
    return ir.ExternalTensor(stack.location, offset, size, stack.dtype, shape=ir.Shape(shape), name="")

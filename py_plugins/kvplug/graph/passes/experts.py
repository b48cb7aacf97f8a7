"""Expert routing: making each expert of an exported model compute for its own tokens alone.

In the file, every expert takes every token and a Gather selects among the results, so that no shape depends on a value.
ONNX Runtime allows such shapes. So this pass sorts the tokens by expert, and gives each expert a copy of the nodes.
An expert with no token multiplies an empty matrix, and does not read its weights.
"""

from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.errors import KvplugError
from kvplug.graph.metadata import EXPERTS_KEY, FIRST_MATMUL, PICK
from kvplug.graph.toolkit import INT64, Builder, Weight, operand, present, read_weight, stored_weight, tensor_of


def route_experts(model: ir.Model) -> None:
    """Route the tokens of every layer with experts, in place. External weights stay in their file."""
    op = Builder(model.graph)
    for pick in picks(model.graph):
        with op.before(pick):
            _route(op, pick)
    RemoveUnusedNodesPass()(model)


def picks(graph: ir.Graph) -> list[ir.Node]:
    """Return the Gather that selects among the experts' results, of each layer that is not yet routed."""
    return [node for node in graph if node.metadata_props.get(EXPERTS_KEY) == PICK]


def stack_of(value: ir.Value | None) -> Weight | None:
    """Return a weight that has a matrix for each expert."""
    weight = stored_weight(value)
    return weight if weight and len(weight.shape) == 3 else None


def _route(op: Builder, pick: ir.Node) -> None:
    body = expert_nodes(op.graph, pick)
    hidden = operand(body[0], 0)
    weights = stack_of(operand(body[0], 1))
    assert weights is not None
    num_experts = weights.shape[0]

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
            if value not in copies and (stack := stack_of(value)):
                copies[value] = read_weight(op, _expert_weight(op, stack, expert))
        inputs = [copies.get(value, value) for value in node.inputs]
        outputs = op.many(node.op_type, len(node.outputs), *inputs, **node.attributes)
        for output, copy in zip(node.outputs, outputs, strict=True):
            copy.type = output.type
            copies[output] = copy
    return copies[body[-1].outputs[0]]


def expert_nodes(graph: ir.Graph, pick: ir.Node) -> list[ir.Node]:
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
        pending |= {producer(value) for value in present(inputs) if stored_weight(value) is None} - found
    body = [node for node in graph if node in found]
    if body[0].metadata_props.get(EXPERTS_KEY) != FIRST_MATMUL or stack_of(operand(body[0], 1)) is None:
        raise refusal
    return body


def _expert_weight(op: Builder, stack: Weight, expert: int) -> Weight:
    def own(part: ir.Value | None) -> ir.Value | None:
        if part is None:
            return None
        rank = len(tensor_of(part).shape)
        is_stacked = rank == 3 or (rank == 1 and stack.axis == 0 and tensor_of(part).size > 1)
        return op.initializer(_slice(tensor_of(part), expert)) if is_stacked else part

    data = op.initializer(_slice(tensor_of(stack.data), expert))
    axis = max(stack.axis - 1, 0)
    return replace(stack, data=data, scales=own(stack.scales), zero_points=own(stack.zero_points), axis=axis)


def _slice(stack: ir.TensorProtocol, index: int) -> ir.TensorProtocol:
    """Return one expert's matrix without copying it. ONNX Runtime prepacks only weights of two dimensions."""
    count, *shape = stack.shape.numpy()
    if not isinstance(stack, ir.ExternalTensor):
        return ir.tensor(stack.numpy()[index, ...])
    if stack.size // count * stack.dtype.bitwidth % 8:
        raise KvplugError(f"An expert's part of {stack.name} is not a whole number of bytes. Use 8-bit weights.")
    size = stack.nbytes // count
    offset = (stack.offset or 0) + index * size
    return ir.ExternalTensor(stack.location, offset, size, stack.dtype, shape=ir.Shape(shape), name="")

"""Making each expert of an exported model compute for its own tokens alone.

The file has every expert take every token, and then picks among the results, so that no shape depends on a value.
ONNX Runtime needs no such shapes. So here the tokens are sorted by expert, and each expert gets a copy of the nodes.
One that has no token multiplies an empty matrix, and does not read its weights.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.errors import KvplugError
from kvplug.graph.metadata import EXPERTS_KEY, FIRST_PRODUCT, PICK
from kvplug.graph.nodes import Builder


def route_experts(model: ir.Model) -> None:
    """Change `model` in place. External weights stay in their file."""
    new = Builder(model.graph)
    for pick in [node for node in model.graph if node.metadata_props.get(EXPERTS_KEY) == PICK]:
        with new.before(pick):
            _route(new, pick)
    RemoveUnusedNodesPass()(model)


def _route(new: Builder, pick: ir.Node) -> None:
    body = _body(new.graph, pick)
    (hidden, weights), rows = body[0].inputs, pick.inputs[1]
    assert hidden is not None and weights is not None and weights.const_value is not None
    experts = weights.const_value.shape.numpy()[0]

    # A row of the results is expert * tokens + token.
    tokens, flat = new("Shape", hidden, end=1), new("Reshape", rows, [-1])
    pairs = new("Shape", flat)
    ordered, order = new.many("TopK", 2, flat, pairs, largest=0)
    owners = new("Div", ordered, tokens)
    is_own = new("Equal", owners, [[expert] for expert in range(experts)])
    counts = new("ReduceSum", new("Cast", is_own, to=ir.DataType.INT64), [1], keepdims=0)
    # The nodes' axes count the experts' own, so it is kept, with a size of 1.
    queued = new("Gather", hidden, new("Unsqueeze", new("Sub", ordered, new("Mul", owners, tokens)), [0]))

    results = []
    for expert, share in enumerate(new.many("Split", experts, queued, counts, axis=1)):
        own: dict[ir.Value | None, ir.Value] = {hidden: share}
        for node in body:
            for value in node.inputs:
                if value and value not in own and value.const_value and len(value.const_value.shape) == 3:
                    own[value] = new.initializer(_slice(value.const_value, expert))
            inputs = [own.get(value, value) for value in node.inputs]
            copies = new.many(node.op_type, len(node.outputs), *inputs, **node.attributes)
            for output, copy in zip(node.outputs, copies, strict=True):
                own[output], copy.type = copy, output.type
        results.append(own[body[-1].outputs[0]])

    _, places = new.many("TopK", 2, order, pairs, largest=0)
    joined = new("Squeeze", new("Concat", *results, axis=1), [0])
    if (picked := pick.inputs[0]) is not None and picked.dtype and picked.dtype != body[-1].outputs[0].dtype:
        joined = new("Cast", joined, to=picked.dtype)
    pick.replace_input_with(0, joined)
    pick.replace_input_with(1, new("Reshape", places, new("Shape", rows)))
    del pick.metadata_props[EXPERTS_KEY]


def _body(graph: ir.Graph, pick: ir.Node) -> list[ir.Node]:
    """From the first product to the results, in order. Each node takes only constants and the others' outputs."""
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
    found, waiting = set[ir.Node](), [last]
    while waiting:
        found.add(node := waiting.pop())
        inputs = node.inputs[1:] if node.metadata_props.get(EXPERTS_KEY) == FIRST_PRODUCT else node.inputs
        waiting += {producer(value) for value in inputs if value and not value.is_initializer()} - found
    body = [node for node in graph if node in found]
    if body[0].metadata_props.get(EXPERTS_KEY) != FIRST_PRODUCT:
        raise refusal
    return body


def _slice(stack: ir.TensorProtocol, index: int) -> ir.TensorProtocol:
    """One expert's matrix: ONNX Runtime lays out for its kernels only weights of two dimensions."""
    count, *shape = stack.shape.numpy()
    if not isinstance(stack, ir.ExternalTensor):
        return ir.tensor(stack.numpy()[index])
    size = stack.nbytes // count
    offset = (stack.offset or 0) + index * size
    return ir.ExternalTensor(stack.location, offset, size, stack.dtype, shape=ir.Shape(shape), name="")

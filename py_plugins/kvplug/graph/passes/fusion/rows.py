"""Picking `logit_rows` straight after the last attention, and not just before the head.

What lies between treats each token alone. For a prompt, nearly all of that work would be thrown away.
"""

import onnx_ir as ir

from kvplug.graph.nodes import MICROSOFT, Builder, kind, present
from kvplug.graph.passes.fusion.patterns import RESHAPES, Op, each, stand_in

ELEMENTWISE = {"Add", "Cast", "Clip", "Div", "Erf", "Gelu", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Sigmoid"}
ELEMENTWISE |= {"Sqrt", "Sub", "Tanh"}
PRODUCTS = {"Gemm", "MatMul", MICROSOFT + "MatMulNBits"}


def pick_rows_early(op: Builder) -> None:
    for last, picked in each(op.graph, "Transpose"):
        match picked:
            case Op(
                _, [Op("GatherND", [Op("Transpose", [hidden]) as first, Op("Unsqueeze", [rows, _])]) as gather]
            ) if (
                rows.value.name == "logit_rows"
                and picked.attribute("perm") == first.attribute("perm") == [1, 0, 2]
                and gather.inputs[1].shape[1:] == [1]
                and _token_axis(hidden) == 1
            ):
                steps = [each.value for each in (first, gather)]
                if not any(value.is_graph_output() or len(value.uses()) > 1 for value in steps):
                    _pick(op, last, hidden, rows, {last, *(value.producer() for value in steps)})


def _pick(op: Builder, last: ir.Node, hidden: Op, rows: Op, picking: set[ir.Node | None]) -> None:
    tail: dict[ir.Node, None] = {}
    for node in reversed(op.graph):
        readers = [reader for output in node.outputs for reader in output.consumers()]
        is_private = readers and all(reader in tail or reader in picking for reader in readers)
        if is_private and node not in picking and _is_by_token(node):
            tail[node] = None

    def gathered(value: ir.Value) -> ir.Value:
        if value.producer() in tail:
            return value
        result = op("Gather", value, rows.value, axis=_token_axis(Op(value)))
        result.type, result.shape = value.type, narrowed(value)
        return result

    def narrowed(value: ir.Value) -> ir.Shape:
        return ir.Shape([size if isinstance(size, int) else rows.shape[0] for size in Op(value).shape])

    known: dict[ir.Value, ir.Value] = {}
    for node in reversed(tail):
        with op.before(node):
            for index, value in enumerate(node.inputs):
                if value is not None and not Op(value).is_constant:
                    known[value] = known.get(value) or gathered(value)
                    node.replace_input_with(index, known[value])
        for output in node.outputs:
            output.shape = narrowed(output)
    with op.before(last):
        stand_in(Op(last.outputs[0]), gathered(hidden.value))


def _token_axis(tensor: Op) -> int | None:
    """Of `[1, ..., tokens, fixed sizes]`."""
    sizes = [size for size in tensor.shape if size != 1]
    is_plain = sizes[:1] == ["tokens"] and all(isinstance(size, int) for size in sizes[1:])
    return tensor.shape.index("tokens") if is_plain and tensor.shape[-1] != "tokens" else None


def _is_by_token(node: ir.Node) -> bool:
    """Whether it would do the same for each token among fewer."""
    result, inputs = Op(node.outputs[0]), [*map(Op, present(node.inputs))]
    varying = [tensor for tensor in inputs if not tensor.is_constant]
    if any(
        _token_axis(tensor) is None or tensor.value.is_graph_output() for tensor in (*varying, *map(Op, node.outputs))
    ):
        return False
    if kind(node) in ELEMENTWISE:
        return True
    # The shapes show that the tokens are neither reduced nor cut. They do not show that they keep their order.
    is_plain = {
        "LayerNormalization": result.attribute("axis", -1) == -1,
        "Slice": len(inputs) > 3 and inputs[3].content in ([-1], [len(result.shape) - 1]),
        "Split": result.is_on_last_axis,
    }.get(kind(node), kind(node) in (*PRODUCTS, *RESHAPES, "ReduceMean"))
    return is_plain and varying == inputs[:1]

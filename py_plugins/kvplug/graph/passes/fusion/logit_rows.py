"""Gathering `logit_rows` straight after the last attention, instead of just before the LM head.

The nodes between them treat each token alone. For a prompt, nearly all of their work would be thrown away.
"""

from functools import cache

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.toolkit import ELEMENTWISE, FLOAT_MATMULS, MATMUL_NBITS, RESHAPES, Builder, attribute, kind, present


def gather_logit_rows_early(op: Builder) -> None:
    for result in find(op.graph, "Transpose"):
        # This is how torch exports `hidden[:, logit_rows]`.
        match result.inputs:
            case [
                Expr("GatherND", [Expr("Transpose", [hidden]) as swapped, Expr("Unsqueeze", [rows, _])]) as gather
            ] if (
                rows.value.name == "logit_rows"
                and result.attribute("perm") == swapped.attribute("perm") == [1, 0, 2]
                and gather.inputs[1].shape[1:] == [1]
                and _token_axis(hidden) == 1
                and not any(part.value.is_graph_output() or len(part.value.uses()) > 1 for part in (swapped, gather))
            ):
                _move_gather(op, result, hidden, rows, {result.node, swapped.node, gather.node})


def _move_gather(op: Builder, result: Expr, hidden: Expr, rows: Expr, old_gather: set[ir.Node]) -> None:
    # The per-token nodes that feed the gather and nothing else, as an ordered set with the last first.
    tail: dict[ir.Node, None] = {}
    for node in reversed(op.graph):
        readers = [reader for output in node.outputs for reader in output.consumers()]
        is_private = readers and all(reader in tail or reader in old_gather for reader in readers)
        if is_private and node not in old_gather and _is_per_token(node):
            tail[node] = None

    @cache
    def gathered(value: ir.Value) -> ir.Value:
        if value.producer() in tail:
            return value
        selected = op("Gather", value, rows.value, axis=_token_axis(Expr(value)))
        selected.type = value.type
        selected.shape = gathered_shape(value)
        return selected

    def gathered_shape(value: ir.Value) -> ir.Shape:
        return ir.Shape([size if isinstance(size, int) else rows.shape[0] for size in Expr(value).shape])

    for node in reversed(tail):
        with op.before(node):
            for index, value in enumerate(node.inputs):
                if value is not None and not Expr(value).is_weight:
                    node.replace_input_with(index, gathered(value))
        for output in node.outputs:
            output.shape = gathered_shape(output)
    with op.before(result.node):
        result.replace_with(gathered(hidden.value))


def _token_axis(tensor: Expr) -> int | None:
    """Return the axis of tokens, if the shape is `[1, ..., 1, tokens, fixed sizes]`."""
    sizes = [size for size in tensor.shape if size != 1]
    has_form = sizes[:1] == ["tokens"] and all(isinstance(size, int) for size in sizes[1:])
    return tensor.shape.index("tokens") if has_form and tensor.shape[-1] != "tokens" else None


def _is_per_token(node: ir.Node) -> bool:
    """Return whether the node computes each token's row from that token's rows alone."""
    inputs = [Expr(value) for value in present(node.inputs)]
    outputs = [Expr(value) for value in node.outputs]
    varying = [tensor for tensor in inputs if not tensor.is_weight]
    if any(_token_axis(tensor) is None or tensor.value.is_graph_output() for tensor in (*varying, *outputs)):
        return False
    if kind(node) in ELEMENTWISE:
        return True
    # The shapes show that the tokens are neither reduced nor cut. They do not show that they keep their order.
    keeps_order = {
        "LayerNormalization": attribute(node, "axis", -1) == -1,
        "Slice": len(inputs) > 3 and inputs[3].content in ([-1], [len(outputs[0].shape) - 1]),
        "Split": outputs[0].is_on_last_axis,
    }.get(kind(node), kind(node) in (*FLOAT_MATMULS, MATMUL_NBITS, *RESHAPES, "ReduceMean"))
    return keeps_order and varying == inputs[:1]

"""A layer's experts as ExpertMatMul nodes, so that a token pays for its own experts alone.

In the file every expert takes every token, as `[experts, tokens, size]`, and a Gather picks among the results. Here the
same nodes compute `[tokens, top_k, size]`, which is what the Gather gave. No shape depends on a value.
"""

from functools import partial

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.errors import KvplugError
from kvplug.graph.metadata import EXPERTS_KEY, FIRST_MATMUL, PICK
from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.passes.weight_ops.matrices import add_node, is_readable
from kvplug.graph.toolkit import Builder, kind, matmul_weight, operand, stored_weight


def group_experts(model: ir.Model) -> None:
    """Replace every layer's experts, in place."""
    op = Builder(model.graph)
    for pick in [node for node in model.graph if _mark(node) == PICK]:
        op.substitute(pick, partial(_own_experts, op, pick))
    RemoveUnusedNodesPass()(model)


def _own_experts(op: Builder, pick: ir.Node) -> list[ir.Value]:
    match Expr(operand(pick, 1)):
        # A row of the results is expert * tokens + token.
        case Expr("Add", [Expr("Mul", [Expr(value=chosen), _]), _]):
            pass
        case _:
            raise _refusal(pick)
    copies: dict[ir.Value, ir.Value] = {}

    def for_choices(value: ir.Value) -> ir.Value:
        """Return what takes the place of a value in the experts' nodes."""
        if value in copies:
            return copies[value]
        if constant := stored_weight(value):
            is_bias = len(constant.shape) == 3
            return op("Gather", op("Reshape", value, [constant.shape[0], -1]), chosen) if is_bias else value
        if (node := value.producer()) is None:
            raise _refusal(pick)
        if kind(node) == "MatMul":
            rows = operand(node, 0)
            rows = op("Unsqueeze", rows, [1]) if _mark(node) == FIRST_MATMUL else for_choices(rows)
            outputs = [_grouped_matmul(op, node, rows, chosen, pick)]
        else:
            inputs = [each and for_choices(each) for each in node.inputs]
            outputs = [*op.many(kind(node), len(node.outputs), *inputs, **node.attributes)]
        for old, new in zip(node.outputs, outputs, strict=True):
            new.type = old.type or new.type
            if chosen.shape and old.shape and len(old.shape) == 3:
                new.shape = ir.Shape([*chosen.shape, old.shape[2]])
            copies[old] = new
        return copies[value]

    results = Expr(operand(pick, 0))
    while results.kind in ("Cast", "Reshape"):
        results = results.inputs[0]
    picked = for_choices(results.value)
    if not any(_mark(value.producer()) == FIRST_MATMUL for value in copies):
        raise _refusal(pick)
    dtype = operand(pick, 0).dtype
    return [op.cast(picked, dtype) if dtype else picked]


def _grouped_matmul(op: Builder, matmul: ir.Node, rows: ir.Value, chosen: ir.Value, pick: ir.Node) -> ir.Value:
    stack = matmul_weight(matmul)
    if stack is None or len(stack.shape) != 3 or not is_readable(stack):
        raise _refusal(pick)
    sizes = dict(zip(("num_experts", "input_size", "output_size"), stack.shape, strict=True))
    return add_node(op, "ExpertMatMul", [rows, chosen], [stack], **sizes)


def _mark(node: ir.Node | None) -> str | None:
    return None if node is None else node.metadata_props.get(EXPERTS_KEY)


def _refusal(pick: ir.Node) -> KvplugError:
    return KvplugError(
        f"The experts before node '{pick.name}' are not as they were exported. Export the model again, or remove "
        f"the nodes' {EXPERTS_KEY} metadata to run every expert on every token."
    )

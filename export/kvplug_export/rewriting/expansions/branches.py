"""Replacing an `If` with the one branch that counts."""

import onnx_ir as ir

from kvplug.graph.toolkit import Builder, Refusal, kind, operand
from kvplug_export.rewriting.analysis import Steps

BRANCHES = {True: "then_branch", False: "else_branch"}


def unmerge(op: Builder) -> tuple[ir.Value, bool] | None:
    """Keep a merged decoder's branch with a past. Return the input that chose it, and that input's value."""
    for node in op.graph:
        if kind(node) == "If" and (switch := operand(node, 0)).is_graph_input():
            reads = {choice: _count_graph_inputs(node.attributes[name].as_graph()) for choice, name in BRANCHES.items()}
            choice = reads[True] >= reads[False]
            _inline(op, node, choice)
            return switch, choice
    return None


def settle(op: Builder, node: ir.Node, steps: Steps) -> list[ir.Node]:
    """Inline an If that takes the same branch in every step, and return the nodes that took its place."""
    if (choice := steps.constant(operand(node, 0))) is None:
        raise Refusal(
            node,
            "chooses its branch by the step's tokens or length, as LongRoPE does, so one sequence's logits would "
            "depend on its neighbours. If it changes at some length, --max-context can stay below that.",
        )
    return _inline(op, node, bool(choice.item()))


def _count_graph_inputs(branch: ir.Graph) -> int:
    return len({value for node in branch.all_nodes() for value in node.inputs if value and value.is_graph_input()})


def _inline(op: Builder, node: ir.Node, choice: bool) -> list[ir.Node]:
    branch, other = (node.attributes[BRANCHES[side]].as_graph() for side in (choice, not choice))
    for unused in other.all_nodes():
        unused.resize_inputs(0)
    nodes = list(branch)
    outputs = list(branch.outputs)
    branch.outputs.clear()
    branch.remove(nodes)
    op.graph.insert_before(node, nodes)
    op.substitute(node, lambda: outputs)
    return nodes

"""Removing the nodes that depend on the step, but change nothing in any step that kvplug runs."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from kvplug.graph.toolkit import Builder, kind, operand, producer_of
from kvplug_export.rewriting.analysis import Origin, Steps


def drop_no_ops(op: Builder, nodes: Sequence[ir.Node], steps: Steps) -> None:
    counted: set[ir.Value | None] = set(steps.interface.logit_counts)
    for node in nodes:
        if not counted.isdisjoint(node.inputs) and steps.origin(node.outputs[0]) == Origin.STEP:
            counted.update(node.outputs)
        elif kind(node) == "Slice" and not counted.isdisjoint(node.inputs[1:3]) and _keeps_all(node, steps):
            # `hidden[:, -num_logits_to_keep:]`, whose place `logit_rows` takes
            op.substitute(node, partial(list, node.inputs[:1]))
        elif kind(node) == "Where" and _guards_empty_rows(node, steps):
            op.substitute(node, partial(list, node.inputs[2:]))


def _keeps_all(node: ir.Node, steps: Steps) -> bool:
    is_forwards = all(value is None or (steps.first.array(value) == 1).all() for value in node.inputs[4:])
    return is_forwards and all(trace.shape(node.outputs[0]) == trace.shape(operand(node, 0)) for trace in steps.all)


def _guards_empty_rows(node: ir.Node, steps: Steps) -> bool:
    """Return whether the node zeroes the rows of attention that see no key, of which a causal mask has none."""
    is_empty = operand(node, 0)
    if kind(is_empty.producer()) == "Transpose":
        is_empty = operand(producer_of(is_empty), 0)
    if steps.origin(is_empty) != Origin.STEP or kind(is_empty.producer()) != "Less":
        return False
    count, least = (operand(producer_of(is_empty), index) for index in range(2))
    limit = steps.constant(least)
    if kind(count.producer()) != "ReduceSum" or limit is None or (limit != 1).any():
        return False
    keeps_shape = steps.first.shape(node.outputs[0]) == steps.first.shape(operand(node, 2))
    return keeps_shape and not any(trace.array(is_empty).any() for trace in steps.supported)

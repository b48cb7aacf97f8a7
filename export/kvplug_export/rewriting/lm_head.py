"""The head runs on `logit_rows` alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.errors import KvplugError
from kvplug.graph.nodes import Builder, Refusal, kind, present, replace
from kvplug_export.rewriting.analysis.mixing import token_axis
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import Origin
from kvplug_export.rewriting.op_kinds import PRODUCTS


class Head(NamedTuple):
    hidden: ir.Value
    axis: int  # of its tokens
    nodes: list[ir.Node]
    last_token: ir.Node | None  # where the source itself keeps only that

    def pick(self, op: Builder, rows: ir.Value) -> None:
        picked = op("Gather", self.hidden, rows, axis=self.axis)
        if self.last_token is not None:
            replace(self.last_token.outputs[0], picked)
        for node, index in self.hidden.uses():
            if node in self.nodes:
                node.replace_input_with(index, picked)


def find_head(graph: Sequence[ir.Node], logits: ir.Value, steps: Steps) -> Head:
    """Back from the logits and past one product, to where one value holds all that they need."""
    needed, nodes = {logits}, []
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            continue
        if kind(node) == "Softmax" or not steps.carriers(node):
            break
        others = (value for value in present(node.inputs) if steps.origin(value) == Origin.STEP)
        if any(token_axis(node, value, steps) is not None for value in others):
            raise Refusal(node, "brings the tokens' positions into the head, which runs on some of the tokens only.")
        nodes.append(node)
        needed = needed.difference(node.outputs).union(steps.carriers(node))
        if len(needed) == 1 and any(kind(item) in PRODUCTS for item in nodes):
            (hidden,) = needed
            # A runtime multiplies in integers only where nothing comes between these and the product.
            is_quantised = kind(hidden.producer()) in ("QuantizeLinear", "DequantizeLinear")
            axis, is_cut = token_axis(node, hidden, steps), token_axis(node, node.outputs[0], steps) is None
            if axis is not None and (is_cut or not is_quantised):
                return Head(hidden, axis, nodes, _last_token(node, hidden, axis, steps) if is_cut else None)
    raise KvplugError(f"its output '{logits.name}' does not come from a language model's head.")


def _last_token(node: ir.Node, hidden: ir.Value, axis: int, steps: Steps) -> ir.Node:
    rows = np.indices(steps.first.shape(hidden))[axis]
    if kind(node) not in ("Slice", "Gather") or (steps.first.run(node, {hidden: rows})[0] != rows.max()).any():
        raise Refusal(node, "mixes the tokens of a step on their way to the head.")
    return node

"""Making the LM head run on `logit_rows` alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.errors import KvplugError
from kvplug.graph.toolkit import MATMULS, Builder, Refusal, kind, present, redirect, replace_value
from kvplug_export.rewriting.analysis import Origin, Steps, token_axis


class LmHead(NamedTuple):
    hidden: ir.Value
    axis: int  # of its tokens
    nodes: list[ir.Node]
    last_token: ir.Node | None  # the node with which the source keeps only the last token, if it does

    def select_rows(self, op: Builder, rows: ir.Value) -> None:
        picked = op("Gather", self.hidden, rows, axis=self.axis)
        if self.last_token is not None:
            replace_value(self.last_token.outputs[0], picked)
        redirect([use for use in self.hidden.uses() if use.node in self.nodes], picked)


def find_lm_head(graph: Sequence[ir.Node], logits: ir.Value, steps: Steps) -> LmHead:
    """Walk back from the logits and past one matmul, to where a single value holds all that they need."""
    needed = {logits}
    nodes = []
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            continue
        if kind(node) == "Softmax" or not steps.token_inputs(node):
            break
        others = (value for value in present(node.inputs) if steps.origin(value) == Origin.STEP)
        if any(token_axis(node, value, steps) is not None for value in others):
            raise Refusal(node, "brings the tokens' positions into the head, which runs on some of the tokens only.")
        nodes.append(node)
        needed = needed.difference(node.outputs).union(steps.token_inputs(node))
        if len(needed) == 1 and any(kind(item) in MATMULS for item in nodes):
            (hidden,) = needed
            # A runtime multiplies in integers only where nothing comes between these and the matmul.
            is_quantised = kind(hidden.producer()) in ("QuantizeLinear", "DequantizeLinear")
            axis = token_axis(node, hidden, steps)
            is_cut = token_axis(node, node.outputs[0], steps) is None
            if axis is not None and (is_cut or not is_quantised):
                return LmHead(hidden, axis, nodes, _last_token(node, hidden, axis, steps) if is_cut else None)
    raise KvplugError(f"its output '{logits.name}' does not come from a language model's head.")


def _last_token(node: ir.Node, hidden: ir.Value, axis: int, steps: Steps) -> ir.Node:
    """Return a node that drops the axis of tokens, having checked that it keeps the last token."""
    rows = np.indices(steps.first.shape(hidden))[axis]
    if kind(node) not in ("Slice", "Gather") or (steps.first.run(node, {hidden: rows})[0] != rows.max()).any():
        raise Refusal(node, "mixes the tokens of a step on their way to the head.")
    return node

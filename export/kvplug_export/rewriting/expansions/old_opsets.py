"""Bringing a graph up to the oldest opset that can be lowered. onnx's converter stops at ONNX Runtime's own ops."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from kvplug.errors import KvplugError
from kvplug.graph.toolkit import REDUCTIONS, Builder, Refusal, attribute, kind
from kvplug_export.lowering.graph import OLDEST_OPSET
from kvplug_export.rewriting.analysis import Steps

OLDEST_SOURCE = 11
FLATTENS = "kvplug.flattens"
# The attribute of each op that has since become its second input.
NOW_INPUTS = {"Split": "split"} | dict.fromkeys(("Squeeze", "Unsqueeze", *REDUCTIONS), "axes")


def upgrade(op: Builder) -> int:
    """Upgrade the graph if it is older than OLDEST_OPSET, and return the opset that it then has."""
    version = op.graph.opset_imports.get("", 0)
    if version < OLDEST_SOURCE:
        raise KvplugError(f"it has ONNX opset {version}, and {OLDEST_SOURCE} or later is needed.")
    if version >= OLDEST_OPSET:
        return version
    for node in op.graph.all_nodes():
        if (name := NOW_INPUTS.get(kind(node), "")) in node.attributes:
            node.resize_inputs(2)
            node.replace_input_with(1, op.constant(list(node.attributes.pop(name).value)))
        elif kind(node) == "Split" and len(node.inputs) == 1:
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
        elif kind(node) in ("Softmax", "LogSoftmax") and version < 13:
            node.attributes["axis"] = ir.AttrInt64("axis", attribute(node, "axis", 1))
            node.meta[FLATTENS] = True
    op.graph.opset_imports[""] = OLDEST_OPSET
    return OLDEST_OPSET


def check_softmaxes(nodes: Sequence[ir.Node], steps: Steps) -> None:
    """Refuse an old softmax whose meaning has changed. Before opset 13, it also covered every axis after its own."""
    for node in nodes:
        if node.meta.get(FLATTENS) and math.prod(steps.first.shape(node.outputs[0])[attribute(node, "axis") :][1:]) > 1:
            raise Refusal(node, "works over several axes at once. Convert the model to opset 13 or later.")

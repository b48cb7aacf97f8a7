"""ONNX Runtime's own recurrent ops, in place of ours. Each has one state for each sequence, in a layout of its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from kvplug.dtypes import Array
from kvplug.graph.toolkit.op_tables import CONTRIB_DOMAIN

OUTPUTS = ["output", "state.out"]


class ContribCall(NamedTuple):
    """A node, and its inputs but for `state`. A state is ours with the last two axes swapped."""

    node: onnx.NodeProto
    inputs: dict[str, Array]


def contrib_call(op: str, inputs: Mapping[str, Array], attributes: Mapping[str, Any]) -> ContribCall:
    """Restate a call of CausalConv1d or GatedLinearAttention. Every sequence must have a token."""
    if op == "CausalConv1d":
        inputs = {**inputs, "weight": inputs["weight"][:, None]}
        op_type = "VarlenCausalConvWithState"
        names = ["input", "weight", "cu_seqlens_q", "bias" if "bias" in inputs else "", "state"]
        given = {"activation": "silu" if attributes.get("silu") else "none", "dilation": attributes.get("dilation")}
    else:
        op_type = "GatedDeltaNet"
        names = ["query", "key", "value", "cu_seqlens_q", "log_decay", "beta" if "beta" in inputs else "", "state"]
        given = {
            "update_rule": "gated_delta" if "beta" in inputs else "gated",
            "qk_l2_norm": attributes.get("l2_norm"),
            "scale": attributes.get("scale"),
        }
    node = helper.make_node(op_type, names, OUTPUTS, domain=CONTRIB_DOMAIN, **given)
    return ContribCall(node, {name: inputs[name] for name in names if name not in ("", "state")})


def swapped(states: Array) -> Array:
    """Convert states from our layout to ONNX Runtime's, or back."""
    return np.ascontiguousarray(states.swapaxes(-1, -2))

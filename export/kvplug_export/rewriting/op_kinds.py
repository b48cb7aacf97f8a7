"""The kinds of op that a source graph can hold."""

from collections.abc import Collection

import onnx_ir as ir

from kvplug.graph.nodes import MICROSOFT, Refusal

GQA, MHA = MICROSOFT + "GroupQueryAttention", MICROSOFT + "MultiHeadAttention"
# Which input of each fused attention is its past keys. The past values come next.
PAST_INPUT = {"Attention": 4, GQA: 3, MHA: 6}
PRODUCTS = {"MatMul", "Gemm", "Einsum", "MatMulInteger", MICROSOFT + "MatMulNBits"}
EXPERTS = {MICROSOFT + "MoE", MICROSOFT + "QMoE"}
REDUCTIONS = {f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")}
REDUCTIONS |= {"ReduceSumSquare"}
RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def check_known(node: ir.Node, attributes: Collection[str], inputs: Collection[int]) -> None:
    """Fused ops gain options with each release, and one that was ignored would change the result."""
    if odd := node.attributes.keys() - attributes:
        raise Refusal(node, f"has the attribute {min(odd)}, which kvplug does not reproduce.")
    for index, value in enumerate(node.inputs):
        if value is not None and index not in inputs:
            raise Refusal(node, f"has input {index} ('{value.name}'), which kvplug does not reproduce.")

"""ONNX Runtime's fused activations, norms, matmuls and gates, in standard ops that TensorRT reads."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import FLOAT, MICROSOFT, Builder, Refusal, attribute, check_supported, operand, optional
from kvplug_export.rewriting.analysis import Trace
from kvplug_export.rewriting.subgraphs import rms_norm

ACTIVATIONS = {MICROSOFT + name for name in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")}


def _activation(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    x = operand(node, 0)
    dtype = trace.spec(x).dtype.numpy()

    def number(value: float) -> Array:
        return np.array(value, dtype)

    if (bias := optional(node, 1)) is not None:
        x = op("Add", x, bias)
    if node.op_type == "QuickGelu":
        return [op("Mul", x, op("Sigmoid", op("Mul", x, number(attribute(node, "alpha", 1.702)))))]
    if node.op_type == "FastGelu":
        inner = op("Add", x, op("Mul", op("Pow", x, number(3)), number(0.044715)))
        curve = op("Tanh", op("Mul", inner, number(math.sqrt(2 / math.pi))))
    else:
        curve = op("Erf", op("Div", x, number(math.sqrt(2))))
    return [op("Mul", op("Mul", x, number(0.5)), op("Add", curve, number(1)))]


def _rms_norm(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value | None]:
    rows, weight = (operand(node, index) for index in range(2))
    epsilon = attribute(node, "epsilon", 1e-5)
    rank = len(trace.shape(rows))
    axes = rank - attribute(node, "axis", -1) % rank
    return [rms_norm(op, rows, trace.spec(rows).dtype, weight, trace.spec(weight).dtype, epsilon, axes)]


def _skip_norm(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value | None]:
    is_simplified = "Simplified" in node.op_type
    weight = operand(node, 2)
    epsilon = attribute(node, "epsilon", 1e-12)
    total = op("Add", operand(node, 0), operand(node, 1))
    if (bias := optional(node, 3 if is_simplified else 4)) is not None:
        total = op("Add", total, bias)
    if is_simplified:
        normed = rms_norm(op, total, trace.spec(total).dtype, weight, trace.spec(weight).dtype, epsilon)
    else:
        normed = op("LayerNormalization", total, weight, optional(node, 3), epsilon=epsilon)
    return [normed, None, None, total]


def _embedding_norm(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value | None]:
    total = op(
        "Add", op("Gather", operand(node, 2), operand(node, 0)), op("Gather", operand(node, 3), operand(node, 8))
    )
    if (segments := optional(node, 1)) is not None:
        total = op("Add", total, op("Gather", operand(node, 4), segments))
    epsilon = attribute(node, "epsilon", 1e-12)
    return [op("LayerNormalization", total, operand(node, 5), operand(node, 6), epsilon=epsilon), None, total]


def _fused_matmul(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    sides = []
    for index, side in enumerate("AB"):
        value = operand(node, index)
        order = list(range(len(trace.shape(value))))
        if attribute(node, f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if attribute(node, f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        sides.append(value if order == sorted(order) else op("Transpose", value, perm=order))
    result = op("MatMul", *sides)
    alpha = attribute(node, "alpha", 1)
    return [result if alpha == 1 else op("Mul", result, np.array(alpha, trace.spec(result).dtype.numpy()))]


def _integer_matmul(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    zero: ir.Value | None
    if node.op_type == "DynamicQuantizeMatMul":
        rows, scale, zero = op.many("DynamicQuantizeLinear", 3, operand(node, 0))
        weight_scale = operand(node, 2)
        weight_zero, bias = (optional(node, index) for index in (3, 4))
    else:
        rows, scale, weight_scale = (operand(node, index) for index in (0, 2, 3))
        zero, weight_zero, bias = (optional(node, index) for index in (4, 5, 6))
    sums = op.cast(op("MatMulInteger", rows, operand(node, 1), zero, weight_zero), trace.spec(weight_scale).dtype)
    result = op("Mul", sums, op("Mul", scale, weight_scale))
    return [result if bias is None else op("Add", result, bias)]


def _gated_rms_norm(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    check_supported(node, {"activation", "epsilon"}, range(3))
    if (activation := attribute(node, "activation", "silu")) not in ("silu", "swish", "sigmoid"):
        raise Refusal(node, f"has the activation '{activation}', which kvplug does not reproduce.")
    source = operand(node, 0)
    dtype = trace.spec(source).dtype
    weight, gate = (op.cast(operand(node, index), FLOAT, dtype) for index in (1, 2))
    size = trace.spec(weight).size
    groups = op("Reshape", source, [-1, trace.shape(source)[-1] // size, size])
    normed = rms_norm(op, groups, dtype, weight, FLOAT, attribute(node, "epsilon", 1e-5))
    factor = op("Sigmoid", gate) if activation == "sigmoid" else op("Mul", gate, op("Sigmoid", gate))
    return [op.cast(op("Mul", op("Reshape", normed, op("Shape", source)), factor), dtype, FLOAT)]


def _gated_add(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
    check_supported(node, (), range(3))
    return [op("Add", operand(node, 0), op("Mul", operand(node, 1), operand(node, 2)))]


def _linear_attention_gate(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value | None]:
    check_supported(node, (), range(4))
    dtype = trace.spec(operand(node, 0)).dtype
    step = op("Softplus", op("Add", op.cast(operand(node, 0), FLOAT, dtype), operand(node, 1)))
    log_decay = op.cast(op("Mul", step, operand(node, 2)), dtype, FLOAT)
    return [log_decay, None if optional(node, 3) is None else op("Sigmoid", operand(node, 3))]


# For each op that is replaced, the function that builds its outputs.
EXPANSIONS: dict[str, Callable[[Builder, ir.Node, Trace], Sequence[ir.Value | None]]] = {
    **dict.fromkeys(ACTIVATIONS, _activation),
    "SimplifiedLayerNormalization": _rms_norm,
    MICROSOFT + "SkipSimplifiedLayerNormalization": _skip_norm,
    MICROSOFT + "SkipLayerNormalization": _skip_norm,
    MICROSOFT + "EmbedLayerNormalization": _embedding_norm,
    MICROSOFT + "FusedMatMul": _fused_matmul,
    MICROSOFT + "DynamicQuantizeMatMul": _integer_matmul,
    MICROSOFT + "MatMulIntegerToFloat": _integer_matmul,
    MICROSOFT + "GatedRMSNorm": _gated_rms_norm,
    MICROSOFT + "GatedAdd": _gated_add,
    MICROSOFT + "LinearAttentionGate": _linear_attention_gate,
}

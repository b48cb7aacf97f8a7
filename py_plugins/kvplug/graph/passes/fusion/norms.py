"""Fusing an RMS norm's seven nodes into one, and a norm with the residual sum before it."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.toolkit import MICROSOFT, Builder

RMS_NORM = "SimplifiedLayerNormalization"
NORMS = (RMS_NORM, "LayerNormalization")


class Norm(NamedTuple):
    rows: Expr
    weight: Expr
    epsilon: float


def match_rms_norm(result: Expr) -> Norm | None:
    """Match a spelled-out float32 RMS norm that ends by multiplying with its weight."""
    match result:
        case Expr("Mul", [scaled, weight]) if weight.is_constant and weight.is_float and len(weight.shape) == 1:
            if (found := match_norm(scaled)) and found[0].shape[-1:] == weight.shape:
                return Norm(found[0], weight, found[1])
    return None


def fuse_rms_norms(op: Builder) -> None:
    for result in find(op.graph, "Mul"):
        if (norm := match_rms_norm(result)) is None:
            continue
        rows, weight, epsilon = norm
        if _is_residual_sum(rows):
            normed = _sum_and_norm(op, RMS_NORM, rows, [weight], epsilon)
        else:
            with op.before(result.node):
                normed = op(RMS_NORM, rows.value, weight.value, epsilon=epsilon, axis=-1)
        result.replace_with(normed)


def fuse_residual_sums(op: Builder) -> None:
    """Fuse each norm that is already one node with the sum before it."""
    for norm in find(op.graph, *NORMS):
        rows, *weights = norm.inputs
        if is_plain_norm(norm) and _is_residual_sum(rows):
            norm.replace_with(_sum_and_norm(op, norm.kind, rows, weights, norm.attribute("epsilon", 1e-5)))


def is_plain_norm(norm: Expr) -> bool:
    """Return whether it norms the last axis in float32, with constant weights of the rows' type and one output."""
    rows, *weights = norm.inputs
    has_plain_weights = all(
        weight.is_constant and weight.shape == rows.shape[-1:] != [] and weight.value.dtype == rows.value.dtype
        for weight in weights
    )
    is_on_last_axis = norm.attribute("axis", -1) in (-1, len(rows.shape) - 1)
    sums_in_float32 = norm.attribute("stash_type", ir.DataType.FLOAT) == ir.DataType.FLOAT
    return has_plain_weights and is_on_last_axis and sums_in_float32 and len(norm.node.outputs) == 1


def _sum_and_norm(op: Builder, kind: str, rows: Expr, weights: Sequence[Expr], epsilon: float) -> ir.Value:
    """Replace the sum `rows` with a node that also norms it, and return the normed rows."""
    # The node goes where the sum was, so that it still comes before all the sum's readers.
    with op.before(rows.node):
        inputs = (each.value for each in (*rows.inputs, *weights))
        normed, mean, deviation, total = op.many(f"{MICROSOFT}Skip{kind}", 4, *inputs, epsilon=epsilon)
    mean.name = deviation.name = ""
    rows.replace_with(total)
    return normed


def match_norm(scaled: Expr) -> tuple[Expr, float] | None:
    """Match `rows / sqrt(mean(rows ** 2) + epsilon)`, and return the rows and the epsilon."""
    match scaled:
        case (
            Expr("Mul", [rows, Expr("Reciprocal", [Expr("Sqrt", [variance])])])
            | Expr("Mul", [rows, Expr("Pow", [variance, Expr(content=-0.5)])])
            | Expr("Div", [rows, Expr("Sqrt", [variance])])
        ):
            match variance:
                case Expr(
                    "Add",
                    [
                        Expr("ReduceMean", [Expr("Pow", [base, Expr(content=2)]), Expr(content=[-1])]) as mean,
                        Expr(content=float(epsilon)),
                    ],
                ) if base == rows and mean.attribute("keepdims", 1):
                    return rows, epsilon
    return None


def _is_residual_sum(rows: Expr) -> bool:
    has_shape = len(rows.shape) == 3 and None not in rows.shape
    return rows.kind == "Add" and has_shape and all(term.shape == rows.shape for term in rows.inputs)

"""Fusing an MLP's activation, and for a gated one its two projections."""

import math

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.passes.fusion.projections import can_pack, packed_matmul, packing_key
from kvplug.graph.toolkit import FLOAT, MICROSOFT, Builder

# In x * 0.5 * (1 + tanh(GELU_SCALE * (x + GELU_CUBIC * x ** 3))).
GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def fuse_gated_mlps(op: Builder) -> None:
    """Make `silu(gate) * up` one SwiGLU, which reads both from one matmul and computes in float32."""
    for result in find(op.graph, "Mul"):
        for activated, up in (result.inputs, result.inputs[::-1]):
            gate = match_silu(activated)
            if gate is None or not (gate.shape == up.shape == result.shape != []):
                continue
            with op.before(result.node):
                if (both := _joined(op, gate, up)) is not None:
                    result.replace_with(op(MICROSOFT + "SwiGLU", both, activation_alpha=1.0))
                    break


def match_silu(activated: Expr) -> Expr | None:
    match activated:
        case Expr("Mul", [rows, Expr("Sigmoid", [same])]) | Expr("Mul", [Expr("Sigmoid", [same]), rows]) if (
            rows == same
        ):
            return rows
    return None


def _joined(op: Builder, gate: Expr, up: Expr) -> ir.Value | None:
    """Return a value that has the gate's columns and then the others, if that needs no copy."""
    if gate.kind == "Split" and gate.is_on_last_axis and list(gate.node.outputs) == [gate.value, up.value]:
        return gate.inputs[0].value
    if can_pack(gate) and can_pack(up) and packing_key(gate) == packing_key(up):
        return packed_matmul(op, [gate, up])
    return None


def fuse_tanh_gelus(op: Builder) -> None:
    """Make a spelled-out GELU one node. It stays in float32, for the provider's 16-bit kernel computes in 16 bits."""
    for result in find(op.graph, "Mul"):
        if (rows := match_tanh_gelu(result)) is not None:
            with op.before(result.node):
                result.replace_with(op(MICROSOFT + "FastGelu", rows.value))


def match_tanh_gelu(result: Expr) -> Expr | None:
    match result:
        case Expr("Gelu", [rows]) if result.attribute("approximate") == "tanh":
            return rows
        case Expr("Mul", [half, Expr("Add", [Expr("Tanh", [Expr("Mul", [polynomial, scale])]), Expr(content=1)])]):
            base = _match_polynomial(polynomial)
            if base is not None and base.is_float and _is_about(scale, GELU_SCALE) and _is_half_of(half, base):
                return base
    return None


def _match_polynomial(polynomial: Expr) -> Expr | None:
    match polynomial:
        case Expr("Add", [rows, Expr("Mul", [Expr("Pow", [base, Expr(content=3)]), factor])]):
            return rows if base == rows and _is_about(factor, GELU_CUBIC) else None
    return None


def _is_half_of(half: Expr, rows: Expr) -> bool:
    """A 16-bit export halves the rows before it casts them."""
    if half.kind == rows.kind == "Cast" and half.value.dtype == FLOAT:
        half = half.inputs[0]
        rows = rows.inputs[0]
    match half:
        case Expr("Mul", [whole, Expr(content=0.5)]):
            return whole == rows
    return False


def _is_about(constant: Expr, number: float) -> bool:
    return isinstance(constant.content, float) and math.isclose(constant.content, number, rel_tol=1e-6)

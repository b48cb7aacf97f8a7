"""Packing projections of one hidden state into one matmul."""

from collections.abc import Sequence

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.toolkit import MATMUL_NBITS, Builder


def can_pack(matmul: Expr) -> bool:
    """Return whether it is a matmul with constant weights, to which more output columns can be joined."""
    weights = matmul.inputs[1:]
    if matmul.kind not in ("MatMul", MATMUL_NBITS) or not weights or not all(each.is_constant for each in weights):
        return False
    if matmul.kind != MATMUL_NBITS:
        return len(weights[0].shape) == 2
    # It may have packed weights, scales and zero points, each with a row for each output column, and nothing else.
    has_no_others = len(matmul.node.inputs) == len(weights) + 1 <= 4
    return has_no_others and all(each.shape[:1] == [matmul.attribute("N")] for each in weights)


def packing_key(matmul: Expr) -> object:
    """Return everything that must be equal for two matmuls to be packed together."""
    hidden, *weights = matmul.inputs
    settings = {name: matmul.attribute(name) for name in matmul.node.attributes if name != "N"}
    return matmul.kind, hidden, settings, [(len(each.shape), each.value.dtype) for each in weights]


def packed_matmul(op: Builder, matmuls: Sequence[Expr]) -> ir.Value:
    """Add one matmul that has the columns of all these.

    The session folds the Concat of the weights as it loads, and keeps no other copy of them.
    """
    first = matmuls[0]
    is_quantised = first.kind == MATMUL_NBITS
    weights = [
        op("Concat", *(each.value for each in alike), axis=0 if is_quantised else 1)
        for alike in zip(*(matmul.inputs[1:] for matmul in matmuls), strict=True)
    ]
    settings = {**first.node.attributes, "N": sum(each.attribute("N") for each in matmuls)} if is_quantised else {}
    return op(first.kind, first.inputs[0].value, *weights, **settings)

"""ONNX Runtime's activations, in standard ops. Its sessions fuse them again."""

import math

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.builder import Builder
from kvplug.graph.nodes import attribute, operand, optional
from kvplug.graph.op_tables import MICROSOFT
from kvplug_export.rewriting.analysis import Trace


def _expand(op: Builder, node: ir.Node, trace: Trace) -> list[ir.Value]:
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


EXPANSIONS = {MICROSOFT + name: _expand for name in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")}

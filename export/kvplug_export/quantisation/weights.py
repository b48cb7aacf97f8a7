"""Turning a model's matmuls into MatMulNBits, with ONNX Runtime's own quantiser."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.passes.experts import route_experts
from kvplug.graph.toolkit import (
    CONTRIB_DOMAIN,
    FLOAT_MATMULS,
    MATMUL_NBITS,
    Builder,
    attribute,
    kind,
    operand,
    optional,
)
from kvplug.ort.session import runtime
from kvplug_export.precision.downcast import routers

BLOCK_SIZE = 32  # weights that share a scale
INT8_ARITHMETIC = 4  # without it, the CPU provider dequantises the whole matrix on every run

Quantiser = Callable[[Array], tuple[Array, Array, Array]]


@cache
def quantiser(bits: int) -> Quantiser:
    """Return a function that turns an `[inputs, outputs]` matrix into packed weights, scales and zero points."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)  # or that import would set up logging for the whole program
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer as nbits

        config = nbits.DefaultWeightOnlyQuantConfig(block_size=BLOCK_SIZE, bits=bits)
        quantise: Quantiser = nbits.DefaultWeightOnlyQuantizer(config).qbits_block_quant
    except (ImportError, AttributeError, TypeError) as error:
        version = runtime().__version__
        raise KvplugError(f"The quantiser of ONNX Runtime {version} cannot be used ({error}). Upgrade it.") from None
    finally:
        logging.root.removeHandler(placeholder)
    return quantise


def quantise_weights(model: ir.Model, folder: Path, bits: int) -> None:
    """Quantise the weights of every matmul but the routers', in place. They are read from `folder`."""
    kept = routers(model.graph)
    # MatMulNBits takes one matrix, so each expert needs nodes of its own.
    route_experts(model)
    ir.external_data.set_base_dir(model.graph, folder)
    matmuls = {node: found for node in model.graph if node not in kept and (found := _weight_of(node))}
    if not matmuls:
        raise KvplugError("The model has no float weights to quantise.")
    op = Builder(model.graph)
    quantise = cache(partial(_quantise, op))  # nodes may share a weight
    lm_head = next(reversed(matmuls))
    for node, (weight, transposed) in matmuls.items():
        # The LM head's errors go straight into the logits.
        inputs, attributes = quantise(weight, transposed, 8 if node is lm_head else bits)
        op.substitute(node, partial(_matmul_nbits, op, node, inputs, attributes))
    model.graph.opset_imports[CONTRIB_DOMAIN] = 1
    RemoveUnusedNodesPass()(model)


def _weight_of(node: ir.Node) -> tuple[ir.Value, bool] | None:
    """Return the constant matrix that a matmul takes, and whether it takes it transposed."""
    is_plain = (attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)) == (1, 1, 0)
    if kind(node) not in FLOAT_MATMULS or not is_plain:
        return None
    weight = node.inputs[1]
    transposed = bool(attribute(node, "transB"))
    # An LM head that is tied to the embedding takes it through a Transpose.
    if weight and (source := weight.producer()) and source.op_type == "Transpose":
        weight = source.inputs[0]
        transposed ^= tuple(attribute(source, "perm", ())) != (0, 1)
    if weight is None or weight.const_value is None or len(weight.const_value.shape) != 2:
        return None
    return (weight, transposed) if weight.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) else None


def _quantise(op: Builder, weight: ir.Value, transposed: bool, bits: int) -> tuple[list[ir.Value], dict[str, int]]:
    """Return the weight inputs and the attributes of a MatMulNBits with this matrix."""
    assert weight.const_value is not None
    matrix = weight.const_value.numpy().T if transposed else weight.const_value.numpy()
    name = f"{weight.name}.T" if transposed else weight.name
    parts = zip(("packed", "scales", "zero_points"), quantiser(bits)(np.ascontiguousarray(matrix)), strict=True)
    inputs = [op.initializer(ir.tensor(array), f"{name}.int{bits}.{part}") for part, array in parts]
    return inputs, {"K": matrix.shape[0], "N": matrix.shape[1], "bits": bits, "block_size": BLOCK_SIZE}


def _matmul_nbits(op: Builder, node: ir.Node, weights: list[ir.Value], attributes: dict[str, int]) -> list[ir.Value]:
    matmul = op(MATMUL_NBITS, operand(node, 0), *weights, **attributes, accuracy_level=INT8_ARITHMETIC)
    bias = optional(node, 2)
    result = matmul if bias is None else op("Add", matmul, bias)
    matmul.type = result.type = node.outputs[0].type
    result.shape = node.outputs[0].shape
    return [result]

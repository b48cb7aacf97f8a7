"""Turning a model's matrix products into MatMulNBits, with ONNX Runtime's own quantiser."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.nodes import MICROSOFT, Builder, attribute, kind, operand, optional
from kvplug.graph.passes.experts import route_experts
from kvplug.ort.session import runtime
from kvplug_export.precision.downcast import routers

BLOCK_SIZE = 32  # weights that share a scale
INT8_ARITHMETIC = 4  # without it, the CPU provider widens the whole matrix again for every product

Quantiser = Callable[[Array], tuple[Array, Array, Array]]


@cache
def quantiser(bits: int) -> Quantiser:
    """From `[inputs, outputs]` to packed weights, scales and zero points."""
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
    """Change `model`, whose weights are in `folder`, in place."""
    kept = routers(model.graph)
    # MatMulNBits takes one matrix, so each expert needs nodes of its own.
    route_experts(model)
    ir.external_data.set_base_dir(model.graph, folder)
    products = {node: weight for node in model.graph if node not in kept and (weight := _weight_of(node))}
    if not products:
        raise KvplugError("The model has no float weights to quantise.")
    op, head, pack = Builder(model.graph), next(reversed(products)), cache(partial(_packed, model.graph))
    for node, weight in products.items():
        # The head's errors go straight into the logits.
        own_bits = 8 if node is head else bits
        _replace(op, node, pack(*weight, own_bits), _matrix_shape(*weight), own_bits)
    model.graph.opset_imports[MICROSOFT.rstrip(".")] = 1
    RemoveUnusedNodesPass()(model)


def _weight_of(node: ir.Node) -> tuple[ir.Value, bool] | None:
    """The constant matrix that a product takes, and whether it takes it transposed."""
    is_plain = (attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0)) == (1, 1, 0)
    if kind(node) not in ("MatMul", "Gemm") or not is_plain:
        return None
    weight, transposed = node.inputs[1], bool(attribute(node, "transB"))
    # A head that is tied to the embedding takes it through a Transpose.
    if weight and (source := weight.producer()) and source.op_type == "Transpose":
        weight, transposed = source.inputs[0], transposed != (tuple(source.attributes.get_ints("perm", ())) != (0, 1))
    if weight is None or weight.const_value is None or len(weight.const_value.shape) != 2:
        return None
    return (weight, transposed) if weight.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) else None


def _matrix_shape(weight: ir.Value, transposed: bool) -> tuple[int, ...]:
    assert weight.const_value is not None
    return tuple(weight.const_value.shape.numpy()[:: -1 if transposed else 1])


def _packed(graph: ir.Graph, weight: ir.Value, transposed: bool, bits: int) -> list[ir.Value]:
    assert weight.const_value is not None
    matrix = weight.const_value.numpy()
    arrays = quantiser(bits)(np.ascontiguousarray(matrix.T if transposed else matrix))
    values = []
    for part, array in zip(("packed", "scales", "zero_points"), arrays, strict=True):
        values.append(ir.val(f"{weight.name}{'.T' * transposed}.int{bits}.{part}", const_value=ir.tensor(array)))
        graph.register_initializer(values[-1])
    return values


def _replace(op: Builder, node: ir.Node, packed: list[ir.Value], shape: tuple[int, ...], bits: int) -> None:
    rows, bias = operand(node, 0), optional(node, 2)
    layout = {"K": shape[0], "N": shape[1], "bits": bits, "block_size": BLOCK_SIZE}

    def quantised() -> list[ir.Value]:
        product = op(MICROSOFT + "MatMulNBits", rows, *packed, **layout, accuracy_level=INT8_ARITHMETIC)
        result = product if bias is None else op("Add", product, bias)
        product.type = result.type = node.outputs[0].type
        result.shape = node.outputs[0].shape
        return [result]

    op.substitute(node, quantised)

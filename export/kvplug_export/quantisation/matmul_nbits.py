"""Turning ONNX Runtime's MatMulNBits, which older folders and other exporters have, into the stored form."""

from functools import partial

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import INT8, Array
from kvplug.graph.toolkit import MATMUL_NBITS, Builder, Refusal, attribute, kind, operand, optional, tensor_of
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix
from kvplug_export.quantisation.storage import LazyMatrix, replace_weight


def expand_matmul_nbits(op: Builder) -> None:
    """Replace each MatMulNBits with a DequantizeLinear and a MatMul of the same values."""
    for node in [node for node in op.graph if kind(node) == MATMUL_NBITS]:
        matrix = _matrix_of(node)
        dtype = ir.DataType.from_numpy(matrix.scale_dtype)
        # A float weight for `replace_weight` to replace. It is never read.
        stand_in = op.initializer(ir.Tensor(np.broadcast_to(np.zeros((), matrix.scale_dtype), matrix.shape), dtype))
        op.substitute(node, partial(_matmul, op, node, stand_in))
        replace_weight(op, stand_in, matrix)


def _matmul(op: Builder, node: ir.Node, weight: ir.Value) -> list[ir.Value]:
    product = op("MatMul", node.inputs[0], weight)
    bias = optional(node, 5)
    result = product if bias is None else op("Add", product, bias)
    product.type = result.type = node.outputs[0].type
    result.shape = node.outputs[0].shape
    return [result]


def _matrix_of(node: ir.Node) -> LazyMatrix:
    inputs, outputs, block_size = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits = attribute(node, "bits", 4)
    packed, scales, zero_points = operand(node, 1), operand(node, 2), optional(node, 3)
    is_constant = all(part.is_initializer() for part in (packed, scales, zero_points) if part)
    is_plain = optional(node, 4) is None and (zero_points is None or zero_points.dtype == ir.DataType.UINT8)
    if not (is_constant and is_plain and bits in (2, 4, 8)):
        raise Refusal(node, "has weights in a form that cannot be quantised again. Start from the float model.")
    dtype = INT8 if bits == 8 else INT4
    # Its 8-bit scales may be negative, which TensorRT refuses. With zero points, they will be quantised again.
    has_zero_points = zero_points is not None or bits == 8

    def unpacked(part: ir.Value, count: int) -> Array:
        """Return `[count, outputs]` signed values. Each output has a row of unsigned ones, with the low bits first."""
        rows = _read(part).reshape(outputs, -1, 1)
        fields = (rows >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
        signed = (fields.reshape(outputs, -1)[:, :count] - np.uint8(2 ** (bits - 1))).view(np.int8)
        return signed.T.astype(dtype, copy=False)

    def load() -> QuantisedMatrix:
        by_block = _read(scales).reshape(outputs, -1).T
        offsets = unpacked(zero_points, len(by_block)) if zero_points else np.zeros(by_block.shape, dtype)
        return QuantisedMatrix(unpacked(packed, inputs), by_block, block_size, offsets if has_zero_points else None)

    scale_dtype = tensor_of(scales).dtype.numpy()
    return LazyMatrix(load, (inputs, outputs), dtype, scale_dtype, block_size, has_zero_points)


def _read(initializer: ir.Value) -> Array:
    tensor = tensor_of(initializer)
    array = np.array(tensor.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # or each would keep a file open
    return array

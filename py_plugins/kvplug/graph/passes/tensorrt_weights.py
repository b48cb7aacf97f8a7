"""Fitting stored weights to TensorRT's own layers, where no plugin reads them. Every change keeps the values exactly.

TensorRT's limits are from its manual ("Quantization Schemes") and its parser. TensorRT-RTX's were found by building.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.errors import KvplugError
from kvplug.graph.toolkit import Builder, Weight, kind, matmul_weight, operand, read_weight, stored_weight, tensor_of

INT4 = ir.DataType.INT4
INT8 = ir.DataType.INT8
INT4_BLOCK_SIZES = (64, 128)  # TensorRT-RTX takes any
FIRST_WITH_FP8 = 89
WITH_PLUGINS = "Build it with TensorRT and the plugins, which take every stored form"
REQUANTISE = f"{WITH_PLUGINS}, or requantise it symmetrically: kvplug quantise FOLDER -o OUT --weights int4"


def fit_weights(model: ir.Model, architecture: Callable[[], int] | None) -> None:
    """Adapt the weights in place, or refuse one. `architecture` asks for the card's, and is None for TensorRT-RTX.

    The model must know the folder of its weights.
    """
    op = Builder(model.graph)
    for node in list(model.graph):
        if kind(node) == "DequantizeLinear" and (weight := stored_weight(node.outputs[0])):
            fitted = _with_whole_blocks(op, weight)
            _check(fitted, architecture() if architecture else None)
            if fitted != weight:
                op.substitute(node, partial(_read, op, fitted))
    for node, weight in [*_tied_heads(model.graph), *_later_siblings(model.graph)]:
        if _can_swap(node):
            op.substitute(node, partial(_weight_first, op, node, weight))
    RemoveUnusedNodesPass()(model)


def resident_bytes(model: ir.Model) -> int:
    """Return the memory that the initializers can take in an engine. TensorRT may widen any that it reads but int4."""
    sizes = {value: tensor_of(value).nbytes for value in model.graph.initializers.values()}
    for node in model.graph:
        if (weight := stored_weight(node.outputs[0])) and tensor_of(weight.data).dtype != INT4:
            sizes[weight.data] = math.prod(weight.shape) * weight.dtype.bitwidth // 8
    return sum(sizes.values())


def _read(op: Builder, weight: Weight) -> list[ir.Value]:
    return [read_weight(op, weight)]


def _with_whole_blocks(op: Builder, weight: Weight) -> Weight:
    """Repeat the scales so that no block is short. TensorRT infers the blocks' size from the number of scales."""
    if not weight.block_size or not (length := weight.shape[weight.axis]) % weight.block_size:
        return weight
    block_size = length if length < weight.block_size else math.gcd(length, weight.block_size)
    old_blocks = np.arange(0, length, block_size) // weight.block_size

    def repeated(part: ir.Value | None) -> ir.Value | None:
        return part and op.constant(tensor_of(part).numpy().take(old_blocks, weight.axis))

    return replace(
        weight, scales=repeated(weight.scales), zero_points=repeated(weight.zero_points), block_size=block_size
    )


def _check(weight: Weight, architecture: int | None) -> None:
    assert weight.scales is not None
    stored = tensor_of(weight.data).dtype
    is_rtx = architecture is None

    def refusal(fault: str, remedy: str = f"{WITH_PLUGINS}.") -> KvplugError:
        product = "TensorRT-RTX" if is_rtx else "TensorRT"
        return KvplugError(f"The weight {weight.data.name} {fault}, which {product}'s own layers do not take. {remedy}")

    is_unsigned = stored in (ir.DataType.UINT4, ir.DataType.UINT8)
    if is_unsigned or (weight.zero_points and tensor_of(weight.zero_points).numpy().astype(np.float32).any()):
        raise refusal("has zero points", REQUANTISE)
    if not is_rtx and weight.block_size and (stored != INT4 or weight.block_size not in INT4_BLOCK_SIZES):
        raise refusal(f"is {stored.numpy()} in blocks of {weight.block_size}")
    if architecture and architecture < FIRST_WITH_FP8 and stored == ir.DataType.FLOAT8E4M3FN:
        raise refusal(f"is fp8 on an sm_{architecture} card")
    if not (is_rtx and stored == INT4) and not (tensor_of(weight.scales).numpy() > 0).all():
        raise refusal("has a scale that is not positive", REQUANTISE if is_rtx else f"{WITH_PLUGINS}.")


def _tied_heads(graph: ir.Graph) -> Iterator[tuple[ir.Node, Weight]]:
    """Yield the LM heads that read an embedding. As a right operand, TensorRT would keep a transposed copy of it."""
    gathered = [stored_weight(node.inputs[0]) for node in graph if kind(node) == "Gather"]
    tables = {table.data for table in gathered if table and table.dtype != tensor_of(table.data).dtype}
    for node in graph:
        if (head := matmul_weight(node)) and head.transposed and head.data in tables:
            yield node, head


def _later_siblings(graph: ir.Graph) -> Iterator[tuple[ir.Node, Weight]]:
    """Yield each matmul by int8 blocks whose rows an earlier one reads. TensorRT-RTX would join those as floats."""
    seen = set()
    for node in graph:
        weight = matmul_weight(node)
        if weight and weight.block_size and not weight.transposed and tensor_of(weight.data).dtype == INT8:
            if node.inputs[0] in seen and len(weight.shape) == 2:
                yield node, weight
            seen.add(node.inputs[0])


def _can_swap(matmul: ir.Node) -> bool:
    return len(matmul.inputs) == 2 and len(operand(matmul, 0).shape or ()) >= 2


def _weight_first(op: Builder, matmul: ir.Node, weight: Weight) -> list[ir.Value]:
    """Compute `rows @ weight` as `(weight.T @ rows.T).T`, in which TensorRT keeps the weight as it is stored."""
    rows = operand(matmul, 0)
    inputs, outputs = weight.shape
    stored = read_weight(op, replace(weight, transposed=False))
    product = op("Gemm", stored, op("Reshape", rows, [-1, inputs]), transA=int(not weight.transposed), transB=1)
    result = op.reshape(op("Transpose", product), op("Shape", rows, end=-1), outputs)
    result.type = matmul.outputs[0].type
    result.shape = matmul.outputs[0].shape
    return [result]

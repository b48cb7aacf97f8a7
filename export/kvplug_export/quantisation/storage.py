"""Putting a quantised matrix in a graph, in the stored form, in place of another weight."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array, DType
from kvplug.errors import KvplugError
from kvplug.graph.toolkit import (
    HALF_TYPES,
    Builder,
    Weight,
    attribute,
    kind,
    matmul_weight,
    operand,
    optional,
    read_weight,
    stored_weight,
)
from kvplug_export.io.chunks import ChunkedTensor, row_ranges
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix


@dataclass(frozen=True)
class LazyMatrix:
    """The types and shape of a `QuantisedMatrix`, whose data is not needed until the file is written."""

    load: Callable[[], QuantisedMatrix]  # called once for each part, so it should be cheap
    shape: tuple[int, ...]  # of the values
    dtype: DType
    scale_dtype: DType
    block_size: int
    has_zero_points: bool = False
    has_order: bool = False


def weight_read_by(node: ir.Node) -> Weight | None:
    """Return the weight of a matmul, or the table of a Gather as a tied LM head would see it: `[size, tokens]`."""
    if kind(node) != "Gather":
        return matmul_weight(node)
    table = stored_weight(optional(node, 0))
    if table is None or len(table.shape) != 2 or attribute(node, "axis", 0) or not table.dtype.is_floating_point():
        return None
    return replace(table, transposed=not table.transposed)


def readers_of(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that compute with an initializer, past those that only widen or transpose it."""
    found = []
    for node in value.consumers():
        found += readers_of(node.outputs[0]) if stored_weight(node.outputs[0]) else [node]
    return found


def is_replaceable(data: ir.Value) -> bool:
    """Return whether only matmuls and Gathers read an initializer, and all of them as the same matrix."""
    weights = [weight_read_by(node) if node.graph is data.graph else None for node in readers_of(data)]
    views = {(weight.data, weight.transposed) if weight else None for weight in weights}
    return views in ({(data, False)}, {(data, True)})


def replace_weight(op: Builder, data: ir.Value, matrix: LazyMatrix) -> None:
    """Make every reader of the initializer `data` read `matrix`. The caller then removes the unused nodes.

    `matrix` is `[inputs, outputs]` or a stack of those, however `data` is laid out. An embedding is `[size, tokens]`.
    Each reader keeps its type, so a 16-bit model must have been downcast already.
    """
    if not is_replaceable(data):
        raise KvplugError(f"The weight {data.name} cannot be stored quantised: it is not only a matmul's or a table.")
    readers = {node: weight for node in readers_of(data) if (weight := weight_read_by(node))}
    is_table = any(kind(node) == "Gather" for node in readers)
    if any(weight.shape != matrix.shape for weight in readers.values()) or (is_table and matrix.has_order):
        raise KvplugError(f"The weight {data.name} does not match its quantised values, of shape {matrix.shape}.")
    half_types = [weight.dtype.numpy() for weight in readers.values() if weight.dtype in HALF_TYPES]
    stored = _initializers(op, str(data.name), matrix, half_types[0] if half_types else matrix.scale_dtype, is_table)

    @cache
    def order() -> ir.Value:
        tensor = _lazy(lambda: matrix.load().order, np.dtype(np.int32), matrix.shape[-2:-1])
        return op.initializer(tensor, f"{stored.data.name}.order")

    for node, old in readers.items():
        with op.before(node):
            if kind(node) == "Gather":
                node.replace_input_with(0, read_weight(op, replace(stored, dtype=old.dtype)))
                continue
            node.replace_input_with(1, read_weight(op, replace(stored, dtype=old.dtype, transposed=is_table)))
            if matrix.has_order:
                node.replace_input_with(0, _like(operand(node, 0), op("Gather", node.inputs[0], order(), axis=-1)))
        if kind(node) == "Gemm":
            _to_matmul(op, node)


def _initializers(op: Builder, name: str, matrix: LazyMatrix, scale_dtype: DType, is_table: bool) -> Weight:
    *stack, inputs, outputs = matrix.shape
    blocks = -(-inputs // matrix.block_size)
    # TensorRT takes int4 only in blocks, and a table's scales are gathered by row.
    is_by_column = blocks == 1 and not (stack or is_table or matrix.dtype == INT4)
    block_shape = (outputs,) if is_by_column else (*stack, blocks, outputs)
    name = f"{name}.{matrix.dtype.name}"

    def part(field: str, dtype: DType, shape: tuple[int, ...]) -> ir.Value:
        def load() -> Array:
            array: Array = getattr(matrix.load(), field).reshape(shape)
            return array.T if is_table else array

        tensor = _lazy(load, dtype, shape[::-1] if is_table else shape)
        return op.initializer(tensor, name if field == "values" else f"{name}.{field}")

    return Weight(
        data=part("values", matrix.dtype, matrix.shape),
        dtype=ir.DataType.from_numpy(scale_dtype),
        scales=part("scales", scale_dtype, block_shape),
        zero_points=part("zero_points", matrix.dtype, block_shape) if matrix.has_zero_points else None,
        axis=1 if is_table or is_by_column else len(stack),
        block_size=0 if is_by_column else matrix.block_size,
    )


def _lazy(load: Callable[[], Any], dtype: DType, shape: tuple[int, ...]) -> ir.LazyTensor:
    element_type = ir.DataType.from_numpy(dtype)
    if dtype == INT4:  # which onnx_ir packs
        return ir.LazyTensor(lambda: ir.Tensor(np.ascontiguousarray(load(), dtype)), element_type, ir.Shape(shape))

    def chunks() -> Iterator[Array]:
        array = load()
        return (array[start:stop].astype(dtype, copy=False) for start, stop in row_ranges(shape))

    return ChunkedTensor(chunks, element_type, shape)


def _to_matmul(op: Builder, gemm: ir.Node) -> None:
    def build() -> list[ir.Value]:
        result = _like(gemm.outputs[0], op("MatMul", *gemm.inputs[:2]))
        bias = optional(gemm, 2)
        return [result if bias is None else _like(result, op("Add", result, bias))]

    op.substitute(gemm, build)


def _like(model: ir.Value, value: ir.Value) -> ir.Value:
    value.type = model.type
    value.shape = model.shape
    return value

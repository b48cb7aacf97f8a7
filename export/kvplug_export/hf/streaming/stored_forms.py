"""Storing each matrix of a float32 graph as its checkpoint does: quantised, or in 16 bits."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.dtypes import Array
from kvplug.graph.toolkit import FLOAT, FLOAT_MATMULS, Builder, kind, present, redirect
from kvplug_export.hf.checkpoint import QuantisedLayout
from kvplug_export.hf.streaming.mosaic import Mosaic, Tile
from kvplug_export.hf.streaming.placeholders import MosaicTensor
from kvplug_export.quantisation.matrix import QuantisedMatrix
from kvplug_export.quantisation.storage import LazyMatrix, is_replaceable, readers_of, replace_weight, weight_read_by


def use_stored_forms(model: ir.Model) -> None:
    """Change how the lazy weights are stored, in place. What their readers see stays exactly the same."""
    op = Builder(model.graph)
    halves = {}
    widened = []
    for value in list(model.graph.initializers.values()):
        if not isinstance(value.const_value, MosaicTensor):
            continue
        mosaic = value.const_value.mosaic
        if matrix := _quantised_matrix(value, mosaic):
            replace_weight(op, value, matrix)
        elif any(tile.tensor.layout for tile in mosaic.tiles):
            widened.append(value.name)
        elif mosaic.dtype.itemsize == 2 and any(kind(node) in (*FLOAT_MATMULS, "Gather") for node in readers_of(value)):
            halves[value] = mosaic
    for node in list(model.graph):
        for value in present(node.inputs):
            if value in halves:
                with op.before(node):
                    _store_in_16_bits(op, value, halves.pop(value))
    RemoveUnusedNodesPass()(model)
    if widened:
        warnings.warn(
            f"{len(widened)} of the checkpoint's quantised weights, such as {widened[0]}, are joined or used in a way "
            "that the quantised form cannot hold, so they are stored as floats. --weights makes them small again.",
            stacklevel=1,
        )


def _store_in_16_bits(op: Builder, value: ir.Value, mosaic: Mosaic) -> None:
    tensor = MosaicTensor(mosaic, mosaic.dtype)
    tensor.name = value.name
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    uses = value.uses()
    wide = op.cast(value, FLOAT)
    wide.shape = value.shape
    redirect(uses, wide)


def _quantised_matrix(value: ir.Value, mosaic: Mosaic) -> LazyMatrix | None:
    """Return the weight as one quantised matrix or stack, if all its tiles are whole columns of one layout."""
    layouts = {tile.tensor.layout and replace(tile.tensor.layout, transposed=False) for tile in mosaic.tiles}
    if len(layouts) != 1 or (layout := layouts.pop()) is None or not is_replaceable(value):
        return None
    readers = readers_of(value)
    if (weight := weight_read_by(readers[0])) and weight.transposed:
        mosaic = mosaic.transpose(0, 1)
    if not all(_has_whole_columns(tile, mosaic.shape[-2]) for tile in mosaic.tiles):
        return None
    # One order of the inputs must serve all the columns.
    is_one_matrix = len(mosaic.shape) == 2 and len(mosaic.tiles) == 1
    if layout.has_order and (not is_one_matrix or any(kind(node) == "Gather" for node in readers)):
        return None
    return LazyMatrix(
        partial(_assemble, mosaic, layout),
        mosaic.shape,
        layout.values,
        layout.scales,
        layout.block_size,
        layout.has_zero_points,
        layout.has_order,
    )


def _input_axis(tile: Tile) -> int:
    assert tile.tensor.layout is not None
    return len(tile.tensor.shape) - (1 if tile.tensor.layout.transposed else 2)


def _has_whole_columns(tile: Tile, inputs: int) -> bool:
    span = tile.spans[-2]
    axis = _input_axis(tile)
    return span.axis == axis and span.size == inputs == tile.tensor.shape[axis] and not tile.roundings


def _assemble(mosaic: Mosaic, layout: QuantisedLayout) -> QuantisedMatrix:
    """Arrange the values, scales and zero points of the tiles, as `Mosaic.read` arranges their floats."""
    *stack, inputs, outputs = mosaic.shape
    blocks = (*stack, -(-inputs // layout.block_size), outputs)
    parts = {"values": np.empty(mosaic.shape, layout.values), "scales": np.empty(blocks, layout.scales)}
    if layout.has_zero_points:
        parts["zero_points"] = np.empty(blocks, layout.values)
    order = None
    for tile in mosaic.tiles:
        for piece in tile.parts() if _input_axis(tile) else [tile]:
            matrix = piece.tensor.quantised(piece.ranges[0])
            assert matrix is not None
            order = matrix.order
            place = [span.place for span in piece.spans]
            place[-2] = slice(None)
            for field, array in parts.items():
                array[*place] = _arranged(piece, getattr(matrix, field))
    return QuantisedMatrix(parts["values"], parts["scales"], layout.block_size, parts.get("zero_points"), order)


def _arranged(tile: Tile, array: Array) -> Array:
    """Cut and turn one part of the tile's `QuantisedMatrix` for the mosaic. It has a row for each input or block."""
    assert tile.tensor.layout is not None
    ranges = tile.ranges
    ranges[0] = ranges[_input_axis(tile)] = slice(None)
    block = (array.swapaxes(-1, -2) if tile.tensor.layout.transposed else array)[*ranges]
    sizes = [span.size for span in tile.spans]
    sizes[-2] = -1
    return block.transpose(tile.axes).reshape(sizes)

"""`--weights`: choosing a format for each matrix of a model, and putting the quantised ones in its graph."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.graph.toolkit import MATMUL_NBITS, Builder, kind, matmul_weight
from kvplug_export.quantisation.calibration import Calibration
from kvplug_export.quantisation.matmul_nbits import expand_matmul_nbits
from kvplug_export.quantisation.matrix import QuantisedMatrix
from kvplug_export.quantisation.reading import column_ranges, opened
from kvplug_export.quantisation.rounding import (
    BLOCK_SIZE,
    FP8_COLUMNS,
    INT8_BLOCKS,
    INT8_COLUMNS,
    Format,
    round_to_nearest,
)
from kvplug_export.quantisation.selection import Target, embeddings, find_targets, is_symmetric, tie_lm_head
from kvplug_export.quantisation.storage import LazyMatrix, replace_weight, weight_read_by

WEIGHT_FORMATS = ("int8", "int4", "fp8")
# Bits for each weight in blocks, with its share of the scale.
INT4_BITS = 4.5
INT8_BITS = 8.5
DEFAULT_BITS = 5.25
OPSET = 21  # the first with int4 and with blocks. From 18, the oldest of any folder, ops only gained types.
IR_VERSION = 10


def check_has_targets(graph: ir.Graph) -> None:
    if not (find_targets(graph) or any(kind(node) == MATMUL_NBITS for node in graph)):
        reason = "weights are quantised already, and would lose more a second time. Start from the plain export."
        raise KvplugError(f"The model's {reason}" if is_quantised(graph) else "The model has no weights to quantise.")


def is_quantised(graph: ir.Graph) -> bool:
    return any(kind(node) in (MATMUL_NBITS, "DequantizeLinear", "MatMulInteger") for node in graph)


def quantise_weights(
    model: ir.Model,
    weights: str,
    bits: float,
    calibrate: Callable[[ir.Model], Calibration],
    scratch: Path,
    progress: Callable[[str], object],
) -> None:
    """Quantise the model to the format `weights`, in place. Its new weights are in `scratch` until it is saved."""
    model.opset_imports[""] = max(model.opset_imports[""], OPSET)
    model.ir_version = max(model.ir_version, IR_VERSION)
    op = Builder(model.graph)
    expand_matmul_nbits(op)
    tie_lm_head(op)
    RemoveUnusedNodesPass()(model)
    targets = find_targets(model.graph)
    if kept := {weight.data for weight in map(weight_read_by, model.graph) if weight and is_symmetric(weight)}:
        warnings.warn(f"{len(kept)} matrices are quantised already, and keep their format.", stacklevel=1)
    paths = {target.name: scratch / str(index) for index, target in enumerate(targets)}

    matrices = {}
    if weights == "int4" and (candidates := _int4_candidates(targets)):
        harms = {}
        for name, matrix, harm in calibrate(model).quantise(candidates, progress):
            matrices[name] = _set_aside(matrix, paths[name])
            harms[name] = harm
        for name in most_sensitive(harms, {name: math.prod(matrices[name].shape) for name in harms}, bits):
            del matrices[name]

    rest = [target for target in targets if target.name not in matrices]
    for number, target in enumerate(rest, 1):
        progress(f"Rounding weights to 8 bits: {number} of {len(rest)}")
        matrices[target.name] = _set_aside(_rounded(target, _eight_bit_format(target, weights)), paths[target.name])

    for target in targets:
        replace_weight(op, target.weight.data, matrices[target.name])
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)


def most_sensitive(harms: Mapping[str, float], sizes: Mapping[str, int], bits: float) -> list[str]:
    """Choose the matrices that get 8 bits: those with the most harm for their size, within a mean of `bits`."""
    room = sum(sizes.values()) * (bits - INT4_BITS) / (INT8_BITS - INT4_BITS)
    chosen = []
    for name in sorted(harms, key=lambda name: -harms[name] / sizes[name]):
        if sizes[name] <= room:
            chosen.append(name)
            room -= sizes[name]
    return chosen


def bits_per_weight(graph: ir.Graph) -> float:
    """Return the mean over all the matrices and embeddings, with their scales, whether quantised or not."""
    found = [*map(matmul_weight, graph), *map(weight_read_by, embeddings(graph))]
    weights = {weight.data: weight for weight in found if weight}.values()
    return 8 * sum(weight.nbytes for weight in weights) / sum(math.prod(weight.shape) for weight in weights)


def _int4_candidates(targets: Sequence[Target]) -> list[Target]:
    """Leave out the embedding and the LM head, whose errors go straight into the logits, and odd shapes."""
    inner = [target for target in targets if not (target.is_table or target.is_lm_head)]
    even = [target for target in inner if target.weight.shape[-2] % BLOCK_SIZE == target.weight.shape[-1] % 2 == 0]
    if odd := sum(target.weight.shape[-2] % BLOCK_SIZE > 0 for target in inner):
        warnings.warn(
            f"{odd} of the {len(inner)} matrices get 8 bits, since int4 needs a multiple of {BLOCK_SIZE} inputs.",
            stacklevel=1,
        )
    return even


def _eight_bit_format(target: Target, weights: str) -> Format:
    # A table is gathered before it is widened, and ONNX has no Gather of fp8.
    if weights == "fp8" and not target.is_table:
        return FP8_COLUMNS
    return INT8_COLUMNS if target.weight.shape[-2] % BLOCK_SIZE else INT8_BLOCKS


def _rounded(target: Target, to: Format) -> QuantisedMatrix:
    *stack, inputs, outputs = shape = target.weight.shape
    block_size = to.block_size or inputs
    values = np.empty(shape, to.dtype, order="F" if target.is_table else "C")  # as it will be written
    scales = np.empty((*stack, inputs // block_size, outputs), target.scale_dtype)
    with opened(target.weight) as read, np.errstate(invalid="ignore", over="ignore"):
        for key in column_ranges(shape):
            part = round_to_nearest(read(key).reshape(inputs, -1), to, target.scale_dtype)
            values[key] = part.values
            scales[key] = part.scales
    return QuantisedMatrix(values, scales, block_size)


def _set_aside(matrix: QuantisedMatrix, path: Path) -> LazyMatrix:
    """Write a matrix to a scratch file, and return it as one that is mapped from there."""
    if not np.isfinite(matrix.scales).all():
        raise KvplugError(f"The model has weights that are not finite, or too large for {matrix.scales.dtype} scales.")
    with path.open("wb") as file:
        load_scales = _append(file, matrix.scales)
        load_values = _append(file, matrix.values)
    block_size = matrix.block_size
    return LazyMatrix(
        lambda: QuantisedMatrix(load_values(), load_scales(), block_size),
        matrix.values.shape,
        matrix.values.dtype,
        matrix.scales.dtype,
        block_size,
    )


def _append(file: BinaryIO, array: Array) -> Callable[[], Array]:
    """Write an array in its own memory order, and return a function that maps it."""
    order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
    load = partial(np.memmap, file.name, array.dtype, "r", file.tell(), array.shape, order)
    file.write(array.ravel(order).view(np.uint8).data)
    return load

"""Following a layer's queries, keys and values back to their projections."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.passes.attention_layers.origins import Origins, Unmatched, flat_indices, require
from kvplug.graph.passes.fusion.norms import match_norm
from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.passes.fusion.projections import can_pack, packed_matmul, packing_key
from kvplug.graph.passes.weight_ops import shared_matmul
from kvplug.graph.toolkit import FLOAT, Builder


class Source(NamedTuple):
    """Where `[tokens, heads, size]` lies in a value, seen as `[tokens, width]`."""

    value: ir.Value
    dtype: ir.DataType
    width: int
    head_stride: int
    offset: int


class Norm(NamedTuple):
    weight: ir.Value
    dtype: ir.DataType
    epsilon: float


class Operand(NamedTuple):
    source: Source
    norm: Norm | None = None


def match_operand(origins: Origins, codes: Array, activation: ir.DataType) -> Operand:
    """Match `[tokens, heads, size]` as part of one value, with an RMS norm over each head if it has one."""
    with suppress(Unmatched):
        norm, rows = _match_head_norm(origins, codes)
        source = match_source(origins, rows)
        # What a model keeps in float32 until it is normed may not fit in 16 bits.
        require(source.dtype == activation)
        return Operand(source, norm)
    return Operand(match_source(origins, codes))


def match_source(origins: Origins, codes: Array) -> Source:
    tokens, heads, size = codes.shape
    leaf = origins.leaf(codes)
    indices = flat_indices(codes)
    width, rest = divmod(math.prod(origins.shape(leaf)), tokens)
    offset = int(indices[0, 0, 0])
    head_stride = int(indices[0, 1, 0]) - offset if heads > 1 else size
    require(not rest and head_stride >= 0 and indices[0].max() < width and (codes > 0).all())
    t, h, d = np.ogrid[:tokens, :heads, :size]
    require((indices == offset + t * width + h * head_stride + d).all())
    return Source(leaf, origins.dtype(leaf), width, head_stride, offset)


def _match_head_norm(origins: Origins, codes: Array) -> tuple[Norm, Array]:
    size = codes.shape[2]
    result = Expr(origins.leaf(codes))
    require(result.kind == "Mul" and origins.shape(result.value)[-1:] == (size,))
    require((codes > 0).all() and (flat_indices(codes) % size == np.arange(size)).all())
    scaled, weight = result.inputs
    require(weight.is_constant and origins.shape(weight.value) == (size,))
    if not (found := match_norm(origins.without_casts(scaled))):
        raise Unmatched
    rows, epsilon = found
    require(origins.shape(rows.value) == origins.shape(result.value) and epsilon >= 0)
    require(origins.dtype(rows.value) == FLOAT)
    return Norm(weight.value, origins.dtype(weight.value), epsilon), origins.through(codes, rows.value)


def packed(op: Builder, sources: list[Source]) -> list[Source]:
    """Return the sources as parts of one matmul, if each is a projection of the same rows by constant weights."""
    results = [Expr(source.value) for source in sources]
    has_biases = all(result.kind == "Add" for result in results)
    matmuls = [result.inputs[0] for result in results] if has_biases else results
    biases = [result.inputs[1] for result in results if has_biases]
    widths = [source.width for source in sources]
    if len(set(results)) < len(results):
        return sources
    if not all(bias.is_constant and bias.shape == [width] for bias, width in zip(biases, widths, strict=False)):
        return sources
    value = shared_matmul(op, [each.value.producer() for each in matmuls], widths) or _joined(op, matmuls, widths)
    if value is None:
        return sources

    if has_biases:
        value = op("Add", value, op("Concat", *(bias.value for bias in biases), axis=0))
    return [
        source._replace(value=value, width=sum(widths), offset=sum(widths[:index]) + source.offset)
        for index, source in enumerate(sources)
    ]


def _joined(op: Builder, matmuls: list[Expr], widths: list[int]) -> ir.Value | None:
    """Add one of the runtime's own matmuls, whose weights it joins as it loads, if these can share one."""
    if not all(map(can_pack, matmuls)) or any(packing_key(each) != packing_key(matmuls[0]) for each in matmuls):
        return None
    if [matmul.attribute("N") or matmul.inputs[1].shape[1] for matmul in matmuls] != widths:
        return None
    return packed_matmul(op, matmuls)

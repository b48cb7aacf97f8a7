"""The rules that make a decoder's layers into a few products, each with what surrounds it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import FLOAT32
from kvplug.graph.passes.fusion.activations import match_silu, match_tanh_gelu
from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.passes.fusion.rotary import fused_rotation
from kvplug.graph.passes.matmuls.matrices import matrices_of
from kvplug.graph.passes.matmuls.products import PRODUCTS, Product, product_of, with_bias, with_residual
from kvplug.graph.passes.matmuls.writer import Writer
from kvplug.graph.toolkit import INT64, stored_weight
from kvplug.ops import DOMAIN
from kvplug.ops.cpu import Activation

ABSENT = np.empty(0, FLOAT32)  # in place of a norm's weight, or of a bias


def use_embeddings(writer: Writer) -> None:
    """Look rows up in a table without widening the rest of it."""
    op = writer.op
    for result in find(writer.graph, "Gather"):
        table, ids = result.inputs
        weight = stored_weight(table.value)
        if weight is None or result.attribute("axis", 0) != 0:
            continue
        for matrix in matrices_of(replace(weight, transposed=not weight.transposed), rank=2):
            with op.before(result.node):
                flat_ids = op.cast(op("Reshape", ids.before_reshapes.value, [-1]), INT64, ids.value.dtype)
                rows = writer.add("Embedding", [matrix], matrix.inputs, flat_ids)
                writer.replace(result, rows, like=Expr(op("Unsqueeze", ids.value, [-1])))


def fuse_gated_mlps(writer: Writer) -> None:
    for result in find(writer.graph, *PRODUCTS):
        down = product_of(result)
        if down is None or down.bias is not None or (found := _match_gating(down.rows)) is None:
            continue
        gate, up, activation = found
        if not gate.matrix.outputs == up.matrix.outputs == down.matrix.inputs:
            continue
        total, residual = with_residual(result)
        width = down.matrix.outputs
        with writer.op.before(total.node):
            matrices = [gate.matrix, up.matrix, down.matrix]
            inputs, attributes = _normed_rows(writer, gate)
            if residual:
                inputs.append(writer.flat(residual.value, width))
            mlp = writer.add("GatedMLP", matrices, width, *inputs, activation=int(activation), **attributes)
            writer.replace(total, mlp, like=gate.rows)


def _match_gating(inner: Expr) -> tuple[Product, Product, Activation] | None:
    if inner.kind != "Mul":
        return None
    for activated, other in (inner.inputs, inner.inputs[::-1]):
        silu = match_silu(activated)
        source = silu or match_tanh_gelu(activated)
        gate, up = source and product_of(source), product_of(other)
        if gate and up and gate.activations == up.activations and gate.bias is None and up.bias is None:
            return gate, up, Activation.SILU if silu else Activation.TANH_GELU
    return None


class Projection(NamedTuple):
    """How an input of kvplug's ops, `[tokens, heads, size]`, is computed from the hidden state."""

    heads: int
    size: int
    product: Product
    angles: list[Expr]  # the cosines and sines, if it is rotated


def fuse_qkv_projections(writer: Writer) -> None:
    """Make Q, K and V one product, from which the attention ops read by strides."""
    for attention in find(writer.graph, f"{DOMAIN}.XQAAttention"):
        match attention.inputs:
            case [query, Expr("kvplug.ReshapeAndCache", [key, _, _, value, _]) as write, *_]:
                attributes = (*attention.node.attributes, *write.node.attributes)
                if any(name.endswith(("_strides", "_offset")) for name in attributes):
                    continue
                q, k, v = map(_match_projection, (query, key, value))
                if q and k and v and _can_join(q, k, v):
                    _join(writer, attention.node, write.node, q, k, v)


def _match_projection(result: Expr) -> Projection | None:
    match result.shape:
        case [_, int(heads), int(size)]:
            source, *angles = fused_rotation(result.before_reshapes, size) or [result]
            product = product_of(source.before_reshapes)
            if product and product.matrix.outputs == heads * size:
                return Projection(heads, size, product, angles)
    return None


def _can_join(q: Projection, k: Projection, v: Projection) -> bool:
    is_alike = q.product.activations == k.product.activations == v.product.activations and q.size == k.size
    return is_alike and q.angles == k.angles and not v.angles


def _join(writer: Writer, attention: ir.Node, write: ir.Node, q: Projection, k: Projection, v: Projection) -> None:
    products = [q.product, k.product, v.product]
    width = sum(product.matrix.outputs for product in products)
    with writer.op.before(write):
        if q.angles:
            tables = [table.value for table in q.angles]
            packed = _project(writer, "RotaryLinear", products, *tables, rotated_heads=q.heads + k.heads)
        else:
            packed = _project(writer, "Linear", products)
    _read_from(attention, 0, packed, q_strides=[width, q.size, 1], num_heads=q.heads)
    _read_from(write, 0, packed, k_strides=[width, k.size, 1], k_offset=q.heads * q.size)
    _read_from(write, 3, packed, v_strides=[width, v.size, 1], v_offset=width - v.heads * v.size)


def _read_from(node: ir.Node, index: int, buffer: ir.Value, **attributes: int | list[int]) -> None:
    node.replace_input_with(index, buffer)
    node.attributes.update({item.name: item for item in ir.convenience.convert_attributes(attributes)})


def use_linears(writer: Writer) -> None:
    """Replace every other product. Those of the same rows become one, so that the rows are prepared once."""
    groups: dict[object, list[Product]] = defaultdict(list)
    for result in find(writer.graph, *PRODUCTS):
        if product := product_of(result):
            groups[product.activations].append(product)
    for first, *others in groups.values():
        # Earlier replacements may have changed what the nodes read.
        products = [with_bias(product) for each in (first, *others) if (product := product_of(each.result))]
        if others:
            _use_joined_linear(writer, products, first.result.node)
        else:
            _use_linear(writer, products[0])


def _use_linear(writer: Writer, product: Product) -> None:
    total, residual = with_residual(product.result)
    with writer.op.before(total.node):
        addends = [writer.flat(residual.value, product.matrix.outputs)] if residual else []
        writer.replace(total, _project(writer, "Linear", [product], *addends), like=product.rows)


def _use_joined_linear(writer: Writer, products: Sequence[Product], first: ir.Node) -> None:
    widths = [product.matrix.outputs for product in products]
    with writer.op.before(first):
        parts = writer.op.many("Split", len(widths), _project(writer, "Linear", products), widths, axis=1)
        for product, part in zip(products, parts, strict=True):
            writer.replace(product.result, part, like=product.rows)


def _project(writer: Writer, op_type: str, products: Sequence[Product], *others: ir.Value, **more: int) -> ir.Value:
    matrices = [product.matrix for product in products]
    inputs, attributes = _normed_rows(writer, products[0])
    bias: Any = ABSENT
    if any(product.bias for product in products):
        biases = (product.bias or np.zeros(product.matrix.outputs, FLOAT32) for product in products)
        bias = writer.op("Concat", *biases, axis=0)
    width = sum(matrix.outputs for matrix in matrices)
    return writer.add(op_type, matrices, width, *inputs, bias, *others, **attributes, **more)


def _normed_rows(writer: Writer, product: Product) -> tuple[list[Any], dict[str, float]]:
    """Return a node's first two inputs, and the attributes of its norm."""
    size = product.matrix.inputs
    if (norm := product.norm) is None:
        return [writer.flat(product.rows.value, size), ABSENT], {}
    return [writer.flat(norm.rows.value, size), norm.weight.value], {"epsilon": norm.epsilon}

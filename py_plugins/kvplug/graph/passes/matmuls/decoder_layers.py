"""Joining the nodes of a decoder layer into one, once its products are kvplug's own."""

from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import FLOAT32
from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.passes.matmuls.products import only_reader
from kvplug.graph.passes.matmuls.writer import Writer
from kvplug.graph.toolkit import INT64, attribute, kind, replace_value
from kvplug.ops import DOMAIN
from kvplug.ops.cpu import ATTENTION_ATTRIBUTES, CPU_DOMAIN

ATTENTION = f"{DOMAIN}.XQAAttention"
WRITE = f"{DOMAIN}.ReshapeAndCache"
# A node with any other attribute is left alone.
KNOWN = {*ATTENTION_ATTRIBUTES, "causal", "return_lse", "has_value", "plugin_namespace", "num_heads"}
KNOWN |= {"q_strides", "k_strides", "k_offset", "v_strides", "v_offset"}


def fuse_decoder_layers(writer: Writer) -> None:
    """Every value inside a layer must be read by that layer alone, so nothing is computed twice."""
    for attended in find(writer.graph, ATTENTION):
        qkv, keys, values, *_ = attended.inputs
        if qkv.kind != f"{CPU_DOMAIN}.RotaryLinear" or keys.kind != WRITE or not _is_plain(attended.node, keys.node):
            continue
        attention, write = attended.node, keys.node
        if [keys.value, values.value] != list(write.outputs) or not write.inputs[0] == write.inputs[3] == qkv.value:
            continue
        is_private = set(qkv.value.consumers()) == {attention, write} and all(
            list(cache.consumers()) == [attention] for cache in write.outputs
        )
        kept = only_reader(attended, "Gather")
        projected = _projection(kept or attended) if is_private else None
        if projected and _is_residual(projected.inputs[3], qkv.inputs[0], kept):
            _fuse(writer, qkv.node, write, attention, projected, kept)


def _is_plain(attention: ir.Node, write: ir.Node) -> bool:
    scales = ("k_scales", "v_scales")
    has_same_scales = all(attribute(attention, name) == attribute(write, name) for name in scales)
    is_known = {*attention.attributes, *write.attributes} <= KNOWN
    return is_known and has_same_scales and attribute(attention, "causal", 1) == len(attention.outputs) == 1


def _projection(attended: Expr) -> Expr | None:
    """Return the result of the output projection, if it has one matrix, no norm, no bias, and a residual."""
    match attended.shape, only_reader(attended, "Reshape"):
        case [_, int(heads), int(size)], Expr() as flat if flat.inputs[1].content == [-1, heads * size]:
            projected = only_reader(flat, f"{CPU_DOMAIN}.Linear")
            match projected and projected.inputs:
                case [source, Expr(shape=[0]), Expr(shape=[0]), _] if source == flat:
                    return projected if projected and len(projected.attribute("matrices")) == 1 else None
    return None


def _is_residual(residual: Expr, rows: Expr, kept: Expr | None) -> bool:
    """Return whether it is the layer's own rows. `kept` gathers some tokens' attention, and so must the residual."""
    if kept is None:
        return residual == rows
    match kept.inputs, residual.before_reshapes:
        case [_, Expr(shape=[_]) as tokens], Expr("Gather", [hidden, picked]) as gathered:
            axis = gathered.attribute("axis", 0)
            takes_rows = hidden.shape[: axis + 1] == [*[1] * axis, "tokens"]
            is_same = picked == tokens and hidden.before_reshapes == rows.before_reshapes
            return is_same and takes_rows and kept.attribute("axis", 0) == 0 and tokens.value.dtype == INT64
    return False


def _mlp(hidden: Expr) -> ir.Node | None:
    """Return the GatedMLP that alone reads a value, as its rows and as its residual."""
    match list(hidden.value.consumers()):
        case [mlp] if kind(mlp) == f"{CPU_DOMAIN}.GatedMLP" and not hidden.value.is_graph_output():
            return mlp if list(mlp.inputs[::2]) == [hidden.value] * 2 else None
    return None


def _fuse(writer: Writer, qkv: ir.Node, write: ir.Node, attention: ir.Node, projected: Expr, kept: Expr | None) -> None:
    mlp = _mlp(projected)
    products = [qkv, projected.node, *([mlp] if mlp else [])]
    attributes: dict[str, Any] = {
        "matrices": [number for node in products for number in attribute(node, "matrices")],
        "outputs": projected.attribute("outputs"),
        "threads": writer.threads,
        "epsilon": attribute(qkv, "epsilon", 0.0),
        "num_heads": attribute(attention, "num_heads"),
    }
    attributes |= {name: item for name, item in attention.attributes.items() if name in ATTENTION_ATTRIBUTES}
    if mlp:
        attributes |= {"activation": attribute(mlp, "activation"), "mlp_epsilon": attribute(mlp, "epsilon", 0.0)}
    _, key_cache, slots, _, value_cache = write.inputs
    table, lengths, bounds, *tree_mask = attention.inputs[3:]
    mlp_norm_weight = mlp.inputs[1] if mlp else np.empty(0, FLOAT32)
    inputs = [*qkv.inputs, key_cache, value_cache, slots, table, lengths, bounds, mlp_norm_weight]
    op_type = "DecoderLayer"
    if kept:
        op_type = "LastDecoderLayer"
        inputs.append(kept.inputs[1].value)
    with writer.op.before(products[-1]):
        results = writer.op.many(f"{CPU_DOMAIN}.{op_type}", 3, *inputs, *tree_mask, **attributes)
    for old, new in zip((*products[-1].outputs, *write.outputs), results, strict=True):
        new.type = old.type
        new.shape = old.shape
        replace_value(old, new)
    between = [each.node for each in (kept, projected.inputs[0]) if each]
    writer.graph.remove([*products, write, attention, *between], safe=True)

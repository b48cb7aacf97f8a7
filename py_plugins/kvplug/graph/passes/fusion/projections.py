"""Packing projections of one hidden state into one matmul. kvplug's ops read Q, K and V from it by strides."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.toolkit import MATMUL_NBITS, ROTARY, Builder
from kvplug.ops import DOMAIN


class Projection(NamedTuple):
    """How an input of kvplug's ops, `[tokens, heads, size]`, is computed from the hidden state."""

    heads: int
    size: int
    matmul: Expr
    biases: list[Expr]  # none or one
    angles: list[Expr]  # the other inputs of its RotaryEmbedding, if it has one

    @property
    def width(self) -> int:
        return self.heads * self.size

    @property
    def signature(self) -> object:
        """Everything that must be equal for two projections to be packed together."""
        return packing_key(self.matmul), [bias.value.dtype for bias in self.biases], self.size


def pack_qkv_projections(op: Builder) -> None:
    for attention in find(op.graph, f"{DOMAIN}.XQAAttention"):
        match attention.inputs:
            case [query, Expr("kvplug.ReshapeAndCache", [key, _, _, value, _]) as write, *_]:
                attributes = (*attention.node.attributes, *write.node.attributes)
                if any(name.endswith(("_strides", "_offset")) for name in attributes):
                    continue
                q, k, v = map(_match_projection, (query, key, value))
                if (
                    q
                    and k
                    and v
                    and q.signature == k.signature == v.signature
                    and q.angles == k.angles
                    and not v.angles
                ):
                    with op.before(write.node):
                        packed, rotated = _pack(op, [q, k, v])
                    strides = [q.width + k.width + v.width, q.size, 1]
                    _read_from(attention.node, 0, rotated, q_strides=strides, num_heads=q.heads)
                    _read_from(write.node, 0, rotated, k_strides=strides, k_offset=q.width)
                    _read_from(write.node, 3, packed, v_strides=strides, v_offset=q.width + k.width)


def _match_projection(result: Expr) -> Projection | None:
    source = result.before_reshapes
    biases: list[Expr] = []
    angles: list[Expr] = []
    match source:
        # Only the form that `fuse_rotary_embeddings` makes is matched, since the packed node will have that form.
        case Expr("com.microsoft.RotaryEmbedding", [Expr("Reshape", [rows, Expr(content=[-1, 1, _])]), *angles]):
            source = source if source.node.attributes else rows.before_reshapes
    if source.kind == "Add":
        source, *biases = source.inputs
    match result.shape, source:
        case [tokens, int(heads), int(size)], Expr("MatMul" | "com.microsoft.MatMulNBits", [hidden, *_]) if (
            hidden.is_float
            and source.shape == [1, tokens, heads * size]
            and all(bias.is_constant and bias.shape == [heads * size] for bias in biases)
            and can_pack(source)
        ):
            return Projection(heads, size, source, biases, angles)
    return None


def can_pack(matmul: Expr) -> bool:
    """Return whether it is a matmul with constant weights, to which more output columns can be joined."""
    weights = matmul.inputs[1:]
    if matmul.kind not in ("MatMul", MATMUL_NBITS) or not weights or not all(each.is_constant for each in weights):
        return False
    if matmul.kind != MATMUL_NBITS:
        return len(weights[0].shape) == 2
    # It may have packed weights, scales and zero points, each with a row for each output column, and nothing else.
    has_no_others = len(matmul.node.inputs) == len(weights) + 1 <= 4
    return has_no_others and all(each.shape[:1] == [matmul.attribute("N")] for each in weights)


def packing_key(matmul: Expr) -> object:
    """Return everything that must be equal for two matmuls to be packed together."""
    hidden, *weights = matmul.inputs
    settings = {name: matmul.attribute(name) for name in matmul.node.attributes if name != "N"}
    return matmul.kind, hidden, settings, [(len(each.shape), each.value.dtype) for each in weights]


def packed_matmul(op: Builder, matmuls: Sequence[Expr]) -> ir.Value:
    """Add one matmul that has the columns of all these.

    The session folds the Concat of the weights as it loads, and keeps no other copy of them.
    """
    first = matmuls[0]
    is_quantised = first.kind == MATMUL_NBITS
    weights = [
        op("Concat", *(each.value for each in alike), axis=0 if is_quantised else 1)
        for alike in zip(*(matmul.inputs[1:] for matmul in matmuls), strict=True)
    ]
    settings = {**first.node.attributes, "N": sum(each.attribute("N") for each in matmuls)} if is_quantised else {}
    return op(first.kind, first.inputs[0].value, *weights, **settings)


def _pack(op: Builder, parts: list[Projection]) -> tuple[ir.Value, ir.Value]:
    """Add the packed projection, and return its output before and after the rotary embedding.

    The values are rotated too, and that part is not used: it costs less than cutting them off.
    """
    first = parts[0]
    width = sum(part.width for part in parts)
    packed = packed_matmul(op, [part.matmul for part in parts])
    if first.biases:
        packed = op("Add", packed, op("Concat", *(part.biases[0].value for part in parts), axis=0))
    packed = op("Reshape", packed, [-1, 1, width])
    rotated = op(ROTARY, packed, *(each.value for each in first.angles)) if first.angles else packed
    return packed, rotated


def _read_from(node: ir.Node, index: int, buffer: ir.Value, **attributes: int | list[int]) -> None:
    node.replace_input_with(index, buffer)
    node.attributes.update({item.name: item for item in ir.convenience.convert_attributes(attributes)})

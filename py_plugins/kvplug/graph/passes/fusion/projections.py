"""A layer's three products for queries, keys and values become one, which our ops read in place by their strides."""

from typing import NamedTuple

import onnx_ir as ir

from kvplug.graph.nodes import MICROSOFT, Builder, maker_of
from kvplug.graph.passes.fusion.patterns import Op, each
from kvplug.graph.passes.fusion.rotary import ROTARY
from kvplug.ops import DOMAIN

QUANTISED = MICROSOFT + "MatMulNBits"


class Projection(NamedTuple):
    """How an input of our ops, `[tokens, heads, size]`, comes from the hidden state."""

    heads: int
    size: int
    product: Op
    biases: list[Op]  # none or one
    angles: list[Op]  # the other inputs of its RotaryEmbedding, if it has one

    @property
    def width(self) -> int:
        return self.heads * self.size

    @property
    def form(self) -> object:
        """What must be alike for the weights to be joined."""
        hidden, *weights = self.product.inputs
        settings = {name: self.product.attribute(name) for name in maker_of(self.product.value).attributes}
        ranks = [(len(each.shape), each.value.dtype) for each in (*weights, *self.biases)]
        return self.product.kind, hidden, settings | {"N": None}, ranks, self.size


def pack_projections(op: Builder) -> None:
    for attention, _ in each(op.graph, f"{DOMAIN}.XQAAttention"):
        match Op(attention.outputs[0]).inputs:
            case [query, Op("kvplug.ReshapeAndCache", [key, _, _, value, _]) as cache, *_]:
                write = maker_of(cache.value)
                if any(name.endswith(("_strides", "_offset")) for name in (*attention.attributes, *write.attributes)):
                    continue
                q, k, v = map(_projection, (query, key, value))
                if q and k and v and q.form == k.form == v.form and q.angles == k.angles and not v.angles:
                    with op.before(write):
                        plain, rotated = _packed(op, [q, k, v])
                    strides = [q.width + k.width + v.width, q.size, 1]
                    _read_from(attention, 0, rotated, q_strides=strides, num_heads=q.heads)
                    _read_from(write, 0, rotated, k_strides=strides, k_offset=q.width)
                    _read_from(write, 3, plain, v_strides=strides, v_offset=q.width + k.width)


def _projection(given: Op) -> Projection | None:
    source = given.unshaped
    biases: list[Op] = []
    angles: list[Op] = []
    match source:
        # Only in the form that `fuse_rotations` gives, since the packed one will have that form.
        case Op("com.microsoft.RotaryEmbedding", [Op("Reshape", [rows, Op(content=[-1, 1, _])]), *angles]):
            source = source if maker_of(source.value).attributes else rows.unshaped
    if source.kind == "Add":
        source, *biases = source.inputs
    match given.shape, source:
        case [tokens, int(heads), int(size)], Op("MatMul" | "com.microsoft.MatMulNBits", [hidden, *weights]) if (
            hidden.is_float
            and source.shape == [1, tokens, heads * size]
            and all(each.is_constant for each in (*weights, *biases))
            and all(bias.shape == [heads * size] for bias in biases)
            and (_is_by_column(source, weights) if source.kind == QUANTISED else len(weights[0].shape) == 2)
        ):
            return Projection(heads, size, source, biases, angles)
    return None


def _is_by_column(product: Op, weights: list[Op]) -> bool:
    """Whether it has packed weights, scales and zero points alone, each with a row for each of its columns."""
    return len(maker_of(product.value).inputs) == len(weights) + 1 <= 4 and all(
        each.shape[:1] == [product.attribute("N")] for each in weights
    )


def _packed(op: Builder, parts: list[Projection]) -> tuple[ir.Value, ir.Value]:
    """The session joins the weights as it loads, and keeps no other copy.

    The values are rotated too, and that part is not used: it costs less than to cut them off.
    """
    first, width = parts[0], sum(part.width for part in parts)
    is_quantised = first.product.kind == QUANTISED
    weights = [
        op("Concat", *(each.value for each in alike), axis=0 if is_quantised else 1)
        for alike in zip(*(part.product.inputs[1:] for part in parts), strict=True)
    ]
    settings = {**maker_of(first.product.value).attributes, "N": width} if is_quantised else {}
    plain = op(first.product.kind, first.product.inputs[0].value, *weights, **settings)
    if first.biases:
        plain = op("Add", plain, op("Concat", *(part.biases[0].value for part in parts), axis=0))
    plain = op("Reshape", plain, [-1, 1, width])
    return plain, op(ROTARY, plain, *(each.value for each in first.angles)) if first.angles else plain


def _read_from(node: ir.Node, index: int, buffer: ir.Value, **attributes: int | list[int]) -> None:
    node.replace_input_with(index, buffer)
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes.add(attribute)

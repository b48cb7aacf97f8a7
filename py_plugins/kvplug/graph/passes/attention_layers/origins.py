"""Where each element of a tensor comes from, found by running the graph's data movement on indices.

Exporters write the same rotation with many different slices, transposes and reshapes. Following the elements of one
small step sees through all of them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from kvplug.dtypes import Array
from kvplug.errors import KvplugError, first_line
from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.toolkit import FLOAT, RESHAPES, attribute, kind, present, producer_of

TOKENS = 5  # in the step that is followed
INDEX_BITS = 40


class Spec(NamedTuple):
    dtype: ir.DataType
    shape: tuple[int | None, ...]


def specs_of_a_step(model: ir.Model, token_axes: Iterable[str]) -> dict[str, Spec]:
    """Infer each value's type and shape, by name, for a step in which the named axes have TOKENS elements."""
    proto = ir.to_proto(model)
    _as_plain_matmuls(proto.graph)
    names = set(token_axes)
    for info in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_value = TOKENS
    try:
        graph = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except onnx.shape_inference.InferenceError as error:  # it has the message of a kvplug node's own check
        raise KvplugError(first_line(error)) from None
    specs = {tensor.name: Spec(ir.DataType(tensor.data_type), tuple(tensor.dims)) for tensor in graph.initializer}
    for info in (*graph.input, *graph.value_info, *graph.output):
        if (tensor := info.type.tensor_type).HasField("shape"):
            shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
            specs[info.name] = Spec(ir.DataType(tensor.elem_type), shape)
    return specs


def _as_plain_matmuls(graph: onnx.GraphProto) -> None:
    """Replace each MatMulNBits, at which shape inference would stop, with a MatMul of the same shapes."""
    for node in graph.node:
        if node.op_type == "MatMulNBits":
            sizes = {each.name: each.i for each in node.attribute}
            weight = helper.make_tensor_value_info(f"{node.output[0]}.weight", FLOAT, [sizes["K"], sizes["N"]])
            graph.input.append(weight)
            node.CopyFrom(helper.make_node("MatMul", [node.input[0], weight.name], node.output))


class Unmatched(Exception):
    """The elements do not follow the pattern that was asked for."""


def require(condition: object) -> None:
    if not condition:
        raise Unmatched


def flat_indices(codes: Array) -> Array:
    return np.asarray(np.abs(codes) % 2**INDEX_BITS)


class Origins:
    """Gives each element a code, which says which element of which leaf it is, and is negative if it was negated.

    A leaf is a value that is computed, and not only moved. Casts to float32 and to `activation` count as moves.
    """

    def __init__(self, specs: dict[str, Spec], activation: ir.DataType) -> None:
        self._specs = specs
        self._activation = activation
        self._leaves: list[ir.Value] = []
        self._codes: dict[ir.Value, Array] = {}

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        spec = self._specs.get(value.name or "")
        if spec is None or None in spec.shape:
            raise Unmatched
        return tuple(size or 0 for size in spec.shape)

    def dtype(self, value: ir.Value) -> ir.DataType:
        self.shape(value)
        return self._specs[value.name or ""].dtype

    def of(self, value: ir.Value) -> Array:
        if value not in self._codes:
            try:
                self._codes[value] = self._moved(value).reshape(self.shape(value))
            except Unmatched:
                shape = self.shape(value)
                self._leaves.append(value)
                indices = np.arange(np.prod(shape, dtype=int)).reshape(shape)
                self._codes[value] = (len(self._leaves) << INDEX_BITS) + indices
        return self._codes[value]

    def leaves(self, codes: Array) -> list[ir.Value]:
        return [self._leaves[number - 1] for number in np.unique(np.abs(codes) >> INDEX_BITS)]

    def leaf(self, codes: Array) -> ir.Value:
        """Return the one leaf that all these elements come from."""
        leaves = self.leaves(codes)
        require(len(leaves) == 1)
        return leaves[0]

    def is_from(self, codes: Array, leaf: ir.Value) -> Array:
        return np.asarray(np.abs(codes) >> INDEX_BITS == self._leaves.index(leaf) + 1)

    def through(self, codes: Array, operand: ir.Value) -> Array:
        """Return the elements of `operand` that an elementwise computation reads for these elements of its leaf."""
        spread = np.broadcast_to(self.of(operand), self.shape(self.leaf(codes)))
        return np.asarray(spread.ravel()[flat_indices(codes)])

    def without_casts(self, expression: Expr) -> Expr:
        is_move = expression.kind == "Cast" and self._is_moving_cast(expression.node)
        return self.without_casts(expression.inputs[0]) if is_move else expression

    def _is_moving_cast(self, node: ir.Node) -> bool:
        return {self.dtype(value) for value in (*present(node.inputs), *node.outputs)} <= {FLOAT, self._activation}

    def _moved(self, value: ir.Value) -> Array:
        """Return the codes of a value whose producer only moves elements, in their order but in any shape."""
        name = kind(value.producer())
        require(name in (*RESHAPES, "Identity", "Cast", "Neg", "Transpose", "Expand", "Concat", "Split", "Slice"))
        node = producer_of(value)
        inputs = present(node.inputs)
        require(name != "Cast" or self._is_moving_cast(node))
        data = self.of(inputs[0])
        axis = attribute(node, "axis", 0)
        match name:
            case "Neg":
                return -data
            case "Transpose":
                return data.transpose(attribute(node, "perm"))
            case "Expand":
                return np.broadcast_to(data, self.shape(value))
            case "Concat":
                return np.concatenate([*map(self.of, inputs)], axis)
            case "Split":
                ends = np.cumsum([self.shape(part)[axis] for part in node.outputs])
                return np.split(data, ends, axis)[node.outputs.index(value)]
            case "Slice":
                return _sliced(data, node)
        return data


def _sliced(data: Array, node: ir.Node) -> Array:
    given = {index: Expr(value).content for index, value in enumerate(node.inputs) if index and value is not None}
    require(given and None not in given.values())
    count = len(given[1])
    steps = given.get(4, [1] * count)
    require(min(steps) > 0)
    slices = [slice(None)] * data.ndim
    for axis, start, end, step in zip(given.get(3, range(count)), given[1], given[2], steps, strict=True):
        slices[axis] = slice(start, end, step)
    return data[tuple(slices)]

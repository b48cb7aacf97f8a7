"""The copy of a model that calibration runs: in float32, with its matrices as inputs and its experts routed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.metadata import EXPERTS_KEY, FIRST_MATMUL
from kvplug.graph.passes.upcast import upcast_activations
from kvplug.graph.toolkit import FLOAT, INT64, Builder, Weight, all_values, matmul_weight, operand
from kvplug.model.spec import ModelSpec
from kvplug_export.quantisation.layers import cut_into_layers
from kvplug_export.quantisation.reading import opened
from kvplug_export.quantisation.selection import embeddings, expert_layers
from kvplug_export.quantisation.storage import weight_read_by


class Product(NamedTuple):
    """A matmul whose matrix is an input of the graph."""

    weight: Weight
    matrix: ir.Value  # that input
    activations: ir.Value
    counts: ir.Value | None  # for a stack: how many of each expert's rows of activations are its own tokens'


class ObservedModel:
    def __init__(self, source: ir.Model, spec: ModelSpec, tokens: Array) -> None:
        """Copy the model. It will know the embeddings of `tokens` alone, which must be sorted and distinct."""
        self.model = source.clone()
        graph = self.model.graph
        upcast_activations(self.model)
        op = Builder(graph)
        counts: dict[ir.Node, ir.Value] = {}
        for nodes in list(expert_layers(graph)):
            counts |= dict.fromkeys(nodes, _route(op, nodes))
        graph.sort()
        self.layers = cut_into_layers(self.model, spec)

        self.tables = dict(_shrink_table(op, node, tokens) for node in embeddings(graph))
        self.products: dict[ir.Node, Product] = {}
        for node in graph:
            if weight := matmul_weight(node):
                matrix = _feed(graph, node, 1)
                node.attributes.pop("transB", None)
                own_rows = counts.get(node) if len(weight.shape) == 3 else None
                self.products[node] = Product(weight, matrix, operand(node, 0), own_rows)
        # Routing has changed some shapes, and ONNX Runtime would reuse memory by the old ones.
        for value in all_values(self.model):
            if not value.is_initializer():
                value.shape = None


def _feed(graph: ir.Graph, node: ir.Node, index: int) -> ir.Value:
    """Make an operand a new input of the graph."""
    value = ir.val(f"kvplug.fed.{len(graph.inputs)}", FLOAT)
    graph.inputs.append(value)
    node.replace_input_with(index, value)
    return value


def _shrink_table(op: Builder, gather: ir.Node, tokens: Array) -> tuple[str, Array]:
    """Make a Gather read a table of these tokens alone. Return the name of that input, and the table."""
    table = weight_read_by(gather)
    assert table is not None
    tokens = tokens[tokens < table.shape[1]]
    places = np.zeros(table.shape[1], np.int64)
    places[tokens] = np.arange(len(tokens))
    with op.before(gather):
        gather.replace_input_with(1, op("Gather", places, gather.inputs[1]))
    with opened(table) as read:
        return str(_feed(op.graph, gather, 0).name), np.ascontiguousarray(read((slice(None), tokens)).T)


def _route(op: Builder, nodes: Sequence[ir.Node]) -> ir.Value:
    """Give each expert its own tokens, padded to the busiest one's number. Return how many each has."""
    pick = nodes[-1]
    rows = operand(pick, 1)  # expert * tokens + token
    stack = matmul_weight(nodes[0])
    assert stack is not None
    experts = stack.shape[0]
    size = op("Mul", op.size(operand(nodes[0], 0), 0), experts)
    flat_rows = op("Reshape", rows, [-1])
    marks = op("ScatterElements", op("Expand", 0, size), flat_rows, op("Expand", 1, op("Shape", flat_rows)))
    is_chosen = op("Reshape", marks, [experts, -1])
    counts = op("ReduceSum", is_chosen, [1], keepdims=0)
    counts.type = ir.TensorType(INT64)
    most = op("ReduceMax", counts)
    _, tokens = op.many("TopK", 2, is_chosen, most)  # ties keep their order
    for node in nodes:
        if node.metadata_props.get(EXPERTS_KEY) == FIRST_MATMUL:
            node.replace_input_with(0, op("Gather", node.inputs[0], tokens))
    places = op("Add", op("CumSum", is_chosen, 1, exclusive=1), op("Mul", np.arange(experts)[:, None], most))
    pick.replace_input_with(1, op("Gather", op("Reshape", places, [-1]), rows))
    return counts

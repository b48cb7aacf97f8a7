"""Finding the weights of a graph that are to be quantised."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import FLOAT16, DType
from kvplug.graph.metadata import EXPERTS_KEY, FIRST_MATMUL, PICK
from kvplug.graph.toolkit import (
    HALF_TYPES,
    Builder,
    Weight,
    attribute,
    kind,
    matmul_weight,
    present,
    read_weight,
    tensor_of,
)
from kvplug_export.precision.downcast import routers
from kvplug_export.quantisation.reading import column_ranges, opened
from kvplug_export.quantisation.storage import is_replaceable, readers_of, weight_read_by

SYMMETRIC_TYPES = (ir.DataType.INT4, ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)


@dataclass(frozen=True)
class Target:
    """A weight to quantise."""

    weight: Weight  # `[inputs, outputs]` or a stack of those, and `[size, tokens]` for an embedding
    scale_dtype: DType
    is_table: bool
    is_lm_head: bool

    @property
    def name(self) -> str:
        return str(self.weight.data.name)


def find_targets(graph: ir.Graph) -> list[Target]:
    """Return the embeddings and the matrices, but not those of routers or those that are already symmetric."""
    readers = {node: weight for node in graph if (weight := weight_read_by(node))}
    lm_head = _lm_head(graph)
    kept = routers(graph)
    tables = set(embeddings(graph))
    of_experts = {node for layer in expert_layers(graph) for node in layer}

    def is_wanted(node: ir.Node) -> bool:
        if node not in readers or node in kept:
            return False
        # Other tables hold positions or rotary angles, and other stacks are the up-projections of latent attention.
        return node in tables if kind(node) == "Gather" else len(readers[node].shape) == 2 or node in of_experts

    targets = []
    for data, weight in {weight.data: weight for weight in readers.values()}.items():
        nodes = readers_of(data)
        if all(map(is_wanted, nodes)) and is_replaceable(data) and not is_symmetric(weight):
            half_types = [readers[node].dtype.numpy() for node in nodes if readers[node].dtype in HALF_TYPES]
            scale_dtype = half_types[0] if half_types else FLOAT16
            targets.append(Target(weight, scale_dtype, not tables.isdisjoint(nodes), lm_head in nodes))
    return targets


def embeddings(graph: ir.Graph) -> list[ir.Node]:
    """Return the Gathers that look the tokens up in a table."""
    of_tokens = computed_from_tokens(graph, by_shape=False)
    return [node for node in graph if kind(node) == "Gather" and weight_read_by(node) and node.inputs[1] in of_tokens]


def computed_from_tokens(graph: ir.Graph, by_shape: bool) -> set[ir.Value]:
    """Return the values that depend on `input_ids`. With `by_shape`, depending on the shape of one is enough."""
    found = {value for value in graph.inputs if value.name == "input_ids"}
    for node in graph:
        if (by_shape or kind(node) not in ("Shape", "Size")) and not found.isdisjoint(values_read_by(node)):
            found.update(node.outputs)
    return found


def values_read_by(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and those of the nodes in its subgraphs."""
    subgraphs = [item.as_graph() for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH]
    nodes = [node, *(inner for subgraph in subgraphs for inner in subgraph.all_nodes())]
    return [value for each in nodes for value in present(each.inputs)]


def expert_layers(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """Yield the nodes of each layer of experts, from its first matmul to the Gather that picks their results."""
    nodes: list[ir.Node] = []
    for node in graph:
        mark = node.metadata_props.get(EXPERTS_KEY)
        if nodes or mark == FIRST_MATMUL:
            nodes.append(node)
        if nodes and mark == PICK:
            yield nodes
            nodes = []


def tie_lm_head(op: Builder) -> None:
    """Make an LM head that is a copy of an embedding read the embedding. Other exporters store both."""
    if (lm_head := _lm_head(op.graph)) is None or (head := weight_read_by(lm_head)) is None:
        return
    for table in filter(None, map(weight_read_by, embeddings(op.graph))):
        if table.data is not head.data and _are_equal_floats(table, head):
            transposed = table.transposed != bool(attribute(lm_head, "transB"))
            with op.before(lm_head):
                lm_head.replace_input_with(1, read_weight(op, replace(table, dtype=head.dtype, transposed=transposed)))
            return


def _lm_head(graph: ir.Graph) -> ir.Node | None:
    return next((node for node in reversed(graph) if matmul_weight(node)), None)


def _are_equal_floats(first: Weight, second: Weight) -> bool:
    if first.scales or second.scales or (first.shape, first.data.dtype) != (second.shape, second.data.dtype):
        return False
    with opened(first) as read_first, opened(second) as read_second:
        return all(np.array_equal(read_first(key), read_second(key)) for key in column_ranges(first.shape))


def is_symmetric(weight: Weight) -> bool:
    """Return whether a weight is already quantised in a form that every back end takes."""
    return weight.zero_points is None and tensor_of(weight.data).dtype in SYMMETRIC_TYPES

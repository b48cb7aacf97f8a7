"""Making a 16-bit model compute in float32, which is what ONNX Runtime's CPU provider has kernels for."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.ops import DOMAIN, find_op
from kvplug.ops.schema import CACHE, TypeGroup

FLOAT = ir.DataType.FLOAT
NARROW = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)  # the coarser first
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# These compute nothing, so they lose nothing, and the CPU provider has them for every type.
MOVES = {"Concat", "Gather", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


def infer_types(model: ir.Model) -> None:
    """A function's body has no types of its own, so it is inlined."""
    if model.functions:
        common.InlinePass()(model)
    if any(value.name and value.dtype is None for value in values(model)):
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def values(model: ir.Model) -> Iterator[ir.Value]:
    """Each once, those of subgraphs included."""
    for graph in model.graphs():
        yield from dict.fromkeys((*graph.inputs, *graph.initializers.values()))
        for node in graph:
            yield from node.outputs


def caches(model: ir.Model) -> set[ir.Value]:
    """What our nodes take or give as a cache."""
    return in_group(model, CACHE)


def in_group(model: ir.Model, group: TypeGroup) -> set[ir.Value]:
    """The inputs and outputs of our nodes that have one of the schemas' types."""
    return {
        value
        for node in model.graph.all_nodes()
        if node.domain == DOMAIN
        for found, declared in (
            (node.inputs, find_op(node.op_type).inputs),
            (node.outputs, find_op(node.op_type).outputs),
        )
        for value, tensor in zip(found, declared, strict=False)
        if value is not None and tensor.group is group
    }


def upcast(model: ir.Model, kept: Collection[ir.Value] = ()) -> dict[ir.Value, ir.DataType]:
    """Make every 16-bit float tensor float32, in place, and return the type that each had.

    Those in `kept` keep their type, with a Cast between them and the rest. So do weights, which therefore stay in
    their file: a session folds those casts as it loads.
    """
    paged = caches(model).intersection(kept)
    narrow = {value: value.dtype for value in values(model) if value.dtype is not None and value.dtype in NARROW}
    for node in model.graph.all_nodes():
        _upcast_attributes(node)
    changed = {}
    for value, dtype in narrow.items():
        producer = value.producer()
        # Our ops take float32 activations over a 16-bit cache, so that it is still written in place.
        as_cache = [use for use in value.uses() if value in paged and _is_cache_input(*use)]
        if value not in kept and not value.is_initializer():
            _retype(value)
            changed[value] = dtype
        elif producer is None or (value in paged and producer.domain == DOMAIN):
            _widen_for(value, [use for use in value.uses() if use not in as_cache])
        else:
            _retype(value)
            narrowed = append(value, "Cast", dtype, to=dtype)
            take_over(value, narrowed, as_cache)
    return changed


def append(value: ir.Value, op_type: str, dtype: ir.DataType, *others: ir.Value, **attributes: int) -> ir.Value:
    """The output of a new node on `value`, placed as early as its last input allows."""
    node = ir.node(op_type, [value, *others], attributes)
    output, graph = node.outputs[0], value.graph
    output.name, output.type = f"{value.name}.{op_type}.{dtype.name}", ir.TensorType(dtype)
    assert isinstance(graph, ir.Graph)
    if (producer := (value, *others)[-1].producer()) is not None:
        graph.insert_after(producer, node)
    else:
        graph.insert_before(graph[0], node)
    return output


def take_over(old: ir.Value, new: ir.Value, uses: Collection[tuple[ir.Node, int]]) -> None:
    """`new` gets a node output's name, its place among the graph's outputs, and `uses`."""
    old.name, new.name, new.shape = new.name, old.name, old.shape
    for node, index in uses:
        node.replace_input_with(index, new)
    assert old.graph is not None
    for index, output in enumerate(old.graph.outputs):
        if output is old:
            old.graph.outputs[index] = new


def _is_cache_input(node: ir.Node, index: int) -> bool:
    return node.domain == DOMAIN and any(item.group is CACHE for item in find_op(node.op_type).inputs[index:][:1])


def _widen_for(value: ir.Value, uses: Collection[tuple[ir.Node, int]]) -> None:
    if uses:
        wide = append(value, "Cast", FLOAT, to=FLOAT)
        for node, index in uses:
            node.replace_input_with(index, wide)


def _retype(value: ir.Value) -> None:
    # Values can share one type object, so it is replaced and not changed.
    is_sequence = isinstance(value.type, ir.SequenceType)
    value.type = ir.SequenceType(ir.TensorType(FLOAT)) if is_sequence else ir.TensorType(FLOAT)
    if not value.is_initializer():
        value.const_value = None


def _upcast_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in TYPE_ATTRIBUTES and attribute.value in NARROW:
            node.attributes[name] = ir.AttrInt64(name, FLOAT)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in NARROW:
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))

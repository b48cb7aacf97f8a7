"""Replacing each of our nodes in a graph."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import GraphBuilder

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN, OPSET, find_op
from kvplug.ops.checks import check_call
from kvplug.ops.schema import Call, TensorSpec
from kvplug_export.lowering import merge_attention, mla_decode, mla_prefill, reshape_and_cache, xqa_attention

# (op builder, call, *inputs) -> outputs
RULES: dict[str, Callable[..., list[ir.Value]]] = {
    "ReshapeAndCache": reshape_and_cache.lower,
    "XQAAttention": xqa_attention.lower,
    "MLAPrefill": mla_prefill.lower,
    "MLADecode": mla_decode.lower,
    "MergeAttention": merge_attention.lower,
}
OLDEST_OPSET = 18


def lower_model(model: ir.Model) -> int:
    """Change `model` in place, and return how many nodes were replaced."""
    if any(node.domain == DOMAIN for function in model.functions.values() for node in function.all_nodes()):
        common.InlinePass()(model)
    graph = model.graph
    nodes = [node for node in graph.all_nodes() if node.domain == DOMAIN]
    if not nodes:
        return 0
    _check_lowerable(graph, nodes)
    if any(value is not None and value.dtype is None for node in nodes for value in node.inputs):
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        nodes = [node for node in graph if node.domain == DOMAIN]

    # The builder calls its constants const_*, as it would have in a model that it built itself.
    for key, value in list(graph.initializers.items()):
        if key.startswith("const_") and not value.is_graph_input():
            value.name = f"source.{key}"
    builder = GraphBuilder(graph)
    builder.push_module("lowered")
    for node in nodes:
        inputs = [value for value in node.inputs if value is not None]
        call = _checked_call(node, inputs)
        for old, new in zip(node.outputs, RULES[node.op_type](builder.op, call, *inputs), strict=False):
            name, old.name = old.name, None
            new.name, new.type, new.shape = name or new.name, old.type or new.type, old.shape or new.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(nodes, safe=True)
    del graph.opset_imports[DOMAIN]
    for tidy in (common.TopologicalSortPass, common.RemoveUnusedNodesPass, common.ClearMetadataAndDocStringPass):
        tidy()(model)
    return len(nodes)


def _check_lowerable(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    if (version := graph.opset_imports.get(DOMAIN)) != OPSET:
        raise KvplugError(f"The model uses opset {version} of {DOMAIN}, but this release has opset {OPSET}.")
    if (version := graph.opset_imports.setdefault("", 21)) < OLDEST_OPSET:
        raise KvplugError(f"The model uses ONNX opset {version}, but lowering needs {OLDEST_OPSET} or later.")
    if nested := [node for node in nodes if node.graph is not graph]:
        raise KvplugError(f"{nested[0].op_type} '{nested[0].name}' is inside an If or a Loop, where it is not lowered.")


def _checked_call(node: ir.Node, inputs: list[ir.Value]) -> Call:
    specs = []
    for value in inputs:
        if value.dtype is None:
            raise KvplugError(f"{node.op_type}: the type of its input '{value.name}' cannot be inferred.")
        dims = None if value.shape is None else tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)
        specs.append(TensorSpec(value.dtype.numpy(), dims))
    call = check_call(find_op(node.op_type), specs, {name: item.value for name, item in node.attributes.items()})
    outputs = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=0)
    if outputs != len(call.outputs):
        raise KvplugError(
            f"{node.op_type}: the node has {outputs} outputs, but its attributes give it {len(call.outputs)}."
        )
    return call

"""Replacing each of kvplug's nodes in a graph."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.errors import KvplugError
from kvplug.graph.toolkit import Builder, infer_types, present
from kvplug.ops import DOMAIN, find_op
from kvplug.ops.checks import check_call
from kvplug.ops.schema import Call, TensorSpec
from kvplug_export.lowering.attention_ops import lower_mla_decode, lower_mla_prefill, lower_xqa_attention
from kvplug_export.lowering.causal_conv1d import lower_causal_conv1d
from kvplug_export.lowering.gated_linear_attention import lower_gated_linear_attention
from kvplug_export.lowering.merge_attention import lower_merge_attention
from kvplug_export.lowering.reshape_and_cache import lower_reshape_and_cache

# A rule takes the builder, the checked call and the node's inputs, and returns the outputs.
RULES: dict[str, Callable[..., list[ir.Value]]] = {
    "ReshapeAndCache": lower_reshape_and_cache,
    "XQAAttention": lower_xqa_attention,
    "MLAPrefill": lower_mla_prefill,
    "MLADecode": lower_mla_decode,
    "MergeAttention": lower_merge_attention,
    "CausalConv1d": lower_causal_conv1d,
    "GatedLinearAttention": lower_gated_linear_attention,
}
OLDEST_OPSET = 18


def lower_model(model: ir.Model) -> int:
    """Lower the model in place, and return how many nodes were replaced."""
    if any(node.domain == DOMAIN for function in model.functions.values() for node in function.all_nodes()):
        common.InlinePass()(model)
    graph = model.graph
    nodes = [node for node in graph.all_nodes() if node.domain == DOMAIN]
    if not nodes:
        return 0
    _check_lowerable(graph, nodes)
    if any(value.dtype is None for node in nodes for value in present(node.inputs)):
        infer_types(model)

    op = Builder(graph)
    for node in nodes:
        call = _checked_call(node)
        outputs = RULES[node.op_type](op, call, *present(node.inputs))
        for old, new, spec in zip(node.outputs, outputs, call.outputs, strict=False):
            # Every output keeps its name, by which tools compare the two models.
            new.name = old.name or new.name
            new.type = ir.TensorType(ir.DataType.from_numpy(spec.dtype))
            new.shape = old.shape or (None if spec.shape is None else ir.Shape(spec.shape))
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(nodes, safe=True)
    del graph.opset_imports[DOMAIN]
    for tidy in (common.TopologicalSortPass, common.RemoveUnusedNodesPass, common.ClearMetadataAndDocStringPass):
        tidy()(model)
    return len(nodes)


def _check_lowerable(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    if DOMAIN not in graph.opset_imports:
        raise KvplugError(f"The model has ops of the domain {DOMAIN}, but imports no opset of it.")
    if (version := graph.opset_imports.setdefault("", 21)) < OLDEST_OPSET:
        raise KvplugError(f"The model uses ONNX opset {version}, but lowering needs {OLDEST_OPSET} or later.")
    if nested := [node for node in nodes if node.graph is not graph]:
        raise KvplugError(f"{nested[0].op_type} '{nested[0].name}' is inside an If or a Loop, where it is not lowered.")


def _checked_call(node: ir.Node) -> Call:
    assert node.graph is not None
    schema = find_op(node.op_type, node.graph.opset_imports[DOMAIN])
    specs = []
    for value in present(node.inputs):
        if value.dtype is None:
            raise KvplugError(f"{node.op_type}: the type of its input '{value.name}' cannot be inferred.")
        dims = None if value.shape is None else tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)
        specs.append(TensorSpec(value.dtype.numpy(), dims))
    call = check_call(schema, specs, {name: item.value for name, item in node.attributes.items()})
    outputs = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=0)
    if outputs != len(call.outputs):
        raise KvplugError(
            f"{node.op_type}: the node has {outputs} outputs, but its attributes give it {len(call.outputs)}."
        )
    return call

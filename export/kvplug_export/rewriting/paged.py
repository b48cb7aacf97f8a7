"""Building the rewritten graph's own inputs, outputs and attention nodes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.errors import KvplugError
from kvplug.graph.toolkit import FLOAT, Builder, replace_value
from kvplug.model.spec import CACHE_TYPES, ModelSpec, StateSpec
from kvplug.ops import DOMAIN, OPS, OPSET
from kvplug.ops.attention import MAX_HEAD_SIZE
from kvplug_export.io.onnx_files import clear_metadata
from kvplug_export.rewriting.analysis import Steps
from kvplug_export.rewriting.attention.layer import Layer

IR_VERSION = 10


def states_of(layers: Sequence[Layer], steps: Steps) -> list[StateSpec]:
    """Return each layer's cache of keys and cache of values, in the type of the source's past."""
    return [
        StateSpec(kind, index, steps.first.spec(layer.keys.past).dtype.numpy().name, layer.report.kv_heads, size)
        for index, layer in enumerate(layers)
        for kind, size in (("key", layer.report.key_size), ("value", layer.report.value_size))
    ]


def step_inputs(spec: ModelSpec) -> dict[str, ir.Value]:
    return {name: ir.val(name, ir.DataType.from_numpy(item.dtype), item.symbols) for name, item in spec.inputs.items()}


def connect(op: Builder, step: Mapping[str, ir.Value], layers: Sequence[Layer], spec: ModelSpec, steps: Steps) -> None:
    """Put our ops in place of each layer's attention, and give the graph the inputs and outputs of `spec`."""
    graph = op.graph
    logits = steps.interface.logits
    dtype = steps.first.spec(logits).dtype
    graph.outputs.clear()
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.name in step or str(value.name).startswith(("logits", "key_cache.", "value_cache.")):
            value.name = f"source.{value.name}"

    if odd := {state.dtype for state in spec.states} - CACHE_TYPES.keys():
        raise KvplugError(f"its cache is {min(odd)}, but the ops take {', '.join(CACHE_TYPES)}.")
    caches = [ir.val(state.name, ir.DataType.from_numpy(state.element_type), state.symbols) for state in spec.states]
    written: list[ir.Value] = []
    # The last layer goes first, so that what a layer reads is still the source's own value.
    for index, layer in reversed(list(enumerate(layers))):
        written = [*_attend(op, step, layer, caches[2 * index : 2 * index + 2], steps), *written]
    result = op.cast(op("Reshape", logits, [-1, spec.vocab_size]), FLOAT, dtype)

    graph.inputs.clear()
    graph.inputs.extend([*step.values(), *caches])
    graph.outputs.extend([_typed(result, FLOAT, "rows", spec.vocab_size), *written])
    for output, name in zip(graph.outputs, spec.output_names, strict=True):
        output.name = name
    graph.opset_imports[DOMAIN] = OPSET


def _attend(
    op: Builder, step: Mapping[str, ir.Value], layer: Layer, caches: Sequence[ir.Value], steps: Steps
) -> Sequence[ir.Value]:
    """Add one layer's ReshapeAndCache and XQAAttention, and return its two caches after the write."""
    report = layer.report
    spec = steps.first.spec
    if (size := max(report.key_size, report.value_size)) > MAX_HEAD_SIZE:
        raise KvplugError(f"the heads of {report.node} have {size} values, but the ops take at most {MAX_HEAD_SIZE}.")
    found = [spec(value).dtype for value in (layer.inputs[0], layer.keys.extended, layer.values.extended)]
    stored = spec(layer.keys.past).dtype
    dtype = stored if set(found) == {stored} else FLOAT
    rows = (report.heads, report.key_size), (report.kv_heads, report.key_size), (report.kv_heads, report.value_size)
    query, key, value = (
        _typed(op.cast(operand, dtype, own), dtype, "tokens", *row)
        for operand, own, row in zip(layer.operands(op, step["position_ids"]), found, rows, strict=True)
    )
    operands = key, caches[0], step["slot_mapping"], value, caches[1]
    written = op.many(f"{DOMAIN}.ReshapeAndCache", 2, *operands, **OPS["ReshapeAndCache"].version_attributes)
    for cache, row in zip(written, rows[1:], strict=True):
        _typed(cache, stored, "num_blocks", "block_size", *row)
    options = {"window": report.window, "softcap": report.softcap, "sinks": report.sinks}
    tables = (step[name] for name in ("block_table", "seq_lens", "cu_seqlens_q", "tree_mask") if name in step)
    attributes = {"scale": report.scale} | {name: option for name, option in options.items() if option}
    output = op(
        f"{DOMAIN}.XQAAttention", query, *written, *tables, **attributes, **OPS["XQAAttention"].version_attributes
    )
    _typed(output, dtype, "tokens", report.heads, report.value_size)

    shape = list(spec(layer.output).shape)
    shape[-2] = -1
    if layer.heads_first:
        output = op("Transpose", output, perm=[1, 0, 2])
    replace_value(layer.output, op.cast(op("Reshape", output, shape), spec(layer.output).dtype, dtype))
    return written


def _typed(value: ir.Value, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    value.type = ir.TensorType(dtype)
    value.shape = ir.Shape(shape)
    return value


def tidy(model: ir.Model) -> None:
    """Drop what the outputs no longer need, and the shapes that the source declared, which no longer hold."""
    graph = model.graph
    graph.sort()
    common.RemoveUnusedNodesPass()(model)
    ours = {value for node in graph if node.domain == DOMAIN for value in (*node.inputs, *node.outputs)}
    for node in graph:
        for value in node.outputs:
            if value not in ours and not value.is_graph_output():
                value.type = value.shape = None
    for step in (
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.RemoveUnusedOpsetsPass(),
        common.NameFixPass(),
        clear_metadata,
    ):
        step(model)
    model.metadata_props.clear()
    model.ir_version = max(model.ir_version, IR_VERSION)

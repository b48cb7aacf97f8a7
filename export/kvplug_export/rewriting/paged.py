"""Building the rewritten graph's own inputs, outputs and attention nodes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.errors import KvplugError
from kvplug.graph.toolkit import FLOAT, Builder, replace_value
from kvplug.model.spec import ModelSpec, StateSpec, cache_output
from kvplug.ops import DOMAIN, OPS, OPSET
from kvplug.ops.attention import MAX_HEAD_SIZE
from kvplug_export.io.onnx_files import clear_metadata
from kvplug_export.rewriting.analysis import Steps
from kvplug_export.rewriting.attention.layer import Layer

IR_VERSION = 10


def step_inputs(speculative: bool) -> dict[str, ir.Value]:
    inputs = ModelSpec(speculative=speculative).inputs
    return {name: ir.val(name, ir.DataType.from_numpy(spec.dtype), spec.symbols) for name, spec in inputs.items()}


def connect(
    op: Builder, step: Mapping[str, ir.Value], layers: Sequence[Layer], logits: ir.Value, steps: Steps
) -> list[StateSpec]:
    """Put our ops in place of each layer's attention, and give the graph an exported model's inputs and outputs."""
    graph = op.graph
    source = steps.first.spec(logits)
    graph.outputs.clear()
    # The last layer goes first, so that what a layer reads is still the source's own value.
    caches: list[tuple[ir.Value, ir.Value]] = []
    for layer in reversed(layers):
        caches = _attend(op, step, layer, steps) + caches
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.name in step or str(value.name).startswith(("logits", "key_cache.", "value_cache.")):
            value.name = f"source.{value.name}"

    states = []
    for index, (cache, written) in enumerate(caches):
        assert cache.dtype is not None and cache.shape is not None
        kind = "value" if index % 2 else "key"
        state = StateSpec(kind, index // 2, cache.dtype.numpy().name, *ir.Shape(cache.shape[2:]).numpy())
        states.append(state)
        cache.name = state.name
        written.name = cache_output(state.name)
    vocab_size = source.shape[-1]
    result = _typed(op.cast(op("Reshape", logits, [-1, vocab_size]), FLOAT, source.dtype), FLOAT, "rows", vocab_size)
    result.name = "logits"
    graph.inputs.clear()
    graph.inputs.extend([*step.values(), *(cache for cache, _ in caches)])
    graph.outputs.extend([result, *(written for _, written in caches)])
    graph.opset_imports[DOMAIN] = OPSET
    return states


def _attend(op: Builder, step: Mapping[str, ir.Value], layer: Layer, steps: Steps) -> list[tuple[ir.Value, ir.Value]]:
    """Add one layer's ReshapeAndCache and XQAAttention, and return each cache before and after the write."""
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
    caches = [ir.val("", stored, ["num_blocks", "block_size", *row]) for row in rows[1:]]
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
    return list(zip(caches, written, strict=True))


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

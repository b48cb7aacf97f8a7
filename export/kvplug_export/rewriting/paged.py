"""Building the rewritten graph's own inputs, outputs and stateful nodes."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from kvplug.errors import KvplugError
from kvplug.graph.toolkit import FLOAT, Builder, replace_value
from kvplug.model.spec import CACHE_TYPES, ModelSpec, PoolSpec, StateSpec
from kvplug.ops import DOMAIN, OPS, OPSET
from kvplug.ops.attention import MAX_HEAD_SIZE
from kvplug_export.io.onnx_files import clear_metadata
from kvplug_export.rewriting.analysis import Steps
from kvplug_export.rewriting.attention.layer import Layer
from kvplug_export.rewriting.recurrent.layer import CONV, LINEAR, Recurrence
from kvplug_export.rewriting.recurrent.rows import from_rows

IR_VERSION = 10
POOL_KINDS = {CONV: "conv", LINEAR: "recurrent"}
OUR_NAMES = ("logits", "key_cache.", "value_cache.", "conv_state.", "recurrent_state.")

States = Sequence[StateSpec | PoolSpec]


def states_of(layers: Sequence[Layer | Recurrence], steps: Steps) -> list[States]:
    """Return each layer's pool, or its caches of keys and of values in the type of the source's past.

    A convolution and the linear attention that follows it count as one layer. Layers that share caches have equal ones.
    """
    found: list[States] = []
    caches: dict[ir.Value, States] = {}
    number = -1
    for before, layer in zip([None, *layers], layers, strict=False):
        ops = [item.report.op for item in (before, layer) if isinstance(item, Recurrence)]
        if ops != [CONV, LINEAR]:
            number += 1
        if isinstance(layer, Recurrence):
            found.append([PoolSpec(POOL_KINDS[layer.report.op], number, layer.report.slot_shape)])
            continue
        dtype = steps.first.spec(layer.keys.past).dtype.numpy().name
        if dtype not in CACHE_TYPES:
            raise KvplugError(f"its cache is {dtype}, but the ops take {', '.join(CACHE_TYPES)}.")
        sizes = {"key": layer.report.key_size, "value": layer.report.value_size}
        own = [StateSpec(kind, number, dtype, layer.report.kv_heads, size) for kind, size in sizes.items()]
        found.append(caches.setdefault(layer.keys.past, own))
    return found


def step_inputs(spec: ModelSpec) -> dict[str, ir.Value]:
    return {name: ir.val(name, ir.DataType.from_numpy(item.dtype), item.symbols) for name, item in spec.inputs.items()}


def connect(
    op: Builder, step: Mapping[str, ir.Value], layers: Sequence[Layer | Recurrence], spec: ModelSpec, steps: Steps
) -> None:
    """Put our ops in place of each layer, and give the graph the inputs and outputs of `spec`."""
    graph = op.graph
    logits = steps.interface.logits
    dtype = steps.first.spec(logits).dtype
    graph.outputs.clear()
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.name in step or str(value.name).startswith(OUR_NAMES):
            value.name = f"source.{value.name}"

    inputs = {
        state: ir.val(state.name, ir.DataType.from_numpy(state.element_type), state.symbols)
        for state in spec.all_states
    }
    # Each state after its write. Until its writer is built, a placeholder stands for it.
    written = {state: ir.Value() for state in inputs}
    owned = states_of(layers, steps)
    # The last layer goes first, so that what a layer reads is still the source's own value.
    for index, (layer, states) in reversed(list(enumerate(zip(layers, owned, strict=True)))):
        if isinstance(layer, Recurrence):
            results = [_recur(op, step, layer, inputs[states[0]], steps)]
        elif states in owned[:index]:
            _attend(op, step, layer, [written[state] for state in states], steps, writes=False)
            continue
        else:
            results = _attend(op, step, layer, [inputs[state] for state in states], steps, writes=True)
        for state, value in zip(states, results, strict=True):
            written[state].replace_all_uses_with(value)
            written[state] = _typed(value, ir.DataType.from_numpy(state.element_type), *state.symbols)
    result = op.cast(op("Reshape", logits, [-1, spec.vocab_size]), FLOAT, dtype)

    graph.inputs.clear()
    graph.inputs.extend([*step.values(), *inputs.values()])
    graph.outputs.extend([_typed(result, FLOAT, "rows", spec.vocab_size), *written.values()])
    for output, name in zip(graph.outputs, spec.output_names, strict=True):
        output.name = name
    graph.opset_imports[DOMAIN] = OPSET


def _recur(op: Builder, step: Mapping[str, ir.Value], layer: Recurrence, pool: ir.Value, steps: Steps) -> ir.Value:
    """Add one layer's CausalConv1d or GatedLinearAttention, and return its pool after the write."""
    schema = OPS[layer.report.op]
    given = {**step, **layer.operands(op), "state": pool}
    operands = [given[tensor.name] for tensor in schema.inputs if tensor.name in given]
    attributes = layer.report.attributes | schema.version_attributes
    rows, written = op.many(f"{DOMAIN}.{schema.name}", 2, *operands, **attributes)
    _typed(rows, layer.dtype, "tokens", *layer.row_shape)
    replace_value(layer.output, from_rows(op, rows, layer.dtype, layer.output, steps))
    return written


def _attend(
    op: Builder, step: Mapping[str, ir.Value], layer: Layer, caches: Sequence[ir.Value], steps: Steps, writes: bool
) -> list[ir.Value]:
    """Add one layer's XQAAttention, after a ReshapeAndCache if it `writes`, and return the two caches that it reads."""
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
    if writes:
        operands = key, caches[0], step["slot_mapping"], value, caches[1]
        caches = op.many(f"{DOMAIN}.ReshapeAndCache", 2, *operands, **OPS["ReshapeAndCache"].version_attributes)
    options = {"window": report.window, "softcap": report.softcap, "sinks": report.sinks}
    tables = (step[name] for name in ("block_table", "seq_lens", "cu_seqlens_q", "tree_mask") if name in step)
    attributes = {"scale": report.scale} | {name: option for name, option in options.items() if option}
    output = op(
        f"{DOMAIN}.XQAAttention", query, *caches, *tables, **attributes, **OPS["XQAAttention"].version_attributes
    )
    _typed(output, dtype, "tokens", report.heads, report.value_size)

    shape = list(spec(layer.output).shape)
    by_batch = steps.interface.by_batch
    shape[0 if by_batch else -2] = -1
    if layer.heads_first and not by_batch:
        output = op("Transpose", output, perm=[1, 0, 2])
    replace_value(layer.output, op.cast(op("Reshape", output, shape), spec(layer.output).dtype, dtype))
    return list(caches)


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

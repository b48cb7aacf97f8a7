"""Downcasting a traced float32 graph to float16 or bfloat16.

Some nodes must stay in float32. From them float32 spreads, as in type promotion, up to the next matmul or attention.
So a norm is float32 from its squares to its weight, and a residual stream from where it grows too large.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.dtypes import DType
from kvplug.errors import KvplugError
from kvplug.graph.toolkit import (
    FLOAT,
    FLOAT_MATMULS,
    NORMS,
    Builder,
    caches,
    in_group,
    infer_types,
    read_weight,
    stored_weight,
    take_over,
    tensor_of,
)
from kvplug.ops import DOMAIN, find_op
from kvplug.ops.gated_linear_attention import GATE
from kvplug.ops.schema import LSE, STATE
from kvplug_export.io.chunks import converted

# Their results, or their partial sums, need float32's range or precision. A Cast names its own type.
NEEDS_FLOAT32 = {
    *("Cast", "CumSum", "Exp", "Log", "LogSoftmax", "Pow", "Reciprocal", "Softmax", "Sqrt"),
    *("ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare", *NORMS),
}
# Other text will give larger activations than the sample did.
HEADROOM = 4


def downcast(model: ir.Model, dtype: DType, ranges: Mapping[str, float]) -> None:
    """Convert the model to `dtype`, in place. `ranges` has the largest magnitude in each tensor that might overflow."""
    infer_types(model)
    graph = model.graph
    target = ir.DataType.from_numpy(dtype)
    if len(list(model.graphs())) > 1:
        raise KvplugError(f"it has an If or a Loop, which is not converted to {dtype}. Export it in float32.")
    too_large = {name for name, largest in ranges.items() if largest * HEADROOM > float(target.max)}
    paged = caches(model)
    for output in graph.outputs:
        if output in paged and output.name in too_large:
            check_cache_range(output.name.removesuffix(".out"), ranges[output.name], "Export it in bfloat16.")
    for value in paged:
        value.type = ir.TensorType(target)

    # In 16 bits, neighbouring positions would get the same rotary angle.
    precise = _leading_to(graph, {"Cos", "Sin"}) | routers(graph) | _computing_gates(model)
    fixed = paged | in_group(model, LSE) | in_group(model, STATE)
    op = Builder(graph)
    convert = cache(partial(_convert, op, cache(partial(_stored_as, op))))
    # The nodes that only widen a weight stay as they are, for those of its readers that stay float32.
    for node in [node for node in graph if not stored_weight(node.outputs[0])]:
        operands = {
            index: value
            for index, value in enumerate(node.inputs)
            if value and value.dtype in (FLOAT, target) and value not in fixed and not _is_gate(node, index)
        }
        results = [value for value in node.outputs if value.dtype == FLOAT and value not in fixed]
        overflows = any(value.name in too_large for value in (*operands.values(), *results))
        wanted = FLOAT if overflows or node in precise or _stays_float32(node, operands.values(), target) else target
        for index, value in operands.items():
            if value.dtype != wanted:
                node.replace_input_with(index, convert(value, wanted))
        for index, gate in enumerate(node.inputs):
            if gate and gate.dtype == target and _is_gate(node, index):
                node.replace_input_with(index, convert(gate, FLOAT))
        for value in results:
            value.type = ir.TensorType(wanted)
    for output in list(graph.outputs):
        if output.dtype == target and output not in paged:
            take_over(output, convert(output, FLOAT), ())
    RemoveUnusedNodesPass()(model)


def check_cache_range(name: str, peak: float, remedy: str) -> None:
    """Refuse a float16 cache whose largest value, `peak`, comes near overflow."""
    if peak * HEADROOM > (largest := float(ir.DataType.FLOAT16.max)):
        raise KvplugError(
            f"{name} would hold values of {peak:,.0f}, and float16 ends at {largest:,.0f}, which leaves no safe "
            f"margin. {remedy}"
        )


def routers(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes from each router's matmul to its TopK. In fewer bits, experts' scores would often tie."""
    return _leading_to(graph, {"TopK"}, starts=FLOAT_MATMULS)


def _is_gate(node: ir.Node, index: int) -> bool:
    return node.domain == DOMAIN and find_op(node.op_type).inputs[index].group is GATE


def _computing_gates(model: ir.Model) -> set[ir.Node]:
    """Return the nodes between the projections and the gates of recurrent layers, whose errors add up over tokens."""
    wanted = in_group(model, GATE)
    found = set[ir.Node]()
    for node in reversed(model.graph):
        # A projection that is cut into parts also has those that are no gates.
        is_projection = node.domain == DOMAIN or node.op_type in (*FLOAT_MATMULS, "Slice", "Split")
        if not is_projection and wanted.intersection(node.outputs):
            found.add(node)
            wanted.update(value for value in node.inputs if value and value.dtype == FLOAT)
    return found


def _leading_to(graph: ir.Graph, ends: Collection[str], starts: Collection[str] = ()) -> set[ir.Node]:
    """Return the nodes of the kinds `ends`, and those that feed them in float32, back as far as one of `starts`."""
    found = set[ir.Node]()
    for node in reversed(graph):
        readers = (use.node for value in node.outputs if value.dtype == FLOAT for use in value.uses())
        if node.op_type in ends or any(reader in found and reader.op_type not in starts for reader in readers):
            found.add(node)
    return found


def _stays_float32(node: ir.Node, operands: Collection[ir.Value], target: ir.DataType) -> bool:
    if node.domain == DOMAIN or node.op_type in FLOAT_MATMULS:
        return False
    promoted = any(value.dtype == FLOAT and not stored_weight(value) for value in operands)
    return promoted or not operands or node.op_type in NEEDS_FLOAT32 or not _is_defined_for(node, target)


def _is_defined_for(node: ir.Node, target: ir.DataType) -> bool:
    assert node.graph is not None
    schema = onnx.defs.get_schema(node.op_type, node.graph.opset_imports[node.domain], node.domain)
    return all(
        f"tensor({target.name.lower()})" in declared.types
        for values, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
        for value, declared in zip(values, parameters, strict=False)
        if value and value.dtype in (FLOAT, target)
    )


def _convert(
    op: Builder, stored_as: Callable[[ir.Value, ir.DataType], ir.Value], value: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """Return `value` in another type: a Cast of an activation, or a weight whose floats are stored in that type."""
    weight = stored_weight(value)
    with op.after(value):
        if weight is None:
            result = op.cast(value, dtype)
        elif weight.scales is None:
            result = read_weight(op, replace(weight, data=stored_as(weight.data, dtype), dtype=dtype))
        else:
            result = read_weight(op, replace(weight, scales=stored_as(weight.scales, dtype), dtype=dtype))
    result.shape = value.shape
    return result


def _stored_as(op: Builder, initializer: ir.Value, dtype: ir.DataType) -> ir.Value:
    tensor = tensor_of(initializer)
    if tensor.dtype == dtype:
        return initializer
    return op.initializer(converted(tensor, dtype), f"{initializer.name}.{dtype.name}")

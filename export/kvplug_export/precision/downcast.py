"""Converting a traced float32 graph to float16 or bfloat16.

Some nodes must stay in float32. From them it spreads, as in type promotion, up to the next matrix product or
attention. So a norm is float32 from its squares to its gain, and a residual stream from where it grows too large.
"""

from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.dtypes import DType
from kvplug.errors import KvplugError
from kvplug.graph.passes.upcast import FLOAT, append, caches, in_group, infer_types, take_over
from kvplug.ops import DOMAIN
from kvplug.ops.schema import LSE

PRODUCTS = {"MatMul", "Gemm"}
ROTATIONS = {"Cos", "Sin"}
# Their results, or their sums on the way, need float32's range or its digits. A Cast names its own type.
DELICATE = {
    *("Cast", "CumSum", "Exp", "Log", "LogSoftmax", "Pow", "Reciprocal", "Softmax", "Sqrt"),
    *("LayerNormalization", "RMSNormalization", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"),
}
# Other text will give larger activations than the sample did.
HEADROOM = 4


def narrow(model: ir.Model, dtype: DType, peaks: Mapping[str, float]) -> None:
    """Change `model` in place. `peaks` has the largest magnitude seen in each tensor that might overflow."""
    infer_types(model)
    graph, target = model.graph, ir.DataType.from_numpy(dtype)
    largest = float(target.max)
    if len(list(model.graphs())) > 1:
        raise KvplugError(f"it has an If or a Loop, which is not converted to {dtype}. Export it in float32.")
    too_large = {name for name, peak in peaks.items() if peak * HEADROOM > largest}
    paged = caches(model)
    for cache in graph.outputs:
        if cache in paged and cache.name in too_large:
            check_cache_range(cache.name.removesuffix(".out"), peaks[cache.name], "Export it in bfloat16.")
    for cache in paged:
        cache.type = ir.TensorType(target)

    exact, converted = _angles(graph) | routers(graph), dict[ir.Value, ir.Value]()
    fixed = paged | in_group(model, LSE)
    for node in list(graph):
        inputs = {index: value for index, value in enumerate(node.inputs) if value and _is_float(value, target)}
        operands = [value for value in inputs.values() if value not in fixed]
        results = [value for value in node.outputs if value.dtype == FLOAT and value not in fixed]
        overflows = any(value.name in too_large for value in (*operands, *results))
        wide = overflows or node in exact or _stays_wide(node, operands, target)
        wanted = FLOAT if wide else target
        for index, value in inputs.items():
            if value.dtype != wanted and value not in fixed:
                if value not in converted:
                    converted[value] = _convert(value, wanted)
                node.replace_input_with(index, converted[value])
        for value in results:
            value.type = ir.TensorType(wanted)
    for output in list(graph.outputs):
        if output.dtype == target and output not in paged:
            take_over(output, converted.get(output) or _convert(output, FLOAT), ())
    RemoveUnusedNodesPass()(model)


def check_cache_range(name: str, peak: float, remedy: str) -> None:
    """For a float16 cache."""
    if peak * HEADROOM > (largest := float(ir.DataType.FLOAT16.max)):
        raise KvplugError(
            f"{name} would hold values of {peak:,.0f}, and float16 ends at {largest:,.0f}, which leaves no safe "
            f"margin. {remedy}"
        )


def _is_float(value: ir.Value, target: ir.DataType) -> bool:
    return value.dtype in (FLOAT, target)


def _angles(graph: ir.Graph) -> set[ir.Node]:
    """All that leads to a sine or a cosine. In 16 bits, neighbouring positions would get the same angle."""
    return _leading_to(graph, ROTATIONS)


def routers(graph: ir.Graph) -> set[ir.Node]:
    """From a router's product to its choice. In 16 bits, experts' scores would often tie."""
    return _leading_to(graph, {"TopK"}, firsts=PRODUCTS)


def _leading_to(graph: ir.Graph, lasts: Collection[str], firsts: Collection[str] = ()) -> set[ir.Node]:
    found = set[ir.Node]()
    for node in reversed(graph):
        readers = (use.node for value in node.outputs if value.dtype == FLOAT for use in value.uses())
        if node.op_type in lasts or any(reader in found and reader.op_type not in firsts for reader in readers):
            found.add(node)
    return found


def _stays_wide(node: ir.Node, operands: list[ir.Value], target: ir.DataType) -> bool:
    if node.domain == DOMAIN or node.op_type in PRODUCTS:
        return False
    promoted = any(value.dtype == FLOAT and not value.is_initializer() for value in operands)
    return promoted or not operands or node.op_type in DELICATE or not _is_defined_for(node, target)


def _is_defined_for(node: ir.Node, target: ir.DataType) -> bool:
    assert node.graph is not None
    schema = onnx.defs.get_schema(node.op_type, node.graph.opset_imports[node.domain], node.domain)
    return all(
        f"tensor({target.name.lower()})" in declared.types
        for found, parameters in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
        for value, declared in zip(found, parameters, strict=False)
        if value and _is_float(value, target)
    )


def _convert(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A weight gets a twin, since another node may need it as it is. It is converted only as it is written."""
    if not value.is_initializer():
        cast = append(value, "Cast", dtype, to=dtype)
        cast.shape = value.shape
        return cast
    weights, name = value.const_value, f"{value.name}.{dtype.name}"
    assert weights is not None and isinstance(value.graph, ir.Graph)
    shape = ir.Shape(weights.shape.numpy())
    tensor = ir.LazyTensor(lambda: ir.tensor(weights.numpy().astype(dtype.numpy())), dtype, shape, name=name)
    twin = ir.Value(name=name, type=ir.TensorType(dtype), shape=shape, const_value=tensor)
    value.graph.register_initializer(twin)
    return twin

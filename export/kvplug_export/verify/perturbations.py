"""Graph passes that change a model as much as another correct implementation might. Each changes it in place."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from kvplug.dtypes import INT8
from kvplug.graph.nodes import MICROSOFT, Builder, attribute, kind, operand
from kvplug.graph.passes.upcast import FLOAT, append, caches, in_group, infer_types
from kvplug.ops.schema import ACTIVATION
from kvplug_export.io.onnx_files import our_nodes

# These round activations to integers.
ROUNDING_OPS = {"MatMulNBits", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear"}
FUSED_EXPERTS = {MICROSOFT + "MoE", MICROSOFT + "QMoE"}
# Some hundred times float32's own error. A last bit that flips one rounding flips many after it.
PERTURBATION = 2**-13
# How far a token's last choice of expert is set back, as a share of its best score.
NEAR_TIE = 2e-5  # some ten times what float32's rounding does to a deep model's scores
ANY_LEAD = 2.0


def rounds_coarsely(model: ir.Model) -> bool:
    """Whether it rounds anything to fewer bits than its activations have."""
    infer_types(model)
    narrower = {cache.dtype for cache in caches(model)} - {value.dtype for value in in_group(model, ACTIVATION)}
    return bool(narrower) or any(node.op_type in ROUNDING_OPS for node in model.graph)


def cache_steps(model: ir.Model) -> dict[str, tuple[float, float]]:
    """For each cache that is an output, the absolute and the relative change that one flipped rounding can make."""
    finfo: Any = ml_dtypes.finfo
    types = {str(cache.name): cache.dtype.numpy() for cache in caches(model) if cache.is_graph_output() and cache.dtype}
    limits = {name: finfo(dtype) for name, dtype in types.items() if dtype != INT8}
    floats = {name: (float(limit.smallest_subnormal), float(limit.eps)) for name, limit in limits.items()}
    return dict.fromkeys(types, (1.0, 0.0)) | floats


def perturb(model: ir.Model) -> None:
    """Make many of a float32 model's roundings, of caches and of activations, go the other way."""
    _enlarge_writes(model)
    for node in model.graph:
        if node.op_type == "MatMulNBits":
            # It then keeps its activations exact, as on the CUDA provider.
            node.attributes.pop("accuracy_level", None)


def _enlarge_writes(model: ir.Model) -> None:
    factor = ir.val("kvplug.perturbation", const_value=ir.tensor(np.array(1 + PERTURBATION, np.float32)))
    model.graph.register_initializer(factor)
    activations = in_group(model, ACTIVATION)
    for node in our_nodes(model):
        for index, value in enumerate(node.inputs if node.op_type == "ReshapeAndCache" else ()):
            if value in activations:
                node.replace_input_with(index, append(value, "Mul", FLOAT, factor))


def has_experts(model: ir.Model) -> bool:
    return any(map(_chooses_experts, model.graph))


def reroute(model: ir.Model, lead: float) -> None:
    """In a float32 model, let the runner-up replace a token's last choice of expert that is within `lead` of it."""
    op = Builder(model.graph)
    for node in list(filter(_chooses_experts, model.graph)):
        index, count = (0, node.inputs[1]) if kind(node) == "TopK" else (1, [attribute(node, "k", 1)])
        scores, axis = operand(node, index), attribute(node, "axis", -1)
        with op.before(node):
            chosen, _ = op.many("TopK", 2, scores, count, axis=axis)
            setback = op("Mul", op("ReduceMax", op("Abs", chosen), [axis]), lead)
            is_last = op("Equal", scores, op("ReduceMin", chosen, [axis]))
            node.replace_input_with(index, op("Where", is_last, op("Sub", scores, setback), scores))


def _chooses_experts(node: ir.Node) -> bool:
    # A TopK of the smallest sorts tokens by their expert.
    return kind(node) in FUSED_EXPERTS or (kind(node) == "TopK" and bool(attribute(node, "largest", 1)))

"""How far two correct runs of a quantised model can differ: a last bit that flips one rounding flips many after it."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from kvplug.dtypes import INT8
from kvplug.ops.schema import ACTIVATION
from kvplug.ort.upcast import append, caches, in_group, infer_types
from kvplug_export.onnx_files import our_nodes

# These round activations to integers.
ROUNDING_OPS = {"MatMulNBits", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear"}
# Some hundred times float32's own error, and so as many times the flips.
NUDGE = 2**-13


def rounds_coarsely(model: ir.Model) -> bool:
    """Whether it rounds anything to fewer bits than its activations have."""
    infer_types(model)
    narrower = {cache.dtype for cache in caches(model)} - {value.dtype for value in in_group(model, ACTIVATION)}
    return bool(narrower) or any(node.op_type in ROUNDING_OPS for node in model.graph)


def cache_steps(model: ir.Model) -> dict[str, tuple[float, float]]:
    """For each cache that is an output, the absolute and the relative change that one flip can make."""
    finfo: Any = ml_dtypes.finfo
    types = {str(cache.name): cache.dtype.numpy() for cache in caches(model) if cache.is_graph_output() and cache.dtype}
    limits = {name: finfo(dtype) for name, dtype in types.items() if dtype != INT8}
    floats = {name: (float(limit.smallest_subnormal), float(limit.eps)) for name, limit in limits.items()}
    return dict.fromkeys(types, (1.0, 0.0)) | floats


def nudge_writes(model: ir.Model) -> None:
    """Make all that a float32 model writes to its caches slightly larger."""
    factor = ir.val("kvplug.nudge", const_value=ir.tensor(np.array(1 + NUDGE, np.float32)))
    model.graph.register_initializer(factor)
    activations = in_group(model, ACTIVATION)
    for node in our_nodes(model):
        for index, value in enumerate(node.inputs if node.op_type == "ReshapeAndCache" else ()):
            if value in activations:
                node.replace_input_with(index, append(value, "Mul", ir.DataType.FLOAT, factor))

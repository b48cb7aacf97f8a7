"""A stored weight as the inputs and attributes of ops/fused/matrices.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import FLOAT8, FLOAT16, INT8
from kvplug.graph.toolkit import Builder, Weight, tensor_of
from kvplug.ops.fused.matrices import QUANTISED_TYPES, form_attributes
from kvplug.ops.schema import ACTIVATION, DOMAIN, FUSED_DOMAIN

NO_SCALES = np.zeros(1, FLOAT16)
NO_ZERO_POINTS = np.zeros(1, INT8)


def is_readable(weight: Weight) -> bool:
    """Return whether the ops take this matrix, or stack of them: its scales must be by column, or by blocks of one."""
    data = tensor_of(weight.data)
    stored = data.dtype.numpy()
    if weight.dtype.numpy() not in ACTIVATION.dtypes or not data.size:
        return False
    if weight.scales is None:
        return stored in ACTIVATION.dtypes
    if stored not in QUANTISED_TYPES or (stored == FLOAT8 and weight.zero_points is not None):
        return False
    *stack, inputs, outputs = weight.shape
    if not weight.block_size:
        axis, shape = (0 if weight.transposed else 1), (outputs,)
        return not stack and (weight.axis, tensor_of(weight.scales).shape.numpy()) == (axis, shape)
    blocks = -(-inputs // weight.block_size)
    axis, block_shape = (1, (outputs, blocks)) if weight.transposed else (len(stack), (*stack, blocks, outputs))
    return (weight.axis, tensor_of(weight.scales).shape.numpy()) == (axis, block_shape)


def is_narrow(weight: Weight) -> bool:
    """Return whether it is a matrix that the ops take, and is stored in fewer bits than its reader sees."""
    return len(weight.shape) == 2 and tensor_of(weight.data).dtype != weight.dtype and is_readable(weight)


def add_node(op: Builder, name: str, inputs: Sequence[Any], weights: Sequence[Weight], **attributes: int) -> ir.Value:
    """Add one of the ops, with these matrices after its other inputs."""
    parts: list[Any] = []
    for index, weight in enumerate(weights):
        parts.append(_flat(op, weight.data))
        parts.append(NO_SCALES if weight.scales is None else _flat(op, weight.scales))
        parts.append(NO_ZERO_POINTS if weight.zero_points is None else _flat(op, weight.zero_points))
        block_size = weight.block_size or weight.shape[-2]
        attributes |= form_attributes(index, tensor_of(weight.data).dtype.numpy(), block_size)
    attributes["has_zero_points"] = int(weights[0].zero_points is not None)
    op.graph.opset_imports.setdefault(FUSED_DOMAIN, 1)
    result = op(f"{FUSED_DOMAIN}.{name}", *inputs, *parts, plugin_namespace=DOMAIN, **attributes)
    result.type = ir.TensorType(weights[0].dtype)
    return result


def _flat(op: Builder, initializer: ir.Value) -> ir.Value:
    """Return a flat view of an initializer, as bytes if it is quantised. All of its readers share one."""
    name = f"{initializer.name}.flat"
    if name in op.graph.initializers:
        return op.graph.initializers[name]
    stored = tensor_of(initializer)
    dtype = ir.DataType.INT8 if stored.dtype.numpy() in QUANTISED_TYPES else stored.dtype
    if not isinstance(stored, ir.ExternalTensor):
        return op.initializer(ir.tensor(np.frombuffer(stored.tobytes(), dtype.numpy())), name)
    shape = ir.Shape([stored.nbytes // dtype.numpy().itemsize])
    view = ir.ExternalTensor(
        stored.location, stored.offset, stored.length, dtype, shape=shape, name=name, base_dir=stored.base_dir
    )
    return op.initializer(view, name)

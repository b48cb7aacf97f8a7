"""Making a 16-bit model compute in float32 where ONNX Runtime has no other kernels: on the CPU, that is everywhere."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from kvplug.graph.toolkit import (
    FLOAT,
    HALF_TYPES,
    MATMULS,
    Builder,
    all_values,
    caches,
    infer_types,
    kind,
    redirect,
    replace_value,
    take_over,
)
from kvplug.ops import DOMAIN, find_op
from kvplug.ops.schema import CACHE

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def half_types(model: ir.Model) -> set[ir.DataType]:
    """Return the 16-bit types in which the model multiplies. How its weights and caches are stored does not count."""
    results = [node.outputs[0] for node in model.graph if kind(node) in MATMULS]
    if any(result.dtype is None for result in results):
        infer_types(model)
    return {dtype for dtype in HALF_TYPES if any(result.dtype == dtype for result in results)}


def upcast_activations(model: ir.Model) -> dict[ir.Value, ir.DataType]:
    """Upcast a model, but keep the types of its inputs, outputs and caches."""
    infer_types(model)
    return upcast(model, kept={*model.graph.inputs, *model.graph.outputs, *caches(model)})


def upcast_clips(model: ir.Model) -> None:
    """Make each bfloat16 Clip compute in float32, which gives the same values. The CUDA provider has no other."""
    op = Builder(model.graph)
    for node in list(model.graph):
        if kind(node) == "Clip" and node.outputs and node.outputs[0].dtype == ir.DataType.BFLOAT16:
            with op.before(node):
                clipped = op("Clip", *(value and op.cast(value, FLOAT) for value in node.inputs))
                result = op.cast(clipped, ir.DataType.BFLOAT16)
            result.shape = node.outputs[0].shape
            replace_value(node.outputs[0], result)
            model.graph.remove(node, safe=True)


def upcast(model: ir.Model, kept: Collection[ir.Value] = ()) -> dict[ir.Value, ir.DataType]:
    """Make every 16-bit float tensor of a typed model float32, in place, and return the type that each had.

    Those in `kept` keep their type, with a Cast between them and the rest. So do weights, which therefore stay in
    their file: a session folds those casts as it loads.
    """
    op = Builder(model.graph)
    kept_caches = caches(model).intersection(kept)
    old_types = {value: dtype for value in all_values(model) if (dtype := value.dtype) and dtype in HALF_TYPES}
    for node in model.graph.all_nodes():
        _upcast_attributes(node)
    changed = {}
    for value, dtype in old_types.items():
        producer = value.producer()
        # Our ops take float32 activations over a 16-bit cache, so that it is still written in place.
        cache_uses = [use for use in value.uses() if value in kept_caches and _is_cache_input(*use)]
        if value not in kept and not value.is_initializer():
            _make_float32(value)
            changed[value] = dtype
        elif producer is None or (value in kept_caches and producer.domain == DOMAIN):
            # It arrives in 16 bits, so its readers get a float32 copy.
            if other_uses := [use for use in value.uses() if use not in cache_uses]:
                with op.after(value):
                    redirect(other_uses, op.cast(value, FLOAT))
        else:
            # It is computed in float32, and cast back.
            _make_float32(value)
            with op.after(value):
                take_over(value, op.cast(value, dtype), cache_uses)
    return changed


def _is_cache_input(node: ir.Node, index: int) -> bool:
    declared = find_op(node.op_type).inputs if node.domain == DOMAIN else ()
    return index < len(declared) and declared[index].group is CACHE


def _make_float32(value: ir.Value) -> None:
    # Values can share one type object, so it is replaced and not changed.
    is_sequence = isinstance(value.type, ir.SequenceType)
    value.type = ir.SequenceType(ir.TensorType(FLOAT)) if is_sequence else ir.TensorType(FLOAT)
    value.const_value = None


def _upcast_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in TYPE_ATTRIBUTES and attribute.value in HALF_TYPES:
            node.attributes[name] = ir.AttrInt64(name, FLOAT)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALF_TYPES:
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))

"""Changing the type of a model's KV caches, with a scale for each KV head."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from kvplug.backends.cpu import CpuModel
from kvplug.dtypes import FLOAT8, FLOAT16, INT8, QUANTISED_RANGE, Array, DType
from kvplug.errors import KvplugError
from kvplug.model.folder import Manifest
from kvplug.ops import DOMAIN, find_op
from kvplug_export.precision.downcast import check_cache_range
from kvplug_export.verify.perplexity import CHUNK, PASSAGE
from kvplug_export.verify.replay import chunked_steps

# Room for values larger than the calibration text's. It costs a float no precision, but would cost an integer some.
HEADROOM = {INT8: 1.0, FLOAT8: 2.0}


def check_has_plain_caches(manifest: Manifest) -> None:
    if not manifest.caches:
        raise KvplugError("The model has no KV cache: its layers keep recurrent states, which are always float32.")
    if (dtype := manifest.caches[0].dtype) != manifest.dtype:
        raise KvplugError(f"The model's cache is already {dtype}. Start from the plain export.")


def measure_caches(model: CpuModel, passages: list[list[int]]) -> dict[str, Array]:
    """Return the largest magnitude that the passages leave in each head of each cache."""
    runner = model.runner(model.limits.blocks_for(PASSAGE))
    ranges = {name: np.zeros(cache.shape[2]) for name, cache in runner.caches.items()}
    # Rotary keys turn with their position, so the passages are spread over the whole context.
    last_start = model.manifest.max_context - max(map(len, passages))
    for passage, first_position in zip(passages, np.linspace(last_start, 0, len(passages)).astype(int), strict=True):
        for step in chunked_steps(passage, CHUNK, runner.size.num_blocks, runner.block_size, all_logits=False):
            runner.run(step._replace(position_ids=step.position_ids + first_position))
        for name, cache in runner.caches.items():
            ranges[name] = np.maximum(ranges[name], np.abs(cache.astype(np.float32)).max(axis=(0, 1, 3)))
    return ranges


def retype_caches(model: ir.Model, dtype: DType, ranges: Mapping[str, Array]) -> None:
    """Give the caches the type `dtype`, in place, with scales that cover the ranges from `measure_caches`."""
    for cache in model.graph.inputs:
        if (peak := ranges.get(str(cache.name))) is None:
            continue
        if not np.isfinite(peak).all():
            raise KvplugError(f"{cache.name} holds values that are not finite.")
        if dtype == FLOAT16:
            check_cache_range(str(cache.name), float(peak.max()), remedy="Use a bfloat16 cache.")
        ((writer, index),) = cache.uses()
        schema = find_op(writer.op_type)
        updated = [output.updates for output in schema.outputs]
        written = writer.outputs[updated.index(schema.inputs[index].name)]
        for value in (cache, written):
            value.type = ir.TensorType(ir.DataType.from_numpy(dtype))
            if dtype in QUANTISED_RANGE:
                _set_scales(value, np.where(peak > 0, peak * HEADROOM[dtype] / QUANTISED_RANGE[dtype][1], 1))


def _set_scales(cache: ir.Value, scales: Array) -> None:
    """Set the scales on each kvplug node that takes the cache, in the attribute that its schema names for it."""
    for node, index in cache.uses():
        if node.domain == DOMAIN:
            op = find_op(node.op_type)
            (found,) = (attribute for attribute in op.attributes if attribute.scales == op.inputs[index].name)
            values = scales.tolist()
            node.attributes.add(
                ir.AttrFloat32s(found.name, values) if found.lengths else ir.AttrFloat32(found.name, *values)
            )

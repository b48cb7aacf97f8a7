"""Whole attention layers, from the packed QKV projection to the output, in a CUDA graph as a model's step has them.

The caches start without the step's own keys and values, so the output is right only if the layer writes them.
"""

from functools import partial

import numpy as np

import kvplug.cuda
from kvplug.cuda.graphs import Graph
from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.cuda.run import run_op, workspace_bytes
from kvplug.dtypes import FLOAT32, INT8, INT32, Array
from kvplug.ops.fused.attention_layer import ATTENTION_LAYER
from kvplug.ops.fused.attention_schedule import ATTENTION_SCHEDULE, SPARE_ROWS, Work, schedule_attributes
from kvplug_bench.gpu.ours import captured, repeated, rotation
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Implementation
from kvplug_bench.workload import BLOCK_SIZE


def fused(work: GpuWorkload, layers: int) -> Implementation:
    """Return one schedule, and then an AttentionLayer with RoPE for each layer's caches."""
    tokens = work.batch * work.queries
    query, key, value = _step_rows(work)
    # The rotation is a quarter turn, which is exact. Queries and keys are given turned back by as much.
    parts = {"q": _turned_back(query), "k": _turned_back(key), "v": value}
    projection = uploaded(np.concatenate([part.reshape(tokens, -1) for part in parts.values()], axis=1))
    cos, sin = (uploaded(np.full((tokens, work.size), factor, FLOAT32)) for factor in (0, 1))
    no_norm = uploaded(np.zeros(1, FLOAT32))
    attributes: dict[str, object] = {"num_heads": work.heads, "rotary_size": work.size}
    offset = 0
    for side, part in parts.items():
        attributes |= {f"{side}_strides": [projection.shape[1], work.size, 1], f"{side}_offset": offset}
        offset += part[0].size

    sizes = {"num_heads": work.heads, "kv_heads": work.kv_heads, "key_size": work.size, "value_size": work.size}
    configuration = schedule_attributes(Work.KEY_VALUE, work.activation, work.cache, **sizes)
    schedule = empty((tokens + SPARE_ROWS, configuration["schedule_width"]), INT32)
    # A prefill wants one row of logits for each sequence, and any other step all of them.
    logit_rows = np.arange(work.batch if work.queries == work.context else tokens)
    step = [uploaded(array) for array in (_slots(work), logit_rows, work.seq_lens, work.cu_seqlens_q)]
    table = uploaded(work.block_table(0))
    output = empty(work.output_shape, work.activation)
    caches = _earlier_caches(work, layers)
    inputs = [[*[projection] * 3, *own, cos, sin, no_norm, no_norm, *step, table, schedule] for own in caches]
    schedule_bytes = workspace_bytes(ATTENTION_SCHEDULE, step, configuration)
    workspace = empty((max(schedule_bytes, workspace_bytes(ATTENTION_LAYER, inputs[0], attributes)),), INT8)

    def enqueue(order: list[int], stream: int) -> None:
        run = partial(run_op, workspace=workspace, stream=stream)
        run(ATTENTION_SCHEDULE, step, [schedule], configuration)
        for index in order:
            run(ATTENTION_LAYER, inputs[index], [output, *caches[index]], attributes)

    enqueue([0], stream=0)  # compiles and loads, which a capture must not
    graph = Graph(partial(enqueue, rotation(layers)))
    return Implementation(partial(graph.launch, 0), output.download, len(rotation(layers)))


def unfused(work: GpuWorkload, layers: int) -> Implementation:
    """Return ReshapeAndCache and XQAAttention for each layer's caches. A model would add its RoPE's nodes to that."""
    query, key, value = map(uploaded, _step_rows(work))
    slots, *indices = map(uploaded, (_slots(work), work.block_table(0), work.seq_lens, work.cu_seqlens_q))
    output = empty(work.output_shape, work.activation)
    caches = _earlier_caches(work, layers)
    workspace = empty((kvplug.cuda.xqa_workspace_bytes(query, *caches[0], *indices),), INT8)

    def enqueue(key_cache: DeviceView, value_cache: DeviceView, stream: int) -> None:
        kvplug.cuda.reshape_and_cache(key, key_cache, slots, value, value_cache, stream=stream)
        kvplug.cuda.xqa_attention(
            query, key_cache, value_cache, *indices, output=output, workspace=workspace, stream=stream
        )

    return captured([partial(enqueue, keys, values) for keys, values in caches], output.download)


def _step_rows(work: GpuWorkload) -> tuple[Array, Array, Array]:
    """Return the step's queries, keys and values, after any rotation."""
    key, value = (
        np.tile(rows[-work.queries :], (work.batch, 1, 1)).astype(work.activation) for rows in (work.keys, work.values)
    )
    return work.batch_query, key, value


def _turned_back(rows: Array) -> Array:
    first, second = np.split(rows, 2, axis=2)
    return np.concatenate([second, -first], axis=2)


def _slots(work: GpuWorkload) -> Array:
    page, row = divmod(np.arange(work.context - work.queries, work.context), BLOCK_SIZE)
    return np.asarray(work.block_table(0)[:, page] * BLOCK_SIZE + row, INT32).ravel()


def _earlier_caches(work: GpuWorkload, layers: int) -> list[list[DeviceView]]:
    """Upload each layer's caches, with NaN where the step writes."""
    is_earlier = np.arange(work.context)[:, None, None] < work.context - work.queries
    pages = [work.paged(np.where(is_earlier, rows, np.nan)) for rows in (work.keys, work.values)]
    return [[repeated(cache, work.batch) for cache in pages] for _ in range(layers)]

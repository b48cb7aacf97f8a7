"""One token through a DeepSeek attention layer, as kvplug exports it."""

import numpy as np
import onnx_ir as ir

from kvplug.memory import aligned_zeros
from kvplug.model.spec import cache_output
from kvplug.model.step import Segment, pack_step
from kvplug.ort.session import create_cpu_session
from kvplug_bench.cpu.onnx_layers import bound_run, session_options
from kvplug_bench.harness import Implementation
from kvplug_bench.peers.deepseek import DeepseekLayer
from kvplug_bench.workload import BLOCK_SIZE, shuffled_blocks
from kvplug_export.hf.discovery import discover_layers
from kvplug_export.hf.quiet import quiet
from kvplug_export.hf.tracing import trace


def exported_layer(layer: DeepseekLayer, copies: int, threads: int) -> Implementation:
    """Return the layer's export, over the same cached rows. Each copy has its own weights and cache, as in a model."""
    work = layer.work
    discovery = discover_layers(layer)
    with quiet():
        model = ir.to_proto(trace(layer, discovery)).SerializeToString()
    (state,) = discovery.caches
    table, slots = shuffled_blocks(work.context)
    step = pack_step([Segment([0], len(layer.past), table[0].tolist())], BLOCK_SIZE).inputs()
    output = np.empty((1, work.hidden_size), np.float32)

    runs = []
    for _ in range(copies):
        cache = aligned_zeros((table.size, BLOCK_SIZE, 1, work.row_size), layer.past.dtype)
        cache.reshape(-1, work.row_size)[slots[0, :-1]] = layer.past
        session = create_cpu_session(model, session_options(threads))
        runs.append(bound_run(session, step | {state.name: cache}, {"logits": output, cache_output(state.name): cache}))
    return Implementation(lambda: [run() for run in runs], lambda: output, copies)

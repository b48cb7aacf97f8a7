"""kvplug's ops on the CPU, over shuffled blocks. A run takes the step once over each copy of the cache."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from kvplug.dtypes import Array
from kvplug.memory import aligned_zeros
from kvplug.ops import DOMAIN
from kvplug_bench.cpu.onnx_layers import onnx_layers
from kvplug_bench.cpu.step_data import INT8_SCALE, LatentPrompt, StepData
from kvplug_bench.harness import Implementation
from kvplug_bench.workload import BLOCK_SIZE, shuffled_blocks


def attention(data: StepData, threads: int) -> Implementation:
    """Return ReshapeAndCache followed by XQAAttention."""
    work = data.work
    write, inputs, caches = _write_node(data)
    inputs |= {
        "query": data.query.reshape(-1, work.heads, work.size).astype(work.activation),
        "table": data.blocks[0],
        "lengths": work.seq_lens,
        "bounds": work.cu_seqlens_q,
    }
    names = ["query", "k.out", "v.out", "table", "lengths", "bounds"]
    attend = helper.make_node("XQAAttention", names, ["output"], domain=DOMAIN, **_scales(data))
    return onnx_layers([write, attend], inputs, caches, threads, output_like="query")


def cache_write(data: StepData, threads: int) -> Implementation:
    """Return ReshapeAndCache alone."""
    write, inputs, caches = _write_node(data)
    return onnx_layers([write], inputs, caches, threads)


def mla_prefill(prompt: LatentPrompt, threads: int) -> Implementation:
    """Return ReshapeAndCache followed by MLAPrefill."""
    table, slots = shuffled_blocks(prompt.work.context)
    inputs = {
        "q": prompt.q,
        "k_nope": prompt.k_nope,
        "v": prompt.v,
        "rows": prompt.rows,
        "slots": slots.ravel(),
        "table": table,
        "bounds": np.array([0, prompt.work.context], np.int32),
    }
    names = ["q", "k_nope", "v", "cache.out", "table", "bounds", "bounds"]
    nodes = [
        helper.make_node("ReshapeAndCache", ["rows", "cache", "slots"], ["cache.out"], domain=DOMAIN, has_value=0),
        helper.make_node("MLAPrefill", names, ["output"], domain=DOMAIN),
    ]
    cache = aligned_zeros((1, table.size, BLOCK_SIZE, *prompt.rows.shape[1:]), prompt.rows.dtype)
    return onnx_layers(nodes, inputs, {"cache": cache}, threads, output_like="v")


def _write_node(data: StepData) -> tuple[onnx.NodeProto, dict[str, Array], dict[str, Array]]:
    """Return a ReshapeAndCache node, its inputs and its caches."""
    key, value = (rows.astype(data.work.activation, copy=False) for rows in data.new_rows)
    names = ["key", "k", "slots", "value", "v"]
    node = helper.make_node("ReshapeAndCache", names, ["k.out", "v.out"], domain=DOMAIN, **_scales(data))
    return node, {"key": key, "value": value, "slots": data.blocks[1]}, dict(zip("kv", data.paged, strict=True))


def _scales(data: StepData) -> dict[str, Any]:
    return {"k_scales": [INT8_SCALE], "v_scales": [INT8_SCALE]} if data.work.cache == "int8" else {}

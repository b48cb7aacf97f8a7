"""The peers of the CPU kernels. A run takes the step once over each copy of the cache."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from kvplug.dtypes import FLOAT8, FLOAT16, FLOAT32, INT8, Array
from kvplug.memory import aligned_zeros
from kvplug_bench.cpu.onnx_layers import onnx_layers
from kvplug_bench.cpu.step_data import INT8_SCALE, Dense, StepData, repeated
from kvplug_bench.harness import Implementation
from kvplug_bench.machine import on_each_thread
from kvplug_bench.peers import llama_cpp
from kvplug_bench.peers.ggml import Ggml
from kvplug_bench.peers.gpu import as_tensor


def attention_peers(dense: Dense, threads: int, ggml: Ggml | None) -> dict[str, Callable[[], Implementation]]:
    """Return a function that creates each peer that is installed and has the cache's type."""
    dtype = dense.keys.dtype
    _, queries, heads, _ = dense.query.shape
    # With one token, a group's heads can pose as the tokens of one head, which reads the cache once.
    folds = queries == 1 and heads > dense.keys.shape[2]
    found: dict[str, Callable[[], Implementation]] = {}
    if dtype in (FLOAT32, FLOAT16, INT8):
        found["GroupQueryAttention"] = partial(group_query_attention, dense, threads)
    if importlib.util.find_spec("torch") and dtype not in (INT8, FLOAT8):
        found["torch SDPA"] = partial(torch_sdpa, dense, threads)
        if folds:
            found["torch SDPA, group folded"] = partial(torch_sdpa, dense, threads, fold_group=True)
    if ggml and dtype != FLOAT8:
        route = partial(llama_cpp.attention, ggml, dense, threads)
        found["llama.cpp, flash"] = partial(route, flash=True)
        if dtype != INT8:  # it has quantised values only with flash attention
            found["llama.cpp, matmul"] = partial(route, flash=False)
            if folds:
                found["llama.cpp, group folded"] = partial(route, flash=False, fold_group=True)
    return found


def group_query_attention(dense: Dense, threads: int) -> Implementation:
    """Return ONNX Runtime's own op, with past and present in one buffer."""
    batch, queries, heads, _ = dense.query.shape
    _, _, kv_heads, context, _ = dense.keys.shape
    is_int8 = dense.keys.dtype == INT8
    activation = FLOAT16 if dense.keys.dtype == FLOAT16 else FLOAT32
    caches = {"k": dense.keys, "v": _padded_values(dense)}
    key, value = (
        cache[0, :, :, -queries:].swapaxes(1, 2) * (INT8_SCALE if is_int8 else 1) for cache in caches.values()
    )
    rows = {"query": dense.query, "key": key, "value": value}
    inputs = {name: np.ascontiguousarray(each, activation).reshape(batch, queries, -1) for name, each in rows.items()}
    inputs |= {"last": np.full(batch, context - 1, np.int32), "total": np.array(context, np.int32)}
    names = ["query", "key", "value", "k", "v", "last", "total"]
    attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": kv_heads}
    if is_int8:
        inputs["scale"] = np.array([INT8_SCALE], np.float32)
        names += [""] * 5 + ["scale"] * 2
        attributes |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    outputs = ["output", "k.out", "v.out"]
    node = helper.make_node("GroupQueryAttention", names, outputs, domain="com.microsoft", **attributes)
    layers = onnx_layers([node], inputs, caches, threads, output_like="query")
    return replace(layers, output=lambda: layers.output().reshape(dense.query.shape)[..., : dense.values.shape[-1]])


def torch_sdpa(dense: Dense, threads: int, fold_group: bool = False) -> Implementation:
    """Return torch's attention alone. It is not charged for appending to a cache."""
    import torch

    torch.set_num_threads(threads)
    batch, queries, heads, size = dense.query.shape
    query = as_tensor(np.ascontiguousarray(dense.query.swapaxes(1, 2), dense.keys.dtype))
    if fold_group:
        query = query.reshape(batch, dense.keys.shape[2], -1, size)
    layers = list(zip(as_tensor(dense.keys), as_tensor(_padded_values(dense)), strict=True))
    result = query

    @torch.inference_mode()
    def run() -> None:
        nonlocal result
        for keys, values in layers:
            result = torch.nn.functional.scaled_dot_product_attention(
                query, keys, values, is_causal=queries > 1, enable_gqa=not fold_group
            )

    def output() -> Array:
        return result.float().numpy().reshape(batch, heads, queries, size).swapaxes(1, 2)[..., : dense.values.shape[-1]]

    return Implementation(run, output, len(layers))


def memcpy(data: StepData, threads: int) -> Implementation:
    """Return a copy of ReshapeAndCache's float32 inputs to as many places, in one piece for each thread."""
    pairs = [(target, rows) for rows in data.new_rows for target in repeated(rows, data.copies)]
    shares = [
        [(np.array_split(target, threads)[thread], np.array_split(rows, threads)[thread]) for target, rows in pairs]
        for thread in range(threads)
    ]

    def copy(share: list[tuple[Array, Array]]) -> None:
        for target, rows in share:
            np.copyto(target, rows)

    return Implementation(partial(on_each_thread, copy, shares), steps=data.copies)


def _padded_values(dense: Dense) -> Array:
    """Pad the values to the keys' size, at no charge. GroupQueryAttention needs that, as does SDPA's flash kernel."""
    if dense.values.shape == dense.keys.shape:
        return dense.values
    padded = aligned_zeros(dense.keys.shape, dense.values.dtype)
    padded[..., : dense.values.shape[-1]] = dense.values
    return padded

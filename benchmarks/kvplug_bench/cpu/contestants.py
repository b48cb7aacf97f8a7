"""kvplug's ops and their peers. A run takes the step once over each copy of the cache."""

import importlib.util
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, Array
from kvplug.memory import aligned_zeros
from kvplug.ops import DOMAIN
from kvplug_bench.cpu.onnx_layers import layers_run
from kvplug_bench.cpu.race import Entry
from kvplug_bench.cpu.step_data import INT8_SCALE, Dense, StepData
from kvplug_bench.peers import llama_cpp
from kvplug_bench.peers.ggml import Ggml
from kvplug_bench.timing import Contestant


def kvplug_ops(data: StepData, threads: int) -> Contestant:
    """ReshapeAndCache, then XQAAttention, over shuffled blocks."""
    work = data.work
    write, inputs, caches = cache_write(data)
    inputs |= {
        "query": data.query.reshape(-1, work.heads, work.size).astype(work.activation),
        "table": data.blocks[0],
        "lengths": np.full(work.batch, work.context, np.int32),
        "bounds": np.arange(work.batch + 1, dtype=np.int32) * work.queries,
    }
    attended = ["query", "k.out", "v.out", "table", "lengths", "bounds"]
    attend = helper.make_node("XQAAttention", attended, ["output"], domain=DOMAIN, **_scales(data))
    output = aligned_zeros((data.copies, *inputs["query"].shape), work.activation)
    run = layers_run([write, attend], inputs, caches, {"output": output}, threads)
    return Contestant(run, lambda: output[-1].reshape(data.query.shape), data.copies)


def cache_write(data: StepData) -> tuple[onnx.NodeProto, dict[str, Array], dict[str, Array]]:
    """The node, its inputs and its caches."""
    key, value = (rows.astype(data.work.activation, copy=False) for rows in data.new_rows)
    names = ["key", "k", "slots", "value", "v"]
    node = helper.make_node("ReshapeAndCache", names, ["k.out", "v.out"], domain=DOMAIN, **_scales(data))
    return node, {"key": key, "value": value, "slots": data.blocks[1]}, dict(zip("kv", data.paged, strict=True))


def _scales(data: StepData) -> dict[str, Any]:
    return {"k_scales": [INT8_SCALE], "v_scales": [INT8_SCALE]} if data.work.cache == "int8" else {}


def peers(dense: Dense, threads: int, ggml: Ggml | None) -> dict[str, Entry]:
    """Those that are installed and have the cache's type."""
    dtype, (_, queries, heads, _) = dense.keys.dtype, dense.query.shape
    # With one token, a group's heads can pose as the tokens of one head, which reads the cache once.
    folds = queries == 1 and heads > dense.keys.shape[2]
    found: dict[str, Entry] = {}
    if dtype in (FLOAT32, FLOAT16, INT8):
        found["GroupQueryAttention"] = partial(group_query_attention, dense, threads)
    if has_torch() and dtype not in (INT8, FLOAT8):
        found["torch SDPA"] = partial(torch_sdpa, dense, threads)
        if folds:
            found["torch SDPA, group folded"] = partial(torch_sdpa, dense, threads, fold_group=True)
    if ggml and dtype != FLOAT8:
        found["llama.cpp, flash"] = partial(llama_cpp.attention, ggml, dense, threads, flash=True)
        if dtype != INT8:  # it has quantised values only with flash attention
            found["llama.cpp, matmul"] = matmul = partial(llama_cpp.attention, ggml, dense, threads, flash=False)
            if folds:
                found["llama.cpp, group folded"] = partial(matmul, fold_group=True)
    return found


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def group_query_attention(dense: Dense, threads: int) -> Contestant:
    """ONNX Runtime's own op, with past and present in one buffer."""
    (batch, queries, heads, _), (copies, _, kv_heads, context, _) = dense.query.shape, dense.keys.shape
    is_int8, activation = dense.keys.dtype == INT8, FLOAT16 if dense.keys.dtype == FLOAT16 else FLOAT32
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
    output = aligned_zeros((copies, *inputs["query"].shape), activation)
    run = layers_run([node], inputs, caches, {"output": output}, threads)
    return Contestant(run, lambda: output[-1].reshape(dense.query.shape)[..., : dense.values.shape[-1]], copies)


def torch_sdpa(dense: Dense, threads: int, fold_group: bool = False) -> Contestant:
    """Attention alone: it is not charged for appending to a cache."""
    import torch

    def tensor(array: Array) -> torch.Tensor:
        is_bfloat16 = array.dtype == BFLOAT16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)

    torch.set_num_threads(threads)
    batch, queries, heads, size = dense.query.shape
    query = tensor(np.ascontiguousarray(dense.query.swapaxes(1, 2), dense.keys.dtype))
    if fold_group:
        query = query.reshape(batch, dense.keys.shape[2], -1, size)
    layers = list(zip(tensor(dense.keys), tensor(_padded_values(dense)), strict=True))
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

    return Contestant(run, output, len(layers))


def _padded_values(dense: Dense) -> Array:
    """To the keys' size, at no charge. GroupQueryAttention needs that, and so does SDPA's flash kernel."""
    if dense.values.shape == dense.keys.shape:
        return dense.values
    padded = aligned_zeros(dense.keys.shape, dense.values.dtype)
    padded[..., : dense.values.shape[-1]] = dense.values
    return padded

"""The peers of the CUDA kernels. Each returns a function that runs one copy of a workload, and gives its output."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kvplug.cuda.memory import empty, uploaded
from kvplug.dtypes import FLOAT16, INT8, Array
from kvplug_bench.gpu.mla_workload import LATENT, ROTARY, MLADecodeWorkload, MLAPrefillWorkload
from kvplug_bench.gpu.ours import captured, copy_async, rotation
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Implementation
from kvplug_bench.workload import BLOCK_SIZE

if TYPE_CHECKING:
    from torch import Tensor

Run = Callable[[int], "Tensor"]
Peer = Callable[[GpuWorkload, int, str], Run]

FLASHINFER_WORKSPACE_BYTES = 2**28


def attention_peers(work: GpuWorkload) -> dict[str, Peer]:
    """Return the peers that have the workload's op and cache type. FlashInfer is left out unless it is installed."""
    if isinstance(work, MLADecodeWorkload):
        sdpa: dict[str, Peer] = {"SDPA efficient": partial(torch_sdpa_over_latents, backend="EFFICIENT_ATTENTION")}
        flashinfer: dict[str, Peer] = {"FlashInfer": flashinfer_mla} if work.cache == FLOAT16 else {}
    else:
        sdpa = {
            "SDPA flash": partial(torch_sdpa, backend="FLASH_ATTENTION"),
            "SDPA cuDNN": partial(torch_sdpa, backend="CUDNN_ATTENTION"),
        }
        flashinfer = {"FlashInfer": flashinfer_ragged if isinstance(work, MLAPrefillWorkload) else flashinfer_wrapper}
        if work.is_decode:
            flashinfer["FlashInfer XQA"] = flashinfer_xqa
    return (sdpa if work.cache == FLOAT16 else {}) | (flashinfer if importlib.util.find_spec("flashinfer") else {})


def torch_graph(peer: Peer, work: GpuWorkload, copies: int) -> Implementation:
    """Capture a peer in one of torch's CUDA graphs, with the same steps as kvplug's."""
    import torch

    run = peer(work, copies, "cuda")
    for copy in range(copies):
        run(copy)  # compiles and plans, which a capture must not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in rotation(copies):
            output = run(copy)

    def last_output(_owner_of_the_inputs: Run = run) -> Array:
        return output.cpu().numpy().reshape(work.output_shape)

    return Implementation(graph.replay, last_output, len(rotation(copies)))


def device_copy(moved_bytes: int, copies: int) -> Implementation:
    """Return a plain copy, which reads half of the bytes and writes the other half."""
    size = moved_bytes // 2
    pairs = [(uploaded(np.ones(size, INT8)), empty((size,), INT8)) for _ in range(copies)]
    return captured([partial(copy_async, *pair) for pair in pairs], pairs[0][1].download)


def torch_sdpa(work: GpuWorkload, copies: int, device: str, backend: str) -> Run:
    """Run SDPA over dense caches, so it has no pages to gather."""
    from torch.nn.attention.bias import causal_lower_right
    from torch.nn.functional import pad

    query = as_tensor(work.batch_query, device).unflatten(0, (work.batch, -1)).transpose(1, 2)
    keys, values = (
        as_tensor(rows.astype(FLOAT16), device).transpose(0, 1).repeat(copies, work.batch, 1, 1, 1)
        for rows in (work.keys, work.values)
    )
    if backend == "FLASH_ATTENTION":  # it needs values as wide as the keys
        values = pad(values, (0, work.size - work.value_size))
    is_prefill = work.queries == work.context
    mask = None
    if not (is_prefill or work.is_decode):
        # Only the flash kernel takes this mask by name. For another, torch would build it again in every run.
        shown = query.new_ones(work.queries, work.context).tril(work.context - work.queries).bool()
        mask = causal_lower_right(work.queries, work.context) if backend == "FLASH_ATTENTION" else shown

    def run(copy: int) -> Tensor:
        output = _sdpa(backend, query, keys[copy], values[copy], mask, is_causal=is_prefill, enable_gqa=True)
        return output.transpose(1, 2)[..., : work.value_size]

    return run


def torch_sdpa_over_latents(work: GpuWorkload, copies: int, device: str, backend: str) -> Run:
    """Run SDPA with a token's heads as the queries of one head, so that it too reads each latent row once."""
    query = as_tensor(work.batch_query, device).unsqueeze(1)
    keys = as_tensor(work.keys.astype(FLOAT16), device).transpose(0, 1).repeat(copies, work.batch, 1, 1, 1)
    return lambda copy: _sdpa(backend, query, keys[copy], keys[copy, ..., :LATENT])


def flashinfer_wrapper(work: GpuWorkload, copies: int, device: str) -> Run:
    """Run FlashInfer's paged wrapper. Its planning, on the host, is not timed."""
    flashinfer = importlib.import_module("flashinfer")
    query, caches, workspace = _paged(work, copies, device)
    bounds = as_tensor(work.cu_seqlens_q, device)
    pages = bounds // work.queries * work.pages, as_tensor(work.block_table(0).ravel(), device)
    last_page = as_tensor((work.seq_lens - 1) % BLOCK_SIZE + 1, device)
    layout = (*pages, last_page, work.heads, work.kv_heads, work.size, BLOCK_SIZE)
    types = {"q_data_type": query.dtype, "kv_data_type": caches[0][0].dtype}
    if work.is_decode:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*layout, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(bounds, *layout, causal=True, **types)
    return lambda copy: wrapper.run(query, caches[copy])


def flashinfer_xqa(work: GpuWorkload, copies: int, device: str) -> Run:
    attend = importlib.import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache
    query, caches, workspace = _paged(work, copies, device)
    table = as_tensor(work.block_table(0), device)
    lengths = as_tensor(work.seq_lens, device)
    return lambda copy: attend(query, caches[copy], workspace, table, lengths, work.context, work.size**-0.5)


def flashinfer_mla(work: GpuWorkload, copies: int, device: str) -> Run:
    query, caches, workspace = _paged(work, copies, device)
    bounds, table, lengths = (
        as_tensor(x, device) for x in (work.cu_seqlens_q, work.block_table(0).ravel(), work.seq_lens)
    )
    wrapper = importlib.import_module("flashinfer").mla.BatchMLAPagedAttentionWrapper(workspace)
    sizes = work.heads, LATENT, ROTARY, BLOCK_SIZE
    wrapper.plan(bounds, bounds * work.pages, table, lengths, *sizes, False, work.size**-0.5, query.dtype, query.dtype)
    parts = [(*query.split(LATENT, -1), *cache.squeeze(2).split(LATENT, -1)) for (cache,) in caches]
    return lambda copy: wrapper.run(*parts[copy])


def flashinfer_ragged(work: GpuWorkload, copies: int, device: str) -> Run:
    """Run FlashInfer's ragged wrapper. Joining the keys is not timed."""
    query, _, workspace = _paged(work, 0, device)
    keys, values = (
        as_tensor(x.astype(FLOAT16), device).repeat(copies, work.batch, 1, 1) for x in (work.keys, work.values)
    )
    bounds = as_tensor(work.cu_seqlens_q, device)
    wrapper = importlib.import_module("flashinfer").BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
    options = {"head_dim_vo": work.value_size, "causal": True, "q_data_type": query.dtype}
    wrapper.plan(bounds, bounds, work.heads, work.kv_heads, work.size, **options)
    return lambda copy: wrapper.run(query, keys[copy], values[copy])


def _sdpa(backend: str, *tensors: Any, **options: Any) -> Tensor:
    from torch.nn import attention, functional

    with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
        return functional.scaled_dot_product_attention(*tensors, **options)


def _paged(work: GpuWorkload, copies: int, device: str) -> tuple[Tensor, list[Any], Tensor]:
    import torch

    one = [as_tensor(cache, device) for cache in work.paged_caches]
    caches = [tuple(cache.repeat(work.batch, 1, 1, 1) for cache in one) for _ in range(copies)]
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return as_tensor(work.batch_query, device), caches, workspace


def as_tensor(array: Array, device: str = "cpu") -> Tensor:
    """Return the array as a tensor, which on the CPU shares its memory. torch cannot convert bfloat16 or fp8."""
    import torch

    return torch.from_numpy(array.view("u1")).to(device).view(getattr(torch, array.dtype.name))

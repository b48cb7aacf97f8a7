"""Each contestant makes one run for each copy of the cache. A run returns the output, `[queries, heads, size]`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import helper

from kvplug.dtypes import Array
from kvplug.memory import aligned_zeros
from kvplug.ops import DOMAIN, OPSET
from kvplug.ort.binding import bind
from kvplug.ort.one_op import value_info
from kvplug.ort.session import create_cpu_session, quiet_options
from kvplug_cli.bench.workload import BLOCK_SIZE, Workload

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

Run = Callable[[], Array]
Contestant = Callable[[Workload, int, int], list[Run]]


def kvplug_ops(work: Workload, copies: int, threads: int, spare_blocks: int = 0) -> list[Run]:
    """ReshapeAndCache, then XQAAttention, over shuffled blocks."""
    table, slots = shuffled_blocks(work.context, spare_blocks)

    def paged(rows: Array) -> Array:
        cache = aligned_zeros((len(table) + spare_blocks, BLOCK_SIZE, *rows.shape[1:]), rows.dtype)
        cache.fill(0)  # all of the pool is in memory, as it is in a server that has run for a while
        cache.reshape(-1, *rows.shape[1:])[slots[: -work.queries]] = rows[: -work.queries]
        return cache

    inputs = {
        "query": work.query,
        "key": work.keys[-work.queries :],
        "value": work.values[-work.queries :],
        "slots": slots[-work.queries :],
        "table": table[None],
        "lengths": np.array([work.context], np.int32),
        "bounds": np.array([0, work.queries], np.int32),
    }
    nodes = [
        helper.make_node("ReshapeAndCache", ["key", "k", "slots", "value", "v"], ["k.out", "v.out"], domain=DOMAIN),
        helper.make_node(
            "XQAAttention", ["query", "k.out", "v.out", "table", "lengths", "bounds"], ["output"], domain=DOMAIN
        ),
    ]
    caches = [{"k": paged(work.keys), "v": paged(work.values)} for _ in range(copies)]
    return onnx_runs(nodes, inputs, caches, work.query.shape, threads)


def group_query_attention(work: Workload, copies: int, threads: int) -> list[Run]:
    """ONNX Runtime's own op, with past and present in one buffer."""
    inputs = {
        "query": work.query.reshape(1, work.queries, -1),
        "key": work.keys[-work.queries :].reshape(1, work.queries, -1),
        "value": work.values[-work.queries :].reshape(1, work.queries, -1),
        "last": np.array([work.context - 1], np.int32),
        "total": np.array(work.context, np.int32),
    }
    node = helper.make_node(
        "GroupQueryAttention",
        ["query", "key", "value", "k", "v", "last", "total"],
        ["output", "k.out", "v.out"],
        domain="com.microsoft",
        num_heads=work.heads,
        kv_num_heads=work.kv_heads,
    )
    caches = [{"k": heads_first(work.keys), "v": heads_first(work.values)} for _ in range(copies)]
    runs = onnx_runs([node], inputs, caches, inputs["query"].shape, threads)
    return [partial(lambda run: run().reshape(work.query.shape), run) for run in runs]


def torch_sdpa(work: Workload, copies: int, threads: int, fold_group: bool = False) -> list[Run]:
    """Attention alone: it is not charged for appending to a cache."""
    import torch

    torch.set_num_threads(threads)
    query = torch.from_numpy(heads_first(work.query))
    if fold_group:
        query = query.reshape(1, work.kv_heads, -1, work.size)

    def run(keys: torch.Tensor, values: torch.Tensor) -> Array:
        output = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, is_causal=not work.is_decode, enable_gqa=not fold_group
        )
        return output.numpy().reshape(work.heads, work.queries, work.size).swapaxes(0, 1)

    return [
        partial(run, torch.from_numpy(heads_first(work.keys)), torch.from_numpy(heads_first(work.values)))
        for _ in range(copies)
    ]


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def peers(work: Workload) -> dict[str, Contestant]:
    found: dict[str, Contestant] = {"GroupQueryAttention": group_query_attention}
    if has_torch():
        found["torch SDPA"] = torch_sdpa
        if work.is_decode:
            # With one token, a group's heads can pose as the tokens of one head, which reads the cache once.
            found["torch SDPA, group folded"] = partial(torch_sdpa, fold_group=True)
    return found


def shuffled_blocks(context: int, spare_blocks: int = 0) -> tuple[Array, Array]:
    """One sequence's blocks, and the slot of each of its tokens."""
    used = -(-context // BLOCK_SIZE)
    table = np.random.default_rng(0).permutation(used + spare_blocks)[:used].astype(np.int32)
    positions = np.arange(context, dtype=np.int32)
    return table, table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


def heads_first(rows: Array) -> Array:
    array = aligned_zeros((1, rows.shape[1], rows.shape[0], rows.shape[2]), rows.dtype)
    array[0] = rows.swapaxes(0, 1)
    return array


def onnx_runs(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Array],
    caches: Sequence[Mapping[str, Array]],
    shape: tuple[int, ...],
    threads: int,
) -> list[Run]:
    """The nodes give `output`, which has `shape`, and update each cache `X` in place as `X.out`."""
    output = np.empty(shape, np.float32)
    bound = [
        ({**inputs, **cache}, {"output": output} | {f"{name}.out": array for name, array in cache.items()})
        for cache in caches
    ]
    session = _session(nodes, *bound[0], threads)

    def prepare(fed: Mapping[str, Array], written: Mapping[str, Array]) -> Run:
        binding = session.io_binding()
        bind(binding, fed, written)

        def run(_alive: object = fed) -> Array:
            session.run_with_iobinding(binding)
            return output

        return run

    return [prepare(*pair) for pair in bound]


def _session(
    nodes: Sequence[onnx.NodeProto], inputs: Mapping[str, Array], outputs: Mapping[str, Array], threads: int
) -> InferenceSession:
    def described(arrays: Mapping[str, Array]) -> list[onnx.ValueInfoProto]:
        return [value_info(name, array.dtype, array.shape) for name, array in arrays.items()]

    opsets = [helper.make_opsetid(*opset) for opset in (("", 21), (DOMAIN, OPSET), ("com.microsoft", 1))]
    graph = helper.make_graph(nodes, "bench", described(inputs), described(outputs))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return create_cpu_session(model.SerializeToString(), quiet_options(threads))

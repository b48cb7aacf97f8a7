"""The ops as functions of tensors. Keywords are their attributes. An op with one output returns it alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.ops import OPS
from kvplug.torch.calls import TorchCall
from kvplug.torch.eager import run
from kvplug.torch.symbolic import emit


def reshape_and_cache(
    key: Tensor,
    key_cache: Tensor,
    slot_mapping: Tensor,
    value: Tensor | None = None,
    value_cache: Tensor | None = None,
    **attributes: Any,
) -> Any:
    """Write the caches in place, and return them. Attend over what it returns, and return that from your module."""
    if value is None and value_cache is None:
        attributes.setdefault("has_value", 0)
    return _call("ReshapeAndCache", (key, key_cache, slot_mapping, value, value_cache), attributes)


def xqa_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    tree_mask: Tensor | None = None,
    **attributes: Any,
) -> Any:
    """Return the output, or with `return_lse` the output and `lse`."""
    inputs = (query, key_cache, value_cache, block_table, seq_lens, cu_seqlens_q, tree_mask)
    return _call("XQAAttention", inputs, attributes)


def mla_prefill(
    q: Tensor,
    k_nope: Tensor,
    v: Tensor,
    latent_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cache_offsets: Tensor | None = None,
    **attributes: Any,
) -> Any:
    """Return the output, or with `return_lse` the output and `lse`."""
    inputs = (q, k_nope, v, latent_cache, block_table, cu_seqlens_q, cu_seqlens_k, cache_offsets)
    return _call("MLAPrefill", inputs, attributes)


def mla_decode(
    q: Tensor,
    latent_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    tree_mask: Tensor | None = None,
    **attributes: Any,
) -> Any:
    """Return the output, or with `return_lse` the output and `lse`."""
    return _call("MLADecode", (q, latent_cache, block_table, seq_lens, cu_seqlens_q, tree_mask), attributes)


def merge_attention(output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor) -> Any:
    """Return the output and `lse`."""
    return _call("MergeAttention", (output_a, lse_a, output_b, lse_b), {})


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    state: Tensor,
    initial_state_slots: Tensor,
    state_slot_mapping: Tensor,
    cu_seqlens_q: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Any:
    """Return the output and the pool `state`, written in place. Return that pool from your module."""
    inputs = (input, weight, state, initial_state_slots, state_slot_mapping, cu_seqlens_q, bias)
    return _call("CausalConv1d", inputs, attributes)


def gated_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    state: Tensor,
    initial_state_slots: Tensor,
    state_slot_mapping: Tensor,
    cu_seqlens_q: Tensor,
    beta: Tensor | None = None,
    **attributes: Any,
) -> Any:
    """Return the output and the pool `state`, written in place. Return that pool from your module."""
    inputs = (query, key, value, log_decay, state, initial_state_slots, state_slot_mapping, cu_seqlens_q, beta)
    return _call("GatedLinearAttention", inputs, attributes)


@torch.compiler.disable(recursive=True)  # type: ignore[untyped-decorator]
def _call(op: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Tensor | tuple[Tensor, ...]:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise KvplugError(f"{op}: TorchScript cannot trace it. Use torch.onnx.export with dynamo=True.")
    call = TorchCall(OPS[op], inputs, attributes)
    outputs = emit(call) if torch.compiler.is_exporting() else run(call)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)

"""The ops as functions.

Arrays are dense, and have `__dlpack__` or `__cuda_array_interface__`. Each call puts its work on `stream` and returns
without waiting. `check=True` first waits, and names any bad index. Other keywords are the op's attributes.
"""

from typing import Any

from kvplug.cuda.run import run_op, workspace_bytes
from kvplug.ops import OPS


def reshape_and_cache(
    key: Any,
    key_cache: Any,
    slot_mapping: Any,
    value: Any = None,
    value_cache: Any = None,
    *,
    stream: Any = None,
    check: bool = False,
    **attributes: Any,
) -> None:
    """Write each token's key and value to its slot of the caches, in place."""
    attributes.setdefault("has_value", int(value is not None or value_cache is not None))
    inputs = (key, key_cache, slot_mapping, value, value_cache)
    run_op(OPS["ReshapeAndCache"], inputs, (key_cache, value_cache), attributes, stream=stream, check=check)


def xqa_attention(
    query: Any,
    key_cache: Any,
    value_cache: Any,
    block_table: Any,
    seq_lens: Any,
    cu_seqlens_q: Any,
    tree_mask: Any = None,
    *,
    output: Any,
    lse: Any = None,
    workspace: Any = None,
    stream: Any = None,
    check: bool = False,
    **attributes: Any,
) -> None:
    """Attend over the paged cache, into `output` and `lse`. Without a `workspace`, one is borrowed from a pool."""
    attributes.setdefault("return_lse", int(lse is not None))
    inputs = (query, key_cache, value_cache, block_table, seq_lens, cu_seqlens_q, tree_mask)
    run_op(OPS["XQAAttention"], inputs, (output, lse), attributes, workspace=workspace, stream=stream, check=check)


def xqa_workspace_bytes(
    query: Any,
    key_cache: Any,
    value_cache: Any,
    block_table: Any,
    seq_lens: Any,
    cu_seqlens_q: Any,
    tree_mask: Any = None,
    **attributes: Any,
) -> int:
    """Return the workspace size that `xqa_attention` needs for these inputs, or for fewer tokens or sequences."""
    inputs = (query, key_cache, value_cache, block_table, seq_lens, cu_seqlens_q, tree_mask)
    return workspace_bytes(OPS["XQAAttention"], inputs, attributes)


def mla_prefill(
    q: Any,
    k_nope: Any,
    v: Any,
    latent_cache: Any,
    block_table: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    cache_offsets: Any = None,
    *,
    output: Any,
    lse: Any = None,
    workspace: Any = None,
    stream: Any = None,
    check: bool = False,
    **attributes: Any,
) -> None:
    """Attend over up-projected keys and the cache's rotary keys, into `output` and `lse`."""
    attributes.setdefault("return_lse", int(lse is not None))
    inputs = (q, k_nope, v, latent_cache, block_table, cu_seqlens_q, cu_seqlens_k, cache_offsets)
    run_op(OPS["MLAPrefill"], inputs, (output, lse), attributes, workspace=workspace, stream=stream, check=check)


def mla_prefill_workspace_bytes(*inputs: Any, **attributes: Any) -> int:
    """Return the workspace size that `mla_prefill` needs for these inputs, or for fewer tokens or sequences."""
    return workspace_bytes(OPS["MLAPrefill"], inputs, attributes)


def mla_decode(
    q: Any,
    latent_cache: Any,
    block_table: Any,
    seq_lens: Any,
    cu_seqlens_q: Any,
    tree_mask: Any = None,
    *,
    output: Any,
    lse: Any = None,
    workspace: Any = None,
    stream: Any = None,
    check: bool = False,
    **attributes: Any,
) -> None:
    """Attend over the latent cache with absorbed queries, into `output` and `lse`."""
    attributes.setdefault("return_lse", int(lse is not None))
    inputs = (q, latent_cache, block_table, seq_lens, cu_seqlens_q, tree_mask)
    run_op(OPS["MLADecode"], inputs, (output, lse), attributes, workspace=workspace, stream=stream, check=check)


def mla_decode_workspace_bytes(*inputs: Any, **attributes: Any) -> int:
    """Return the workspace size that `mla_decode` needs for these inputs, or for fewer tokens or sequences."""
    return workspace_bytes(OPS["MLADecode"], inputs, attributes)


def merge_attention(
    output_a: Any, lse_a: Any, output_b: Any, lse_b: Any, *, output: Any, lse: Any, stream: Any = None
) -> None:
    """Join attention over two disjoint sets of keys, into `output` and `lse`."""
    run_op(OPS["MergeAttention"], (output_a, lse_a, output_b, lse_b), (output, lse), {}, stream=stream)


def causal_conv1d(
    input: Any,
    weight: Any,
    state: Any,
    initial_state_slots: Any,
    state_slot_mapping: Any,
    cu_seqlens_q: Any,
    bias: Any = None,
    *,
    output: Any,
    stream: Any = None,
    check: bool = False,
    **attributes: Any,
) -> None:
    """Convolve each sequence, into `output`, and write the pool `state` in place."""
    inputs = (input, weight, state, initial_state_slots, state_slot_mapping, cu_seqlens_q, bias)
    run_op(OPS["CausalConv1d"], inputs, (output, state), attributes, stream=stream, check=check)


def gated_linear_attention(
    query: Any,
    key: Any,
    value: Any,
    log_decay: Any,
    state: Any,
    initial_state_slots: Any,
    state_slot_mapping: Any,
    cu_seqlens_q: Any,
    beta: Any = None,
    *,
    output: Any,
    stream: Any = None,
    check: bool = False,
    **attributes: Any,
) -> None:
    """Run the gated delta rule, or without `beta` Mamba-2, into `output`, and write the pool `state` in place."""
    inputs = (query, key, value, log_decay, state, initial_state_slots, state_slot_mapping, cu_seqlens_q, beta)
    run_op(OPS["GatedLinearAttention"], inputs, (output, state), attributes, stream=stream, check=check)

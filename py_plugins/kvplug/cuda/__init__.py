"""kvplug's ops on NVIDIA GPUs, called directly on any library's arrays."""

from kvplug.cuda.functions import (
    causal_conv1d,
    gated_linear_attention,
    merge_attention,
    mla_decode,
    mla_decode_workspace_bytes,
    mla_prefill,
    mla_prefill_workspace_bytes,
    reshape_and_cache,
    xqa_attention,
    xqa_workspace_bytes,
)

__all__ = [
    "causal_conv1d",
    "gated_linear_attention",
    "merge_attention",
    "mla_decode",
    "mla_decode_workspace_bytes",
    "mla_prefill",
    "mla_prefill_workspace_bytes",
    "reshape_and_cache",
    "xqa_attention",
    "xqa_workspace_bytes",
]

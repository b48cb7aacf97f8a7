"""kvplug's ops for torch modules. They run in eager mode, and `torch.onnx.export` writes them as our nodes."""

from kvplug.errors import require

require("torch", "kvplug.torch", extra="export")

from kvplug.torch.functions import (  # noqa: E402
    causal_conv1d,
    gated_linear_attention,
    merge_attention,
    mla_decode,
    mla_prefill,
    reshape_and_cache,
    xqa_attention,
)

__all__ = [
    "causal_conv1d",
    "gated_linear_attention",
    "merge_attention",
    "mla_decode",
    "mla_prefill",
    "reshape_and_cache",
    "xqa_attention",
]

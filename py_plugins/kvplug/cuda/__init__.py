"""kvplug's ops on NVIDIA GPUs, called directly on any library's arrays."""

from kvplug.cuda.functions import merge_attention, reshape_and_cache, xqa_attention, xqa_workspace_bytes

__all__ = ["merge_attention", "reshape_and_cache", "xqa_attention", "xqa_workspace_bytes"]

"""The ops as functions.

Arrays are dense, and have `__dlpack__` or `__cuda_array_interface__`. Each call puts its work on `stream` and returns
without waiting. `check=True` first waits, and names any bad index. Other keywords are the op's attributes.
"""

from typing import Any

from kvplug.cuda.run import run_op, workspace_bytes
from kvplug.ops.merge_attention import MERGE_ATTENTION
from kvplug.ops.reshape_and_cache import RESHAPE_AND_CACHE
from kvplug.ops.xqa_attention import XQA_ATTENTION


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
    run_op(RESHAPE_AND_CACHE, inputs, (key_cache, value_cache), attributes, stream=stream, check=check)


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
    run_op(XQA_ATTENTION, inputs, (output, lse), attributes, workspace=workspace, stream=stream, check=check)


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
    """What `xqa_attention` needs for inputs of these types and shapes, and for any with fewer tokens or sequences."""
    inputs = (query, key_cache, value_cache, block_table, seq_lens, cu_seqlens_q, tree_mask)
    return workspace_bytes(XQA_ATTENTION, inputs, attributes)


def merge_attention(
    output_a: Any, lse_a: Any, output_b: Any, lse_b: Any, *, output: Any, lse: Any, stream: Any = None
) -> None:
    """Join attention over two disjoint sets of keys, into `output` and `lse`."""
    run_op(MERGE_ATTENTION, (output_a, lse_a, output_b, lse_b), (output, lse), {}, stream=stream)

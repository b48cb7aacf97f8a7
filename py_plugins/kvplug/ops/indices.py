"""Checks of index values. plugins/ort/indices.cpp applies the same rules where there is no Python."""

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError


def check_slots(slot_mapping: Array, capacity: int) -> None:
    if (past := np.flatnonzero(slot_mapping >= capacity)).size:
        token = past[0]
        raise KvplugError(f"slot_mapping[{token}] is {slot_mapping[token]}, but the cache has {capacity} slots.")
    written = np.sort(slot_mapping[slot_mapping >= 0])
    if (twice := written[1:][written[1:] == written[:-1]]).size:
        raise KvplugError(f"slot_mapping holds slot {twice[0]} twice, but each token needs a slot of its own.")


def check_bounds(cu_seqlens_q: Array, tokens: int) -> None:
    if cu_seqlens_q[0] != 0:
        raise KvplugError(f"cu_seqlens_q[0] is {cu_seqlens_q[0]}, but must be 0.")
    if (wrong := np.flatnonzero((cu_seqlens_q[1:] < cu_seqlens_q[:-1]) | (cu_seqlens_q[1:] > tokens))).size:
        at = wrong[0] + 1
        raise KvplugError(
            f"cu_seqlens_q[{at}] is {cu_seqlens_q[at]}, but must be from {cu_seqlens_q[at - 1]} "
            f"(the bound before it) to {tokens} (the step's tokens)."
        )


def check_sequences(
    block_table: Array,
    seq_lens: Array,
    cu_seqlens_q: Array,
    *,
    num_blocks: int,
    block_size: int,
    causal: bool = True,
    window: int = 0,
) -> None:
    """Check each length, and the table entries that the sequence's queries will use."""
    room = block_table.shape[1] * block_size
    for b, (length, count) in enumerate(zip(seq_lens.tolist(), np.diff(cu_seqlens_q).tolist(), strict=True)):
        if not 0 <= length <= room:
            raise KvplugError(f"seq_lens[{b}] is {length}, but must be from 0 to {room}, all that block_table holds.")
        if causal and count > length:
            raise KvplugError(
                f"seq_lens[{b}] is {length}, but must count the {count} tokens that cu_seqlens_q gives the sequence."
            )
        if not count:
            continue
        first = max(0, length - count - window + 1) // block_size if window else 0
        used = block_table[b, first : -(-length // block_size)]
        if (wrong := np.flatnonzero((used < 0) | (used >= num_blocks))).size:
            raise KvplugError(
                f"block_table[{b}, {first + wrong[0]}] is {used[wrong[0]]}, but the cache has {num_blocks} blocks."
            )

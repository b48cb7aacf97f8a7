"""Checks of index values. plugins/ort/indices.cpp applies the same rules where there is no Python."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ops.schema import Call


def check_slots(slot_mapping: Array, capacity: int) -> None:
    if (past := np.flatnonzero(slot_mapping >= capacity)).size:
        token = past[0]
        raise KvplugError(f"slot_mapping[{token}] is {slot_mapping[token]}, but the cache has {capacity} slots.")
    written = np.sort(slot_mapping[slot_mapping >= 0])
    if (twice := written[1:][written[1:] == written[:-1]]).size:
        raise KvplugError(f"slot_mapping holds slot {twice[0]} twice, but each token needs a slot of its own.")


def check_bounds(name: str, bounds: Array, rows: int, what: str = "tokens") -> None:
    if bounds[0] != 0:
        raise KvplugError(f"{name}[0] is {bounds[0]}, but must be 0.")
    if (wrong := np.flatnonzero((bounds[1:] < bounds[:-1]) | (bounds[1:] > rows))).size:
        at = wrong[0] + 1
        raise KvplugError(
            f"{name}[{at}] is {bounds[at]}, but must be from {bounds[at - 1]} "
            f"(the bound before it) to {rows} (the step's {what})."
        )


@dataclass(frozen=True)
class BlockTable:
    entries: Array
    num_blocks: int
    block_size: int

    @property
    def capacity(self) -> int:
        return int(self.entries.shape[1]) * self.block_size

    def check_used(self, b: int, count: int, length: int, window: int, offset: int = 0) -> None:
        """Check the table entries that the `count` queries of sequence `b` will read."""
        if not (count and length):
            return
        first_key = max(0, length - count - window + 1) if window else 0
        first = (offset + first_key) // self.block_size
        used = self.entries[b, first : (offset + length - 1) // self.block_size + 1]
        if (wrong := np.flatnonzero((used < 0) | (used >= self.num_blocks))).size:
            raise KvplugError(
                f"block_table[{b}, {first + wrong[0]}] is {used[wrong[0]]}, but the cache has {self.num_blocks} blocks."
            )


def check_sequences(
    table: BlockTable, seq_lens: Array, cu_seqlens_q: Array, causal: bool = True, window: int = 0
) -> None:
    for b, (length, count) in enumerate(zip(seq_lens.tolist(), np.diff(cu_seqlens_q).tolist(), strict=True)):
        if not 0 <= length <= table.capacity:
            raise KvplugError(
                f"seq_lens[{b}] is {length}, but must be from 0 to {table.capacity}, all that block_table holds."
            )
        if causal and count > length:
            raise KvplugError(
                f"seq_lens[{b}] is {length}, but must count the {count} tokens that cu_seqlens_q gives the sequence."
            )
        table.check_used(b, count, length, window)


def check_paged_step(call: Call, indices: Mapping[str, Array]) -> None:
    """Check the indices of an op whose keys are each sequence's first `seq_lens` positions."""
    bounds = indices["cu_seqlens_q"]
    check_bounds("cu_seqlens_q", bounds, call.known_sizes["tokens"])
    check_sequences(
        _table(call, indices), indices["seq_lens"], bounds, call.attributes["causal"], call.attributes["window"]
    )


def check_packed_step(call: Call, indices: Mapping[str, Array]) -> None:
    """Check the indices of MLAPrefill, whose keys are packed, and lie in the cache from `cache_offsets` on."""
    check_bounds("cu_seqlens_q", indices["cu_seqlens_q"], call.known_sizes["tokens"])
    check_bounds("cu_seqlens_k", indices["cu_seqlens_k"], call.known_sizes["keys"], "keys")
    table = _table(call, indices)
    counts, lengths = (np.diff(indices[name]).tolist() for name in ("cu_seqlens_q", "cu_seqlens_k"))
    offsets = indices["cache_offsets"].tolist() if "cache_offsets" in indices else [0] * len(counts)
    for b, (count, length, offset) in enumerate(zip(counts, lengths, offsets, strict=True)):
        if length > table.capacity:
            raise KvplugError(f"cu_seqlens_k gives sequence {b} {length} keys, but block_table holds {table.capacity}.")
        if not 0 <= offset <= table.capacity - length:
            raise KvplugError(
                f"cache_offsets[{b}] is {offset}, but must be from 0 to {table.capacity - length}: "
                f"the sequence has {length} keys, and block_table holds {table.capacity}."
            )
        table.check_used(b, count, length, call.attributes["window"], offset)


def _table(call: Call, indices: Mapping[str, Array]) -> BlockTable:
    return BlockTable(indices["block_table"], call.known_sizes["num_blocks"], call.known_sizes["block_size"])

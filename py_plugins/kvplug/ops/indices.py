"""Checks of index values. plugins/ort/indices.cpp applies the same rules where there is no Python.

They work on lists: for the few values of a decode step, a NumPy call costs more than the whole loop.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ops.schema import Call


def check_slots(slot_mapping: Array, capacity: int, name: str = "slot_mapping", holder: str = "cache") -> None:
    slots = slot_mapping.tolist()
    if max(slots, default=-1) >= capacity:
        token = next(token for token, slot in enumerate(slots) if slot >= capacity)
        raise KvplugError(f"{name}[{token}] is {slots[token]}, but the {holder} has {capacity} slots.")
    written = [slot for slot in slots if slot >= 0]
    if len(set(written)) < len(written):
        twice = next(slot for slot, following in pairwise(sorted(written)) if slot == following)
        raise KvplugError(f"{name} holds slot {twice} twice, but each token needs a slot of its own.")


def check_bounds(name: str, bounds: Array, rows: int, what: str = "tokens") -> None:
    if bounds[0] != 0:
        raise KvplugError(f"{name}[0] is {bounds[0]}, but must be 0.")
    for at, (before, bound) in enumerate(pairwise(bounds.tolist()), 1):
        if not before <= bound <= rows:
            raise KvplugError(
                f"{name}[{at}] is {bound}, but must be from {before} "
                f"(the bound before it) to {rows} (the step's {what})."
            )


def check_state_slots(
    initial_state_slots: Array, state_slot_mapping: Array, cu_seqlens_q: Array, num_slots: int
) -> None:
    """Check the slots that a step reads and writes in a pool of states. `cu_seqlens_q` must have been checked."""
    check_slots(state_slot_mapping, num_slots, "state_slot_mapping", "pool")
    bounds = cu_seqlens_q.tolist()
    writers = {slot: token for token, slot in enumerate(state_slot_mapping.tolist()) if slot >= 0}
    for slot, token in writers.items():
        if token >= bounds[-1]:
            raise KvplugError(f"state_slot_mapping[{token}] is {slot}, but must be negative: that row is padding.")
    for b, (slot, (first, end)) in enumerate(zip(initial_state_slots.tolist(), pairwise(bounds), strict=True)):
        if first == end:
            continue
        if slot >= num_slots:
            raise KvplugError(f"initial_state_slots[{b}] is {slot}, but the pool has {num_slots} slots.")
        if slot in writers and not first <= writers[slot] < end:
            raise KvplugError(
                f"state_slot_mapping[{writers[slot]}] is {slot}, but sequence {b} reads that slot, "
                "so no other sequence may write it."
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
        used = self.entries[b, first : (offset + length - 1) // self.block_size + 1].tolist()
        if used and (min(used) < 0 or max(used) >= self.num_blocks):
            at = next(at for at, block in enumerate(used) if not 0 <= block < self.num_blocks)
            raise KvplugError(
                f"block_table[{b}, {first + at}] is {used[at]}, but the cache has {self.num_blocks} blocks."
            )


def check_sequences(
    table: BlockTable, seq_lens: Array, cu_seqlens_q: Array, causal: bool = True, window: int = 0
) -> None:
    for b, (length, count) in enumerate(zip(seq_lens.tolist(), _counts(cu_seqlens_q), strict=True)):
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
    counts, lengths = (_counts(indices[name]) for name in ("cu_seqlens_q", "cu_seqlens_k"))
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


def _counts(bounds: Array) -> list[int]:
    return [end - start for start, end in pairwise(bounds.tolist())]


def _table(call: Call, indices: Mapping[str, Array]) -> BlockTable:
    return BlockTable(indices["block_table"], call.known_sizes["num_blocks"], call.known_sizes["block_size"])

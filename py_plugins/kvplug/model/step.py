"""Packing sequences into a step, and padding and checking it by the model's spec."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.spec import STEP_INPUTS, CacheSize, ModelSpec, Step
from kvplug.ops.indices import BlockTable, check_bounds, check_sequences, check_slots, check_state_slots

# Up to about this many tokens a step is bound by reading the weights, so drafts and padding cost little.
MEMORY_BOUND_TOKENS = 64


class Segment(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # the position of the first of them
    blocks: Sequence[int]  # none, if no layer keeps all of a sequence
    logits: int = 1  # how many of the last tokens need logits
    # For a tree of drafts: the index in `tokens` of each one's parent, or -1 if it follows what is cached.
    parents: Sequence[int] | None = None
    # For recurrent layers: the slot that takes the sequence's state after the last token. -1: none does.
    slot: int | None = None
    # The slot that has its state before the first token. By default `slot`, unless the sequence starts here.
    initial_slot: int | None = None
    # Further slots to write, by the index in `tokens` after which each takes the state.
    snapshots: Mapping[int, int] | None = None
    # The blocks of window layers, if those have their own. Any behind the window may be -1.
    window_blocks: Sequence[int] = ()

    def part(self, first: int, end: int) -> "Segment":
        """Return the segment of `tokens[first:end]`, with one row of logits. It follows the part before it."""
        part = self._replace(tokens=self.tokens[first:end], start=self.start + first, logits=1, parents=None)
        if self.slot is None:
            return part
        snapshots = self.snapshots or {}
        return part._replace(
            initial_slot=snapshots.get(first - 1, self.slot) if first else self.initial_slot,
            snapshots={index - first: slot for index, slot in snapshots.items() if first <= index < end},
        )


def pack_step(segments: Sequence[Segment], block_size: int) -> Step:
    """Return the step that runs these segments, one after another."""
    # Lists, because for the few values of a decode step a NumPy call costs more than the whole loop.
    ids: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    lengths = []
    bounds = [0]
    for segment in segments:
        ids.extend(segment.tokens)
        lengths.append(segment.start + len(segment.tokens))
        positions.extend(range(segment.start, lengths[-1]))
        logit_rows.extend(range(len(ids) - segment.logits, len(ids)))
        bounds.append(len(ids))
    blocks = [segment.blocks for segment in segments]
    window_blocks = [segment.window_blocks for segment in segments]
    width = max(1, *map(len, blocks), *map(len, window_blocks))
    step = Step(
        input_ids=np.array(ids, np.int64),
        position_ids=np.array(positions, np.int64),
        slot_mapping=_slot_mapping(segments, blocks, block_size),
        block_table=_block_table(blocks, width),
        seq_lens=np.array(lengths, np.int32),
        cu_seqlens_q=np.array(bounds, np.int32),
        logit_rows=np.array(logit_rows, np.int64),
    )
    if any(window_blocks):
        step = step._replace(
            window_slot_mapping=_slot_mapping(segments, window_blocks, block_size),
            window_block_table=_block_table(window_blocks, width),
        )
    if any(segment.slot is not None for segment in segments):
        step = _with_state_slots(step, segments)
    return _with_trees(step, segments) if any(segment.parents for segment in segments) else step


def _slot_mapping(segments: Sequence[Segment], tables: Sequence[Sequence[int]], block_size: int) -> Array:
    slots = [
        blocks[position // block_size] * block_size + position % block_size if len(blocks) else -1
        for segment, blocks in zip(segments, tables, strict=True)
        for position in range(segment.start, segment.start + len(segment.tokens))
    ]
    return np.array(slots, np.int32)


def _block_table(tables: Sequence[Sequence[int]], width: int) -> Array:
    table = np.full((len(tables), width), -1, np.int32)
    for index, blocks in enumerate(tables):
        table[index, : len(blocks)] = blocks
    return table


def _with_state_slots(step: Step, segments: Sequence[Segment]) -> Step:
    reads = []
    writes: list[int] = []
    for segment in segments:
        slot = -1 if segment.slot is None else segment.slot
        default = slot if segment.start else -1
        reads.append(default if segment.initial_slot is None else segment.initial_slot)
        own = [-1] * len(segment.tokens)
        if own:
            own[-1] = slot
        for index, snapshot in (segment.snapshots or {}).items():
            own[index] = snapshot
        writes += own
    return step._replace(initial_state_slots=np.array(reads, np.int32), state_slot_mapping=np.array(writes, np.int32))


def _with_trees(step: Step, segments: Sequence[Segment]) -> Step:
    """Add the tree mask. A draft's slot follows its order in the step, but its position follows its depth."""
    words = -(-max(len(segment.parents or ()) for segment in segments) // 32)
    sees = np.ones((len(step.input_ids), 32 * words), bool)
    positions = step.position_ids.copy()
    for segment, first in zip(segments, step.cu_seqlens_q, strict=False):
        if segment.parents and len(segment.parents) != len(segment.tokens):
            raise KvplugError(f"A tree has {len(segment.tokens)} tokens, but {len(segment.parents)} parents.")
        for index, parent in enumerate(segment.parents or ()):
            if not -1 <= parent < index:
                raise KvplugError(f"The parent of draft {index} is {parent}, but must be from -1 to {index - 1}.")
            sees[first + index] = sees[first + parent] if parent >= 0 else False
            sees[first + index, index] = True
            positions[first + index] = segment.start + sees[first + index].sum() - 1
    return step._replace(position_ids=positions, tree_mask=np.packbits(sees, axis=1, bitorder="little").view("<i4"))


def step_sizes(step: Step) -> dict[str, int]:
    """Return the step's sizes by name, each from the first input that has it, and at least 1."""
    sizes: dict[str, int] = {}
    for name, array in step.inputs().items():
        for dim, size in zip(STEP_INPUTS[name].dims, array.shape, strict=False):
            if dim.name not in sizes:
                sizes[dim.name] = max(size - dim.plus, 1)
    return sizes


def padded(step: Step, **sizes: int) -> Step:
    """Return the step padded, or cut, to the named sizes. New tokens write nothing, and new sequences are empty."""
    sizes = step_sizes(step) | sizes
    arrays = {}
    for name, array in step.inputs().items():
        spec = STEP_INPUTS[name]
        filler = array[-1] if spec.padding is None else spec.padding
        arrays[name] = np.full(spec.shape(sizes), filler, array.dtype)
        shared = tuple(map(slice, map(min, array.shape, arrays[name].shape)))
        arrays[name][shared] = array[shared]
    return Step(**arrays)


def completed(step: Step, model: ModelSpec) -> Step:
    """Return the step with the inputs that the model has. An optional one that the step leaves out is padding.

    The same segments serve any model: one without recurrent layers ignores state slots, one without a pool for window
    layers ignores their blocks, and window layers that are given no blocks of their own use the numbers of the others.
    """
    if step.state_slot_mapping is not None and "state_slot_mapping" not in model.inputs:
        step = step._replace(initial_state_slots=None, state_slot_mapping=None)
    if step.window_block_table is not None and "window_block_table" not in model.inputs:
        step = step._replace(window_slot_mapping=None, window_block_table=None)
    elif step.window_block_table is None and model.window:
        step = step._replace(window_slot_mapping=step.slot_mapping, window_block_table=step.block_table)
    if missing := {name: spec for name, spec in model.inputs.items() if getattr(step, name) is None}:
        sizes = step_sizes(step)
        arrays = {name: np.full(spec.shape(sizes), spec.padding, spec.dtype) for name, spec in missing.items()}
        step = step._replace(**arrays)
    if model.pools:
        _check_continuity(step)
    return step


def checked_step(step: Step, model: ModelSpec, size: CacheSize, block_size: int) -> Step:
    """Check a step, and return it with all the inputs of the model.

    A bad step is refused as a whole. Left to the ops, one layer's cache would be written before the next op refused.
    """
    step = completed(step, model)
    sizes = step_sizes(step) | {"vocab_size": model.vocab_size, "max_context": model.max_context}
    for name, array in step.inputs().items():
        if name not in model.inputs:
            option = STEP_INPUTS[name].added_by
            raise KvplugError(f"The step has a {name}, but the model takes none. Export or rewrite it with {option}.")
        _check_input(name, array, sizes)
    bounds = step.cu_seqlens_q
    check_bounds("cu_seqlens_q", bounds, sizes["tokens"])
    if model.has_full_caches:
        check_slots(step.slot_mapping, size.num_blocks * block_size)
        check_sequences(BlockTable(step.block_table, size.num_blocks, block_size), step.seq_lens, bounds)
    if step.window_slot_mapping is not None and step.window_block_table is not None:
        check_slots(step.window_slot_mapping, size.num_window_blocks * block_size)
        table = BlockTable(step.window_block_table, size.num_window_blocks, block_size)
        check_sequences(table, step.seq_lens, bounds, window=model.window)
    if step.initial_state_slots is not None and step.state_slot_mapping is not None:
        check_state_slots(step.initial_state_slots, step.state_slot_mapping, bounds, size.num_slots)
        if step.tree_mask is not None and (step.tree_mask != -1).any():
            raise KvplugError("The step has a tree of drafts, but recurrent layers can verify only a chain.")
    return step


def check_row_count(step: Step, count: int) -> None:
    if count != len(step.logit_rows):
        raise KvplugError(f"The step has {len(step.logit_rows)} rows of logits, but settings for {count}.")


def _check_continuity(step: Step) -> None:
    """Refuse a sequence that has a past but reads no state. Its recurrent layers would start again from zeros."""
    assert step.initial_state_slots is not None
    bounds = step.cu_seqlens_q.ravel().tolist()
    sequences = zip(
        step.initial_state_slots.ravel().tolist(), step.seq_lens.ravel().tolist(), bounds, bounds[1:], strict=False
    )
    for index, (slot, length, first, end) in enumerate(sequences):
        if slot < 0 < end - first < length:
            raise KvplugError(
                f"Sequence {index} goes on from position {length - (end - first)}, but reads no recurrent state. "
                "Give each of its segments a slot."
            )


def _check_input(name: str, array: Array, sizes: dict[str, int]) -> None:
    spec = STEP_INPUTS[name]
    shape = spec.shape(sizes)
    if array.dtype != spec.dtype or array.shape != shape or not array.size:
        raise KvplugError(
            f"{name} is {array.dtype} {list(array.shape)}, but must be {spec.dtype} {list(shape)}, and not empty."
        )
    if spec.bound:
        values = array.ravel().tolist()
        limit = sizes[spec.bound]
        if min(values) < 0 or max(values) >= limit:
            wrong = next(value for value in values if not 0 <= value < limit)
            raise KvplugError(f"{name} holds {wrong}, but must be from 0 to {limit - 1}.")

"""Packing sequences into a step, and padding and checking it by the model's spec."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.spec import STATE_SLOT_INPUTS, STEP_INPUTS, ModelSpec, Step
from kvplug.ops.indices import BlockTable, check_bounds, check_sequences, check_slots

# Up to about this many tokens a step is bound by reading the weights, so drafts and padding cost little.
MEMORY_BOUND_TOKENS = 64


class Segment(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # the position of the first of them
    blocks: Sequence[int]
    logits: int = 1  # how many of the last tokens need logits
    # For a tree of drafts: the index in `tokens` of each one's parent, or -1 if it follows what is cached.
    parents: Sequence[int] | None = None
    # For recurrent layers: the slot that takes the sequence's state after the last token. -1: none does.
    slot: int | None = None
    # The slot that has its state before the first token. By default `slot`, unless the sequence starts here.
    initial_slot: int | None = None
    # Further slots to write, by the index in `tokens` after which each takes the state.
    snapshots: Mapping[int, int] | None = None


def pack_step(segments: Sequence[Segment], block_size: int) -> Step:
    """Return the step that runs these segments, one after another."""
    # Lists, because for the few values of a decode step a NumPy call costs more than the whole loop.
    ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    lengths = []
    bounds = [0]
    table = np.full((len(segments), max(len(segment.blocks) for segment in segments)), -1, np.int32)
    for index, segment in enumerate(segments):
        blocks = segment.blocks
        own = range(segment.start, segment.start + len(segment.tokens))
        ids.extend(segment.tokens)
        positions.extend(own)
        slots.extend([blocks[position // block_size] * block_size + position % block_size for position in own])
        logit_rows.extend(range(len(ids) - segment.logits, len(ids)))
        lengths.append(own.stop)
        bounds.append(len(ids))
        table[index, : len(blocks)] = blocks
    step = Step(
        input_ids=np.array(ids, np.int64),
        position_ids=np.array(positions, np.int64),
        slot_mapping=np.array(slots, np.int32),
        block_table=table,
        seq_lens=np.array(lengths, np.int32),
        cu_seqlens_q=np.array(bounds, np.int32),
        logit_rows=np.array(logit_rows, np.int64),
    )
    if any(segment.slot is not None for segment in segments):
        step = _with_state_slots(step, segments)
    return _with_trees(step, segments) if any(segment.parents for segment in segments) else step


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

    A model without recurrent layers ignores state slots, so the same segments serve any model.
    """
    if step.state_slot_mapping is not None and "state_slot_mapping" not in model.inputs:
        step = step._replace(**dict.fromkeys(STATE_SLOT_INPUTS))
    if missing := {name: spec for name, spec in model.inputs.items() if getattr(step, name) is None}:
        sizes = step_sizes(step)
        arrays = {name: np.full(spec.shape(sizes), spec.padding, spec.dtype) for name, spec in missing.items()}
        step = step._replace(**arrays)
    if model.pools:
        _check_continuity(step)
    return step


def checked_step(step: Step, model: ModelSpec, num_blocks: int, block_size: int, num_slots: int = 1) -> Step:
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
    check_slots(step.slot_mapping, num_blocks * block_size)
    check_bounds("cu_seqlens_q", step.cu_seqlens_q, sizes["tokens"])
    check_sequences(BlockTable(step.block_table, num_blocks, block_size), step.seq_lens, step.cu_seqlens_q)
    if model.pools and step.tree_mask is not None and (step.tree_mask != -1).any():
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

"""Packing sequences into a step, and padding and checking it by the model's spec."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.spec import STEP_INPUTS, ModelSpec, Step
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
    for index, (tokens, start, blocks, logits, _) in enumerate(segments):
        own = range(start, start + len(tokens))
        ids.extend(tokens)
        positions.extend(own)
        slots.extend([blocks[position // block_size] * block_size + position % block_size for position in own])
        logit_rows.extend(range(len(ids) - logits, len(ids)))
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
    return _with_trees(step, segments) if any(segment.parents for segment in segments) else step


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
    """Return the step with padding for each optional input that the model has and the step leaves out."""
    missing = {name: spec for name, spec in model.inputs.items() if getattr(step, name) is None}
    if not missing:
        return step
    sizes = step_sizes(step)
    arrays = {name: np.full(spec.shape(sizes), spec.padding, spec.dtype) for name, spec in missing.items()}
    return step._replace(**arrays)


def checked_step(step: Step, model: ModelSpec, num_blocks: int, block_size: int) -> Step:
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
    return step


def check_row_count(step: Step, count: int) -> None:
    if count != len(step.logit_rows):
        raise KvplugError(f"The step has {len(step.logit_rows)} rows of logits, but settings for {count}.")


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

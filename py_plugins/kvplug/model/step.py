"""The inputs of one step of an exported model, its caches aside."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model.folder import Manifest
from kvplug.ops.indices import BlockTable, check_bounds, check_sequences, check_slots


class Segment(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # the position of the first of them
    blocks: Sequence[int]
    logits: int = 1  # how many of the last tokens need logits
    # For a tree of drafts: the index in `tokens` of each one's parent, or -1 if it follows what is cached.
    parents: Sequence[int] | None = None


class Step(NamedTuple):
    input_ids: Array
    position_ids: Array
    slot_mapping: Array
    block_table: Array
    seq_lens: Array
    cu_seqlens_q: Array
    logit_rows: Array
    tree_mask: Array | None = None

    def inputs(self) -> dict[str, Array]:
        return {name: array for name, array in self._asdict().items() if array is not None}

    def with_causal_bits(self) -> "Step":
        """A plain step for a model that takes a tree mask. A token's bits past its own are ignored."""
        return self._replace(tree_mask=np.full((self.input_ids.size, 1), -1, np.int32))


def input_names(manifest: Manifest) -> list[str]:
    return [name for name in Step._fields if name != "tree_mask" or manifest.speculative]


def pack_step(segments: Sequence[Segment], block_size: int) -> Step:
    counts = np.array([len(segment.tokens) for segment in segments])
    starts = np.array([segment.start for segment in segments])
    bounds = np.concatenate([[0], np.cumsum(counts)])
    table = np.full((len(segments), max(len(segment.blocks) for segment in segments)), -1, np.int32)
    for row, segment in zip(table, segments, strict=True):
        row[: len(segment.blocks)] = segment.blocks
    owner = np.repeat(np.arange(len(segments)), counts)
    positions = starts[owner] + np.arange(bounds[-1]) - bounds[owner]
    wanted = [np.arange(end - segment.logits, end) for segment, end in zip(segments, bounds[1:], strict=True)]
    step = Step(
        input_ids=np.array([token for segment in segments for token in segment.tokens], np.int64),
        position_ids=positions.astype(np.int64),
        slot_mapping=(table[owner, positions // block_size] * block_size + positions % block_size).astype(np.int32),
        block_table=table,
        seq_lens=(starts + counts).astype(np.int32),
        cu_seqlens_q=bounds.astype(np.int32),
        logit_rows=np.concatenate(wanted).astype(np.int64),
    )
    return _with_trees(step, segments) if any(segment.parents for segment in segments) else step


def _with_trees(step: Step, segments: Sequence[Segment]) -> Step:
    """A draft is stored in its turn, but its position is that of its depth."""
    words = -(-max(len(segment.parents or ()) for segment in segments) // 32)
    sees, positions = np.ones((len(step.input_ids), 32 * words), bool), step.position_ids.copy()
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


def padded(step: Step, *, tokens: int, batch: int, table_width: int, rows: int) -> Step:
    """The same step in larger shapes. The new tokens write nothing, and the new sequences are empty."""

    def grown(array: Array, shape: tuple[int, ...], filler: int) -> Array:
        result = np.full(shape, filler, array.dtype)
        result[tuple(map(slice, array.shape))] = array
        return result

    return Step(
        input_ids=grown(step.input_ids, (tokens,), 0),
        position_ids=grown(step.position_ids, (tokens,), 0),
        slot_mapping=grown(step.slot_mapping, (tokens,), -1),
        block_table=grown(step.block_table, (batch, table_width), -1),
        seq_lens=grown(step.seq_lens, (batch,), 0),
        cu_seqlens_q=grown(step.cu_seqlens_q, (batch + 1,), step.cu_seqlens_q[-1]),
        logit_rows=np.resize(step.logit_rows, rows),
        tree_mask=None if step.tree_mask is None else grown(step.tree_mask, (tokens, step.tree_mask.shape[1]), -1),
    )


def checked_step(step: Step, manifest: Manifest, num_blocks: int, block_size: int) -> Step:
    """The step with all the inputs of the model.

    A bad step is refused as a whole. Left to the ops, one layer's cache would be written before the next op refused.
    """
    tokens, batch = step.input_ids.size, step.seq_lens.size
    if step.tree_mask is not None and not manifest.speculative:
        raise KvplugError(
            "The step has a tree_mask, but the model takes none. Export or rewrite it with --speculative."
        )
    if step.tree_mask is None and manifest.speculative:
        step = step.with_causal_bits()
    shapes = {
        "block_table": (batch, step.block_table.size // max(batch, 1)),
        "seq_lens": (batch,),
        "cu_seqlens_q": (batch + 1,),
        "logit_rows": (step.logit_rows.size,),
        "tree_mask": (tokens, 1 if step.tree_mask is None else max(step.tree_mask.size // max(tokens, 1), 1)),
    }
    limits = {"input_ids": manifest.vocab_size, "position_ids": manifest.max_context, "logit_rows": tokens}
    for name, array in step.inputs().items():
        dtype, shape = np.dtype(np.int64 if name in limits else np.int32), shapes.get(name, (tokens,))
        if (array.dtype, array.shape) != (dtype, shape) or not array.size:
            raise KvplugError(
                f"{name} is {array.dtype} {list(array.shape)}, but must be {dtype} {list(shape)}, and not empty."
            )
        if name in limits and (wrong := array[(array < 0) | (array >= limits[name])]).size:
            raise KvplugError(f"{name} holds {wrong[0]}, but must be from 0 to {limits[name] - 1}.")
    check_slots(step.slot_mapping, num_blocks * block_size)
    check_bounds("cu_seqlens_q", step.cu_seqlens_q, tokens)
    check_sequences(BlockTable(step.block_table, num_blocks, block_size), step.seq_lens, step.cu_seqlens_q)
    return step

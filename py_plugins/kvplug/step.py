"""The inputs of one step of an exported model, its caches aside."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.folder import Manifest
from kvplug.ops.indices import BlockTable, check_bounds, check_sequences, check_slots


class Segment(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int  # the position of the first of them
    blocks: Sequence[int]
    logits: int = 1  # how many of the last tokens need logits


class Step(NamedTuple):
    input_ids: Array
    position_ids: Array
    slot_mapping: Array
    block_table: Array
    seq_lens: Array
    cu_seqlens_q: Array
    logit_rows: Array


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
    return Step(
        input_ids=np.array([token for segment in segments for token in segment.tokens], np.int64),
        position_ids=positions.astype(np.int64),
        slot_mapping=(table[owner, positions // block_size] * block_size + positions % block_size).astype(np.int32),
        block_table=table,
        seq_lens=(starts + counts).astype(np.int32),
        cu_seqlens_q=bounds.astype(np.int32),
        logit_rows=np.concatenate(wanted).astype(np.int64),
    )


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
    )


def check_step(step: Step, manifest: Manifest, num_blocks: int, block_size: int) -> None:
    """Refuse a bad step as a whole. Left to the ops, one layer's cache would be written before the next op refused."""
    tokens, batch = step.input_ids.size, step.seq_lens.size
    shapes = {
        "block_table": (batch, step.block_table.size // max(batch, 1)),
        "seq_lens": (batch,),
        "cu_seqlens_q": (batch + 1,),
        "logit_rows": (step.logit_rows.size,),
    }
    limits = {"input_ids": manifest.vocab_size, "position_ids": manifest.max_context, "logit_rows": tokens}
    for name, array in step._asdict().items():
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

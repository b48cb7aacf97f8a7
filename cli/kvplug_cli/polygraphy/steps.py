"""The index inputs of a random step."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np

from kvplug.dtypes import Array
from kvplug.step import Segment, pack_step

# (tokens in the cache, tokens in the step) for each sequence.
KINDS = {
    "prefill": [(0, 70), (0, 5)],
    "decode": [(150, 1), (16, 1), (37, 1)],
    "mixed": [(21, 1), (0, 19), (5, 0), (40, 9)],
}


class RandomStep:
    """Cut or padded to fit the sizes in `fixed`, which are named as in the ops' schemas."""

    def __init__(self, kind: str, fixed: Mapping[str, int], generator: np.random.Generator) -> None:
        block_size, batch = fixed.get("block_size", 16), max(1, fixed.get("batch", len(KINDS[kind])))
        most_blocks = min(fixed.get("table_width", np.inf), fixed.get("num_blocks", np.inf) / batch)
        room = int(min(fixed["max_context"], np.floor(most_blocks) * block_size))

        pasts, counts = np.array(list(islice(cycle(KINDS[kind]), batch))).T
        counts = np.minimum(counts, room)
        tokens = fixed.get("tokens", max(1, int(counts.sum())))
        if kind != "decode":
            counts[0] = min(room, counts[0] + max(0, tokens - counts.sum()))
        counts = np.diff(np.minimum(np.cumsum(counts), tokens), prepend=0)
        pasts = np.minimum(pasts, room - counts)
        needs = -(-(pasts + counts) // block_size)
        self.sizes = {
            "tokens": tokens,
            "batch": batch,
            "block_size": block_size,
            "num_blocks": int(needs.sum()) + 1,
            "table_width": max(1, int(needs.max())),
            "rows": max(1, int(np.minimum(counts, 3).sum())),
            "words": 1,
            **fixed,
        }

        tables = np.split(generator.permutation(self.sizes["num_blocks"]), np.cumsum(needs))
        self._history, self._segments = [], []
        for past, count, table in zip(pasts, counts, tables, strict=False):
            ids = generator.integers(fixed.get("vocab_size", 2), size=past + count).tolist()
            self._history.append(Segment(ids[:past], 0, table.tolist(), 0))
            self._segments.append(Segment(ids[past:], past, table.tolist(), min(count, 3)))
        # With bit 0 set, every token sees a key.
        self._tree_mask = generator.integers(-(2**31), 2**31, (tokens, self.sizes["words"])) | 1

    def inputs(self) -> dict[str, Array]:
        return self._padded(self._segments, self.sizes["tokens"]) | {"tree_mask": self._tree_mask}

    def history(self) -> dict[str, Array] | None:
        """The inputs of a step before it, which writes all that it takes to be in the cache."""
        if not (tokens := sum(len(segment.tokens) for segment in self._history)):
            return None
        return self._padded(self._history, tokens) | {"tree_mask": np.full((tokens, self.sizes["words"]), -1)}

    def _padded(self, segments: Sequence[Segment], tokens: int) -> dict[str, Array]:
        step = pack_step(segments, self.sizes["block_size"])
        rows, columns = (0, tokens - len(step.input_ids)), (0, self.sizes["table_width"] - step.block_table.shape[1])
        return step._replace(
            input_ids=np.pad(step.input_ids, rows),
            position_ids=np.pad(step.position_ids, rows),
            slot_mapping=np.pad(step.slot_mapping, rows, constant_values=-1),
            block_table=np.pad(step.block_table, [(0, 0), columns], constant_values=-1),
            logit_rows=np.resize(step.logit_rows, self.sizes["rows"]),
        )._asdict()

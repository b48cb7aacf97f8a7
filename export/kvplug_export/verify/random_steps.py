"""The index inputs of a random step."""

from collections.abc import Mapping, Sequence
from itertools import chain, cycle, islice, repeat

import numpy as np

from kvplug.dtypes import Array
from kvplug.model.spec import STEP_INPUTS, ModelSpec
from kvplug.model.step import Segment, completed, pack_step, padded
from kvplug.ops.schema import INT32_MAX
from kvplug_export.verify.sequences import Corpus

# (tokens in the cache, tokens in the step) for each sequence.
KINDS = {
    "prefill": [(0, 70), (0, 5)],
    "decode": [(150, 1), (16, 1), (37, 1)],
    "mixed": [(21, 1), (0, 19), (5, 0), (40, 9)],
}


class RandomStep:
    """A step of one kind, cut or padded to the sizes in `fixed`, named as in the ops' schemas or in Limits."""

    def __init__(self, kind: str, fixed: Mapping[str, int], corpus: Corpus, generator: np.random.Generator) -> None:
        def size(name: str, wanted: int, limit: str) -> int:
            return fixed.get(name, max(1, min(int(wanted), fixed.get(limit, INT32_MAX))))

        blocks = size("num_blocks", INT32_MAX, "max_blocks")
        block_size = fixed.get("block_size", 16)
        batch = max(1, size("batch", min(len(KINDS[kind]), blocks, fixed.get("num_slots", INT32_MAX)), "max_batch"))
        most_blocks = min(fixed.get("table_width", INT32_MAX), blocks // batch)
        room = min(fixed["max_context"], most_blocks * block_size)

        pasts, counts = np.array(list(islice(cycle(KINDS[kind]), batch))).T
        counts = np.minimum(counts, room)
        tokens = size("tokens", counts.sum(), "max_tokens")
        if kind != "decode":
            counts[0] = min(room, counts[0] + max(0, tokens - counts.sum()))
        counts = np.diff(np.minimum(np.cumsum(counts), tokens), prepend=0)
        pasts = np.minimum(pasts, room - counts)
        needs = -(-(pasts + counts) // block_size)
        self.sizes = {
            "tokens": tokens,
            "batch": batch,
            "block_size": block_size,
            "num_blocks": min(int(needs.sum()) + 1, blocks),
            "num_slots": min(batch + 1, fixed.get("max_slots", INT32_MAX)),
            "table_width": max(1, int(needs.max())),
            "rows": size("rows", counts.sum(), "max_rows"),
            "words": 1,
            "keys": max(1, int((pasts + counts).sum())),
            **fixed,
        }

        tables = np.split(generator.permutation(self.sizes["num_blocks"]), np.cumsum(needs))
        self._history = []
        self._segments = []
        # Backwards, so that no sequence's slot need be its row. One that is left without a slot keeps no state.
        slots = chain(reversed(range(self.sizes["num_slots"])), repeat(-1))
        for past, count, table, slot in zip(pasts, counts, tables, slots, strict=False):
            ids = corpus.cut(int(generator.integers(len(corpus.body))), past + count).tolist()
            self._history.append(Segment(ids[:past], 0, table.tolist(), 0, slot=slot))
            self._segments.append(Segment(ids[past:], past, table.tolist(), count, slot=slot))
        # With bit 0 set, every token sees a key.
        self._tree_mask = generator.integers(-(2**31), 2**31, (tokens, self.sizes["words"])) | 1

    def inputs(self) -> dict[str, Array]:
        return self._padded(self._segments, self.sizes["tokens"]) | {"tree_mask": self._tree_mask}

    def history(self) -> dict[str, Array] | None:
        """Return the inputs of an earlier step that writes all that this one takes to be cached, if there is any."""
        if not (tokens := sum(len(segment.tokens) for segment in self._history)):
            return None
        return self._padded(self._history, tokens)

    def _padded(self, segments: Sequence[Segment], tokens: int) -> dict[str, Array]:
        step = completed(pack_step(segments, self.sizes["block_size"]), ModelSpec(optional_inputs=list(STEP_INPUTS)))
        sizes = {name: self.sizes[name] for name in ("batch", "table_width", "rows", "words")}
        step = padded(step, tokens=tokens, **sizes)
        # Packed keys are each sequence's last, as many as there is room for.
        bounds = np.minimum(np.cumsum([0, *step.seq_lens]), self.sizes["keys"])
        return step.inputs() | {"cu_seqlens_k": bounds, "cache_offsets": step.seq_lens - np.diff(bounds)}

"""The index inputs of a random step."""

from collections.abc import Mapping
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


def random_step(
    kind: str, fixed: Mapping[str, int], generator: np.random.Generator
) -> tuple[dict[str, Array], dict[str, int]]:
    """The inputs by role, and the sizes chosen. The step is cut or padded to fit the sizes in `fixed`."""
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
    num_blocks = fixed.get("num_blocks", int(needs.sum()) + 1)
    tables = np.split(generator.permutation(num_blocks), np.cumsum(needs))
    segments = [
        Segment(
            generator.integers(fixed.get("vocab_size", 2), size=count).tolist(), past, table.tolist(), min(count, 3)
        )
        for past, count, table in zip(pasts, counts, tables, strict=False)
    ]
    step = pack_step(segments, block_size)

    padding, width = (0, tokens - counts.sum()), fixed.get("table_width", max(1, int(needs.max())))
    rows = fixed.get("rows", max(1, len(step.logit_rows)))
    words = fixed.get("words", 1)
    inputs = step._replace(
        input_ids=np.pad(step.input_ids, padding),
        position_ids=np.pad(step.position_ids, padding),
        slot_mapping=np.pad(step.slot_mapping, padding, constant_values=-1),
        block_table=np.pad(step.block_table, [(0, 0), (0, width - needs.max())], constant_values=-1),
        logit_rows=np.resize(step.logit_rows, rows),
    )._asdict()
    # With bit 0 set, every token sees a key.
    inputs["tree_mask"] = generator.integers(-(2**31), 2**31, (tokens, words)) | 1
    sizes = {"tokens": tokens, "batch": batch, "table_width": width, "num_blocks": num_blocks, "block_size": block_size}
    return inputs, sizes | {"rows": rows, "words": words}

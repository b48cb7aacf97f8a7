"""The sizes that small steps are padded to, so that a few CUDA graphs serve them all."""

from typing import NamedTuple

from kvplug.backends.base import Limits
from kvplug.model.spec import Step
from kvplug.model.step import MEMORY_BOUND_TOKENS, padded, step_sizes

MIN_TOKENS = 16  # outside decode. Fewer would need more graphs, and save no time: the step waits for its weights.
MIN_TABLE_WIDTH = 512


class BucketSize(NamedTuple):
    """The padded size of a step. It has a row of logits for each token."""

    tokens: int
    batch: int
    table_width: int

    def pad(self, step: Step) -> Step:
        return padded(step, tokens=self.tokens, rows=self.tokens, batch=self.batch, table_width=self.table_width)


def bucket_size(step: Step, limits: Limits, table_width: int) -> BucketSize | None:
    """Return the size to pad a step to, or None for a step that runs as it is."""
    sizes = step_sizes(step)
    tokens = max(sizes["tokens"], sizes["rows"])
    batch = min(_power_of_two(sizes["batch"]), limits.max_batch)
    if sizes["batch"] > batch or sizes["table_width"] > table_width or sizes.get("words", 1) > 1:
        return None
    if tokens <= sizes["batch"]:
        return BucketSize(batch, batch, table_width)
    # The kernels take a step with as many tokens as sequences for decode, so any other is given more.
    wanted = max(_power_of_two(tokens), 2 * batch, MIN_TOKENS)
    given = min(wanted, MEMORY_BOUND_TOKENS, limits.max_tokens, limits.max_rows)
    return BucketSize(given, batch, table_width) if tokens <= given and batch < given else None


def max_bucket_tokens(limits: Limits) -> int:
    return max(limits.max_batch, min(MEMORY_BOUND_TOKENS, limits.max_tokens, limits.max_rows))


def table_width_for(step: Step, limit: int) -> int:
    """Return a width that holds the step's block table, up to `limit`. A whole context's could be megabytes a step."""
    return min(max(_power_of_two(step.block_table.shape[1]), MIN_TABLE_WIDTH), limit)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()

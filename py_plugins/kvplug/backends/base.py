"""What the runtime needs of a back end: a model that holds the weights, and runners that hold the caches."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from kvplug.backends.states import Buffer, Moves, States
from kvplug.dtypes import Array, DType
from kvplug.model.folder import Manifest
from kvplug.model.sampling import RowSettings, StepResults
from kvplug.model.spec import BLOCK_SIZE, CacheSize, ModelSpec, Shape, Step
from kvplug.ops.schema import INT32_MAX


class Limits(NamedTuple):
    """The largest cache and the largest step that a model should be given."""

    max_context: int
    max_blocks: int  # in every layer. Full layers may have more, for as much memory as window layers have fewer.
    usual_blocks: int  # what a cache takes at most, unless one sequence needs more
    remedy: str  # for a sequence that needs more than max_blocks
    block_size: int = BLOCK_SIZE
    max_batch: int = 64
    max_tokens: int = 1024
    max_rows: int = 1024
    long_rope_after: int = 0
    device_blocks: int | None = None  # what a GPU's free memory holds, whatever else limits the cache
    max_slots: int = INT32_MAX  # of recurrent states
    pool_blocks: int = INT32_MAX  # the most blocks in one layer, whatever memory holds

    def hides_length(self, end: int, length: int) -> bool:
        """Whether a step that ends at `end` would give short rotary factors to a sequence that needs the long ones."""
        return end <= self.long_rope_after < length

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class ModelRunner(Protocol):
    """Runs a model's steps over caches of its own, for one thread at a time."""

    block_size: int

    @property
    def size(self) -> CacheSize: ...

    def run(self, step: Step) -> Array:
        """Return the logits of the step's `logit_rows`. A bad step changes no cache."""

    def sample(self, step: Step, rows: Iterable[RowSettings]) -> StepResults:
        """Run the step, and return a result for each of its `logit_rows`.

        A runner on a GPU samples there, and returns the logits of only the rows that ask for them. One whose logits are
        on the host anyway returns them all, and does not read `rows`.
        """

    def move_rows(self, moves: Moves) -> None:
        """In every cache, copy from the first slot of each pair to the second. No later pair reads what one wrote."""

    def resize(self, size: CacheSize, moves: Moves) -> None:
        """Keep the blocks and slots that both sizes have, and copy the old blocks in `moves` to their new places.

        If it raises, the runner is of no further use.
        """


class Model(Protocol):
    """A model's loaded weights. Any number of runners, in any threads, can share them."""

    manifest: Manifest

    @property
    def limits(self) -> Limits: ...

    def runner(self, num_blocks: int, num_slots: int = 1, num_window_blocks: int | None = None) -> ModelRunner:
        """Allocate the caches and pools, and return their runner. By default window layers have `num_blocks` too."""


def allocate_caches(
    spec: ModelSpec, num_blocks: int, block_size: int, allocate: Callable[[Shape, DType], Buffer], num_slots: int = 1
) -> dict[str, Buffer]:
    """Return a buffer for each of the model's caches and pools, by name."""
    return States(spec, CacheSize(num_blocks, num_slots, num_blocks), block_size, allocate).buffers


def memory_limits(manifest: Manifest, available_bytes: int) -> Limits:
    """Return the limits of a back end that only memory bounds."""
    max_blocks, max_slots = manifest.spec.divide_memory(available_bytes, BLOCK_SIZE)
    remedy = "That is all that memory can hold. Lower max_new_tokens, or shorten the prompt."
    limits = Limits(manifest.max_context, max_blocks, max_blocks // 2, remedy, long_rope_after=manifest.long_rope_after)
    max_tokens = max(limits.max_tokens, manifest.long_rope_after + limits.max_batch)
    return limits._replace(max_tokens=max_tokens, max_slots=max_slots)

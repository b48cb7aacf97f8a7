"""An exported model's two optimisation profiles."""

from dataclasses import dataclass
from typing import NamedTuple

from kvplug.cuda.plan import ceil_div
from kvplug.errors import KvplugError
from kvplug.model.folder import Manifest
from kvplug.model.spec import BLOCK_SIZE, BLOCKS, WINDOW_BLOCKS, CacheSize, ModelSpec
from kvplug.model.step import MEMORY_BOUND_TOKENS
from kvplug.ops.schema import INT32_MAX
from kvplug.trt.shapes import Profile, ShapeRange

PREFILL, DECODE = 0, 1
# Rows of logits beyond one a sequence are rare, and each costs a vocabulary's worth of activations.
SPARE_ROWS = 256
SLOTS_PER_SEQUENCE = 4  # of recurrent states: its own, and some for snapshots and drafts
TREE_WORDS = 8  # the most in a row of tree_mask
CARD_SHARE = 0.9  # of a card's memory, for the weights and the cache. The rest is for activations and the runtime.
TOO_LARGE = "would need more than 2^31 - 1 elements in one place, which is TensorRT's limit for a tensor."


class Defaults(NamedTuple):
    max_batch: int
    max_tokens: int
    max_context: int


WITH_PLUGINS = Defaults(max_batch=64, max_tokens=2048, max_context=8192)
# A lowered model holds a score for every head, sequence, token and position at once.
LOWERED = Defaults(max_batch=4, max_tokens=256, max_context=1024)


class Memory(NamedTuple):
    """The memory of the card that an engine is built for, and what the model's weights take of it, in bytes."""

    card: int
    weights: int


@dataclass(frozen=True)
class EngineSizes:
    max_batch: int
    max_tokens: int
    max_context: int
    block_size: int
    num_blocks: int
    num_slots: int = 1

    @property
    def table_width(self) -> int:
        return ceil_div(self.max_context, self.block_size)

    @property
    def max_rows(self) -> int:
        return min(self.max_tokens, max(self.max_batch, SPARE_ROWS))


def choose_sizes(manifest: Manifest, plugins: bool, memory: Memory | None = None, **given: int | None) -> EngineSizes:
    """Choose and check an engine's sizes. `given` has fields of EngineSizes, where None stands for the default.

    With `memory`, the default context and number of blocks are no more than the card holds.
    """
    defaults = WITH_PLUGINS if plugins else LOWERED
    block_size = given.get("block_size") or BLOCK_SIZE
    is_sized = given.get("num_blocks") and given.get("max_context")
    card_blocks = _card_blocks(manifest, plugins, block_size, memory) if memory and not is_sized else INT32_MAX
    max_batch = given.get("max_batch") or min(defaults.max_batch, given.get("max_tokens") or INT32_MAX)
    max_context = given.get("max_context") or min(defaults.max_context, manifest.max_context, card_blocks * block_size)
    switch = manifest.long_rope_after if manifest.long_rope_after < max_context else 0
    max_tokens = given.get("max_tokens") or max(defaults.max_tokens, switch + max_batch)
    width = ceil_div(max_context, block_size)
    max_blocks = _max_slots(manifest, plugins, max_tokens) // block_size
    num_blocks = given.get("num_blocks") or max(min(max_batch * width, max_blocks, card_blocks), width)

    if max_batch > max_tokens:
        raise KvplugError(f"--max-batch is {max_batch}, but cannot be more than --max-tokens, {max_tokens}.")
    if max_tokens <= switch:
        raise KvplugError(
            f"--max-tokens is {max_tokens}, but with LongRoPE a sequence of more than {switch} tokens needs that many "
            f"and one more in its first step. Raise it, or lower --max-context to {switch}."
        )
    if max_context > manifest.max_context:
        raise KvplugError(f"--max-context is {max_context}, but the model's context is {manifest.max_context}.")
    if num_blocks < width:
        raise KvplugError(
            f"--num-blocks is {num_blocks}, but one sequence of {max_context} tokens needs {width}. "
            "Raise it, or lower --max-context."
        )
    sizes = EngineSizes(
        max_batch, max_tokens, max_context, block_size, num_blocks, _num_slots(manifest, max_batch, memory)
    )
    _check_tensors(manifest, plugins, sizes)
    return sizes


def _num_slots(manifest: Manifest, max_batch: int, memory: Memory | None) -> int:
    """Return the most slots of recurrent states that the engine takes."""
    if not manifest.pools:
        return 1
    wanted = min(
        SLOTS_PER_SEQUENCE * max_batch + MEMORY_BOUND_TOKENS,
        INT32_MAX // max(pool.slot_size for pool in manifest.pools),
    )
    if memory:
        wanted = min(wanted, manifest.spec.divide_memory(int(CARD_SHARE * memory.card) - memory.weights, 1)[1])
    return max(wanted, 1)


def _card_blocks(manifest: Manifest, plugins: bool, block_size: int, memory: Memory) -> int:
    """Return the blocks that fit beside the weights. Without plugins there are two sets of caches."""
    spare = int(CARD_SHARE * memory.card) - memory.weights
    if spare <= 0:
        raise KvplugError(
            f"The model's weights take {memory.weights / 2**30:,.1f} GiB of the card's {memory.card / 2**30:,.1f}, "
            "which leaves no room for a cache. Export it with --weights int4, int8 or fp8, or a 16-bit --dtype. "
            "To build it anyway, give --max-context and --num-blocks."
        )
    blocks, _ = manifest.spec.divide_memory(spare // (1 if plugins else 2), block_size)
    return max(blocks, 1)


def _max_slots(manifest: Manifest, plugins: bool, max_tokens: int) -> int:
    """Return the slots that one cache tensor can hold. A lowered write adds a spare row for each token."""
    row = max((cache.row_size for cache in manifest.caches), default=1)
    return max(INT32_MAX // row - (0 if plugins else max_tokens), 1)


def _check_tensors(manifest: Manifest, plugins: bool, sizes: EngineSizes) -> None:
    batch, tokens, block_size = sizes.max_batch, sizes.max_tokens, sizes.block_size
    max_slots = _max_slots(manifest, plugins, tokens)
    max_blocks = max_slots // block_size
    query_size = manifest.heads * max((cache.head_size for cache in manifest.caches), default=1)
    for what, flag, size, limit in (
        (f"A step of {tokens} tokens", "max-tokens", tokens, INT32_MAX // query_size),
        (f"A block of {block_size}", "block-size", block_size, max_slots),
        (f"A cache of {sizes.max_context} tokens", "max-context", sizes.max_context, max_blocks * block_size),
        (f"A cache of {sizes.num_blocks} blocks of {block_size}", "num-blocks", sizes.num_blocks, max_blocks),
        (f"A batch of {batch}", "max-batch", batch, INT32_MAX // max(manifest.vocab_size, sizes.table_width)),
    ):
        if size > limit:
            raise KvplugError(f"{what} {TOO_LARGE} Lower --{flag} to {limit}.")
    if (
        manifest.caches
        and not plugins
        and max(manifest.heads * tokens, query_size) * batch * sizes.table_width * block_size > INT32_MAX
    ):
        raise KvplugError(f"Without plugins, attention {TOO_LARGE} Lower --max-batch, --max-tokens or --max-context.")


def profiles(spec: ModelSpec, sizes: EngineSizes) -> list[Profile]:
    """Return PREFILL, which takes every step, and DECODE, for whose few tokens TensorRT picks other matmul kernels."""
    batch = sizes.max_batch
    few_tokens = max(batch, min(MEMORY_BOUND_TOKENS, sizes.max_tokens))  # a decode step, or one with drafts
    prefill = _profile(
        spec,
        sizes,
        opt={"tokens": min(sizes.max_tokens, 1024)},
        largest={"tokens": sizes.max_tokens, "batch": batch, "rows": sizes.max_rows, "words": TREE_WORDS},
    )
    decode = _profile(
        spec,
        sizes,
        opt=dict.fromkeys(("tokens", "batch", "rows"), min(batch, 8)),
        largest={"tokens": few_tokens, "batch": batch, "rows": few_tokens},
    )
    return [prefill, decode]


def _profile(spec: ModelSpec, sizes: EngineSizes, opt: dict[str, int], largest: dict[str, int]) -> Profile:
    """Return the profile with these sizes of a step. One that is not named is 1."""
    one_block = {"block_size": sizes.block_size}
    one_sequence = one_block | dict.fromkeys(("table_width", BLOCKS, WINDOW_BLOCKS), sizes.table_width)
    all_blocks = CacheSize(sizes.num_blocks, sizes.num_slots, sizes.num_blocks)._asdict()
    corners = [
        spec.shapes(one_block),
        spec.shapes(one_sequence | opt),
        spec.shapes(one_sequence | largest | all_blocks),
    ]
    return {name: ShapeRange(*(corner[name] for corner in corners)) for name in spec.input_names}

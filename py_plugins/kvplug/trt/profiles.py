"""An exported model's two optimisation profiles."""

from dataclasses import dataclass
from typing import NamedTuple

from kvplug.errors import KvplugError
from kvplug.folder import Manifest
from kvplug.model import BLOCK_SIZE
from kvplug.ops.schema import INT32_MAX
from kvplug.trt.builder import Profile, Shape, ShapeRange

PREFILL, DECODE = 0, 1
# Rows of logits beyond one a sequence are rare, and each costs a vocabulary's worth of activations.
SPARE_ROWS = 256
TREE_WORDS = 8  # the most in a row of tree_mask


class Defaults(NamedTuple):
    max_batch: int
    max_tokens: int
    max_context: int


# A lowered model holds a score for every head, sequence, token and position at once.
WITH_PLUGINS, LOWERED = Defaults(64, 2048, 8192), Defaults(4, 256, 1024)


@dataclass(frozen=True)
class EngineSizes:
    max_batch: int
    max_tokens: int
    max_context: int
    block_size: int
    num_blocks: int

    @property
    def table_width(self) -> int:
        return -(-self.max_context // self.block_size)

    @property
    def max_rows(self) -> int:
        return min(self.max_tokens, max(self.max_batch, SPARE_ROWS))


def choose_sizes(manifest: Manifest, plugins: bool, **given: int | None) -> EngineSizes:
    """`given` has the fields of EngineSizes. None stands for the default."""
    defaults = WITH_PLUGINS if plugins else LOWERED
    max_batch = given.get("max_batch") or min(defaults.max_batch, given.get("max_tokens") or INT32_MAX)
    max_context = given.get("max_context") or min(defaults.max_context, manifest.max_context)
    switch = manifest.long_rope_after if manifest.long_rope_after < max_context else 0
    max_tokens = given.get("max_tokens") or max(defaults.max_tokens, switch + max_batch)
    block_size = given.get("block_size") or BLOCK_SIZE
    width = -(-max_context // block_size)
    most_blocks = INT32_MAX // (block_size * max(cache.kv_heads * cache.head_size for cache in manifest.caches))
    num_blocks = given.get("num_blocks") or max(min(max_batch * width, most_blocks), width)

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
    if num_blocks > most_blocks:
        raise KvplugError(
            f"A cache of {num_blocks} blocks of {block_size} has more than 2^31 - 1 elements, which is TensorRT's "
            f"limit for a tensor. Lower --num-blocks to {most_blocks}, or --block-size."
        )
    if not plugins and manifest.heads * max_batch * max_tokens * width * block_size > INT32_MAX:
        raise KvplugError(
            "Without plugins the attention scores would have more than 2^31 - 1 elements, which is TensorRT's limit "
            "for a tensor. Lower --max-batch, --max-tokens or --max-context."
        )
    return EngineSizes(max_batch, max_tokens, max_context, block_size, num_blocks)


def profiles(manifest: Manifest, sizes: EngineSizes) -> list[Profile]:
    """PREFILL takes every step. DECODE takes few tokens, so that TensorRT picks its matrix products for those."""

    def shapes(tokens: int, batch: int, rows: int, words: int, width: int, blocks: int) -> dict[str, Shape]:
        return {
            **dict.fromkeys(("input_ids", "position_ids", "slot_mapping"), (tokens,)),
            "block_table": (batch, width),
            "seq_lens": (batch,),
            "cu_seqlens_q": (batch + 1,),
            "logit_rows": (rows,),
            **({"tree_mask": (tokens, words)} if manifest.speculative else {}),
            **{cache.name: (blocks, sizes.block_size, cache.kv_heads, cache.head_size) for cache in manifest.caches},
        }

    def profile(usual: tuple[int, int, int], most: tuple[int, int, int, int]) -> Profile:
        width = sizes.table_width
        corners = shapes(*[1] * 6), shapes(*usual, 1, width, width), shapes(*most, width, sizes.num_blocks)
        return {name: ShapeRange(*(corner[name] for corner in corners)) for name in corners[0]}

    batch, usual_batch = sizes.max_batch, min(sizes.max_batch, 8)
    return [
        profile((min(sizes.max_tokens, 1024), 1, 1), (sizes.max_tokens, batch, sizes.max_rows, TREE_WORDS)),
        profile((usual_batch,) * 3, (batch, batch, batch, 1)),
    ]

"""An exported model's two optimisation profiles."""

from dataclasses import dataclass
from typing import NamedTuple

from kvplug.errors import KvplugError
from kvplug.model.folder import Manifest
from kvplug.model.spec import BLOCK_SIZE, ModelSpec
from kvplug.ops.schema import INT32_MAX
from kvplug.trt.shapes import Profile, ShapeRange

PREFILL, DECODE = 0, 1
# Rows of logits beyond one a sequence are rare, and each costs a vocabulary's worth of activations.
SPARE_ROWS = 256
TREE_WORDS = 8  # the most in a row of tree_mask
TOO_LARGE = "would need more than 2^31 - 1 elements in one place, which is TensorRT's limit for a tensor."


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
    most_blocks = _most_slots(manifest, plugins, max_tokens) // block_size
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
    sizes = EngineSizes(max_batch, max_tokens, max_context, block_size, num_blocks)
    _check_tensors(manifest, plugins, sizes)
    return sizes


def _most_slots(manifest: Manifest, plugins: bool, max_tokens: int) -> int:
    """A lowered write puts a spare row for each token in front of the cache."""
    row = max(cache.row_size for cache in manifest.caches)
    return max(INT32_MAX // row - (0 if plugins else max_tokens), 1)


def _check_tensors(manifest: Manifest, plugins: bool, sizes: EngineSizes) -> None:
    batch, tokens, block_size, width = sizes.max_batch, sizes.max_tokens, sizes.block_size, sizes.table_width
    most_slots = _most_slots(manifest, plugins, tokens)
    most_blocks, query_size = most_slots // block_size, manifest.heads * max(c.head_size for c in manifest.caches)
    for what, flag, size, most in (
        (f"A step of {tokens} tokens", "max-tokens", tokens, INT32_MAX // query_size),
        (f"A block of {block_size}", "block-size", block_size, most_slots),
        (f"A cache of {sizes.max_context} tokens", "max-context", sizes.max_context, most_blocks * block_size),
        (f"A cache of {sizes.num_blocks} blocks of {block_size}", "num-blocks", sizes.num_blocks, most_blocks),
        (f"A batch of {batch}", "max-batch", batch, INT32_MAX // max(manifest.vocab_size, width)),
    ):
        if size > most:
            raise KvplugError(f"{what} {TOO_LARGE} Lower --{flag} to {most}.")
    if not plugins and max(manifest.heads * tokens, query_size) * batch * width * block_size > INT32_MAX:
        raise KvplugError(f"Without plugins, attention {TOO_LARGE} Lower --max-batch, --max-tokens or --max-context.")


def profiles(spec: ModelSpec, sizes: EngineSizes) -> list[Profile]:
    """Return PREFILL, which takes every step, and DECODE, for whose few tokens TensorRT picks other matmul kernels."""
    batch = sizes.max_batch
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
        largest=dict.fromkeys(("tokens", "batch", "rows"), batch),
    )
    return [prefill, decode]


def _profile(spec: ModelSpec, sizes: EngineSizes, opt: dict[str, int], largest: dict[str, int]) -> Profile:
    """Return the profile with these sizes of a step. One that is not named is 1."""
    one_block = {"block_size": sizes.block_size, "num_blocks": 1}
    one_sequence = one_block | {"table_width": sizes.table_width, "num_blocks": sizes.table_width}
    corners = [
        spec.shapes(one_block),
        spec.shapes(one_sequence | opt),
        spec.shapes(one_sequence | largest | {"num_blocks": sizes.num_blocks}),
    ]
    return {name: ShapeRange(*(corner[name] for corner in corners)) for name in spec.input_names}

"""The shapes of the two attention kernels: tiles, pipeline stages and shared memory, by default and when tuned."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel
from kvplug.cuda.plans import hopper
from kvplug.cuda.plans.variant import Variant

TILE_ROWS = (16, 32, 64, 128)
BOOKKEEPING_BYTES = 96
MOST_ACCUMULATORS = 176  # of a thread's 255 registers: with more, some compilers spill
SPLIT_COSTS = (1, 0.25, 4, 16)


class Tiling(NamedTuple):
    kernel: Kernel
    rows: int
    keys: int
    threads: int
    shared_bytes: int
    resident_blocks: int  # on one multiprocessor
    alignment: int  # of the caches and the output
    key_cost: float  # an estimate of a block's time for one key, in merges of one row of one split
    split_cost: float = 1  # as a multiple of the estimates. With more, there are fewer splits.


@dataclass(frozen=True)
class Warps:
    """The macros of plugins/cuda/attention/tensor_shape.cuh."""

    row_warps: int
    key_warps: int
    column_warps: int
    warp_rows: int
    warp_keys: int
    stages: int

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    @property
    def count(self) -> int:
        return self.row_warps * self.key_warps * self.column_warps

    def shared_bytes(self, variant: Variant) -> int:
        # A block of fp8 products is 32 deep.
        depth = 32 // variant.activation.itemsize
        key_size, rotary_size = (_round_up(size, depth) for size in (variant.key_size, variant.rotary_size))
        value_size = 0 if variant.is_latent else _round_up(variant.value_size, 16)
        query_bytes = (key_size + rotary_size) * variant.activation.itemsize + 4
        key_bytes = (key_size + value_size) * variant.stored.itemsize + rotary_size * variant.cache.itemsize
        score_bytes = 4 * self.count * self.warp_rows * self.warp_keys if self.column_warps > 1 else 16
        inputs = self.rows * query_bytes + self.stages * self.keys * key_bytes + score_bytes
        output_pitch = _round_up(variant.value_size, 16 * self.column_warps) | 16 // variant.stored.itemsize
        return max(inputs, self.key_warps * self.rows * (output_pitch + 2) * 4) + BOOKKEEPING_BYTES


class Choice(NamedTuple):
    """What tuning varies."""

    warps: Warps
    blocks: int  # on one multiprocessor
    split_cost: float = 1

    @property
    def name(self) -> str:
        warps = self.warps
        tile = f"{warps.row_warps}x{warps.warp_rows} rows, {warps.key_warps}x{warps.warp_keys} keys"
        return f"{tile}, {warps.stages} stages, split cost {self.split_cost:g}"


def choose_tiling(variant: Variant, rows: int, device: Device) -> Tiling:
    """For sequences that have this many rows: query tokens times the group's heads."""
    if not variant.uses_tensor_cores:
        kernel = Kernel.of("attention/plain_attention.cu", device.architecture, **variant.macros)
        return Tiling(kernel, 4, 32, 128, 16 * variant.value_size, resident_blocks=3, alignment=1, key_cost=2)

    if tiles := hopper.hopper_tiles(variant, rows, device):
        return Tiling(**tiles._asdict(), threads=hopper.THREADS, resident_blocks=1, alignment=16, key_cost=2)

    height = tile_height(rows)
    # A name is only ever looked up among what fits, so no store can bring about a wrong launch.
    name = dict(device.tuned).get(tuning_key(variant, height))
    tuned = choices(variant, height, device).get(name) if name else None
    warps, blocks, split_cost = tuned or _default(variant, height, device)
    sizes = {name: getattr(variant, name) for name in ("key_size", "rotary_size", "value_size")}
    shared_bytes = warps.shared_bytes(variant)
    macros = {**variant.macros, **sizes, **asdict(warps), "shared_bytes": shared_bytes}
    kernel = Kernel.of("attention/tensor_attention.cu", device.architecture, **macros)
    threads, key_cost = 32 * warps.count, warps.rows / 16
    return Tiling(kernel, warps.rows, warps.keys, threads, shared_bytes, blocks, 16, key_cost, split_cost)


def tile_height(rows: int) -> int:
    return next((height for height in TILE_ROWS if height >= rows), TILE_ROWS[-1])


def tuning_key(variant: Variant, height: int) -> str:
    """What one tuned choice is for."""
    sizes = f"{variant.key_size}+{variant.rotary_size}/{variant.value_size}".replace("+0", "")
    return f"{variant.op} {sizes}, {variant.activation} over {variant.cache}, {height} rows"


@lru_cache(maxsize=64)
def choices(variant: Variant, height: int, device: Device) -> Mapping[str, Choice]:
    """All that tuning tries, by name. The default is the first."""
    default = _default(variant, height, device)
    shapes = [default] + [
        Choice(warps, blocks)
        for warps in _alternatives(variant, default.warps)
        if (blocks := next((blocks for blocks in (2, 1) if _fits(variant, warps, blocks, device)), 0))
    ]
    varied = (shape._replace(split_cost=cost) for cost in SPLIT_COSTS for shape in shapes)
    return {choice.name: choice for choice in varied}


def _default(variant: Variant, height: int, device: Device) -> Choice:
    # With two blocks on a multiprocessor, one computes while the other starts, ends or waits at a barrier.
    candidates = _wide_candidates if variant.key_size > 288 or variant.value_size > 256 else _candidates
    return next(
        Choice(warps, blocks)
        for most_rows in reversed(TILE_ROWS)
        for blocks in (2, 1)
        for warps in candidates(variant, min(height, most_rows))
        if _fits(variant, warps, blocks, device)
    )


def _fits(variant: Variant, warps: Warps, blocks: int, device: Device) -> bool:
    return warps.shared_bytes(variant) <= device.shared_bytes(blocks) and warps.count * blocks <= 8


def _alternatives(variant: Variant, default: Warps) -> Iterator[Warps]:
    """Other ways to share out the default's rows, or half of them if they are many."""
    heights = (default.rows, default.rows // 2) if default.rows >= 64 else (default.rows,)
    if default.column_warps > 1:
        shapes = [warps for rows in heights for warps in _wide_candidates(variant, rows)]
    else:
        shapes = [
            Warps(rows // warp_rows, count * warp_rows // rows, 1, warp_rows, warp_keys, 2)
            for rows, count, warp_rows, warp_keys in product(heights, (4, 8), (16, 32), (16, 32, 48, 64))
            if warp_rows <= min(rows, default.warp_rows)
            and rows <= count * warp_rows
            and (rows == default.rows or rows == count * warp_rows)
            and warp_rows * (warp_keys + variant.value_size) // 32 <= MOST_ACCUMULATORS
        ]
    for warps, stages in product(shapes, (2, 3, 4) if default.rows <= 32 else (2, 3)):
        # Each warp copies the keys four at a time.
        if warps.keys % (4 * warps.count) == 0 and (warps.column_warps > 1 or 32 <= warps.keys <= 128):
            yield replace(warps, stages=stages)


def _candidates(variant: Variant, rows: int) -> Iterator[Warps]:
    """Best first."""
    # A warp with 32 rows reads shared memory half as often for its products, if its registers can hold their outputs.
    # An fp8 query over an int8 cache needs them to widen both sides.
    widens_both = variant.activation.itemsize == 1 and variant.cache != variant.activation
    most_warp_rows = 32 if variant.value_size <= 128 and not widens_both else 16
    warp_rows = min(rows, most_warp_rows)
    row_warps = min(rows // warp_rows, 4)
    # Short rows take longer tiles, so that a stage still moves enough bytes to pay for its softmax.
    key_bytes = (variant.key_size + variant.rotary_size + variant.value_size) * variant.stored.itemsize
    tile_keys = 128 if row_warps == 1 and key_bytes <= 256 else 64
    for keys in (keys for keys in (128, 64, 48, 32) if keys <= tile_keys):
        key_warps = min(4 // row_warps, keys // 16)
        warp_keys = keys // key_warps
        accumulators = warp_rows * (warp_keys + variant.value_size) // 32
        if key_warps != 3 and warp_keys % 16 == 0 and accumulators <= MOST_ACCUMULATORS:
            yield from (Warps(row_warps, key_warps, 1, warp_rows, warp_keys, stages) for stages in (3, 2))


def _wide_candidates(variant: Variant, rows: int) -> Iterator[Warps]:
    """For a latent: four warps share the columns of each row. Best first."""
    warp_rows = min(rows, 32)
    row_warps = min(rows // warp_rows, 2)
    for keys in (keys for keys in (64, 32, 16) if 16 * row_warps <= keys <= 1024 // warp_rows):
        yield from (Warps(row_warps, 1, 4, warp_rows, keys, stages) for stages in (3, 2))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

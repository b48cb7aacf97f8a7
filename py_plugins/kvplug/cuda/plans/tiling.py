"""Choosing an attention kernel and its tiles, by default and when tuned."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel
from kvplug.cuda.plans import hopper
from kvplug.cuda.plans.variant import Variant
from kvplug.cuda.plans.warps import Warps, alternatives, candidates

TILE_ROWS = (16, 32, 64, 128)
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
    shared_bytes = warps.shared_bytes(variant)
    macros = {**variant.sized_macros, **asdict(warps), "shared_bytes": shared_bytes}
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
        for warps in alternatives(variant, default.warps)
        if (blocks := next((blocks for blocks in (2, 1) if warps.fits(variant, blocks, device)), 0))
    ]
    varied = (shape._replace(split_cost=cost) for cost in SPLIT_COSTS for shape in shapes)
    return {choice.name: choice for choice in varied}


def _default(variant: Variant, height: int, device: Device) -> Choice:
    # With two blocks on a multiprocessor, one computes while the other starts, ends or waits at a barrier.
    return next(
        Choice(warps, blocks)
        for most_rows in reversed(TILE_ROWS)
        for blocks in (2, 1)
        for warps in candidates(variant, min(height, most_rows))
        if warps.fits(variant, blocks, device)
    )

"""Choosing an attention kernel and its tiles, by default and when tuned."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel
from kvplug.cuda.plans import hopper
from kvplug.cuda.plans.variant import Tiling, Variant
from kvplug.cuda.plans.warps import Warps, alternatives, candidates

TILE_ROWS = (16, 32, 64, 128)
SPLIT_COSTS = (1, 0.25, 4, 16)


class Choice(NamedTuple):
    """The tile parameters that tuning varies."""

    warps: Warps
    blocks: int  # on one multiprocessor
    split_cost: float = 1

    @property
    def name(self) -> str:
        warps = self.warps
        tile = f"{warps.row_warps}x{warps.warp_rows} rows, {warps.key_warps}x{warps.warp_keys} keys"
        return f"{tile}, {warps.stages} stages, split cost {self.split_cost:g}"


def choose_tiling(variant: Variant, rows: int, device: Device) -> Tiling:
    """Choose the kernel and tiles for sequences of `rows` query rows: tokens times the heads of a KV head's group."""
    if not variant.uses_tensor_cores:
        kernel = Kernel.of("attention/plain_attention.cu", device.architecture, **variant.macros)
        return Tiling(
            kernel,
            rows=4,
            keys=32,
            threads=128,
            shared_bytes=16 * variant.value_size,
            resident_blocks=3,
            alignment=1,
            key_cost=2,
        )

    if tiling := hopper.hopper_tiles(variant, rows, device):
        return tiling

    height = tile_height(rows)
    # A stored name is looked up among the choices that fit, so a bad tuning file cannot cause a bad launch.
    name = dict(device.tuned).get(tuning_key(variant, height))
    tuned = choices(variant, height, device).get(name) if name else None
    warps, blocks, split_cost = tuned or _default(variant, height, device)
    shared_bytes = warps.shared_bytes(variant)
    macros = {**variant.sized_macros, **asdict(warps), "shared_bytes": shared_bytes}
    kernel = Kernel.of("attention/tensor_attention.cu", device.architecture, **macros)
    return Tiling(
        kernel,
        warps.rows,
        warps.keys,
        threads=32 * warps.count,
        shared_bytes=shared_bytes,
        resident_blocks=blocks,
        alignment=16,
        key_cost=warps.rows / 16,
        split_cost=split_cost,
    )


def tile_height(rows: int) -> int:
    return next((height for height in TILE_ROWS if height >= rows), TILE_ROWS[-1])


def tuning_key(variant: Variant, height: int) -> str:
    """Return the name of what one tuned choice applies to."""
    sizes = f"{variant.key_size}+{variant.rotary_size}/{variant.value_size}".replace("+0", "")
    return f"{variant.op} {sizes}, {variant.activation} over {variant.cache}, {height} rows"


@lru_cache(maxsize=64)
def choices(variant: Variant, height: int, device: Device) -> Mapping[str, Choice]:
    """Return every choice that tuning tries, by name. The default is the first."""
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
        for max_rows in reversed(TILE_ROWS)
        for blocks in (2, 1)
        for warps in candidates(variant, min(height, max_rows))
        if warps.fits(variant, blocks, device)
    )

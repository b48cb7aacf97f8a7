"""The ways in which the warps of tensor_attention.cu can share a tile, and the shared memory that each takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from kvplug.cuda.device import Device
from kvplug.cuda.plan import round_up
from kvplug.cuda.plans.variant import Variant

BOOKKEEPING_BYTES = 96
MAX_ACCUMULATORS = 176  # of a thread's 255 registers: with more, some compilers spill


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
        # An fp8 mma is 32 elements deep, and a 16-bit one 16.
        depth = 32 // variant.activation.itemsize
        key_size, rotary_size = (round_up(size, depth) for size in (variant.key_size, variant.rotary_size))
        value_size = 0 if variant.is_latent else round_up(variant.value_size, 16)
        query_bytes = (key_size + rotary_size) * variant.activation.itemsize + 4
        key_bytes = (key_size + value_size) * variant.stored.itemsize + rotary_size * variant.cache.itemsize
        score_bytes = 4 * self.count * self.warp_rows * self.warp_keys if self.column_warps > 1 else 16
        inputs = self.rows * query_bytes + self.stages * self.keys * key_bytes + score_bytes
        output_pitch = round_up(variant.value_size, 16 * self.column_warps) | 16 // variant.stored.itemsize
        return max(inputs, self.key_warps * self.rows * (output_pitch + 2) * 4) + BOOKKEEPING_BYTES

    def fits(self, variant: Variant, blocks: int, device: Device) -> bool:
        return self.shared_bytes(variant) <= device.shared_bytes(blocks) and self.count * blocks <= 8


def candidates(variant: Variant, rows: int) -> Iterator[Warps]:
    """Yield the warp layouts for a tile of `rows` rows, best first."""
    is_wide = variant.key_size > 288 or variant.value_size > 256
    return _wide_candidates(variant, rows) if is_wide else _narrow_candidates(variant, rows)


def alternatives(variant: Variant, default: Warps) -> Iterator[Warps]:
    """Yield other layouts for tuning to try, with the default's rows or, if those are many, half of them."""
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
            and warp_rows * (warp_keys + variant.value_size) // 32 <= MAX_ACCUMULATORS
        ]
    for warps, stages in product(shapes, (2, 3, 4) if default.rows <= 32 else (2, 3)):
        # Each warp copies the keys four at a time.
        if warps.keys % (4 * warps.count) == 0 and (warps.column_warps > 1 or 32 <= warps.keys <= 128):
            yield replace(warps, stages=stages)


def _narrow_candidates(variant: Variant, rows: int) -> Iterator[Warps]:
    # A warp with 32 rows reads shared memory half as often for its matmuls, if its registers can hold their outputs.
    # An fp8 query over an int8 cache needs them to widen both sides.
    widens_both = variant.activation.itemsize == 1 and variant.cache != variant.activation
    max_warp_rows = 32 if variant.value_size <= 128 and not widens_both else 16
    warp_rows = min(rows, max_warp_rows)
    row_warps = min(rows // warp_rows, 4)
    # Short rows take longer tiles, so that a stage still moves enough bytes to pay for its softmax.
    key_bytes = (variant.key_size + variant.rotary_size + variant.value_size) * variant.stored.itemsize
    tile_keys = 128 if row_warps == 1 and key_bytes <= 256 else 64
    for keys in (keys for keys in (128, 64, 48, 32) if keys <= tile_keys):
        key_warps = min(4 // row_warps, keys // 16)
        warp_keys = keys // key_warps
        accumulators = warp_rows * (warp_keys + variant.value_size) // 32
        if key_warps != 3 and warp_keys % 16 == 0 and accumulators <= MAX_ACCUMULATORS:
            yield from (Warps(row_warps, key_warps, 1, warp_rows, warp_keys, stages) for stages in (3, 2))


def _wide_candidates(variant: Variant, rows: int) -> Iterator[Warps]:
    """Yield the layouts for a latent or a wide head, in which four warps share the columns of each row."""
    warp_rows = min(rows, 32)
    row_warps = min(rows // warp_rows, 2)
    for keys in (keys for keys in (64, 32, 16) if 16 * row_warps <= keys <= 1024 // warp_rows):
        yield from (Warps(row_warps, 1, 4, warp_rows, keys, stages) for stages in (3, 2))

"""The shapes of XQAAttention's two kernels: tiles, pipeline stages and shared memory."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel
from kvplug.dtypes import FLOAT32, DType

TILE_ROWS = (16, 32, 64, 128)
BOOKKEEPING_BYTES = 80
MOST_ACCUMULATORS = 176  # of a thread's 255 registers: with more, some compilers spill


class Tiling(NamedTuple):
    kernel: Kernel
    rows: int
    keys: int
    threads: int
    shared_bytes: int
    resident_blocks: int  # on one multiprocessor
    alignment: int  # of the caches and the output
    key_cost: float  # an estimate of a block's time for one key, in merges of one row of one split


@dataclass(frozen=True)
class Warps:
    """The macros of plugins/cuda/attention/xqa_shape.cuh."""

    row_warps: int
    key_warps: int
    warp_rows: int
    warp_keys: int
    stages: int

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    def shared_bytes(self, cache: DType, sizes: tuple[int, int]) -> int:
        key_size, value_size = (-(-size // 16) * 16 for size in sizes)
        inputs = self.rows * (2 * key_size + 4) + self.stages * self.keys * (key_size + value_size) * cache.itemsize
        return max(inputs, self.key_warps * self.rows * (value_size + 10) * 4) + BOOKKEEPING_BYTES


def uses_tensor_cores(activation: DType, sizes: tuple[int, int]) -> bool:
    return activation != FLOAT32 and all(size % 8 == 0 and size <= 256 for size in sizes)


def choose_tiling(activation: DType, cache: DType, sizes: tuple[int, int], rows: int, device: Device) -> Tiling:
    """For sequences that have this many rows: query tokens times the group's heads."""
    types = {"activation": activation, "cache": cache}
    if not uses_tensor_cores(activation, sizes):
        kernel = Kernel.of("attention/plain_attention.cu", device.architecture, **types)
        return Tiling(kernel, 4, 32, 128, shared_bytes=16 * sizes[1], resident_blocks=3, alignment=1, key_cost=2)

    # With two blocks on a multiprocessor, one computes while the other starts, ends or waits at a barrier.
    warps, blocks = next(
        (warps, blocks)
        for most_rows in reversed(TILE_ROWS)
        for blocks in (2, 1)
        for warps in _candidates(cache, sizes, min(rows, most_rows))
        if warps.shared_bytes(cache, sizes) <= device.shared_bytes(blocks)
    )
    shared_bytes = warps.shared_bytes(cache, sizes)
    macros = {"key_size": sizes[0], "value_size": sizes[1], **asdict(warps), "shared_bytes": shared_bytes}
    kernel = Kernel.of("attention/xqa_attention.cu", device.architecture, **types, **macros)
    threads = 32 * warps.row_warps * warps.key_warps
    return Tiling(kernel, warps.rows, warps.keys, threads, shared_bytes, blocks, alignment=16, key_cost=warps.rows / 64)


def _candidates(cache: DType, sizes: tuple[int, int], rows: int) -> Iterator[Warps]:
    """Best first."""
    # A warp with 32 rows reads shared memory half as often for its products, if its registers can hold their outputs.
    most_warp_rows = 32 if sizes[1] <= 128 else 16
    tile_rows = min(next(size for size in TILE_ROWS if size >= rows), 4 * most_warp_rows)
    warp_rows = min(tile_rows, most_warp_rows)
    row_warps = tile_rows // warp_rows
    # Short rows take longer tiles, so that a stage still moves enough bytes to pay for its softmax.
    tile_keys = 128 if row_warps == 1 and sum(sizes) * cache.itemsize <= 256 else 64
    for keys in (keys for keys in (128, 64, 48, 32) if keys <= tile_keys):
        key_warps = min(4 // row_warps, keys // 16)
        warp_keys = keys // key_warps
        accumulators = warp_rows * (warp_keys + sizes[1]) // 32
        if key_warps != 3 and warp_keys % 16 == 0 and accumulators <= MOST_ACCUMULATORS:
            yield from (Warps(row_warps, key_warps, warp_rows, warp_keys, stages) for stages in (3, 2))

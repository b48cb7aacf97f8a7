"""Which calls the kernels of plugins/cuda/attention/hopper take, and their tiles."""

from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel
from kvplug.cuda.plans.variant import Variant

THREADS = 384
GROUP_ROWS = 64  # of one warpgroup's product
BOOKKEEPING_BYTES = 512


class HopperTiles(NamedTuple):
    kernel: Kernel
    rows: int
    keys: int
    shared_bytes: int


def hopper_tiles(variant: Variant, rows: int, device: Device) -> HopperTiles | None:
    """For sequences that have this many rows. None leaves them to the kernels that every card has."""
    if not (device.hopper and variant.uses_tensor_cores and variant.activation.itemsize == variant.cache.itemsize == 2):
        return None
    if variant.is_latent:
        return _first_that_fits("wgmma_latent", variant, GROUP_ROWS, [(64, 4), (64, 2)], device)
    if rows <= GROUP_ROWS:
        return None
    # A thread's registers hold its part of the outputs, the scores and the weights.
    longer = [(128, 2)] if variant.value_size <= 128 else []
    return _first_that_fits("wgmma_attention", variant, 2 * GROUP_ROWS, [*longer, (64, 2)], device)


def _first_that_fits(
    name: str, variant: Variant, rows: int, choices: list[tuple[int, int]], device: Device
) -> HopperTiles | None:
    for keys, stages in choices:
        if (shared_bytes := _shared_bytes(variant, rows, keys, stages)) <= device.shared_bytes(1):
            tiles = {"tile_rows": rows, "tile_keys": keys, "stages": stages, "shared_bytes": shared_bytes}
            kernel = Kernel.of(f"attention/hopper/{name}.cu", device.architecture, **variant.sized_macros, **tiles)
            return HopperTiles(kernel, rows, keys, shared_bytes)
    return None


def _shared_bytes(variant: Variant, rows: int, keys: int, stages: int) -> int:
    query = _panels(variant.key_size) + _panels(variant.rotary_size)
    if variant.is_latent:
        # Each of two groups has whole panels of the values. One posts its weights and 1 KiB more to the other.
        key, mailbox = max(query, 2 * _panels(variant.value_size // 2)), 2 * rows * keys + 1024
    else:
        key, mailbox = query + _panels(variant.value_size), 0
    return 128 * (rows * query + stages * keys * key) + mailbox + BOOKKEEPING_BYTES


def _panels(columns: int) -> int:
    """A row takes 128 bytes in each."""
    return -(-columns // 64)

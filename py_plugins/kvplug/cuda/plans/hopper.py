"""Which calls the kernels of plugins/cuda/attention/hopper take, and their tiles."""

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, ceil_div
from kvplug.cuda.plans.variant import Tiling, Variant

THREADS = 384
GROUP_ROWS = 64  # of one warpgroup's wgmma
MAX_HEAD_SIZE = 256  # but for a latent
BOOKKEEPING_BYTES = 512


def hopper_tiles(variant: Variant, rows: int, device: Device) -> Tiling | None:
    """Choose Hopper tiles for sequences of `rows` query rows, or return None to use the mma.sync kernels."""
    is_16_bit = variant.activation.itemsize == variant.cache.itemsize == 2
    if not (device.hopper and variant.uses_tensor_cores and is_16_bit):
        return None
    if variant.is_latent:
        return _first_that_fits("wgmma_latent", variant, GROUP_ROWS, [(64, 4), (64, 2)], device)
    if rows <= GROUP_ROWS or max(variant.key_size, variant.value_size) > MAX_HEAD_SIZE:
        return None
    # A thread's registers hold its part of the outputs, the scores and the weights.
    longer = [(128, 2)] if variant.value_size <= 128 else []
    return _first_that_fits("wgmma_attention", variant, 2 * GROUP_ROWS, [*longer, (64, 2)], device)


def _first_that_fits(
    name: str, variant: Variant, rows: int, choices: list[tuple[int, int]], device: Device
) -> Tiling | None:
    for keys, stages in choices:
        if (shared_bytes := _shared_bytes(variant, rows, keys, stages)) <= device.shared_bytes(1):
            tiles = {"tile_rows": rows, "tile_keys": keys, "stages": stages, "shared_bytes": shared_bytes}
            kernel = Kernel.of(f"attention/hopper/{name}.cu", device.architecture, **variant.sized_macros, **tiles)
            return Tiling(kernel, rows, keys, THREADS, shared_bytes, resident_blocks=1, alignment=16, key_cost=2)
    return None


def _shared_bytes(variant: Variant, rows: int, keys: int, stages: int) -> int:
    """Count a block's shared memory. Rows are stored in panels of 64 columns, which take 128 bytes a row."""
    query_panels = ceil_div(variant.key_size, 64) + ceil_div(variant.rotary_size, 64)
    if variant.is_latent:
        # Each of the two warpgroups has whole panels of the values.
        stage_panels = max(query_panels, 2 * ceil_div(variant.value_size // 2, 64))
    else:
        stage_panels = query_panels + ceil_div(variant.value_size, 64)
    # For a latent, one warpgroup passes its weights and 1 KiB of rescale factors to the other.
    mailbox = 2 * rows * keys + 1024 if variant.is_latent else 0
    return 128 * (rows * query_panels + stages * keys * stage_panels) + mailbox + BOOKKEEPING_BYTES

"""The launch of plugins/cuda/attention/prepare_layer.cu, with which every fused layer starts."""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int32, c_int64
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import NULL, Kernel, Launch, Pointer, ceil_div
from kvplug.cuda.plans.attributes import HeadValues, Placement, head_values, placement
from kvplug.cuda.plans.variant import Variant
from kvplug.ops.schema import Call

THREADS = 128
ROW_LANES = 8
MAX_QUEUES = 4


class Side(Structure):
    _fields_ = [
        ("placement", Placement),
        *((name, c_int32) for name in ("heads", "size", "rotary_size")),
        ("epsilon", c_float),
    ]


class Constants(Structure):
    _fields_ = [
        ("sides", Side * 3),
        ("slots", c_int64),
        ("cleared_size", c_int64),
        ("interleaved", c_int32),
        ("queues", c_int32),
        ("semaphores", c_int32 * MAX_QUEUES),
        ("head_values", HeadValues),
    ]


class Rows(NamedTuple):
    """The queries, keys or values that the kernel moves. With no heads it leaves them alone."""

    source: Pointer = NULL
    target: Pointer = NULL
    heads: int = 0
    size: int = 0


NO_ROWS = Rows()


class Reset(NamedTuple):
    """A queue's counters in the schedule, and the layer's own, which start as a copy of them."""

    scheduled: Pointer
    counters: Pointer
    semaphores: int


def kernel(variant: Variant, device: Device) -> Kernel:
    types = {"activation": variant.activation, "cache": variant.cache}
    return Kernel.of("attention/prepare_layer.cu", device.architecture, **types)


def launch(
    call: Call,
    variant: Variant,
    qkv: tuple[Rows, Rows, Rows],
    resets: Sequence[Reset],
    device: Device,
    cleared: Rows = NO_ROWS,
) -> Launch:
    """Plan the kernel. The layer's attributes give the norms, the rotation and the scales. `cleared` is set to 0."""
    given = call.attributes
    sizes = call.known_sizes
    sides = [
        Side(
            placement(given, name, rows.heads, rows.size),
            rows.heads,
            rows.size,
            rotary_size=0 if name == "v" else given.get("rotary_size", 0),
            epsilon=given.get(f"{name}_epsilon") or 0,
        )
        for name, rows in zip("qkv", qkv, strict=True)
    ]
    scales = ([given["cache_scale"]], [1]) if variant.is_latent else (given["k_scales"], given["v_scales"])
    constants = Constants(
        tuple(sides),
        slots=sizes["num_blocks"] * sizes["block_size"],
        cleared_size=cleared.heads * cleared.size,
        interleaved=given.get("interleaved", 0),
        queues=len(resets),
        semaphores=tuple(reset.semaphores for reset in resets),
        head_values=head_values(*scales),
    )
    unused = [NULL] * (MAX_QUEUES - len(resets))
    pointers = (
        *(rows.source for rows in qkv),
        *(rows.target for rows in qkv),
        *(NULL if given.get(f"{name}_epsilon") is None else Pointer(f"{name}_norm") for name in "qkv"),
        *map(Pointer, ("cos", "sin", "slot_mapping")),
        cleared.target,
        *(reset.scheduled for reset in resets),
        *unused,
        *(reset.counters for reset in resets),
        *unused,
    )
    heads = max(sum(rows.heads for rows in qkv), cleared.heads, 1)
    grid = (sizes["tokens"], ceil_div(heads * ROW_LANES, THREADS))
    return Launch(kernel(variant, device), grid, THREADS, pointers, bytes(constants))

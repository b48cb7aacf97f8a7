"""The launch of plugins/cuda/reshape_and_cache.cu."""

from ctypes import Structure, c_int32, c_int64

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, Launch, Plan, Pointer, ceil_div
from kvplug.cuda.plans.attributes import HeadValues, Placement, check_count, head_values, placement
from kvplug.dtypes import DType
from kvplug.ops.schema import Call

POINTERS = tuple(map(Pointer, ("key", "value", "key_cache_out", "value_cache_out", "slot_mapping")))


class Constants(Structure):
    _fields_ = [
        ("placements", Placement * 2),
        ("slots", c_int64),
        ("sizes", c_int32 * 2),
        ("kv_heads", c_int32),
        ("head_values", HeadValues),
    ]


def kernel(activation: DType, cache: DType, device: Device) -> Kernel:
    return Kernel.of("reshape_and_cache.cu", device.architecture, activation=activation, cache=cache)


def plan(call: Call, device: Device) -> Plan:
    sizes = call.known_sizes
    heads, key_size, value_size = sizes["kv_heads"], sizes["key_size"], sizes.get("value_size", 0)
    row_elements = heads * max(key_size, value_size)
    check_count("kv_heads times the head size", row_elements)
    constants = Constants(
        (placement(call.attributes, "k", heads, key_size), placement(call.attributes, "v", heads, value_size)),
        sizes["num_blocks"] * sizes["block_size"],
        (key_size, value_size),
        heads,
        head_values(call.attributes["k_scales"], call.attributes["v_scales"]),
    )
    if not sizes["tokens"]:
        return Plan()
    activation, cache = call.inputs["key"].dtype, call.inputs["key_cache"].dtype
    warps = ceil_div(row_elements * cache.itemsize, 32 * 16)  # a thread stores 16 bytes
    grid = (sizes["tokens"], 1 + call.attributes["has_value"])
    return Plan((Launch(kernel(activation, cache, device), grid, 32 * min(warps, 8), POINTERS, bytes(constants)),))

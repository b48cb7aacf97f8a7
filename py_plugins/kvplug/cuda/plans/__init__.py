"""One launch planner an op. Each is a pure function of a checked call and a device's facts."""

from collections.abc import Callable

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, Plan
from kvplug.cuda.plans import merge_attention, reshape_and_cache, xqa_attention
from kvplug.dtypes import DType
from kvplug.ops.checks import naming
from kvplug.ops.schema import Call, Op

PLANNERS: dict[str, Callable[[Call, Device], Plan]] = {
    "ReshapeAndCache": reshape_and_cache.plan,
    "XQAAttention": xqa_attention.plan,
    "MergeAttention": merge_attention.plan,
}


def plan_call(op: Op, call: Call, device: Device) -> Plan:
    with naming(op):
        return PLANNERS[op.name](call, device)


def reachable_kernels(activation: DType, cache: DType, sizes: tuple[int, int], device: Device) -> list[Kernel]:
    """Every variant that a plan can name for these types and key and value sizes, whatever the other shapes."""
    return [
        reshape_and_cache.kernel(activation, cache, device),
        merge_attention.kernel(activation, device),
        *xqa_attention.kernels(activation, cache, sizes, device),
    ]

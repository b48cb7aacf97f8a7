"""One launch planner for each op. Each is a pure function of a checked call and a device's properties."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Copy, Kernel, Plan
from kvplug.cuda.plans import (
    attention,
    layers,
    matmul,
    merge_attention,
    recurrent,
    reshape_and_cache,
    schedule,
    shared_schedule,
    weight_rows,
)
from kvplug.cuda.plans.variant import Variant
from kvplug.ops import OPSET, find_plugin
from kvplug.ops.checks import check_call, naming
from kvplug.ops.schema import ACTIVATION, Call, Op, TensorSpec

# The sizes that change from step to step. The others belong to the model.
STEP_SIZES = frozenset(
    {"tokens", "keys", "batch", "table_width", "num_blocks", "block_size", "words", "rows", "angle_rows", "num_slots"}
)

Settings = tuple[tuple[str, Any], ...]  # the items of read_attributes

LAYER_PLANNERS = {
    "AttentionLayer": layers.plan_attention_layer,
    "SharedCacheLayer": layers.plan_attention_layer,
    "LatentLayer": layers.plan_latent_layer,
    "HybridLatentLayer": layers.plan_hybrid_latent_layer,
}
MATMULS = ("WeightMatMul", "ExpertMatMul")
# A planner serves every version of its op. Its workspace must be enough for any call whose step sizes are no larger.
PLANNERS: dict[str, Callable[[Call, Device], Plan]] = {
    "ReshapeAndCache": reshape_and_cache.plan,
    **{op: partial(attention.plan, op) for op in attention.OPERANDS},
    "MergeAttention": merge_attention.plan,
    "CausalConv1d": recurrent.plan_conv,
    "GatedLinearAttention": recurrent.plan_linear_attention,
    "AttentionSchedule": shared_schedule.plan,
    **LAYER_PLANNERS,
    **dict.fromkeys(MATMULS, matmul.plan),
    "WeightRows": weight_rows.plan,
}


@lru_cache(maxsize=1024)
def planned(
    op_name: str, specs: tuple[TensorSpec, ...], settings: Settings, device: Device, opset: int = OPSET
) -> tuple[Call, Plan]:
    """Check and plan a call. The result is cached, because a model's layers make the same few calls repeatedly."""
    op = find_plugin(op_name, opset)
    call = check_call(op, specs, dict(settings))
    return call, plan_call(op, call, device)


def plan_call(op: Op, call: Call, device: Device) -> Plan:
    with naming(op):
        plan = PLANNERS[op.name](call, device)
    copies = [
        Copy(tensor.name, tensor.updates, math.prod(call.shape(tensor)) * spec.dtype.itemsize)
        for tensor, spec in zip(op.outputs, call.outputs, strict=False)
        if tensor.updates
    ]
    # Every kernel of an op starts with follow_previous_launch().
    launches = tuple(replace(launch, programmatic_launch=device.architecture >= 90) for launch in plan.launches)
    return replace(plan, launches=launches, copies=tuple(copy for copy in copies if copy.nbytes))


def kernels_up_to(op: Op, largest: Call, device: Device) -> set[Kernel]:
    """Return the kernels that any call can need whose step sizes are no larger than those of `largest`."""
    if op.name in attention.OPERANDS:
        return attention.kernels_up_to(op.name, largest, device)
    if op.name in LAYER_PLANNERS:
        return layers.kernels_up_to(largest, device)
    if op.name in MATMULS:
        return matmul.kernels_up_to(largest, device)
    if op.name == "GatedLinearAttention":
        return recurrent.linear_kernels_up_to(largest, device)
    if op.name == "AttentionSchedule":
        return {schedule.kernel(device)}
    return plan_call(op, largest, device).kernels


def reachable_kernels(variant: Variant, device: Device) -> set[Kernel]:
    """Return every kernel that this attention variant, its cache writes and its merges can need, fused or not."""
    kernels = {schedule.kernel(device), *attention.kernels(variant, device)}
    if variant.activation in ACTIVATION.dtypes:
        kernels.add(reshape_and_cache.kernel(variant.activation, variant.cache, device))
        kernels.add(merge_attention.kernel(variant.activation, device))
        kernels.add(layers.own_kernel(variant, device))
    return kernels

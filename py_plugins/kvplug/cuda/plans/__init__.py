"""One launch planner an op. Each is a pure function of a checked call and a device's facts."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Copy, Kernel, Plan
from kvplug.cuda.plans import attention, merge_attention, reshape_and_cache
from kvplug.cuda.plans.variant import Variant
from kvplug.ops import OPS
from kvplug.ops.checks import check_call, naming
from kvplug.ops.schema import ACTIVATION, Call, Op, TensorSpec

# The sizes that change from step to step. The others belong to the model.
STEP_SIZES = frozenset({"tokens", "keys", "batch", "table_width", "num_blocks", "block_size", "words"})

Settings = tuple[tuple[str, Any], ...]  # the items of read_attributes


class Planner(NamedTuple):
    """A plan's workspace must be enough for any call whose step sizes are no larger."""

    plan: Callable[[Call, Device], Plan]
    # The kernels of all those calls, if they are not just the plan's own.
    reachable: Callable[[Call, Device], set[Kernel]] | None = None


PLANNERS = {
    "ReshapeAndCache": Planner(reshape_and_cache.plan),
    **{op: Planner(partial(attention.plan, op), partial(attention.reachable, op)) for op in attention.OPERANDS},
    "MergeAttention": Planner(merge_attention.plan),
}


@lru_cache(maxsize=1024)
def planned(op_name: str, specs: tuple[TensorSpec, ...], settings: Settings, device: Device) -> tuple[Call, Plan]:
    """Checks and plans a call. A model's layers make the same few over and over."""
    op = OPS[op_name]
    call = check_call(op, specs, dict(settings))
    return call, plan_call(op, call, device)


def plan_call(op: Op, call: Call, device: Device) -> Plan:
    with naming(op):
        plan = PLANNERS[op.name].plan(call, device)
    copies = [
        Copy(tensor.name, tensor.updates, math.prod(call.shape(tensor)) * spec.dtype.itemsize)
        for tensor, spec in zip(op.outputs, call.outputs, strict=False)
        if tensor.updates
    ]
    return replace(plan, copies=tuple(copy for copy in copies if copy.nbytes))


def kernels_up_to(op: Op, largest: Call, device: Device) -> set[Kernel]:
    """Those of any call whose step sizes are no larger."""
    reachable = PLANNERS[op.name].reachable
    return reachable(largest, device) if reachable else plan_call(op, largest, device).kernels


def reachable_kernels(variant: Variant, device: Device) -> set[Kernel]:
    """Every kernel that this attention and the ops beside it can need, whatever the other shapes."""
    kernels = attention.kernels(variant, device)
    if variant.activation in ACTIVATION.dtypes:
        kernels.add(reshape_and_cache.kernel(variant.activation, variant.cache, device))
        kernels.add(merge_attention.kernel(variant.activation, device))
    return kernels

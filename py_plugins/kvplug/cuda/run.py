"""Running one op on arrays: checks, plan, launch."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any

from kvplug.cuda import driver
from kvplug.cuda.interop import device_of, stream_handle, stream_to_order, view_of
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.memory import DeviceView, scratch
from kvplug.cuda.plan import WORKSPACE, Plan
from kvplug.cuda.plans import planned
from kvplug.dtypes import INT32
from kvplug.errors import KvplugError
from kvplug.ops.checks import naming, read_attributes
from kvplug.ops.schema import INDEX, Call, Op, Tensor, TensorSpec

Views = dict[str, DeviceView]


def run_op(
    op: Op,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    attributes: Mapping[str, Any],
    *,
    workspace: Any = None,
    stream: Any = None,
    check: bool = False,
) -> None:
    """Check, plan and launch an op.

    `inputs` and `outputs` are in the op's order, and absent trailing ones may be None.
    """
    with naming(op):
        stream = stream_handle(stream)
        ordered = stream_to_order(stream)
        read = _views(op.inputs, inputs, ordered)
        written = _views(op.outputs, outputs, ordered)
        if workspace is not None:
            written[WORKSPACE] = view_of(WORKSPACE, workspace, ordered)
        ordinal = _common_device(read | written)
    call, plan = _planned(op, read, attributes, ordinal)
    with naming(op), driver.on_device(ordinal):
        _check_outputs(op, call, plan, written)
        _check_overlaps(op, read, written)
        if check or checking_asked():
            check_indices(op, call, [view.address for view in read.values()], stream)
        addresses = {name: view.address for name, view in (read | written).items()}
        with ExitStack() as borrowed:
            if workspace is None and plan.workspace_bytes:
                addresses[WORKSPACE] = borrowed.enter_context(scratch(plan.workspace_bytes, ordinal, stream))
            PreparedPlan(plan, list(addresses)).launch(list(addresses.values()), stream)


def workspace_bytes(op: Op, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> int:
    with naming(op):
        read = _views(op.inputs, inputs, None)
        ordinal = _common_device(read)
    return _planned(op, read, attributes, ordinal)[1].workspace_bytes


def checking_asked() -> bool:
    return os.environ.get("KVPLUG_CUDA_CHECK", "") not in ("", "0")


def check_indices(op: Op, call: Call, addresses: Sequence[int], stream: int) -> None:
    """Download the index tensors, and refuse what the CPU would. `addresses` are the inputs', in the op's order."""
    if op.check_indices is None:
        return
    if driver.call("cuStreamIsCapturing", stream):
        raise KvplugError("the checking mode waits for the stream, so it cannot be captured in a graph.")
    indices = {
        tensor.name: DeviceView(address, INT32, call.shape(tensor)).download(stream)
        for tensor, address in zip(op.inputs, addresses, strict=False)
        if tensor.group is INDEX
    }
    op.check_indices(call, indices)


def _views(tensors: Sequence[Tensor], arrays: Sequence[Any], stream: int | None) -> Views:
    count = max((i + 1 for i, array in enumerate(arrays) if array is not None), default=0)
    if count > len(tensors):
        raise KvplugError(f"there are {count} arrays, but the op takes at most {len(tensors)}.")
    for tensor, array in zip(tensors, arrays[:count], strict=False):
        if array is None:
            raise KvplugError(f"{tensor.name} is missing.")
    return {t.name: view_of(t.name, array, stream) for t, array in zip(tensors, arrays[:count], strict=False)}


def _common_device(views: Views) -> int:
    names = {device_of(name, view): name for name, view in views.items() if view.nbytes}
    if len(names) > 1:
        places = " and ".join(f"{name} is on device {ordinal}" for ordinal, name in names.items())
        raise KvplugError(f"{places}, but all arrays must be on one.")
    return next(iter(names)) if names else driver.default_device()


def _planned(op: Op, inputs: Views, attributes: Mapping[str, Any], ordinal: int) -> tuple[Call, Plan]:
    specs = tuple(TensorSpec(view.dtype, view.shape) for view in inputs.values())
    with naming(op):
        settings = tuple(read_attributes(op, attributes).items())
        device = driver.device_facts(ordinal)
    return planned(op.name, specs, settings, device, op.since_version)


def _check_outputs(op: Op, call: Call, plan: Plan, written: Views) -> None:
    for tensor, spec in zip_longest(op.outputs, call.outputs):
        view = written.get(tensor.name)
        if spec is None and view is not None:
            raise KvplugError(f"{tensor.name} is given, but {tensor.present_if} is 0.")
        if spec is not None and view is None:
            raise KvplugError(f"{tensor.name} is missing.")
        if view is not None and (view.dtype, view.shape) != spec:
            needed = f"{spec.dtype} {list(call.shape(tensor))}"
            raise KvplugError(f"{tensor.name} is {view.dtype} {list(view.shape)}, but must be {needed}.")
    if WORKSPACE in written and (given := written[WORKSPACE].nbytes) < plan.workspace_bytes:
        raise KvplugError(f"workspace has {given} bytes, but these shapes need {plan.workspace_bytes}.")
    for name, view in written.items():
        if not view.writable:
            raise KvplugError(f"{name} is read-only, but the op writes to it.")


def _check_overlaps(op: Op, read: Views, written: Views) -> None:
    updated = {tensor.name: tensor.updates for tensor in op.outputs}
    for name, view in written.items():
        for other_name, other in (read | written).items():
            if other_name == name or (other_name == updated.get(name) and other.address == view.address):
                continue
            if view.overlaps(other):
                raise KvplugError(f"{name} overlaps {other_name}, but must have memory of its own.")

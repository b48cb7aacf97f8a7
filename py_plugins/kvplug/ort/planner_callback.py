"""The planner behind the ops on the CUDA provider. plugins/ort/planner.cpp asks it once for each new shape."""

import atexit
import ctypes
import json
import sys
from functools import cache
from typing import Any

from onnx import helper

from kvplug.cuda import driver
from kvplug.cuda.launch import loaded_function
from kvplug.cuda.memory import DeviceView
from kvplug.cuda.plan import WORKSPACE, Launch, Plan
from kvplug.cuda.plans import planned
from kvplug.cuda.run import check_indices
from kvplug.errors import KvplugError
from kvplug.ops import OPS
from kvplug.ops.checks import read_attributes
from kvplug.ops.schema import Call, Op, TensorSpec
from kvplug.ort.library import set_planner

# A reply keeps the GIL, which could take milliseconds to get back.
_Reply = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_bool, ctypes.c_char_p, ctypes.c_size_t)
_Planner = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _Reply, ctypes.c_void_p)


def install_planner() -> None:
    """Doing it again is harmless. It needs no driver until a node runs on the CUDA provider."""
    _remove_at_exit()
    set_planner(_planner)


@cache
def _remove_at_exit() -> None:
    """A run that outlives the interpreter then gets an error, and does not call what has been freed."""
    atexit.register(set_planner, None)


def _respond(question: bytes, reply: Any, asker: int) -> None:
    try:
        succeeded, answer = True, _answer(json.loads(question))
    except BaseException as error:  # none can pass through native code
        # The library starts every message with the op's name.
        message = str(error).removeprefix(json.loads(question)["op"] + ": ")
        reason = message if isinstance(error, KvplugError) else f"the planner failed with {error!r}"
        succeeded, answer = False, reason.encode(errors="replace")
    reply(asker, succeeded, answer, len(answer))


_planner = _Planner(_respond)


def _answer(question: dict[str, Any]) -> bytes:
    """The stream's context is current."""
    op = OPS[question["op"]]
    specs = tuple(TensorSpec(helper.tensor_dtype_to_np_dtype(code), tuple(shape)) for code, shape in question["inputs"])
    given = {
        attribute.name: values if attribute.lengths else values[0]
        for attribute, values in zip(op.attributes, question["attributes"], strict=True)
        if values
    }
    device = driver.device_facts(int(driver.call("cuCtxGetDevice")))
    call, plan = planned(op.name, specs, tuple(read_attributes(op, given).items()), device)
    if "addresses" in question:
        views = {
            tensor.name: DeviceView(address, call.inputs[tensor.name].dtype, tuple(shape))
            for tensor, address, (_, shape) in zip(op.inputs, question["addresses"], question["inputs"], strict=False)
        }
        check_indices(op, call, views, question["stream"])
    return _encoded(_fields(op, call, plan))


def _fields(op: Op, call: Call, plan: Plan) -> tuple[Any, ...]:
    """In the order in which plugins/ort/plan.cpp reads them."""
    at = {name: index for index, name in enumerate([*(t.name for t in (*op.inputs, *op.outputs)), WORKSPACE])}
    specs = {**call.inputs, **{tensor.name: spec for tensor, spec in zip(op.outputs, call.outputs, strict=False)}}
    # I/O binding takes any address, and a misaligned access would end the context.
    alignments = {name: max(spec.dtype.itemsize, plan.alignments.get(name, 1)) for name, spec in specs.items()} | {
        WORKSPACE: plan.alignments.get(WORKSPACE, 1)
    }

    def launch_fields(launch: Launch) -> tuple[Any, ...]:
        shape = (*launch.grid, launch.threads, launch.shared_bytes, launch.starts_early)
        pointers = [(at.get(name, len(at)), offset) for name, offset in launch.pointers]
        return int(loaded_function(launch)), shape, pointers, launch.constants

    return (
        plan.workspace_bytes,
        [(at[name], size, name.encode()) for name, size in alignments.items()],
        [(at[copy.target], at[copy.source], copy.nbytes) for copy in plan.copies],
        [*map(launch_fields, plan.launches)],
    )


def _encoded(value: Any) -> bytes:
    """A tuple is its items. Lists and bytes come after their lengths."""
    if isinstance(value, tuple):
        return b"".join(map(_encoded, value))
    if isinstance(value, list):
        return _encoded((len(value), *value))
    if isinstance(value, bytes):
        return _encoded(len(value)) + value
    return int(value).to_bytes(8, sys.byteorder)

"""The planner callback of the ops on the CUDA provider. plugins/ort/planner.cpp calls it once for each new shape."""

import atexit
import ctypes
import json
import sys
from functools import cache
from typing import Any

from onnx import helper

from kvplug.cuda import driver
from kvplug.cuda.launch import loaded_function
from kvplug.cuda.plan import WORKSPACE, Launch, Plan
from kvplug.cuda.plans import planned
from kvplug.cuda.run import check_indices
from kvplug.errors import KvplugError
from kvplug.ops import find_plugin
from kvplug.ops.checks import read_attributes
from kvplug.ops.schema import Call, Op, TensorSpec
from kvplug.ort.library import set_planner

# PYFUNCTYPE keeps the GIL during the reply. Getting it back could take milliseconds.
_Reply = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_bool, ctypes.c_char_p, ctypes.c_size_t)
_Planner = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _Reply, ctypes.c_void_p)


def install_planner() -> None:
    """Give the native library its callback. Doing it again is harmless, and it needs no driver until a node runs."""
    _remove_at_exit()
    set_planner(_planner)


@cache
def _remove_at_exit() -> None:
    """Unset the callback at exit, so that a run that outlives the interpreter gets an error and not a crash."""
    atexit.register(set_planner, None)


def _respond(request: bytes, reply: Any, caller: int) -> None:
    try:
        encoded = _answer(json.loads(request))
        reply(caller, True, encoded, len(encoded))
    except BaseException as error:  # no exception can pass through native code
        # The library starts every message with the op's name.
        message = str(error).removeprefix(json.loads(request)["op"] + ": ")
        reason = message if isinstance(error, KvplugError) else f"the planner failed with {error!r}"
        encoded = reason.encode(errors="replace")
        reply(caller, False, encoded, len(encoded))


_planner = _Planner(_respond)


def _answer(request: dict[str, Any]) -> bytes:
    """Plan the call that a request describes, and return the encoded plan. The stream's context is current."""
    op = find_plugin(request["op"], request["version"])
    specs = tuple(TensorSpec(helper.tensor_dtype_to_np_dtype(code), tuple(shape)) for code, shape in request["inputs"])
    given = {
        attribute.name: values if attribute.lengths else values[0]
        for attribute, values in zip(op.attributes, request["attributes"], strict=True)
        if values
    }
    device = driver.device_facts(int(driver.call("cuCtxGetDevice")))
    call, plan = planned(op.name, specs, tuple(read_attributes(op, given).items()), device, op.since_version)
    if "addresses" in request:
        check_indices(op, call, request["addresses"], request["stream"])
    return _encoded(_fields(op, call, plan))


def _fields(op: Op, call: Call, plan: Plan) -> tuple[Any, ...]:
    """Return a plan's fields, in the order in which plugins/ort/plan.cpp reads them."""
    index_of = {name: index for index, name in enumerate([*(t.name for t in (*op.inputs, *op.outputs)), WORKSPACE])}
    specs = {**call.inputs, **{tensor.name: spec for tensor, spec in zip(op.outputs, call.outputs, strict=False)}}
    # I/O binding takes any address, and a misaligned access would end the context.
    alignments = {name: max(spec.dtype.itemsize, plan.alignments.get(name, 1)) for name, spec in specs.items()}
    alignments[WORKSPACE] = plan.alignments.get(WORKSPACE, 1)

    def launch_fields(launch: Launch) -> tuple[Any, ...]:
        shape = (*launch.grid, launch.threads, launch.shared_bytes, launch.programmatic_launch)
        pointers = [(index_of.get(name, len(index_of)), offset) for name, offset in launch.pointers]
        return int(loaded_function(launch)), shape, pointers, launch.constants

    return (
        plan.workspace_bytes,
        [(index_of[name], size, name.encode()) for name, size in alignments.items()],
        [(index_of[copy.target], index_of[copy.source], copy.nbytes) for copy in plan.copies],
        [*map(launch_fields, plan.launches)],
    )


def _encoded(value: Any) -> bytes:
    """Encode integers in 8 bytes, a tuple as its items, and a list or bytes as a length and then the items."""
    if isinstance(value, tuple):
        return b"".join(map(_encoded, value))
    if isinstance(value, list):
        return _encoded((len(value), *value))
    if isinstance(value, bytes):
        return _encoded(len(value)) + value
    return int(value).to_bytes(8, sys.byteorder)

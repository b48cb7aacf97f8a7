"""The launch of plugins/cuda/matmul/weight_rows.cu."""

import struct

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, Launch, Plan, Pointer
from kvplug.cuda.plans.matmul import part_pointers, type_name
from kvplug.ops.fused import weight_rows
from kvplug.ops.schema import Call

THREADS = 256


def plan(call: Call, device: Device) -> Plan:
    if not (tokens := call.known_sizes["tokens"]):
        return Plan()
    table = weight_rows.table(call)
    kernel = Kernel.of(
        "matmul/weight_rows.cu",
        device.architecture,
        activation=call.inputs["like"].dtype,
        weight=type_name(table.dtype),
        scale=call.inputs["scales_0"].dtype,
    )
    pointers = (Pointer("indices"), *part_pointers(table), Pointer("output"))
    constants = struct.pack("4i", table.outputs, table.inputs, table.block_size, table.blocks)
    return Plan((Launch(kernel, (tokens, 1), THREADS, pointers, constants),))

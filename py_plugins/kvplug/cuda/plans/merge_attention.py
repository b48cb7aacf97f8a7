"""The launch of plugins/cuda/merge_attention.cu."""

from ctypes import Structure, c_uint32, c_uint64

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, Launch, Plan, Pointer, ceil_div
from kvplug.dtypes import DType
from kvplug.ops.schema import Call

POINTERS = tuple(map(Pointer, ("output_a", "lse_a", "output_b", "lse_b", "output", "lse")))
THREADS = 256


class Constants(Structure):
    _fields_ = [("rows", c_uint64), ("value_size", c_uint32)]


def kernel(activation: DType, device: Device) -> Kernel:
    return Kernel.of("merge_attention.cu", device.architecture, activation=activation)


def plan(call: Call, device: Device) -> Plan:
    sizes = call.known_sizes
    activation = call.inputs["output_a"].dtype
    rows = sizes["tokens"] * sizes["num_heads"]
    if not rows:
        return Plan()
    # A thread takes 16 bytes at a time.
    blocks = min(ceil_div(rows * sizes["value_size"] * activation.itemsize, 16 * THREADS), 32 * device.multiprocessors)
    constants = bytes(Constants(rows, sizes["value_size"]))
    return Plan((Launch(kernel(activation, device), (blocks, 1), THREADS, POINTERS, constants),))

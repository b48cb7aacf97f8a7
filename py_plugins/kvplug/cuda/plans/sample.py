"""The launch of plugins/cuda/sampling/sample.cu, and the records that it reads and writes."""

from ctypes import Structure, c_float, c_uint32

import numpy as np

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, Launch, Plan, Pointer, ceil_div, round_up

TENSORS = ("logits", "settings", "samples")
MAX_THREADS = 1024
LOGITS_PER_THREAD = 16  # at least, so that a small vocabulary does not pay for idle warps

SETTINGS = np.dtype(
    [
        ("key", "u8"),
        ("top_p", "f8"),
        ("scale", "f4"),
        *((name, "u4") for name in ("top_k", "position", "vocab_size", "top_two")),
    ],
    align=True,
)
SAMPLE = np.dtype(
    [("token", "u4"), ("max_logit", "f4"), ("probability", "f4"), ("second_token", "u4"), ("second_probability", "f4")]
)
MIN_SCALE = float(np.finfo(np.float32).smallest_subnormal)
MAX_SCALE = float(np.finfo(np.float32).max)


class Constants(Structure):
    _fields_ = [("row_size", c_uint32), ("unit", c_float)]


def kernel(device: Device) -> Kernel:
    return Kernel.of("sampling/sample.cu", device.architecture)


def plan(rows: int, vocab_size: int, device: Device) -> Plan:
    """Plan for any settings. The kernel reads each row's from device memory."""
    threads = min(round_up(ceil_div(vocab_size, LOGITS_PER_THREAD), 32), MAX_THREADS)
    constants = Constants(vocab_size, unit=2.0 ** (63 - vocab_size.bit_length()))
    return Plan((Launch(kernel(device), (rows, 1), threads, tuple(map(Pointer, TENSORS)), bytes(constants)),))


def scale_of(temperature: float) -> float:
    """Return what the kernel multiplies halved logits by. It is finite, and 0 only for greedy decoding."""
    return min(max(2 / temperature, MIN_SCALE), MAX_SCALE) if temperature else 0.0

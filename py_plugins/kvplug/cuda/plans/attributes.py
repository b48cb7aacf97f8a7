"""The structs of plugins/cuda/attributes.cuh."""

from collections.abc import Mapping, Sequence
from ctypes import Structure, c_float, c_int32, c_int64
from typing import Any

from kvplug.errors import KvplugError
from kvplug.ops.schema import INT32_MAX

MAX_HEAD_VALUES = 768


class Placement(Structure):
    _fields_ = [(name, c_int64) for name in ("offset", "token_stride", "head_stride")]


class HeadValues(Structure):
    _fields_ = [("lists", c_int32 * 2 * 3), ("values", c_float * MAX_HEAD_VALUES)]


def placement(attributes: Mapping[str, Any], prefix: str, heads: int, size: int) -> Placement:
    strides = attributes.get(f"{prefix}_strides") or (heads * size, size)
    return Placement(attributes.get(f"{prefix}_offset", 0), *strides[:2])


def head_values(k_scales: Sequence[float], v_scales: Sequence[float], sinks: Sequence[float] = ()) -> HeadValues:
    """Pack the three lists into one array. A list of one value has step 0, so that every head reads that value."""
    values = [*k_scales, *v_scales, *sinks]
    if len(values) > MAX_HEAD_VALUES:
        raise KvplugError(
            f"the scales and sinks are {len(values)} values, but on a GPU they can be at most {MAX_HEAD_VALUES}."
        )
    starts = (0, len(k_scales), len(k_scales) + len(v_scales))
    steps = (len(k_scales) > 1, len(v_scales) > 1, 1)
    return HeadValues(tuple(zip(starts, steps, strict=True)), tuple(values))


def check_count(what: str, count: int, limit: int = INT32_MAX) -> None:
    """Refuse a count that the kernels cannot hold in 32 bits. Offsets into tensors have 64."""
    if count > limit:
        raise KvplugError(f"{what} is {count}, but on a GPU it can be at most {limit}.")

"""The constant part of the attention kernels' parameters, as plugins/cuda/attention/params.cuh declares it."""

import math
from collections.abc import Mapping, Sequence
from ctypes import Structure, c_float, c_int32
from typing import Any

from kvplug.cuda.plans.attributes import HeadValues, Placement, head_values, placement
from kvplug.cuda.plans.schedule import Step, max_length
from kvplug.cuda.plans.variant import Variant
from kvplug.errors import KvplugError
from kvplug.ops.schema import FLOAT32_MAX


class AttentionConstants(Structure):
    _fields_ = [
        ("query_placement", Placement),
        ("step", Step),
        *((name, c_int32) for name in ("key_size", "value_size", "rotary_size", "rotary_pitch")),
        *((name, c_int32) for name in ("tile_rows", "merges_later", "heads_together", "max_length")),
        *((name, c_float) for name in ("scale", "softcap", "inverse_softcap", "rotary_scale")),
        ("has_sinks", c_int32),
        ("head_values", HeadValues),
    ]


def attention_constants(variant: Variant, step: Step, given: Mapping[str, Any]) -> AttentionConstants:
    """Fill in the constants from an op's attributes. The MLA ops have no softcap, sinks or strides."""
    query_size = variant.key_size + variant.rotary_size
    softcap = _in_base_2(given.get("softcap", 0))
    k_scales, v_scales, rotary_scale = _scales(variant, given)
    return AttentionConstants(
        placement(given, "q", step.kv_heads * step.group, query_size),
        step,
        variant.key_size,
        variant.value_size,
        variant.rotary_size,
        variant.rotary_pitch,
        max_length=max_length(step),
        scale=_in_base_2(query_size**-0.5 if given["scale"] is None else given["scale"]),
        softcap=softcap,
        inverse_softcap=_finite(1 / softcap) if softcap else 0,
        rotary_scale=rotary_scale,
        has_sinks=given.get("sinks") is not None,
        head_values=head_values(k_scales, v_scales, [*map(_in_base_2, given.get("sinks") or ())]),
    )


def _scales(variant: Variant, given: Mapping[str, Any]) -> tuple[Sequence[float], Sequence[float], float]:
    """Return the scales of the scores and of the values, and that of a key's rotary part relative to the rest."""
    if variant.is_latent:
        return [given["cache_scale"]], [given["cache_scale"]], 1
    if not variant.is_packed:
        return given["k_scales"], given["v_scales"], 1
    scores = given["q_scale"] * given["k_scale"]
    rotary = given["cache_scale"] / given["k_scale"]
    if not all(2**-64 <= factor <= 2**64 for factor in (scores, rotary)):
        raise KvplugError(
            f"q_scale * k_scale is {scores:g} and cache_scale / k_scale is {rotary:g}, "
            "but on a GPU each must be from 2^-64 to 2^64."
        )
    return [scores], [given["v_scale"]], rotary


def _in_base_2(logit: float) -> float:
    return _finite(logit * math.log2(math.e))


def _finite(value: float) -> float:
    return max(-FLOAT32_MAX, min(value, FLOAT32_MAX))

"""The cases of MLAPrefill and MLADecode, at DeepSeek's sizes unless they name others."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, QUANTISED_RANGE, DType
from kvplug.testing.backends import Backend
from kvplug.testing.inputs import far_into_pool, mla_decode_inputs, mla_prefill_inputs
from kvplug.testing.judge import check

Shape = dict[str, Any]

PREFILL_SIZES: Shape = {"heads": (2, 2), "sizes": (128, 64, 128, 512), "dtype": FLOAT16}
DECODE_SIZES: Shape = {"heads": 16, "size": 576, "dtype": FLOAT16}
PROMPT: Shape = {"lengths": [170], "counts": [140]}
RAGGED: Shape = {"lengths": [140, 4, 65, 0, 100], "counts": [140, 0, 1, 0, 30]}
DECODE: Shape = {"lengths": [700, 1, 65]}


def prefill(backend: Backend, *, attributes: Shape | None = None, far: bool = False, **shape: Any) -> None:
    inputs = mla_prefill_inputs(**PREFILL_SIZES | shape)
    attributes = {"return_lse": 1, "window": shape.get("window", 0), **_cache_scale(shape), **(attributes or {})}
    if inputs["q"].dtype == FLOAT8:
        # Some cards' fp8 products keep few bits of their sums. Halves, at scales a power of 2 apart, need few.
        for name in ("q", "k_nope", "latent_cache"):
            inputs[name] = (np.rint(2 * inputs[name].astype(FLOAT32)) / 2).astype(inputs[name].dtype)
        attributes |= {
            "q_scale": 0.7,
            "k_scale": 0.96,
            "v_scale": 3.0,
            "cache_scale": 0.03 if "cache" in shape else 1.92,
        }
    check(backend, "MLAPrefill", inputs, far_into_pool(inputs) if far else None, **attributes)


def decode(
    backend: Backend, *, attributes: Shape | None = None, far: bool = False, latent_size: int = 512, **shape: Any
) -> None:
    inputs = mla_decode_inputs(**DECODE_SIZES | shape)
    usual = {"latent_size": latent_size, "scale": 0.07, "return_lse": 1, "window": shape.get("window", 0)}
    attributes = usual | _cache_scale(shape) | (attributes or {})
    check(backend, "MLADecode", inputs, far_into_pool(inputs) if far else None, **attributes)


def _cache_scale(shape: Shape) -> Shape:
    cache: DType | None = shape.get("cache")
    return {"cache_scale": 0.03 if cache == INT8 else 1.3} if cache in QUANTISED_RANGE else {}


def _prefill_shapes() -> Iterator[tuple[str, Shape]]:
    for dtype in (FLOAT16, FLOAT32):
        features: dict[str, Shape] = {
            "ragged, with padding": {**RAGGED, "padding": 9},
            "more queries than keys": {"lengths": [4, 0, 70], "counts": [9, 3, 200]},
            "a chunk of the context": {**RAGGED, "offsets": [37, 64, 3, 5, 200], "attributes": {"causal": 0}},
            "a step's own tokens": {"lengths": [1, 1, 1], "offsets": [0, 16, 333], "block_size": 7},
            "groups and a window": {**PROMPT, "offsets": [21], "heads": (6, 2), "window": 33},
            "splits": {"lengths": [2500], "counts": [3], "offsets": [9], "heads": (1, 1)},
            "no tokens": {"lengths": [4], "counts": [0]},
        }
        yield from ((f"{name}, {dtype}", {**shape, "dtype": dtype}) for name, shape in features.items())
    yield "300 sequences", {"lengths": [3, 70, 9] * 4 + [1] * 287 + [140], "heads": (1, 1)}
    yield "bfloat16", {**RAGGED, "dtype": BFLOAT16}
    yield "bfloat16 over int8", {**PROMPT, "dtype": BFLOAT16, "cache": INT8}
    yield "float32 over bfloat16", {**PROMPT, "dtype": FLOAT32, "cache": BFLOAT16}
    yield f"all {FLOAT8}", {**PROMPT, "dtype": FLOAT8}
    yield "fp8 over int8, sizes 48 + 16", {**PROMPT, "dtype": FLOAT8, "cache": INT8, "sizes": (48, 16, 80, 32)}
    yield "sizes 64 + 32", {"lengths": [50], "counts": [33], "sizes": (64, 32, 64, 256)}
    yield "sizes 40 + 8", {**PROMPT, "sizes": (40, 8, 24, 16)}
    yield "sizes 13 + 6", {**RAGGED, "sizes": (13, 6, 5, 7)}
    yield "offsets past 32 bits", {"lengths": [50], "counts": [33], "cache": FLOAT8, "far": True}


def _decode_shapes() -> Iterator[tuple[str, Shape]]:
    for dtype in (FLOAT16, FLOAT32):
        features: dict[str, Shape] = {
            "decode": DECODE,
            "many splits": {"lengths": [1400], "heads": 3, "block_size": 64},
            "a prefix, with padding": {
                "lengths": [70, 0, 3],
                "counts": [1, 4, 9],
                "padding": 2,
                "attributes": {"causal": 0},
            },
            "trees in a window": {"lengths": [150, 3, 9], "counts": [6, 0, 9], "tree_words": 1, "window": 5},
            "no tokens": {"lengths": [4], "counts": [0]},
        }
        yield from ((f"{name}, {dtype}", {**shape, "dtype": dtype}) for name, shape in features.items())
    yield "two tokens", {"lengths": [200], "counts": [2], "block_size": 1}
    yield "128 heads", {"lengths": [130, 9], "heads": 128, "dtype": BFLOAT16}
    yield "bfloat16 over fp8", {**DECODE, "dtype": BFLOAT16, "cache": FLOAT8}
    yield "float32 over int8", {**DECODE, "dtype": FLOAT32, "cache": INT8}
    yield "sizes 256 + 32", {**DECODE, "heads": 5, "size": 288, "latent_size": 256}
    yield "sizes 328 + 32 over int8", {**DECODE, "size": 360, "latent_size": 328, "cache": INT8}
    yield "sizes 13 + 6", {**DECODE, "size": 19, "latent_size": 13}
    yield "offsets past 32 bits", {**DECODE, "cache": FLOAT8, "far": True}


def mla_cases() -> Iterator[tuple[str, Callable[[Backend], None]]]:
    yield from ((f"MLAPrefill: {name}", partial(prefill, **shape)) for name, shape in _prefill_shapes())
    yield from ((f"MLADecode: {name}", partial(decode, **shape)) for name, shape in _decode_shapes())

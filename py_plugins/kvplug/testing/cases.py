"""The cases that run on every back end. Most are in 16-bit types, which on a GPU means the tensor-core kernel."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, QUANTISED_RANGE, DType
from kvplug.testing.backends import Backend, reference
from kvplug.testing.inputs import attention_inputs, far_into_pool, inside_buffer, merge_inputs, write_inputs
from kvplug.testing.judge import assert_same, check
from kvplug.testing.mla_cases import mla_cases
from kvplug.testing.recurrent_cases import RECURRENT_CASES

Case = Callable[[Backend], None]

TYPE_PAIRS = [(FLOAT32, FLOAT16), (FLOAT32, BFLOAT16)] + [
    (dtype, cache) for dtype in (FLOAT32, FLOAT16, BFLOAT16) for cache in (dtype, INT8, FLOAT8)
]
USUAL: dict[str, Any] = {"heads": (8, 2), "sizes": (64, 64), "dtype": FLOAT16}
# With a group of 4, these take each tile of the GPU's kernel: 16, 32, 64 and 128 rows.
DECODE: dict[str, Any] = {"lengths": [700, 1, 65], "counts": [1, 1, 1]}
DRAFTS: dict[str, Any] = {"lengths": [300, 7], "counts": [7, 7]}
LONG_DRAFTS: dict[str, Any] = {"lengths": [300, 20], "counts": [15, 15]}
MIXED: dict[str, Any] = {"lengths": [90, 0, 400, 150, 5], "counts": [90, 0, 1, 37, 0]}
SINKS = {"sinks": np.linspace(-2, 7, 8).tolist()}


def attend(
    backend: Backend,
    *,
    attributes: dict[str, Any] | None = None,
    offset: int = 0,
    gap: int = 0,
    far: bool = False,
    **shape: Any,
) -> None:
    shape = USUAL | shape
    inputs = attention_inputs(**shape)
    attributes = {"return_lse": 1, "window": shape.get("window", 0), **_scales(shape), **(attributes or {})}
    if offset:
        inputs["query"], strides = inside_buffer(inputs["query"], offset, gap)
        attributes |= {"q_strides": strides, "q_offset": offset, "num_heads": shape["heads"][0]}
    check(backend, "XQAAttention", inputs, far_into_pool(inputs) if far else None, **attributes)


def write(backend: Backend, *, offset: int = 0, gap: int = 0, **shape: Any) -> None:
    inputs = write_inputs(37, **shape)
    attributes = _scales(shape)
    inputs["slot_mapping"][1::5] = -1
    for name in ("key", "value") if offset else ():
        inputs[name], attributes[f"{name[0]}_strides"] = inside_buffer(inputs[name], offset, gap)
        attributes[f"{name[0]}_offset"] = offset
    check(backend, "ReshapeAndCache", inputs, **attributes)


def merge(backend: Backend, dtype: DType, size: int) -> None:
    inputs = merge_inputs(dtype, size)
    for side, empty_rows in (("a", [0, 1]), ("b", [1, 2])):
        inputs[f"output_{side}"][empty_rows] = np.nan
        inputs[f"lse_{side}"][empty_rows] = -np.inf
    check(backend, "MergeAttention", inputs)


def write_far(backend: Backend) -> None:
    inputs = write_inputs(9, sizes=(64, 64), dtype=FLOAT16)
    outputs = backend("ReshapeAndCache", far_into_pool(inputs))
    blocks = len(inputs["key_cache"])
    assert_same([cache[-blocks:] for cache in outputs], reference("ReshapeAndCache", inputs))


def _scales(shape: dict[str, Any]) -> dict[str, Any]:
    return {"k_scales": [0.03, 0.02], "v_scales": [0.05]} if shape.get("cache") in QUANTISED_RANGE else {}


def _types(dtype: DType, cache: DType) -> str:
    return str(dtype) if dtype == cache else f"{dtype} over {cache}"


def _attention_shapes() -> Iterator[tuple[str, dict[str, Any]]]:
    for dtype, cache in TYPE_PAIRS:
        for name, step in (("decode", DECODE), ("mixed step", MIXED)):
            yield f"{name}, {_types(dtype, cache)}", {**step, "dtype": dtype, "cache": cache}
    for size, dtype in zip((80, 96, 128, 256), cycle((FLOAT16, BFLOAT16))):
        for name, step in (("decode", DECODE), ("mixed step", MIXED)):
            yield f"{name}, size {size}", {**step, "sizes": (size, size), "dtype": dtype}
    for name, step in (("drafts", DRAFTS), ("long drafts", LONG_DRAFTS)):
        yield name, step
        yield f"{name}, size 128", {**step, "sizes": (128, 128)}
    yield "drafts, size 256", {**DRAFTS, "sizes": (256, 256), "dtype": BFLOAT16}
    for name, step in (("decode", DECODE), ("drafts", DRAFTS), ("mixed step", MIXED)):
        yield f"{name}, size 512", {**step, "heads": (4, 1), "sizes": (512, 512)}
    yield "sizes 328 and 296 over fp8", {**DRAFTS, "sizes": (328, 296), "dtype": BFLOAT16, "cache": FLOAT8}
    yield "decode, size 128 over fp8", {**DECODE, "sizes": (128, 128), "dtype": BFLOAT16, "cache": FLOAT8}
    yield "sizes 192 and 128", {**MIXED, "sizes": (192, 128)}
    yield "sizes 72 and 8", {**DECODE, "sizes": (72, 8)}
    yield "sizes 40 and 72 over int8", {**DRAFTS, "sizes": (40, 72), "cache": INT8}
    yield "sizes 13 and 300", {**DRAFTS, "sizes": (13, 300)}
    for group in (1, 2, 3, 4, 5, 7, 8, 16, 24, 32):
        yield f"decode, group {group}", {"lengths": [300, 20], "heads": (2 * group, 2)}
    for group in (1, 3, 5, 7, 32):
        yield f"prefill, group {group}", {"lengths": [200, 9], "counts": [140, 1], "heads": (group, 1)}
    for size in (1, 2, 7, 16, 64, 256):
        yield f"blocks of {size}", {"lengths": [1, 2, 3, 15, 16, 17, 63, 64, 65, 300], "block_size": size}


def _attention_features() -> Iterator[tuple[str, dict[str, Any]]]:
    for dtype in (FLOAT16, FLOAT32):
        features: dict[str, dict[str, Any]] = {
            "empty sequences": {"lengths": [0, 40, 0, 3, 0], "counts": [0, 1, 0, 0, 0]},
            "no tokens": {"lengths": [4], "counts": [0]},
            "padding": {"lengths": [40, 7], "padding": 70, "attributes": SINKS},
            "a prefill where tokens equal sequences": {"lengths": [0] * 8 + [30], "counts": [0] * 8 + [9]},
            "300 sequences": {"lengths": [3, 1, 9] * 99 + [2, 0, 900], "counts": [1] * 298 + [0, 2], "heads": (2, 1)},
            "splits inside a window": {"lengths": [3000, 700, 701], "window": 700, "attributes": SINKS},
            "splits inside the windows of a prefill": {
                "lengths": [2500],
                "counts": [40],
                "window": 2100,
                "heads": (1, 1),
            },
            "window 1": {**MIXED, "window": 1},
            "window 33": {**MIXED, "window": 33},
            "not causal": {"lengths": [300, 0, 3], "counts": [2, 1, 40], "attributes": {"causal": 0}},
            "softcap": {**MIXED, "attributes": {"scale": 0.5, "softcap": 5.0, **SINKS}},
            "scores that overflow exp": {**DECODE, "attributes": {"scale": 6.0}},
            "negative scale": {**DECODE, "attributes": {"scale": -0.5}},
            "small trees": {**DRAFTS, "tree_words": 1},
            "trees of 40 and 64": {"lengths": [400, 64, 9], "counts": [40, 64, 1], "tree_words": 2},
            "trees in a window": {"lengths": [150, 70], "counts": [90, 70], "tree_words": 3, "window": 9},
            "a tree beside a prefill": {"lengths": [50, 70], "counts": [32, 33], "tree_words": 1},
            "a packed query": {**MIXED, "offset": 8, "gap": 128},
            "an unaligned query": {**MIXED, "offset": 3, "gap": 1},
            "offsets past 32 bits": {"lengths": [150, 40], "counts": [1, 3], "cache": FLOAT8, "far": True},
        }
        yield from ((f"{name}, {dtype}", {**shape, "dtype": dtype}) for name, shape in features.items())


def _cases() -> Iterator[tuple[str, Case]]:
    for name, shape in (*_attention_shapes(), *_attention_features()):
        yield f"XQAAttention: {name}", partial(attend, **shape)
    yield from mla_cases()
    for dtype, cache in TYPE_PAIRS:
        layouts: dict[str, dict[str, Any]] = {
            "aligned": {"sizes": (128, 80)},
            "odd sizes": {"sizes": (46, 13), "block_size": 1},
            "packed": {"sizes": (64, 64), "offset": 16, "gap": 32, "block_size": 256},
            "packed and unaligned": {"sizes": (64, 64), "offset": 3, "gap": 1},
        }
        for name, shape in layouts.items():
            yield f"ReshapeAndCache: {name}, {_types(dtype, cache)}", partial(write, dtype=dtype, cache=cache, **shape)
    yield "ReshapeAndCache: offsets past 32 bits", write_far
    for dtype in (FLOAT32, FLOAT16, BFLOAT16):
        for size in (21, 128):
            yield f"MergeAttention: size {size}, {dtype}", partial(merge, dtype=dtype, size=size)


CASES = dict(_cases()) | RECURRENT_CASES

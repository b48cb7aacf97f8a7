"""The cases of the kernels that only sm_90 has. Each launches one of them, once they are switched on."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvplug.dtypes import BFLOAT16
from kvplug.testing.backends import OnGpu
from kvplug.testing.cases import CASES, SINKS, attend
from kvplug.testing.gpu_cases import GPU_CASES, repeat_on_a_side_stream
from kvplug.testing.mla_cases import decode, prefill

CHUNKS: dict[str, Any] = {"lengths": [700, 0, 257, 128], "counts": [70, 0, 33, 17]}

# These have shapes of their own: the CUDA provider keeps a shape's plan, whatever becomes of the switch.
ON_EVERY_BACK_END = {
    "XQAAttention: chunks of prompts": partial(attend, **CHUNKS, attributes=SINKS),
    "MLAPrefill: chunks of prompts": partial(prefill, lengths=[520, 129], counts=[130, 65], offsets=[7, 0]),
    "MLADecode: ragged": partial(decode, lengths=[333, 64, 1, 0], counts=[1, 5, 1, 0]),
}

_SHARED = [
    *(f"XQAAttention: mixed step, {name}" for name in ("float16", "bfloat16", "size 80", "size 128", "size 256")),
    *(f"XQAAttention: prefill, group {group}" for group in (1, 3, 7)),
    "XQAAttention: sizes 192 and 128",
    *(f"XQAAttention: {name}, float16" for name in ("padding", "window 1", "window 33", "not causal", "softcap")),
    *(f"XQAAttention: {name}, float16" for name in ("trees of 40 and 64", "trees in a window")),
    *(f"XQAAttention: {name}, float16" for name in ("a tree beside a prefill", "a packed query", "an unaligned query")),
    *(f"MLAPrefill: {name}, float16" for name in ("ragged, with padding", "more queries than keys")),
    *(f"MLAPrefill: {name}, float16" for name in ("a chunk of the context", "groups and a window")),
    *(f"MLAPrefill: {name}" for name in ("bfloat16", "sizes 40 + 8")),
    *(f"MLADecode: {name}, float16" for name in ("many splits", "a prefix, with padding", "trees in a window")),
    *(f"MLADecode: {name}" for name in ("two tokens", "128 heads", "sizes 256 + 32")),
    "CUDA: a graph of MLADecode replayed with longer sequences",
    "CUDA: bad indices",
]

_ATTENTION: dict[str, dict[str, Any]] = {
    "blocks of 1": {**CHUNKS, "block_size": 1},
    "blocks of 200": {**CHUNKS, "block_size": 200},
    "a window over several tiles": {**CHUNKS, "window": 300},
    "scores that overflow exp": {**CHUNKS, "attributes": {"scale": 6.0}},
    "negative scale": {**CHUNKS, "attributes": {"scale": -0.5}},
    "splits of a prefill": {"lengths": [9300], "counts": [9], "heads": (8, 1), "attributes": SINKS},
    "sizes 72 and 136": {**CHUNKS, "sizes": (72, 136), "dtype": BFLOAT16},
}

# More tiles than a card has multiprocessors, again and again: a race would show as an occasional difference.
_UNDER_LOAD = {
    "XQAAttention": partial(attend, lengths=[1000, 700], counts=[1000, 300], heads=(32, 8), sizes=(128, 128)),
    "MLAPrefill": partial(prefill, lengths=[1300, 500], heads=(16, 16)),
    "MLADecode": partial(decode, lengths=[3000, 70, 500] * 30, heads=128),
}

HOPPER_CASES: dict[str, Callable[[OnGpu], None]] = {
    **ON_EVERY_BACK_END,
    **{name: (CASES | GPU_CASES)[name] for name in _SHARED},
    **{f"XQAAttention: {name}": partial(attend, **shape) for name, shape in _ATTENTION.items()},
    "MLADecode: offsets past 32 bits": partial(decode, lengths=[200, 9], far=True),
    **{f"{op}: the same bits under load": partial(repeat_on_a_side_stream, case=on) for op, on in _UNDER_LOAD.items()},
}

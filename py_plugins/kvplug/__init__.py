"""Serving-grade attention for ONNX models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvplug import cuda, ops, ort, trt
from kvplug.errors import InputError, KvplugError, RequestError

if TYPE_CHECKING:
    from kvplug.layers.packed_qkv import PackedQKVAttention
    from kvplug.runtime.batch import Batch
    from kvplug.runtime.llm import LLM
    from kvplug.runtime.results import Chunk, Completion, Logprob, Stats
    from kvplug.runtime.sampling.params import SamplingParams

# ONNX Runtime reads this when it is imported, which other libraries may do on kvplug's behalf.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Batch",
    "Chunk",
    "Completion",
    "InputError",
    "KvplugError",
    "Logprob",
    "PackedQKVAttention",
    "RequestError",
    "SamplingParams",
    "Stats",
    "cuda",
    "ops",
    "ort",
    "trt",
]

# These are imported on first use, so that a program that needs only the ops loads no tokenizer or template engine.
_LAZY = {
    "LLM": "kvplug.runtime.llm",
    "Batch": "kvplug.runtime.batch",
    "PackedQKVAttention": "kvplug.layers.packed_qkv",
    "Chunk": "kvplug.runtime.results",
    "Completion": "kvplug.runtime.results",
    "Logprob": "kvplug.runtime.results",
    "SamplingParams": "kvplug.runtime.sampling.params",
    "Stats": "kvplug.runtime.results",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'kvplug' has no attribute {name!r}")

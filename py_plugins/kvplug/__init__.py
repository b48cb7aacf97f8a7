"""Serving-grade attention for ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvplug import cuda, ops, ort, trt
from kvplug.errors import KvplugError

if TYPE_CHECKING:
    from kvplug.runtime.llm import LLM, Chunk, Completion

__version__ = "0.1.0"
__all__ = ["LLM", "Chunk", "Completion", "KvplugError", "cuda", "ops", "ort", "trt"]


def __getattr__(name: str) -> Any:
    # Those who want only the ops do not pay for a tokenizer and a template engine.
    if name in __all__:
        return getattr(import_module("kvplug.runtime.llm"), name)
    raise AttributeError(f"module 'kvplug' has no attribute {name!r}")

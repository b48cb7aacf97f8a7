"""kvplug's ops as TensorRT plugins."""

from kvplug.trt.registry import register

__all__ = ["register"]

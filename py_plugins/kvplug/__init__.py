"""Serving-grade attention for ONNX models."""

from kvplug import ops
from kvplug.errors import KvplugError

__version__ = "0.1.0"

"""kvplug's ops on ONNX Runtime."""

from kvplug.ort.library import library_path
from kvplug.ort.session import create_session, register

__all__ = ["create_session", "library_path", "register"]

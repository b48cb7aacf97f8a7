"""kvplug's ops on ONNX Runtime."""

from kvplug.ort.library import library_path
from kvplug.ort.providers import create_session
from kvplug.ort.session import UpcastWarning, register

__all__ = ["UpcastWarning", "create_session", "library_path", "register"]

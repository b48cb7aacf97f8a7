"""The one exception that kvplug raises on purpose."""

import importlib
from types import ModuleType


class KvplugError(Exception):
    """Bad input, or something that cannot run here. The message names the cause."""


def require(module: str, purpose: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise KvplugError(
            f"{purpose} needs {module}, which could not be imported ({error}). "
            f"Install kvplug with its '{extra}' extra, or run: pip install {module}"
        ) from error

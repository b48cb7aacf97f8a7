"""The one exception that kvplug raises on purpose, and the commonest reasons for it."""

import importlib
import math
from numbers import Integral
from types import ModuleType
from typing import Any


class KvplugError(Exception):
    """Bad input, or something that cannot run here. The message names the cause."""


def check_number(name: str, value: Any, kind: Any, low: float, high: float = math.inf) -> None:
    if not (isinstance(value, kind) and low <= value <= high and value != math.inf):
        noun = "an integer" if kind is Integral else "a number"
        needed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise KvplugError(f"{name} is {value!r}, but must be {noun} {needed}.")


def require(module: str, purpose: str, extra: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise KvplugError(
            f"{purpose} needs {module}, which could not be imported ({error}). "
            f"Install kvplug with its '{extra}' extra, or run: pip install {package or module}"
        ) from error

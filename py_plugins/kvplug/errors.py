"""The exceptions that kvplug raises on purpose, and helpers for the commonest ones."""

import importlib
import math
import sys
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any


class KvplugError(Exception):
    """Bad input, or something that cannot run here. The message names the cause."""


class OutOfDeviceMemoryError(KvplugError):
    """The CUDA driver could not allocate."""


class NonFiniteLogitsError(KvplugError):
    """No token can be sampled, since a logit is NaN or the largest is infinite."""


@dataclass(eq=False)
class InputError(KvplugError):
    """An argument is refused. From the fields, a caller can word the error in its own terms."""

    name: str
    problem: str  # the rest of a sentence that starts with the name
    remedy: str = ""
    index: int | None = None  # which prompt, if a call was given a list of them

    def __str__(self) -> str:
        subject = self.name if self.index is None else f"{self.name} {self.index}"
        return f"{subject} {self.problem} {self.remedy}".rstrip()


class CacheTooSmallError(InputError):
    """A prompt and its new tokens could never fit in the KV cache."""


class RequestError(KvplugError):
    """A request failed while it ran. `index` says which."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(index, cause)
        self.index = index
        self.__cause__ = cause

    def __str__(self) -> str:
        cause = self.args[1]
        return str(cause) if isinstance(cause, KvplugError) else f"{type(cause).__name__}: {cause}"


def incomplete_weights(file: Path) -> KvplugError:
    """Return the error for a weight file that is missing or too short."""
    fault = f"is cut short, at {file.stat().st_size:,} bytes" if file.is_file() else "is missing"
    return KvplugError(
        f"{file}, which holds the model's weights, {fault}. Copy or download it again, or export the model again."
    )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def check_number(name: str, value: Any, kind: Any, low: float, high: float = math.inf) -> None:
    """Refuse a value that is not a finite number of this kind, `Integral` or `Real`, from `low` to `high`."""
    if not (isinstance(value, kind) and low <= value <= high and (kind is Integral or value <= sys.float_info.max)):
        noun = "an integer" if kind is Integral else "a number"
        needed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(name, f"is {value!r}, but must be {noun} {needed}.")


def require(module: str, purpose: str, extra: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise KvplugError(
            f"{purpose} needs {module}, which could not be imported ({error}). "
            f"Install kvplug with its '{extra}' extra, or run: pip install {package or module}"
        ) from error

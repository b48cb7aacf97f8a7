"""What the readers of quantised checkpoints share: reading their settings, and taking a weight's stored parts."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import torch

from kvplug_export.hf.checkpoint.checks import type_name
from kvplug_export.hf.checkpoint.lazy import LazyTensor, RefusalError, Tensors
from kvplug_export.hf.checkpoint.names import ModelNames
from kvplug_export.io.checkpoint_files import Fields

REMEDY = "Export the unquantised model, with --weights int8 or int4 if it is to be small."
SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32)
PACKED = (torch.int32,)


class Parts:
    """One module's stored tensors, whose names start with `prefix`. Taking one removes it from `tensors`."""

    def __init__(self, tensors: Tensors, prefix: str, names: ModelNames) -> None:
        self._tensors = tensors
        self.prefix = prefix
        self.names = names
        self.module = prefix.rpartition(".")[0]
        self.weight = f"{prefix}weight"

    def leaves(self) -> list[str]:
        return [name.removeprefix(self.prefix) for name in self._tensors]

    def has(self, leaf: str) -> bool:
        return self.prefix + leaf in self._tensors

    def peek(self, leaf: str) -> LazyTensor:
        if not self.has(leaf):
            raise RefusalError(
                f"it lacks {self.prefix}{leaf}, without which its quantised weights cannot be read. "
                "Download or copy the checkpoint again."
            )
        return self._tensors[self.prefix + leaf]

    def sizes(self, leaf: str, axes: int) -> tuple[int, ...]:
        shape = self.peek(leaf).shape
        if len(shape) != axes or 0 in shape:
            raise self._mismatch(leaf, f"has the shape {list(shape)}", f"{axes} axes")
        return shape

    def take(self, leaf: str, types: Collection[torch.dtype], *shape: int) -> LazyTensor:
        """Take a tensor of one of these types, and of this shape but for axes of size 1."""
        tensor = self.peek(leaf)
        if tensor.dtype not in types:
            raise self._mismatch(leaf, f"is stored as {type_name(tensor.dtype)}", " or ".join(map(type_name, types)))
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise self._mismatch(leaf, f"has the shape {list(tensor.shape)}", str(list(shape)))
        return self._tensors.pop(self.prefix + leaf)

    def _mismatch(self, leaf: str, found: str, needed: str) -> RefusalError:
        return RefusalError(f"its tensor {self.prefix}{leaf} {found}, but its quantisation scheme needs {needed}.")


class Scheme(ABC):
    """One format. It is made from the settings that the checkpoint declares, and refuses those that it cannot apply."""

    @abstractmethod
    def __init__(self, settings: Fields) -> None: ...

    @abstractmethod
    def unpack(self, parts: Parts) -> Tensors:
        """Take the parts of a module's quantised weights, if it has any, and return the tensors that they stand for."""


def setting(settings: Fields, names: tuple[str, ...], default: Any = None) -> Any:
    """Return a setting that different tools give different names."""
    return next((settings[name] for name in names if settings.get(name) is not None), default)


def one_of(what: str, value: Any, known: Collection[Any]) -> Any:
    """Return `value`, in lower case if it is a word. One that is not `known` is refused."""
    found = value.lower() if isinstance(value, str) else value
    if not isinstance(found, str | int) or found not in known:
        raise RefusalError(f"its {what} is {value}, and kvplug reads {', '.join(map(str, known))}. {REMEDY}")
    return found


def group_size(value: Any, inputs: int) -> int:
    """Return how many inputs share a scale. With -1, all do."""
    if type(value) is not int or (value < 1 and value != -1):
        raise RefusalError(f"its group_size is {value!r}, but must be a positive integer or -1.")
    return inputs if value == -1 else min(value, inputs)


def refuse_settings(settings: Fields, *names: str) -> None:
    """Refuse settings that change what the weights mean, if they are turned on."""
    if found := next((name for name in names if settings.get(name)), None):
        raise RefusalError(f"its quantisation has the setting {found}, which kvplug does not apply. {REMEDY}")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]

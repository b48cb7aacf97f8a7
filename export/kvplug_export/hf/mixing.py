"""Watching a model run, to find code of its own that mixes tokens.

An export packs many sequences into one step, and runs each in many steps. Only our ops know where a sequence starts and
what came before, so everything else must treat each token alone. No values are needed to see that: the model runs on a
prime number of tokens, so that an axis of tokens is known by its size.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvplug.errors import KvplugError

aten = torch.ops.aten

FEWEST_TOKENS = 37  # more than any count that no weight shows, such as that of a token's experts
# These read no values from their tensor.
FACTORIES = {
    *(aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros),
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
}


class MixingWatch(TorchDispatchMode):
    """In this mode, a result of mixing tokens is marked, and so is all that is computed from it."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        sizes = {size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape if size}
        self.tokens = next(prime for prime in _primes(FEWEST_TOKENS) if all(size % prime for size in sizes))
        self._places: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()

    def require_unmixed(self, *tensors: Tensor) -> None:
        if place := self._place(tensors):
            raise KvplugError(
                f"it mixes tokens in {place}, for which kvplug has no op. "
                "The ops are attention, a causal depthwise convolution, the gated delta rule and Mamba-2."
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.overloadpacket in FACTORIES:
            return result
        inputs = _tensors(args, kwargs)
        outputs = _tensors(result)
        place = self._place(inputs)
        if not place and self._mixes(func, args, kwargs, outputs):
            place = _caller()
        if place:
            self._places.update({output.untyped_storage(): place for output in outputs})
        return result

    def _place(self, tensors: Any) -> str | None:
        """Return where tokens were first mixed on the way to these tensors, if they were."""
        return next(filter(None, (self._places.get(tensor.untyped_storage()) for tensor in tensors)), None)

    def _mixes(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> bool:
        if not any(map(self._token_axes, _tensors(args, kwargs))):
            return False
        # A sum, a slice or padding loses the axis of tokens, and a product of all pairs has two.
        if any(output.numel() and self._token_axes(output) != 1 for output in outputs):
            return True
        if func.is_view or not isinstance(args[0], Tensor) or not args[0].ndim:
            return False
        # Others keep the shape, such as a cumulative sum, a softmax, a roll or a convolution.
        sizes = [args[0].shape[axis] for axis in _working_axes(func, args, kwargs)]
        return any(map(self._is_of_tokens, sizes))

    def _token_axes(self, tensor: Tensor) -> int:
        return sum(map(self._is_of_tokens, tensor.shape))

    def _is_of_tokens(self, size: int) -> bool:
        return size > 0 and size % self.tokens == 0


def _working_axes(func: Any, args: Any, kwargs: Any) -> Sequence[int]:
    """Return the axes of its first argument along which an op combines or moves values."""
    parameters = func._schema.arguments
    named = {parameter.name: parameter.default_value for parameter in parameters}
    named |= dict(zip(named, args, strict=False)) | kwargs
    axes = range(args[0].ndim)
    match func.overloadpacket:
        case aten.convolution:
            return [axis for axis in axes[2:] if named["weight"].shape[axis] > 1]
        case aten.constant_pad_nd:  # a negative pad at the other end makes it a shift
            return [axes[-1 - index // 2] for index, pad in enumerate(named["pad"]) if pad]
        case aten.roll:
            return named.get("dims") or axes
        case aten.native_group_norm:
            return axes[1:]
        case aten.native_layer_norm:
            return axes[-len(named["normalized_shape"]) :]
    if "kernel_size" in named or "is_causal" in named:  # pooling, or fused attention
        return axes[-2:]
    return [axis for axis in tree_leaves([named.get("dim"), named.get("dims")]) if axis is not None]


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _primes(least: int) -> Iterator[int]:
    return (number for number in count(least) if all(number % factor for factor in range(2, math.isqrt(number) + 1)))


def _caller() -> str:
    """Return the name of the innermost function that is the model's, and not torch's or this file's."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] != "torch":
            return f"`{frame.f_code.co_qualname}`"
        frame = frame.f_back
    return "its code"

"""A torch tensor that holds no data: it reads its checkpoint each time that it is computed with.

transformers loads these as it would any tensors, so all of its renamings and merges apply. The model then runs with
one chunk of one weight in memory.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kvplug.errors import KvplugError
from kvplug_export.hf.checkpoint import LazyTensor
from kvplug_export.hf.streaming.mosaic import Computed, Mosaic

aten = torch.ops.aten


class LazyWeight(Tensor):
    """A `Mosaic` of two or more axes, as torch sees it."""

    mosaic: Mosaic
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, mosaic: Mosaic, dtype: torch.dtype) -> "LazyWeight":
        weight = Tensor._make_wrapper_subclass(cls, mosaic.shape, dtype=dtype, device=torch.device("cpu"))
        weight.mosaic = mosaic
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)}, {self.dtype})"

    def read(self) -> Tensor:
        return self.mosaic.read(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in RULES and (result := RULES[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], LazyWeight) and len(func._schema.returns) == 1:
            return _other_view(lambda tensor: func(tensor, *args[1:], **kwargs), args[0])
        if func._schema.is_mutable and isinstance(args[0], LazyWeight):
            raise KvplugError(f"its code changes a weight in place, with {func}.")
        args, kwargs = tree_map_only(LazyWeight, lambda weight: weight.read().contiguous(), (args, kwargs))
        return func(*args, **kwargs)


def as_weight(tensor: LazyTensor, dtype: torch.dtype) -> Tensor:
    """Return a float matrix, or a stack of them, in `dtype` and unread. Anything else is small, and is read now."""
    if not tensor.dtype.is_floating_point:
        return tensor.read().clone()
    if len(tensor.shape) < 2:
        return tensor.read().to(dtype, copy=True)
    return LazyWeight(Mosaic.of(tensor).rounded(dtype), dtype)


def _like(weight: LazyWeight, mosaic: Mosaic) -> Tensor:
    return LazyWeight(mosaic, weight.dtype) if len(mosaic.shape) >= 2 else mosaic.read(weight.dtype)


# Rearranging


def _same(weight: LazyWeight, **_: Any) -> Tensor:
    return _like(weight, weight.mosaic)


def _to(weight: LazyWeight, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or weight.dtype
    if not dtype.is_floating_point or device not in (None, weight.device):
        return NotImplemented
    return LazyWeight(weight.mosaic.rounded(dtype), dtype)


def _permute(weight: LazyWeight, dims: Sequence[int]) -> Tensor:
    return _like(weight, weight.mosaic.permute([dim % weight.ndim for dim in dims]))


def _transpose(weight: LazyWeight, first: int = 0, second: int = 1) -> Tensor:
    return _like(weight, weight.mosaic.transpose(first % weight.ndim, second % weight.ndim))


def _slice(weight: LazyWeight, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
    if step != 1:
        return NotImplemented
    kept = range(weight.shape[dim])[start:stop]
    return _like(weight, weight.mosaic.cut(dim % weight.ndim, kept.start, kept.stop))


def _select(weight: LazyWeight, dim: int, index: int) -> Tensor:
    return _like(weight, weight.mosaic.select(dim % weight.ndim, range(weight.shape[dim])[index]))


def _unsqueeze(weight: LazyWeight, dim: int) -> Tensor:
    return _like(weight, weight.mosaic.unsqueeze(dim % (weight.ndim + 1)))


def _squeeze(weight: LazyWeight, dim: int) -> Tensor:
    return _select(weight, dim, 0) if weight.shape[dim] == 1 else _same(weight)


def _view(weight: LazyWeight, shape: Sequence[int], **_: Any) -> Any:
    """Keep the mosaic where only leading axes of size 1 are added, as a matmul does to broadcast."""
    added = len(shape) - weight.ndim
    if added < 0 or list(shape) != [1] * added + list(weight.shape):
        return NotImplemented
    mosaic = weight.mosaic
    for _axis in range(added):
        mosaic = mosaic.unsqueeze(0)
    return _like(weight, mosaic)


def _split(weight: LazyWeight, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    length = weight.shape[dim]
    cuts = [*range(0, length, sizes), length] if isinstance(sizes, int) else accumulate(sizes, initial=0)
    return [_slice(weight, dim, start, stop) for start, stop in pairwise(cuts)]


def _unbind(weight: LazyWeight, dim: int = 0) -> list[Tensor]:
    return [_select(weight, dim, index) for index in range(weight.shape[dim])]


def _cat(weights: Sequence[Any], dim: int = 0) -> Any:
    first = weights[0]
    if not all(isinstance(weight, LazyWeight) and weight.dtype == first.dtype for weight in weights):
        return NotImplemented
    return _like(first, Mosaic.cat([weight.mosaic for weight in weights], dim % first.ndim))


def _stack(weights: Sequence[Any], dim: int = 0) -> Any:
    return _cat([weight.unsqueeze(dim) for weight in weights], dim)


def _other_view(view: Callable[[Tensor], Tensor], weight: LazyWeight) -> Tensor:
    """Return a view that no mosaic can describe, such as a reshape. Each read of it reads the whole weight."""
    shape = view(torch.empty(weight.shape, device="meta")).shape
    source = weight.mosaic
    return as_weight(Computed(lambda: view(source.read(source.dtype).contiguous()), shape, source.dtype), weight.dtype)


# Computing, a chunk at a time


def _matmul(rows: Tensor, weight: Tensor) -> Any:
    if isinstance(rows, LazyWeight) or not isinstance(weight, LazyWeight):
        return NotImplemented
    result = rows.new_empty(*rows.shape[:-1], weight.shape[-1])
    for columns, chunk in weight.mosaic.chunks(weight.ndim - 1):
        result[..., columns] = rows @ chunk.read(weight.dtype)
    return result


def _addmm(bias: Tensor, rows: Tensor, weight: Tensor, **factors: float) -> Any:
    if factors or (result := _matmul(rows, weight)) is NotImplemented:
        return NotImplemented
    return result.add_(bias)


def _embedding(table: LazyWeight, tokens: Tensor, *_: Any) -> Tensor:
    if tokens.numel() and (tokens.min() < 0 or tokens.max() >= len(table)):
        raise IndexError("index out of range in self")
    result = torch.empty(*tokens.shape, table.shape[1], dtype=table.dtype)
    for rows, chunk in table.mosaic.chunks(0):
        inside = (rows.start <= tokens) & (tokens < rows.stop)
        if inside.any():
            result[inside] = chunk.read(table.dtype)[tokens[inside] - rows.start]
    return result


def _equal(first: Tensor, second: Tensor) -> Any:
    if not (isinstance(first, LazyWeight) and isinstance(second, LazyWeight)) or first.shape != second.shape:
        return NotImplemented
    pairs = zip(first.mosaic.chunks(0), second.mosaic.chunks(0), strict=True)
    return all(torch.equal(one.read(first.dtype), other.read(second.dtype)) for (_, one), (_, other) in pairs)


# Any other op gets the whole weight, and so does one whose rule returns NotImplemented.
RULES: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _same,
    aten.clone.default: _same,
    aten.detach.default: _same,
    aten._to_copy.default: _to,
    aten.permute.default: _permute,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unsqueeze.default: _unsqueeze,
    aten.squeeze.dim: _squeeze,
    aten.view.default: _view,
    aten.expand.default: _view,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
    aten.equal.default: _equal,
}

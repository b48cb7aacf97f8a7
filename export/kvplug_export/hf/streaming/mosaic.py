"""A weight as an arrangement of blocks of a checkpoint's tensors.

Transposing, slicing and joining only change the arrangement. So any part of the result can be read by itself, and a
quantised tensor can still be told in it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvplug_export.hf.checkpoint import LazyTensor
from kvplug_export.io.chunks import CHUNK_SIZE, row_ranges

T = TypeVar("T")


class Computed(LazyTensor):
    """A tensor that a function gives, anew for each read."""

    def __init__(self, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> None:
        self._compute = compute
        self.shape = tuple(shape)
        self.dtype = dtype
        self.stored_bytes = 0

    def read(self, rows: slice = slice(None)) -> Tensor:
        return self._compute()[rows].to("cpu", self.dtype)


class Span(NamedTuple):
    """A tile's extent along one axis of its mosaic."""

    axis: int | None  # of the tile's tensor, or None for one that was added
    start: int  # in the tensor
    offset: int  # in the mosaic
    size: int

    @property
    def place(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def within(self, start: int, stop: int) -> "Span":
        """Return what is left in a mosaic that is cut to this range. Its size is not positive if nothing is."""
        first = max(self.offset, start)
        size = min(self.offset + self.size, stop) - first
        return Span(self.axis, self.start + first - self.offset, first - start, size)


@dataclass(frozen=True)
class Tile:
    """A block of one tensor, and its place in a mosaic."""

    tensor: LazyTensor
    spans: tuple[Span, ...]
    dropped: tuple[Span, ...] = ()  # the axes of which one index was selected
    roundings: tuple[torch.dtype, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.roundings[-1] if self.roundings else self.tensor.dtype

    @property
    def axes(self) -> list[int]:
        """The tensor's axes, in the mosaic's order."""
        return [span.axis for span in (*self.dropped, *self.spans) if span.axis is not None]

    @property
    def ranges(self) -> list[slice]:
        """The block's extent along each axis of the tensor."""
        by_axis = {span.axis: slice(span.start, span.start + span.size) for span in (*self.dropped, *self.spans)}
        return [by_axis[axis] for axis in range(len(self.tensor.shape))]

    def with_span(self, dim: int, span: Span) -> "Tile":
        return replace(self, spans=(*self.spans[:dim], span, *self.spans[dim + 1 :]))

    def parts(self) -> Iterator["Tile"]:
        """Cut the tile into chunks of the tensor's rows, which are read whole however thin the tile is."""
        dim = next((dim for dim, span in enumerate(self.spans) if span.axis == 0), None)
        if dim is None:
            yield self
            return
        rows = self.spans[dim]
        for start, stop in row_ranges((rows.size, *self.tensor.shape[1:])):
            yield self.with_span(dim, Span(0, rows.start + start, rows.offset + start, stop - start))

    def read(self) -> Tensor:
        rows, *others = self.ranges
        block = self.tensor.read(rows)[:, *others]
        for dtype in self.roundings:
            block = block.to(dtype)
        return block.permute(self.axes).reshape([span.size for span in self.spans])


@dataclass(frozen=True)
class Mosaic:
    """A tensor that its tiles cover. The methods are torch's, with no negative arguments."""

    shape: tuple[int, ...]
    tiles: tuple[Tile, ...]

    @staticmethod
    def of(tensor: LazyTensor) -> "Mosaic":
        spans = tuple(Span(axis, 0, 0, size) for axis, size in enumerate(tensor.shape))
        return Mosaic(tuple(tensor.shape), (Tile(tensor, spans),))

    @staticmethod
    def cat(mosaics: Sequence["Mosaic"], dim: int) -> "Mosaic":
        if len({_without(mosaic.shape, dim) for mosaic in mosaics}) > 1:
            raise ValueError(f"Tensors of the shapes {[mosaic.shape for mosaic in mosaics]} cannot be joined.")
        *offsets, size = accumulate((mosaic.shape[dim] for mosaic in mosaics), initial=0)
        tiles = tuple(
            tile.with_span(dim, tile.spans[dim]._replace(offset=offset + tile.spans[dim].offset))
            for mosaic, offset in zip(mosaics, offsets, strict=True)
            for tile in mosaic.tiles
        )
        shape = mosaics[0].shape
        return Mosaic((*shape[:dim], size, *shape[dim + 1 :]), tiles)

    @property
    def dtype(self) -> torch.dtype:
        """The type that all of its tiles have, or else float32."""
        types = {tile.dtype for tile in self.tiles}
        return types.pop() if len(types) == 1 else torch.float32

    def rounded(self, dtype: torch.dtype) -> "Mosaic":
        """Round the tiles that `dtype` cannot hold exactly. The others keep their own type."""
        tiles = tuple(
            tile if _holds(dtype, tile.dtype) else replace(tile, roundings=(*tile.roundings, dtype))
            for tile in self.tiles
        )
        return Mosaic(self.shape, tiles)

    def permute(self, dims: Sequence[int]) -> "Mosaic":
        tiles = tuple(replace(tile, spans=tuple(tile.spans[dim] for dim in dims)) for tile in self.tiles)
        return Mosaic(tuple(self.shape[dim] for dim in dims), tiles)

    def transpose(self, first: int, second: int) -> "Mosaic":
        return self.permute([{first: second, second: first}.get(dim, dim) for dim in range(len(self.shape))])

    def cut(self, dim: int, start: int, stop: int) -> "Mosaic":
        spans = ((tile, tile.spans[dim].within(start, stop)) for tile in self.tiles)
        tiles = tuple(tile.with_span(dim, span) for tile, span in spans if span.size > 0)
        return Mosaic((*self.shape[:dim], max(0, stop - start), *self.shape[dim + 1 :]), tiles)

    def select(self, dim: int, index: int) -> "Mosaic":
        tiles = tuple(
            replace(tile, spans=_without(tile.spans, dim), dropped=(*tile.dropped, tile.spans[dim]))
            for tile in self.cut(dim, index, index + 1).tiles
        )
        return Mosaic(_without(self.shape, dim), tiles)

    def unsqueeze(self, dim: int) -> "Mosaic":
        added = Span(None, 0, 0, 1)
        tiles = tuple(replace(tile, spans=(*tile.spans[:dim], added, *tile.spans[dim:])) for tile in self.tiles)
        return Mosaic((*self.shape[:dim], 1, *self.shape[dim:]), tiles)

    def chunks(self, dim: int, size: int = CHUNK_SIZE) -> Iterator[tuple[slice, "Mosaic"]]:
        """Cut it along an axis into chunks of about `size` elements. Yield each with its range."""
        for start, stop in row_ranges((self.shape[dim], *_without(self.shape, dim)), size):
            yield slice(start, stop), self.cut(dim, start, stop)

    def read(self, dtype: torch.dtype) -> Tensor:
        """Return a new tensor. It is laid out as the checkpoint's is, so that reading it transposes nothing."""
        layout = list(range(len(self.shape)))
        if self.tiles:
            layout.sort(key=lambda dim: self.tiles[0].spans[dim].axis or 0)
        result = torch.empty_permuted(self.shape, layout, dtype=dtype, device="cpu")
        for tile in self.tiles:
            for part in tile.parts():
                result[tuple(span.place for span in part.spans)] = part.read()
        return result


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or wide.itemsize > narrow.itemsize


def _without(items: tuple[T, ...], index: int) -> tuple[T, ...]:
    return (*items[:index], *items[index + 1 :])

"""A tensor that is read only when it is wanted."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from kvplug.dtypes import DType
from kvplug.errors import KvplugError
from kvplug_export.quantisation.matrix import QuantisedMatrix

ALL = slice(None)
ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class QuantisedLayout:
    """What `LazyTensor.quantised` returns, but for the numbers."""

    values: DType
    scales: DType
    block_size: int  # all the inputs, if each output has one scale
    has_zero_points: bool
    has_order: bool
    transposed: bool  # whether the tensor is `[outputs, inputs]`, the transpose of its `QuantisedMatrix`


class LazyTensor(ABC):
    """A tensor of the plain model. Before the checkpoint is downloaded, only its three attributes can be used."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # of what `read` returns
    stored_bytes: int  # about what it takes in an export that keeps its form

    @abstractmethod
    def read(self, rows: slice = ALL) -> torch.Tensor:
        """Return the tensor, or a range of its first axis. It may be a view of a mapped file: do not write to it."""

    def row_ranges(self) -> list[slice]:
        """Divide the first axis into ranges that are cheap to hold."""
        return [slice(start, start + ROWS_AT_A_TIME) for start in range(0, self.shape[0], ROWS_AT_A_TIME)]

    @property
    def layout(self) -> QuantisedLayout | None:
        return None

    def quantised(self, rows: slice = ALL) -> QuantisedMatrix | None:
        """Return the checkpoint's own quantised form of what `read` returns, if it has one."""
        return None


Tensors = dict[str, LazyTensor]


class RefusalError(Exception):
    """A reason why a checkpoint cannot be exported."""


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    """Turn a reason into the error that the user sees."""
    try:
        yield
    except RefusalError as reason:
        raise KvplugError(f"{subject} cannot be exported: {reason}") from reason.__cause__

"""The matrices of a session whose products are kvplug's own: mapped from their files, and packed once."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError, incomplete_weights
from kvplug.memory import on_huge_pages
from kvplug.ort import library
from kvplug.ort.weight_files import weight_file

if TYPE_CHECKING:
    import onnx_ir as ir

    from kvplug.graph.passes.matmuls import Matrix, Part

TASK_BYTES = 4 << 20  # a larger matrix is packed by several threads


class Stored(ctypes.Structure):
    """This and `Source` are those of plugins/cpu/matmul/matrix.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("type", "offset", "row_stride", "column_stride")),
    )


class Source(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("inputs", "outputs")),
        *((name, Stored) for name in ("values", "scales", "zero_points")),
        *((name, ctypes.c_int64) for name in ("block_size", "zero_point", "is_exact")),
        ("packed", ctypes.c_void_p),
    )


class SessionMatrices:
    """Owns the memory that a session's nodes point into. Without `pack`, they pack each panel as they use it."""

    def __init__(self, model: Path | bytes, matrices: Mapping[Matrix, bool], exact: bool = False) -> None:
        """`matrices` has those of the rewritten `model`, each with whether it is multiplied."""
        self._model = model
        self._files: dict[str, mmap.mmap] = {}
        self._contents: dict[ir.Value, Array] = {}
        self._sources = (Source * len(matrices))(*(self._describe(matrix, exact) for matrix in matrices))
        # A table that is only looked up stays in its file, of which few pages are ever read.
        self._multiplied = [source for source, flag in zip(self._sources, matrices.values(), strict=True) if flag]
        # The arrays outlive the graph, which the keys would keep alive.
        self._arrays = list(self._contents.values())
        self._contents.clear()

    def pack(self, threads: int) -> None:
        """Copy the matrices into the kernels' layout, and give the pages of the files back."""
        sizes = [library.packed_bytes(source) for source in self._multiplied]
        if not sizes:
            return
        # A step reads every weight once, so on small pages it would miss the TLB every 4 KiB.
        self._arrays.append(memory := on_huge_pages(sum(sizes)))
        tasks = []
        for source, size, end in zip(self._multiplied, sizes, accumulate(sizes), strict=True):
            source.packed = memory.ctypes.data + end - size
            parts = -(-size // TASK_BYTES)
            tasks += [(source, part, parts) for part in range(parts)]
        with ThreadPoolExecutor(threads) as pool:
            for (_, part, parts), _ in zip(tasks, pool.map(lambda task: library.pack(*task), tasks), strict=True):
                if part == parts - 1:
                    self._release_files()

    @contextmanager
    def on_offer(self) -> Iterator[None]:
        """Let the nodes of a session that this thread creates in the block find the matrices."""
        library.offer_matrices(self._sources, len(self._sources))
        try:
            yield
        finally:
            library.offer_matrices(None, 0)

    def _release_files(self) -> None:
        """Take the files' pages out of the process. Any that is needed again comes back from the page cache."""
        for file in self._files.values():
            file.madvise(mmap.MADV_DONTNEED)

    def _describe(self, matrix: Matrix, exact: bool) -> Source:
        blocks = -(-matrix.inputs // matrix.block_size)
        values = self._locate(matrix.values, matrix.inputs, matrix.outputs)
        scales, zero_points = (
            self._locate(part, blocks, matrix.outputs) for part in (matrix.scales, matrix.zero_points)
        )
        settings = matrix.block_size, matrix.zero_point, exact or matrix.is_exact
        return Source(matrix.inputs, matrix.outputs, values, scales, zero_points, *settings)

    def _locate(self, part: Part | None, rows: int, columns: int) -> Stored:
        if part is None:
            return Stored()
        if part.initializer not in self._contents:
            self._contents[part.initializer] = self._bytes_of(part.initializer)
        content = self._contents[part.initializer]
        last = part.offset + (rows - 1) * part.strides[0] + (columns - 1) * part.strides[1]
        if min(rows, columns) < 1 or (last + 1) * part.dtype.bitwidth > 8 * content.size:
            raise KvplugError(
                f"The weight {part.initializer.name} has too few bytes for its shape. Export the model again."
            )
        return Stored(content.ctypes.data, int(part.dtype), part.offset, *part.strides)

    def _bytes_of(self, initializer: ir.Value) -> Array:
        import onnx_ir as ir

        tensor = initializer.const_value
        assert tensor is not None
        if not isinstance(tensor, ir.ExternalTensor):
            return np.frombuffer(tensor.tobytes(), np.uint8)
        location, start = str(tensor.location), tensor.offset or 0
        if location not in self._files:
            self._files[location] = self._map(location)
        end = start + (tensor.nbytes if tensor.length is None else tensor.length)
        if not 0 <= start <= end <= len(self._files[location]):
            raise self._cut_short(location)
        return np.frombuffer(self._files[location], np.uint8, end - start, start)

    def _map(self, location: str) -> mmap.mmap:
        if (path := weight_file(self._model, location)) is None:
            raise KvplugError(f"The model's weights are in {location}, which is no file in its folder.")
        if not path.stat().st_size:
            raise self._cut_short(location)
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _cut_short(self, location: str) -> KvplugError:
        assert isinstance(self._model, Path)
        return KvplugError(f"The model cannot be loaded: {incomplete_weights(self._model.parent / location)}")

"""The launches of WeightMatMul and ExpertMatMul, whose kernels are in plugins/cuda/matmul."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from kvplug.cuda.device import Device
from kvplug.cuda.plan import NULL, Kernel, Launch, Plan, Pointer, ceil_div, lay_out
from kvplug.dtypes import FLOAT32, DType
from kvplug.ops.fused import expert_matmul, weight_matmul
from kvplug.ops.fused.matrices import INT4, UINT4, Matrix
from kvplug.ops.fused.weight_matmul import MAX_MATRICES
from kvplug.ops.schema import INT32_MAX, Call

RUN = 8  # elements that a lane loads at once
SLAB_INPUTS = 32
WARP_COLUMNS = 64
ROW_TILE_BYTES = 12
# Split-K costs a second launch, which is more than it saves on a matrix with fewer inputs than this.
MIN_INPUTS_TO_SPLIT = 2048
MIN_SPLIT_INPUTS = 512
SUM_THREADS = 256


class Tiling(NamedTuple):
    rows: int
    column_warps: int
    input_warps: int

    @property
    def columns(self) -> int:
        return self.column_warps * WARP_COLUMNS


SHORT = Tiling(rows=8, column_warps=1, input_warps=8)
MIDDLE = Tiling(rows=32, column_warps=1, input_warps=4)
TALL = Tiling(rows=64, column_warps=4, input_warps=1)


@dataclass(frozen=True)
class Product:
    """A call of either op. Without experts, each token has one row."""

    matrices: Sequence[Matrix]
    activation: DType
    scale: DType
    tokens: int
    is_routed: bool = False
    top_k: int = 1
    rows_per_input: int = 1

    @classmethod
    def of(cls, call: Call) -> "Product":
        sizes = call.known_sizes
        types = call.inputs["input"].dtype, call.inputs["scales_0"].dtype
        if "chosen" not in call.inputs:
            return cls(weight_matmul.matrices(call), *types, sizes["tokens"])
        top_k = sizes["top_k"]
        return cls([expert_matmul.stack(call)], *types, sizes["tokens"], True, top_k, top_k // sizes["token_rows"])

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def inputs(self) -> int:
        return self.matrices[0].inputs

    @property
    def outputs(self) -> int:
        return sum(matrix.outputs for matrix in self.matrices)

    @property
    def experts(self) -> int:
        return self.matrices[0].experts

    @property
    def is_aligned(self) -> bool:
        """Whether the kernel can load whole runs."""
        sizes = [self.inputs, *(matrix.block_size for matrix in self.matrices)]
        sizes += [matrix.outputs for matrix in self.matrices if not matrix.transposed]
        return all(size % RUN == 0 for size in sizes)

    @property
    def tilings(self) -> tuple[Tiling, Tiling, Tiling]:
        """The tall tiles have as many rows as fit in the registers."""
        if self.activation == FLOAT32 or self.matrices[0].transposed or not self.is_aligned:
            return SHORT, MIDDLE, TALL._replace(rows=32)
        return SHORT, MIDDLE, TALL._replace(rows=48) if self.matrices[0].is_quantised else TALL

    def max_row_tiles(self, tiling: Tiling) -> int:
        if not self.is_routed:
            return ceil_div(self.rows, tiling.rows)
        # Each expert can leave a tile unfilled, and so can the rows that name none.
        return min(self.rows, self.rows // tiling.rows + self.experts + 1)

    def column_tiles(self, tiling: Tiling) -> list[int]:
        return [ceil_div(matrix.outputs, tiling.columns) for matrix in self.matrices]

    def usual_blocks(self, tiling: Tiling) -> int:
        """Return the blocks that have work if the experts are chosen evenly, before any split."""
        row_tiles = max(min(self.rows, self.experts), ceil_div(self.rows, tiling.rows))
        return row_tiles * sum(self.column_tiles(tiling))


def type_name(dtype: DType) -> str:
    return f"packed_{dtype}" if dtype in (INT4, UINT4) else str(dtype)


def part_pointers(matrix: Matrix) -> tuple[Pointer, ...]:
    weights, scales, zero_points = map(Pointer, matrix.names)
    return weights, scales, zero_points if matrix.has_zero_points else NULL


def plan(call: Call, device: Device) -> Plan:
    product = Product.of(call)
    if not product.rows:
        return Plan()
    tiling = _choose_tiling(product, device)
    splits = _choose_splits(product, tiling, device)
    row_tiles = product.max_row_tiles(tiling)
    routed_rows = product.rows if product.is_routed else 0
    (order, tiles, partials), workspace_bytes = lay_out(
        4 * routed_rows, ROW_TILE_BYTES * routed_rows, _max_partial_bytes(product, device)
    )

    launches = []
    if product.is_routed:
        launches.append(_routing(product, tiling, order, tiles, device))
    else:
        order = tiles = NULL
    absent = MAX_MATRICES - len(product.matrices)
    parts = [*(pointer for matrix in product.matrices for pointer in part_pointers(matrix)), *[NULL] * 3 * absent]
    launches.append(
        Launch(
            _kernel(product, tiling, device),
            (row_tiles, sum(product.column_tiles(tiling)) * splits),
            32 * tiling.column_warps * tiling.input_warps,
            (Pointer("input"), *parts, order, tiles, Pointer("output"), partials if splits > 1 else NULL),
            _constants(product, tiling, splits),
        )
    )
    if splits > 1:
        size = product.rows * product.outputs
        grid = (ceil_div(size, SUM_THREADS), 1)
        constants = struct.pack("2I", size, splits)
        launches.append(
            Launch(_sum_kernel(product, device), grid, SUM_THREADS, (partials, Pointer("output")), constants)
        )
    vectors = ["input", *(pointer.tensor for pointer in parts if pointer != NULL)] if product.is_aligned else []
    return Plan(tuple(launches), workspace_bytes, dict.fromkeys(vectors, 16))


def kernels_up_to(largest: Call, device: Device) -> set[Kernel]:
    product = Product.of(largest)
    # The choice of the tall tiles depends on the number of multiprocessors, which may not be known.
    tallest = product.tilings.index(_choose_tiling(product, replace(device, multiprocessors=1)))
    kernels = {_kernel(product, tiling, device) for tiling in product.tilings[: tallest + 1]}
    if product.is_routed:
        kernels.add(_routing_kernel(device))
    if product.inputs >= MIN_INPUTS_TO_SPLIT:
        kernels.add(_sum_kernel(product, device))
    return kernels


def _choose_tiling(product: Product, device: Device) -> Tiling:
    """Choose tiles that hold a busy expert's rows, so that its weights are read once, and that fill the card."""
    short, middle, tall = product.tilings
    busy_rows = min(product.tokens, ceil_div(2 * product.rows, product.experts))
    if busy_rows <= short.rows:
        return short
    return tall if busy_rows > middle.rows and product.usual_blocks(tall) >= device.multiprocessors else middle


def _choose_splits(product: Product, tiling: Tiling, device: Device) -> int:
    blocks = product.usual_blocks(tiling)
    if product.inputs < MIN_INPUTS_TO_SPLIT or blocks >= device.multiprocessors:
        return 1
    return min(2 * device.multiprocessors // blocks, product.inputs // MIN_SPLIT_INPUTS)


def _max_partial_bytes(product: Product, device: Device) -> int:
    """Return room for the splits of any number of tokens. They have at most two blocks for each multiprocessor."""
    is_split = product.inputs >= MIN_INPUTS_TO_SPLIT
    return 2 * device.multiprocessors * MIDDLE.rows * MIDDLE.columns * 4 if is_split else 0


def _constants(product: Product, tiling: Tiling, splits: int) -> bytes:
    matrices = product.matrices
    absent = MAX_MATRICES - len(matrices)
    shapes = [(each.outputs, each.block_size, each.blocks, ceil_div(each.block_size, SLAB_INPUTS)) for each in matrices]
    first_tiles = accumulate(product.column_tiles(tiling), initial=0)
    first_outputs = accumulate((matrix.outputs for matrix in matrices), initial=0)
    has_other_type = [matrix.dtype != matrices[0].dtype for matrix in matrices]
    placements = [*zip(first_tiles, first_outputs, has_other_type, strict=False), *[(INT32_MAX, 0, 0)] * absent]
    sizes = (product.rows, product.inputs, product.outputs, product.rows_per_input, splits)
    fields = [field for group in (*shapes, *[(0, 0, 0, 0)] * absent, *placements, sizes) for field in group]
    return struct.pack(f"{len(fields)}i", *fields)


def _routing(product: Product, tiling: Tiling, order: Pointer, tiles: Pointer, device: Device) -> Launch:
    threads = 32 * min(ceil_div(max(product.rows, product.experts + 1), 32), 32)
    constants = struct.pack("4i", product.rows, product.experts, tiling.rows, product.max_row_tiles(tiling))
    pointers = (Pointer("chosen"), order, tiles)
    return Launch(_routing_kernel(device), (1, 1), threads, pointers, constants, 4 * (product.experts + 1))


def _kernel(product: Product, tiling: Tiling, device: Device) -> Kernel:
    first = product.matrices[0]
    other = next((matrix for matrix in product.matrices if matrix.dtype != first.dtype), first)
    # Two blocks of eight warps leave a thread 128 registers.
    is_light = product.is_aligned and first.dtype != FLOAT32 and not first.has_zero_points
    return Kernel.of(
        "matmul/weight_matmul.cu",
        device.architecture,
        activation=product.activation,
        weight=type_name(first.dtype),
        other_weight=type_name(other.dtype),
        scale=product.scale,
        zero_points=int(first.has_zero_points),
        transposed=int(first.transposed),
        aligned=int(product.is_aligned),
        tile_rows=tiling.rows,
        column_warps=tiling.column_warps,
        input_warps=tiling.input_warps,
        resident_blocks=2 if is_light or tiling != SHORT else 1,
    )


def _routing_kernel(device: Device) -> Kernel:
    return Kernel.of("matmul/route_experts.cu", device.architecture)


def _sum_kernel(product: Product, device: Device) -> Kernel:
    return Kernel.of("matmul/sum_splits.cu", device.architecture, activation=product.activation)

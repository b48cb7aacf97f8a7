"""Kernels whose PTX is Triton's work, and so owes nothing to the emulator's idea of a fragment layout."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@triton.jit
def matmul(
    a,
    b,
    c,
    depth,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, depth, STEP):
        inner = start + tl.arange(0, STEP)
        left = tl.load(a + rows[:, None] * K + inner[None, :])
        if B_TRANSPOSED:
            right = tl.load(b + columns[None, :] * K + inner[:, None])
        else:
            right = tl.load(b + inner[:, None] * N + columns[None, :])
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * N + columns[None, :], total)


@triton.jit
def causal_attention(query, key, value, output, length, scale, HEAD: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    channels = tl.arange(0, HEAD)[None, :]
    q = tl.load(query + rows[:, None] * HEAD + channels, mask=rows[:, None] < length, other=0.0)
    row_max = tl.full((TILE,), float("-inf"), tl.float32)
    denominator = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, HEAD), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        positions = start + tl.arange(0, TILE)
        k = tl.load(key + positions[:, None] * HEAD + channels, mask=positions[:, None] < length, other=0.0)
        v = tl.load(value + positions[:, None] * HEAD + channels, mask=positions[:, None] < length, other=0.0)
        scores = tl.where(rows[:, None] >= positions[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        decay = tl.exp(row_max - new_max)
        denominator = denominator * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        row_max = new_max
    tl.store(output + rows[:, None] * HEAD + channels, total / denominator[:, None], mask=rows[:, None] < length)


@triton.jit
def softmax(source, target, width, TILE: tl.constexpr):
    columns = tl.arange(0, TILE)
    offsets = tl.program_id(0) * width + columns
    row = tl.load(source + offsets, mask=columns < width, other=float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(target + offsets, weights / tl.sum(weights, 0), mask=columns < width)


@triton.jit
def convert(source, target, TILE: tl.constexpr):
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(target + offsets, tl.load(source + offsets).to(target.dtype.element_ty))


@gluon.jit
def _produce(a, b, tiles, full, empty, steps):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    for step in range(steps):
        stage = step % 2
        hopper.mbarrier.wait(empty.index(stage), step // 2 & 1 ^ 1)
        hopper.async_copy.async_copy_global_to_shared(tiles.index(stage), a + (rows * steps + step) * 64 + columns)
        hopper.async_copy.async_copy_global_to_shared(tiles.index(2 + stage), b + (step * 64 + rows) * 64 + columns)
        hopper.async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _consume(c, tiles, full, empty, steps):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros((64, 64), gl.float32, layout)
    for step in range(steps):
        stage = step % 2
        hopper.mbarrier.wait(full.index(stage), step // 2 & 1)
        hopper.fence_async_shared()
        total = hopper.warpgroup_mma(tiles.index(stage), tiles.index(2 + stage), total)
        gl.thread_barrier()
        hopper.mbarrier.arrive(empty.index(stage))
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(c + rows[:, None] * 64 + columns[None, :], total)


@gluon.jit
def specialised_matmul(a, b, c, steps):
    """In Triton's lower-level language. One warpgroup copies tiles of 64 x 64, and another multiplies them."""
    tiles = gl.allocate_shared_memory(gl.float16, [4, 64, 64], gl.NVMMASharedLayout(128, 16))
    full = gl.allocate_shared_memory(gl.int64, [2, 1], hopper.mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        hopper.mbarrier.init(full.index(stage), 128)
        hopper.mbarrier.init(empty.index(stage), 1)
    gl.warp_specialize(
        [(_consume, (c, tiles, full, empty, steps)), (_produce, (a, b, tiles, full, empty, steps))], [4], [64]
    )

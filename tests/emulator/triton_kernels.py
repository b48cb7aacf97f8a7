"""Kernels whose PTX is Triton's work, and so owes nothing to the emulator's idea of a fragment layout."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, depth, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, B_TRANSPOSED: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, 32):
        inner = start + tl.arange(0, 32)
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

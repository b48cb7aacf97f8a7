"""Whole kernels as NVRTC compiles them: control flow, collectives and the memory spaces."""

import numpy as np
import pytest

import emulator
from emulator.harness import compile_kernel, launch

LANES = np.arange(32)


@pytest.fixture(params=[80, 100])
def kernel_of(request, use_card):
    """NVRTC has one compiler for architectures before sm_100 and another from there on, and their PTX differs."""
    use_card(request.param)
    return lambda source: compile_kernel(source, request.param)


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def test_thread_and_block_coordinates(kernel_of):
    source = """KERNEL kernel(int* out) {
      const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      out += block * blockDim.x * blockDim.y * blockDim.z;
      out[thread] = 100 * block + __shfl_sync(~0u, thread, 0) + gridDim.z;
    }"""
    out = zeros(24, 42)
    launch(kernel_of(source), out, grid=(2, 3, 4), block=(7, 3, 2))
    np.testing.assert_array_equal(out, 100 * np.arange(24)[:, None] + np.arange(42) // 32 * 32 + 4)


def test_shuffles_votes_and_reductions(kernel_of):
    source = """KERNEL kernel(int (*out)[32]) {
      const int t = threadIdx.x, half = t < 16 ? 0xffff : 0xffff0000;
      out[0][t] = __shfl_up_sync(~0u, t, 3, 8);
      out[1][t] = __shfl_down_sync(~0u, t, 3, 16);
      out[2][t] = __shfl_xor_sync(half, t, 5);
      out[3][t] = __shfl_sync(~0u, t, t + 1, 4);
      out[4][t] = __ballot_sync(half, t % 8 == 1);
      out[5][t] = __all_sync(half, t > 3) + 2 * __any_sync(half, t == 3);
      out[6][t] = __reduce_add_sync(half, t);
      out[7][t] = __reduce_min_sync(~0u, t - 5) + __reduce_min_sync(~0u, t - 5u);
      out[8][t] = __match_any_sync(~0u, t / 4);
    }"""
    out = zeros(9, 32)
    launch(kernel_of(source), out)
    expected = [
        np.where(LANES % 8 < 3, LANES, LANES - 3),
        np.where(LANES % 16 > 12, LANES, LANES + 3),
        LANES ^ 5,
        LANES // 4 * 4 + (LANES + 1) % 4,
        np.where(LANES < 16, 0x202, 0x202 << 16),
        np.where(LANES < 16, 2, 1),
        np.where(LANES < 16, sum(range(16)), sum(range(16, 32))),
        np.full(32, -5),
        15 << LANES // 4 * 4,
    ]
    np.testing.assert_array_equal(out, np.array(expected).astype(np.int32))


def collatz(value):
    return 0 if value == 1 else 1 + collatz(3 * value + 1 if value % 2 else value // 2)


def test_lanes_meet_again_after_diverging(kernel_of):
    source = """KERNEL kernel(int (*out)[32]) {
      __shared__ int board[32];
      const int t = threadIdx.x;
      int steps = 0;
      for (int value = t + 1; value != 1; ++steps) value = value % 2 ? 3 * value + 1 : value / 2;
      if (__builtin_expect(t % 3 == 0, 0)) out[0][t] = __activemask();
      out[1][t] = __activemask();
      if (t % 2) {
        board[t] = steps;
        __syncwarp();
        out[2][t] = board[t - 1];
      } else {
        board[t] = -steps;
        asm volatile("bar.warp.sync 0xffffffff; // another instruction" ::: "memory");
        out[2][t] = board[t + 1];
      }
      if (t >= 20) return;
      out[3][t] = __reduce_add_sync(~0u, steps);
    }"""
    out, steps = zeros(4, 32), np.array([collatz(lane + 1) for lane in LANES])
    launch(kernel_of(source), out)
    np.testing.assert_array_equal(out[0, ::3], sum(1 << lane for lane in range(0, 32, 3)))
    np.testing.assert_array_equal(out[1], -1)
    np.testing.assert_array_equal(out[2], np.where(LANES % 2, steps, -steps)[LANES ^ 1])
    np.testing.assert_array_equal(out[3], np.where(LANES < 20, steps[:20].sum(), 0))


def test_indexed_branch(kernel_of):
    source = """KERNEL kernel(int* out) {
      asm("{ table: .branchtargets one, two, done; mov.u32 %0, 30; brx.idx %1, table;"
          "  one: mov.u32 %0, 10; bra done; two: mov.u32 %0, 20; done: }"
          : "=r"(out[threadIdx.x]) : "r"(threadIdx.x % 3));
    }"""
    out = zeros(32)
    launch(kernel_of(source), out)
    np.testing.assert_array_equal(out, 10 + LANES % 3 * 10)


def test_spinning_threads_let_others_run(kernel_of):
    source = """KERNEL kernel(volatile int* turn, int* out) {
      while (*turn != 63 - threadIdx.x) continue;
      out[threadIdx.x] = *turn;
      *turn = 64 - threadIdx.x;
    }"""
    out = zeros(64)
    launch(kernel_of(source), zeros(1), out, block=64)
    np.testing.assert_array_equal(out, np.arange(64)[::-1])


def test_barriers_go_on_without_threads_that_exited(kernel_of):
    source = """KERNEL kernel(int* out) {
      __shared__ int left_behind, handed;
      const int t = threadIdx.x;
      if (t == 127) left_behind = 1000;
      if (t >= 70) return;
      const int votes = __syncthreads_count(t % 2) + 100 * __syncthreads_or(t == 69) + 200 * __syncthreads_and(t < 69);
      if (t == 32) handed = 10000;
      if (t / 32 == 1) asm volatile("bar.arrive 3, 64;" ::: "memory");
      if (t / 32 == 0) asm volatile("bar.sync 3, 64;" ::: "memory");
      out[t] = votes + left_behind + (t < 32 ? handed : 0);
    }"""
    out = zeros(70)
    launch(kernel_of(source), out, block=128)
    assert out.tolist() == [11135] * 32 + [1135] * 38


def test_every_space_through_generic_pointers(kernel_of):
    source = """
    struct Table { short values[2000]; int one; };
    __device__ int in_module[3] = {7, 8};
    __constant__ int in_constant[2] = {50, 60};
    KERNEL kernel(const __grid_constant__ Table table, int* out) {
      __shared__ short shared[32];
      const int t = threadIdx.x;
      short local[4];
      for (int i = 0; i < 4; ++i) local[i * table.one] = -i;
      shared[t] = 100 + t;
      const short* pointers[] = {table.values + 60 * t, shared + t, local + t % 4, (short*)(in_module + t % 2)};
      out[t] = *pointers[t / 8 * table.one] + table.values[1999 - t] + in_constant[t % 2] + in_module[2];
    }"""
    values, out = -np.arange(2000, dtype=np.int16), zeros(32)
    launch(kernel_of(source), values.tobytes() + np.int32(1).tobytes(), out)
    pointed = np.choose(LANES // 8, [values[60 * LANES], 100 + LANES, -(LANES % 4), 7 + LANES % 2])
    np.testing.assert_array_equal(out, pointed + values[1999 - LANES] + 50 + LANES % 2 * 10)


def test_atomics(kernel_of):
    source = """KERNEL kernel(int* out, float* sum, unsigned long long* wide) {
      const int t = blockIdx.x * 32 + threadIdx.x;
      atomicMin(out, 10 - t), atomicMax((unsigned*)out + 1, 10 - t), atomicOr(out + 2, 1 << t % 5);
      atomicXor(out + 3, t + 1), atomicInc((unsigned*)out + 4, 9), atomicDec((unsigned*)out + 5, 9);
      if (atomicCAS(out + 6, 0, 5) == 0) atomicAdd(out + 7, 1);
      atomicAdd(out + 8, atomicExch(out + 9, 2));
      atomicAdd(sum, 0.25f), atomicAdd(wide, 1ull << 31);
    }"""
    out, total, wide = zeros(10), zeros(1, dtype=np.float32), zeros(1, dtype=np.uint64)
    launch(kernel_of(source), out, total, wide, grid=2)
    assert (out.tolist(), total[0], wide[0]) == ([-53, -1, 31, 64, 4, 6, 5, 1, 126, 2], 16, 1 << 37)


def test_partial_asynchronous_copies_fill_with_zeros(kernel_of):
    source = """KERNEL kernel(const char* source, int2* out) {
      __shared__ int2 tile[9];
      const int t = threadIdx.x;
      tile[t] = {-1, -1};
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2; cp.async.wait_all;"
                   :: "r"(unsigned(__cvta_generic_to_shared(tile + t))), "l"(t ? source : nullptr), "r"(t) : "memory");
      out[t] = tile[t];
    }"""
    source_bytes, out = np.arange(1, 9, dtype=np.int8), zeros(9, 8, dtype=np.int8)
    launch(kernel_of(source), source_bytes, out, block=9)
    np.testing.assert_array_equal(out, np.tri(9, 8, -1) * source_bytes)


def test_the_maths_library(kernel_of):
    """NVIDIA's routines lean on exact rounding, and on bit tricks of every kind."""
    names = {"expf": np.exp, "logf": np.log, "log1pf": np.log1p, "tanhf": np.tanh, "sinf": np.sin, "cbrtf": np.cbrt}
    body = "".join(f"out[{row}][threadIdx.x] = {name}(in[threadIdx.x]);" for row, name in enumerate(names))
    values, out = np.geomspace(1e-6, 1e9, 256, dtype=np.float32), zeros(len(names), 256, dtype=np.float32)
    launch(kernel_of(f"KERNEL kernel(float* in, float (*out)[256]) {{ {body} }}"), values, out, block=256)
    with np.errstate(over="ignore"):
        expected = np.float32([function(values.astype(np.float64)) for function in names.values()])
    np.testing.assert_allclose(out, expected, rtol=3e-7)


def test_block_order_shuffles_blocks_and_warps():
    source = """KERNEL kernel(int* next, int* out) {
      if (threadIdx.x % 32 == 0) out[atomicAdd(next, 1)] = blockIdx.x * 4 + threadIdx.x / 32;
    }"""

    def order():
        out = zeros(32)
        launch(compile_kernel(source), zeros(1), out, grid=8, block=128)
        return out

    with emulator.block_order(seed=3):
        shuffled, again = order(), order()
    assert shuffled.tolist() == again.tolist()
    assert sorted(shuffled) == order().tolist() == list(range(32))
    assert (np.diff(shuffled // 4) < 0).any()
    assert (np.diff(shuffled.reshape(8, 4)) < 0).any()

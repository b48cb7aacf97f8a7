"""The rules of mbarriers and wgmma, each with mutants that break it."""

import numpy as np
import pytest

from emulator.harness import DriverError, load_kernel
from emulator.mutation import expect, kernel_of, mutants

PTX = """
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")
#define INIT(barrier, count) PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(SHARED(barrier)), "r"(count))
#define ARRIVE(barrier) PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(SHARED(barrier)))
#define TRACK(barrier) PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(SHARED(barrier)))
#define COPY(to, from) PTX("cp.async.cg.shared.global [%0], [%1], 16;", "r"(SHARED(to)), "l"(from))
#define AWAIT(barrier, parity) PTX( \
  "{.reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L;}", "r"(SHARED(barrier)), "r"(parity))
#define DESCRIPTOR(tile) (SHARED(tile) / 16 % 16384 | 64ull << 32 | 1ull << 62)
#define FENCE PTX("wgmma.fence.sync.aligned;")
#define COMMIT PTX("wgmma.commit_group.sync.aligned;")
#define WAIT(groups) PTX("wgmma.wait_group.sync.aligned " #groups ";")
#define PIN(value) asm volatile("" : "+f"(value)::"memory")
#define MULTIPLY(d, a, b) asm volatile( \
  "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, {%4,%4,%4,%4}, %5, 1, 1, 1, 0;" \
  : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a), "l"(b) : "memory")
"""

HAND_OVER = """
KERNEL kernel(int mutant, int4* data) {
  __shared__ int4 copied[32], stored[32];
  __shared__ long long full, other, empty, never_set_up;
  const int lane = threadIdx.x % 32;
  if (threadIdx.x == 0) {
    INIT(&full, MUTANT(1, 65, 64)); INIT(&other, MUTANT(9, 0, 32)); INIT(&empty, 32); never_set_up = 0;
    if (mutant == 10) PTX("mbarrier.arrive.shared.b64 _, [%0], 33;", "r"(SHARED(&other)));
  }
  UNLESS(2) __syncthreads();
  for (int turn = 0; turn < 3; ++turn) {
    if (threadIdx.x < 32) {
      UNLESS(3) AWAIT(&empty, ~turn & 1);
      COPY(copied + lane, data + 32 * turn + lane);
      if (mutant == 4) { TRACK(&other); ARRIVE(&full); } else if (mutant == 5) ARRIVE(&full); else TRACK(&full);
      stored[lane].x = turn;
      if (mutant == 6) TRACK(&full); else ARRIVE(MUTANT(7, &never_set_up, &full));
    } else {
      AWAIT(&full, MUTANT(8, ~turn, turn) & 1);
      data[96 + lane].x += copied[31 - lane].x * stored[31 - lane].x;
      ARRIVE(&empty);
    }
  }
}"""


@mutants(
    "deadlock",
    "shared memory race|uninitialised shared",
    "shared memory race|copy in flight",
    "copy in flight.*no wait for the mbarrier",
    "cp.async in flight",
    "shared memory race.*read after write",
    "invalid mbarrier.*none is initialised",
    "uninitialised shared|copy in flight|deadlock",
    "invalid mbarrier.*a count of 0",
    "invalid mbarrier.*more arrivals",
)
def test_an_mbarrier_orders_what_arrived_at_it(mutant, fault, seed):
    data = np.ones((4, 32, 4), np.int32)
    if expect(fault, seed, kernel_of(PTX + HAND_OVER), mutant, data, block=64):
        assert (data[3, :, 0] == 1 + 0 + 1 + 2).all()


BULK = """
KERNEL kernel(int mutant, int* data) {
  __shared__ __align__(16) int copied[64];
  __shared__ long long full;
  if (threadIdx.x == 0) INIT(&full, 1);
  __syncthreads();
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.s32 %0, 1, 0, p;}" : "=r"(elected));
  if (elected && threadIdx.x < 32) {
    PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(SHARED(&full)), "r"(MUTANT(1, 272, 256)));
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];",
        "r"(SHARED(copied)), "l"(data), "r"(MUTANT(2, 248, 256)), "r"(SHARED(&full)));
  }
  if (mutant == 3) __syncthreads(); else AWAIT(&full, 0);
  data[64 + threadIdx.x] = copied[63 - threadIdx.x];
}"""


@mutants("deadlock", "invalid cp.async.*248 bytes", "copy in flight")
def test_a_phase_waits_for_the_bytes_that_it_expects(mutant, fault, seed):
    data = np.arange(128, dtype=np.int32)
    if expect(fault, seed, kernel_of(PTX + BULK), mutant, data, block=64):
        assert data[64:].tolist() == list(range(63, -1, -1))


# B is eight rows of ones, which the second warpgroup fills twice.
OPERANDS = """
KERNEL kernel(int mutant, float* sums, uint4* ones) {
  __shared__ __align__(1024) uint4 b[64];
  __shared__ long long full, empty;
  if (threadIdx.x == 0) { INIT(&full, 256); INIT(&empty, 128); }
  __syncthreads();
  float d[4] = {};
  for (int turn = 0, i = threadIdx.x - 128; turn < 2; ++turn) {
    if (i >= 0) {
      AWAIT(&empty, ~turn & 1);
      if (i < 32) b[i] = ones[i]; else if (i < 64) COPY(b + i, ones + i);
      if (mutant == 1) PTX("fence.proxy.async;");  // in time for the stores, but not for the copies
      TRACK(&full); ARRIVE(&full);
      continue;
    }
    if (mutant == 2) PTX("fence.proxy.async;");
    UNLESS(3) AWAIT(&full, turn);
    if (mutant > 2 || !mutant) PTX("fence.proxy.async;");
    FENCE;
    MULTIPLY(d, 0x3c003c00, DESCRIPTOR(b) + MUTANT(4, threadIdx.x / 32 * 2, 0) + MUTANT(8, threadIdx.x % 2, 0)
                                          + MUTANT(9, 1ull << 49, 0) + MUTANT(10, 128, 0));
    UNLESS(5) COMMIT;
    if (mutant == 6) ARRIVE(&empty);
    if (mutant == 7 && threadIdx.x == 127) b[0].x = 0;
    WAIT(0);
    UNLESS(6) ARRIVE(&empty);
  }
  for (int i = 0; i < 4; ++i) { PIN(d[i]); if (threadIdx.x < 128) sums[4 * threadIdx.x + i] = d[i]; }
}"""


@mutants(
    "missing proxy fence(.|\n)*after.*cp.async",
    "missing proxy fence(.|\n)*after.*st.shared",
    "uninitialised shared|shared memory race",
    "divergent warpgroup",
    "wgmma in flight",
    "shared memory race|wgmma in flight.*overwritten",
    "shared memory race|wgmma in flight.*overwritten",
    "divergent warpgroup.*lanes disagree",
    "unsupported descriptor",
    "out of bounds",
)
def test_wgmma_reads_shared_memory_from_its_issue_to_its_wait(mutant, fault, seed):
    sums = np.zeros(512, np.float32)
    if expect(fault, seed, kernel_of(PTX + OPERANDS, "90a"), mutant, sums, np.ones(512, np.float16), block=256):
        assert (sums == 2 * 16).all()


REGISTERS = """
KERNEL kernel(int mutant, float* sums, unsigned a) {
  __shared__ __align__(1024) uint4 b[64];
  if (threadIdx.x < 64) b[threadIdx.x] = {a, a, a, a};
  PTX("fence.proxy.async;");
  __syncthreads();
  float d[4] = {}, e[4] = {};
#define ADD(value) asm volatile("add.f32 %0, %0, 0f3f800000;" : "+f"(value)::"memory")
#define TOUCH_A asm volatile("or.b32 %0, %0, 0x400;" : "+r"(a)::"memory")
  UNLESS(1) FENCE;
  MULTIPLY(d, a, DESCRIPTOR(b));
  MULTIPLY(d, a, DESCRIPTOR(b));
  COMMIT;
  MULTIPLY(e, a, DESCRIPTOR(b));
  COMMIT;
  if (mutant == 2) ADD(d[1]);
  WAIT(1);
  ADD(d[0]);
  if (mutant == 3) ADD(e[0]);
  if (mutant == 4) TOUCH_A;
  WAIT(0);
  UNLESS(5) FENCE;
  if (mutant == 6) TOUCH_A;
  MULTIPLY(d, a, DESCRIPTOR(b));
  COMMIT;
  if (mutant == 7) return;
  WAIT(0);
  PIN(d[0]); PIN(e[0]);
  sums[threadIdx.x] = d[0] + e[0];
  if (mutant == 8 && threadIdx.x < 96) FENCE;
}"""


@mutants(
    "missing wgmma.fence",
    "wgmma in flight.*its accumulator is used before the wait",
    "wgmma in flight.*its accumulator is used before the wait",
    "wgmma in flight.*a register of its A",
    "missing wgmma.fence(.|\n)*after.*add.f32",
    "missing wgmma.fence(.|\n)*after.*or.b32",
    "wgmma in flight.*exits without waiting",
    "divergent warpgroup.*exits without running this",
)
def test_wgmma_holds_its_registers_from_the_fence_to_its_wait(mutant, fault, seed):
    sums = np.zeros(128, np.float32)
    if expect(fault, seed, kernel_of(PTX + REGISTERS, "90a"), mutant, sums, 0x3C003C00, block=128):
        assert (sums == 4 * 16 + 1).all()


TRADE = """
KERNEL __launch_bounds__(384, 1) kernel(int mutant) {
  if (threadIdx.x >= 128) PTX("setmaxnreg.inc.sync.aligned.u32 232;");
  else if (mutant == 1) PTX("setmaxnreg.dec.sync.aligned.u32 48;");
  else if (mutant == 2) PTX("setmaxnreg.dec.sync.aligned.u32 176;");
  else PTX("setmaxnreg.dec.sync.aligned.u32 40;");
}"""


@mutants("deadlock(.|\n)*setmaxnreg.inc", "invalid setmaxnreg.*has 168 registers")
def test_warps_get_only_the_registers_that_others_gave_up(mutant, fault, seed):
    expect(fault, seed, kernel_of(PTX + TRADE, "90a"), mutant, block=384)


def test_wgmma_needs_its_own_target():
    ptx = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry kernel() { wgmma.fence.sync.aligned; }"
    with pytest.raises(DriverError, match="the target must be sm_90a"):
        load_kernel(ptx)

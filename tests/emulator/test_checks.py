"""Each check catches mutants of a kernel that passes."""

import re

import numpy as np
import pytest
from cuda.bindings import driver

from emulator.harness import DriverError, call, compile_kernel, download, launch, upload
from emulator.mutation import expect, kernel_of, mutants


def integers(count):
    return np.arange(count, dtype=np.int32)


BOUNDS = """
KERNEL kernel(int mutant, char* bytes, int4* vectors, int seven) {
  __shared__ int fixed[8];
  extern __shared__ int dynamic[];
  int local[8];
  for (int i = 0; i <= seven; ++i) fixed[i] = dynamic[i] = local[i * seven % 8] = i;
  bytes[MUTANT(1, 13, 12)] = bytes[MUTANT(2, -1, 0)];
  *(int4*)((char*)vectors + MUTANT(3, 8, 16)) = vectors[MUTANT(4, 2, 0)];
  bytes[0] = dynamic[MUTANT(5, 8, 7)] + fixed[MUTANT(6, -1, 0)] + local[MUTANT(7, 8, seven)];
  vectors[0].x = *(int*)((char*)fixed + MUTANT(8, 2, 4));
}"""


@mutants(
    "ILLEGAL_ADDRESS: out of bounds.*write of 1 bytes.*offset 13 from the allocation of 13 bytes",
    "ILLEGAL_ADDRESS: out of bounds.*read of 1 bytes",
    "MISALIGNED_ADDRESS: .*write of 16 bytes",
    "ILLEGAL_ADDRESS: out of bounds.*read of 16 bytes.*offset 32 from the allocation of 44 bytes",
    "ILLEGAL_ADDRESS: out of bounds.*at 0x40 in 64 bytes of shared memory",
    "ILLEGAL_ADDRESS: out of bounds.*shared memory",
    "ILLEGAL_ADDRESS: out of bounds.*in 32 bytes of local memory",
    "MISALIGNED_ADDRESS: .*read of 4 bytes",
)
def test_bounds_and_alignment(mutant, fault, seed):
    expect(fault, seed, kernel_of(BOUNDS), mutant, np.zeros(13, np.int8), integers(11), 7, block=1, shared_bytes=32)


COPY = "KERNEL kernel(int* target, int* source) { target[threadIdx.x] = source[threadIdx.x]; }"


def test_use_after_free():
    source = upload(integers(32))
    launch(kernel_of(COPY), integers(32), source)
    call(driver.cuMemFree, source)
    upload(integers(32))  # must not take the freed addresses

    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS: use after free"):
        launch(kernel_of(COPY), integers(32), source)


def test_memory_of_another_device(use_card):
    source = upload(integers(32))
    use_card(80)

    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS: memory of another device"):
        launch(compile_kernel(COPY, 80), integers(32), source)


@pytest.mark.parametrize("pooled", [False, True])
def test_uninitialised_global_memory(pooled):
    source = call(driver.cuMemAllocAsync, 128, 0) if pooled else call(driver.cuMemAlloc, 128)
    call(driver.cuMemsetD8, source, 0, 127)
    copy = upload(integers(32))
    call(driver.cuMemcpyDtoD, copy, source, 128)

    for pointer in (source, copy):
        launch(kernel_of(COPY), integers(32), pointer, block=31)
        with pytest.raises(DriverError, match=r"LAUNCH_FAILED: uninitialised global memory.*offset 124"):
            launch(kernel_of(COPY), integers(32), pointer)
    assert download(source, 128, np.uint8)[126:].tolist() == [0, 255]


SHARED_EXCHANGE = """
KERNEL kernel(int mutant, int* out) {
  __shared__ short tile[65];
  const int t = threadIdx.x;
  tile[MUTANT(1, t / 2, t)] = MUTANT(1, 0, t);  // equal values are no excuse
  UNLESS(2) __syncthreads();
  const int far = tile[MUTANT(3, t + blockIdx.x, t ^ 32)];
  UNLESS(4) __syncthreads();
  tile[t] = far;
  UNLESS(5) __syncwarp();
  const int near = tile[MUTANT(6, t ^ 32, t ^ 1)];
  UNLESS(7) __syncwarp();
  tile[t] = near;
  out[blockIdx.x * 64 + t] = near;
  if (blockIdx.x == 0 && t == 0) tile[64] = 0;
}"""


@mutants(
    "shared memory race.*write after write.*no warp or block barrier",
    "uninitialised shared memory",
    "uninitialised shared memory",  # though the block before left a value there
    "shared memory race.*(read after write|write after read).*no block barrier",
    "shared memory race.*read after write.*no warp or block barrier",
    "shared memory race.*(read after write|write after read).*no block barrier",
    "shared memory race.*write after read.*no warp or block barrier",
)
def test_shared_memory(mutant, fault, seed):
    out = integers(128)
    if expect(fault, seed, kernel_of(SHARED_EXCHANGE), mutant, out, grid=2, block=64):
        assert out.tolist() == (integers(64) ^ 33).tolist() * 2


MANY_READERS = """
KERNEL kernel(int mutant, int* out) {
  __shared__ int value, count;
  const int t = threadIdx.x, half = t < 16 ? 0xffff : 0xffff0000;
  if (t == 0) value = 1, count = 0;
  __syncthreads();
  out[t] = value;
  if (mutant == 1) __syncwarp(); else __syncthreads();
  if (t == 63) value = 2;
  atomicAdd(&count, 1);
  UNLESS(2) __syncthreads();
  if (t == 0) value = MUTANT(2, 2, count), out[0] = count;
  if (t < 32) {
    __syncwarp(half);
    if (t == MUTANT(3, 16, 15)) out[1] = value;
  }
}"""


@mutants("write after read|read after write", "shared memory race", "read after write.*no warp or block barrier")
def test_broadcasts_atomics_and_half_warps(mutant, fault, seed):
    out = integers(64)
    if expect(fault, seed, kernel_of(MANY_READERS), mutant, out, block=64):
        assert out.tolist() == [64, 64] + [1] * 62


# Two teams of four warps, each with a barrier of its own.
TEAMS = """
KERNEL kernel(int mutant, int* out) {
  __shared__ int tile[256], common;
  const int t = threadIdx.x, team = t / 128;
  tile[t] = 0;
  if (t == 0) common = 1000;
  __syncthreads();
  tile[t] = t + common;
  UNLESS(1) asm volatile("bar.sync %0, 128;" :: "r"(1 + team) : "memory");
  const int other = tile[t ^ MUTANT(2, 128, 96)];
  asm volatile("bar.sync %0, %1;" :: "r"(1 + MUTANT(3, t % 2, team)), "r"(128 + MUTANT(4, t & 32, 0)) : "memory");
  tile[t] = out[t] = other;
  if (t == MUTANT(5, 255, -1)) common = 0;  // its own team read last, and has met since
}"""


@mutants(
    "shared memory race.*no block barrier",
    "shared memory race.*no block barrier",
    "invalid barrier.*lanes disagree",
    "invalid barrier.*disagree on its threads",
    "shared memory race.*(read after write|write after read)",
)
def test_a_named_barrier_orders_its_own_warps_alone(mutant, fault, seed):
    out = integers(256)
    if expect(fault, seed, kernel_of(TEAMS), mutant, out, block=256):
        assert out.tolist() == (1000 + (integers(256) ^ 96)).tolist()


# Each warp copies its own rows into two stages, and synchronises with itself alone.
PIPELINE = """
KERNEL kernel(int mutant, const int4* source, int* out, int steps) {
  __shared__ int4 stages[2][64];
  const int t = threadIdx.x;
  const auto fetch = [&](int step) {
    const int bytes = MUTANT(1, true, step < steps) ? 16 : 0;
    const char* from = (const char*)(source + step * 64 + t) + MUTANT(8, bytes ? 0 : 2, 0);
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(SHARED(&stages[step % 2][t])), "l"(from), "r"(bytes) : "memory");
    UNLESS(2) asm volatile("cp.async.commit_group;");
  };
  int sum = 0;
  fetch(0);
  for (int step = 0; step < steps; ++step) {
    fetch(step + 1);
    if (mutant == 3) stages[(step + 1) % 2][t].x = 0;
    if (mutant == 4) asm volatile("cp.async.wait_group 2;" ::: "memory");
    if (mutant == 5) __syncwarp();
    UNLESS(4) asm volatile("cp.async.wait_group 1;" ::: "memory");
    UNLESS(5) __syncwarp();
    int a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(SHARED(&stages[step % 2][t])) : "memory");
    sum += a + b + c + d;
    UNLESS(6) __syncwarp();
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  UNLESS(7) __syncthreads();
  out[t] = sum + stages[steps % 2][t ^ 32].w;
}"""


@mutants(
    "ILLEGAL_ADDRESS: out of bounds",
    "cp.async in flight.*read after write",
    "cp.async in flight.*write after write",
    "cp.async in flight.*read after write",
    "shared memory race.*read after write",
    "shared memory race.*write after read",
    "uninitialised shared memory|shared memory race",
    "MISALIGNED_ADDRESS.*the source",
)
def test_asynchronous_copies(mutant, fault, seed):
    source, out = integers(3 * 256), integers(64)
    if expect(fault, seed, kernel_of(PIPELINE), mutant, source, out, 3, block=64):
        assert out.tolist() == source.reshape(3, 2, 4, 32).sum((0, 2)).ravel().tolist()


# The last block to finish adds up what all of them wrote, and resets the counter.
LAST_BLOCK = """
KERNEL kernel(int mutant, int* parts, int* counter, int* out) {
  const int t = threadIdx.x;
  int ticket = 0;
  parts[blockIdx.x * 64 + t] = blockIdx.x + t;
  HANDSHAKE
  const bool last = ticket == gridDim.x - 1;
  if (!MUTANT(4, __any_sync(~0u, last), __syncthreads_or(last))) return;
  for (int block = 0; block < gridDim.x; ++block) out[t] += __ldcg(parts + block * 64 + t);
  if (t == 0) *counter = 0;
}"""

HANDSHAKES = {
    "one thread fences": """
        UNLESS(1) __syncthreads();
        if (t == 0) {
          UNLESS(2) __threadfence();
          ticket = atomicAdd(counter, 1);
          UNLESS(3) __threadfence();
        }""",
    "every writer fences": """
        if (mutant == 2) __threadfence_block(); else __threadfence();
        UNLESS(1) __syncthreads();
        if (t == 0) {
          ticket = atomicAdd(counter, 1);
          UNLESS(3) asm volatile("fence.acq_rel.gpu;" ::: "memory");
        }""",
    "the atomic orders": """
        #define ADD(order) asm volatile("atom." order ".gpu.add.s32 %0, [%1], 1;" \\
                                : "=r"(ticket) : "l"(counter) : "memory")
        UNLESS(1) __syncthreads();
        if (t == 0) {
          if (mutant == 2) ADD("acquire"); else if (mutant == 3) ADD("release"); else ADD("acq_rel");
        }""",
}


@pytest.mark.parametrize("handshake", HANDSHAKES)
@mutants(*["global memory race.*read after write"] * 4)
def test_handing_over_between_blocks(mutant, fault, seed, handshake):
    counter, out = np.zeros(1, np.int32), np.zeros(64, np.int32)
    kernel = kernel_of(LAST_BLOCK.replace("HANDSHAKE", HANDSHAKES[handshake]))
    if expect(fault, seed, kernel, mutant, integers(5 * 64), counter, out, grid=5, block=64):
        assert (out.tolist(), counter[0]) == ((10 + 5 * integers(64)).tolist(), 0)


# Two levels: the last block of each pair merges it, and the last pair's reads everything.
TWO_LEVELS = """
KERNEL kernel(int mutant, int* parts, int* counters) {
  parts[blockIdx.x] = blockIdx.x;
  __threadfence();
  if (atomicAdd(counters + blockIdx.x / 2, 1) == 0) return;
  UNLESS(1) __threadfence();
  if (atomicAdd(counters + 2, 1) == 0) return;
  __threadfence();
  parts[0] += parts[1] + parts[2] + parts[3];
}"""


@mutants("global memory race")
def test_handing_over_is_transitive(mutant, fault, seed):
    parts = integers(4)
    if expect(fault, seed, kernel_of(TWO_LEVELS), mutant, parts, np.zeros(3, np.int32), grid=4, block=1):
        assert parts[0] == 6


NEIGHBOURS = """
KERNEL kernel(int mutant, char* own, char* table) {
  const int t = blockIdx.x * 64 + threadIdx.x;
  const char fixed = __ldg(table + t), old = own[MUTANT(1, t ^ 64, t)];
  own[MUTANT(2, t % 64, t)] = MUTANT(2, 0, old + fixed);
  if (mutant == 3) table[t] = 0;
  if (mutant == 4) own[t] = __ldg(own + t) + 1;
  UNLESS(5) __syncthreads();
  if (own[t ^ 32] == 100) __trap();
}"""


@mutants(
    "global memory race.*between the blocks",
    "global memory race.*between the blocks",
    "non-coherent load.*write after read",
    "non-coherent load.*read after write",
    "global memory race.*no block barrier",
)
def test_global_memory(mutant, fault, seed):
    own = np.ones(128, np.int8)
    if expect(fault, seed, kernel_of(NEIGHBOURS), mutant, own, np.ones(128, np.int8), grid=2, block=64):
        assert (own == 2).all()


DEPENDENT = """
KERNEL kernel(int mutant, int* data) {
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("prefetch.global.L2 [%0];" :: "l"(data));
  if (mutant == 1) data[threadIdx.x] = 0;
  if (threadIdx.x != MUTANT(2, 40, -1)) asm volatile("griddepcontrol.wait;" ::: "memory");
  data[threadIdx.x] += 1;
}"""


@mutants("before griddepcontrol.wait.*write", r"(?s)before griddepcontrol.wait.*read.*thread \(40, 0, 0\)")
def test_overlapping_launches(mutant, fault, seed):
    launch(kernel_of(DEPENDENT), mutant, integers(64), block=64)
    expect(fault, seed, kernel_of(DEPENDENT), mutant, integers(64), block=64, overlapping=True)


WAITING = """
KERNEL kernel(int mutant, volatile int* data) {
  const int t = threadIdx.x;
  if (t % 32 < MUTANT(1, 16, 32)) data[t] = __shfl_xor_sync(~0u, t, 1);
  if (t < 32) asm volatile("bar.sync 1, 64;"); else asm volatile("bar.sync %0, 64;" :: "r"(MUTANT(2, 2, 1)));
  if (t < 16) __syncwarp(MUTANT(3, 0xff, 0xffff));
  while (t == 0 && data[63] != MUTANT(4, 0, 62)) continue;
  if (t >= MUTANT(5, 16, 32)) return;
  int tile;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(tile) : "r"(t));
  if (mutant == 6) __trap();
}"""


@mutants(
    "deadlock.*needs lanes 0xffff0000",
    "deadlock.*barrier that cannot complete",
    "invalid member mask",
    "deadlock.*polls",
    "deadlock.*needs lanes 0xffff0000",
    "LAUNCH_FAILED: trap",
)
def test_waiting_for_ever(mutant, fault, seed):
    expect(fault, seed, kernel_of(WAITING), mutant, integers(64), block=64)


@pytest.mark.parametrize("architecture", [80, 100])
def test_a_diagnosis_names_both_parties_and_does_not_stick(use_card, architecture):
    source = """KERNEL other(int* out) { out[1] = 1; }
        KERNEL racer(int* out, int writer) {
          if (blockIdx.y == 0 && threadIdx.x == writer)
            out[0] = 1;
          if (blockIdx.y == 1 && threadIdx.x == 5)
            out[1] = __ldcg(out);
        }"""
    use_card(architecture)
    kernel = compile_kernel(source, architecture, "racer")

    with pytest.raises(DriverError) as caught:
        launch(kernel, integers(2), 3, grid=(1, 2))

    heading, reader, writer = str(caught.value).splitlines()
    assert heading.startswith("LAUNCH_FAILED: global memory race in kernel racer: read after write")
    assert re.match(r"  by block \(0, 1, 0\), thread \(5, 0, 0\): `ld.global.cg.* at test.cu:6 ", reader)
    assert re.match(r"  after block \(0, 0, 0\), thread \(3, 0, 0\): `st.global.* at test.cu:4 ", writer)
    launch(kernel, integers(2), -1, grid=(1, 2))

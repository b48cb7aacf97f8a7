"""The counters, on kernels whose counts are known."""

import numpy as np
import pytest

import emulator
from emulator import Traffic
from emulator.harness import compile_kernel, launch, load_kernel, upload

GATHER = """KERNEL kernel(const volatile int* source, int4* target, int stride, int start) {
  const int value = source[start + threadIdx.x * stride];
  if (threadIdx.x % 2) target[blockIdx.x * 32 + threadIdx.x] = {value, value, value, value};
}"""


@pytest.mark.parametrize(
    ("stride", "start", "requested", "sectors"),
    [(1, 0, 128, 4), (1, 1, 128, 5), (2, 0, 128, 8), (9, 0, 128, 32), (0, 0, 4, 1)],
)
def test_global_traffic(stride, start, requested, sectors):
    source, target = upload(np.zeros(512, np.int32)), upload(np.zeros(512, np.int32))
    with emulator.profile() as launches:
        launch(compile_kernel(GATHER), source, target, stride, start, grid=3)

    (record,) = launches
    assert record.loads == {int(source): Traffic(3 * requested, 3 * 32 * sectors)}
    assert record.stores == {int(target): Traffic(3 * 16 * 16, 3 * 16 * 32)}
    in_global = [(item.file, item.line, item.executed) for item in record.instructions if ".global" in item.opcode]
    assert in_global == [("test.cu", 2, 3), ("test.cu", 3, 3)]


SHARED = """KERNEL kernel(const int* offsets, const int4* source) {
  __shared__ int4 tile[512];
  for (int i = threadIdx.x; i < 512; i += 32) tile[i] = {};
  __syncwarp();
  const unsigned address = __cvta_generic_to_shared(tile) + offsets[threadIdx.x];
  asm volatile("{ .reg .b32 a, b, c, d; ACCESS; }" :: "r"(address), "l"(source + threadIdx.x) : "memory");
}"""
WORD, PAIR, QUAD = "ld.shared.b32 a, [%0]", "ld.shared.v2.b32 {a, b}, [%0]", "ld.shared.v4.b32 {a, b, c, d}, [%0]"
MATRICES = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a, b, c, d}, [%0]"
COPY = "cp.async.cg.shared.global [%0], [%1], 16"
LANES = np.arange(32, dtype=np.int32)


@pytest.mark.parametrize(
    ("access", "offsets", "conflicts"),
    [
        (WORD, 4 * LANES, 0),
        (WORD, 0 * LANES, 0),
        (WORD, 8 * LANES, 1),
        (WORD, 128 * LANES, 31),
        (WORD, 132 * LANES, 0),
        (WORD, 128 * (LANES // 8), 3),
        ("ld.shared.u8 a, [%0]", LANES, 0),
        (PAIR, 8 * LANES, 0),
        (PAIR, 16 * LANES, 2),
        (QUAD, 16 * LANES, 0),
        (QUAD, 32 * LANES, 4),
        (MATRICES, 128 * LANES, 28),
        (MATRICES, 128 * LANES + 16 * (LANES % 8), 0),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {a}, [%0]", 64 * LANES, 3),
        (COPY, 16 * LANES, 0),
        (COPY, 64 * LANES, 12),
    ],
)
def test_bank_conflicts(access, offsets, conflicts):
    source = upload(np.zeros(128, np.int32))
    with emulator.profile() as launches:
        launch(compile_kernel(SHARED.replace("ACCESS", access)), offsets, source, grid=2)

    last = launches[0].instructions[-1]
    assert (last.opcode, last.executed, last.bank_conflicts) == (access.split()[0], 2, 2 * conflicts)
    assert launches[0].loads.get(int(source)) == (Traffic(1024, 1024) if access == COPY else None)


LOOP = b""".version 8.0
.target sm_80
.address_size 64
.visible .entry kernel() {
  .shared .b8 unused[24];
  .reg .b32 turns; .reg .f32 x; .reg .pred more;
  mov.u32 turns, %ctaid.x;
again:
  .loc 1 12 0
  mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {x, x, x, x}, {0, 0, 0, 0}, {0, 0}, {x, x, x, x};
  sub.s32 turns, turns, 1;
  setp.ge.s32 more, turns, 0;
  @more bra again;
  ret;
}
.file 1 "loop.cu"
"""


def test_instruction_counts_of_the_launches_inside_the_profile():
    kernel = load_kernel(LOOP)
    launch(kernel)
    with emulator.profile() as launches, emulator.block_order(seed=5):
        launch(kernel, grid=3, block=64, shared_bytes=100)
        with emulator.profile() as inner:
            launch(kernel)
    launch(kernel)

    first, second = launches
    assert inner == [second]
    assert (first.kernel, first.grid, first.block, first.shared_bytes) == ("kernel", (3, 1, 1), (64, 1, 1), 124)
    assert first.tensor_flops == 12 * 2 * 16 * 8 * 16
    assert first.block_instructions == [2 * (2 + 4 * turns) for turns in (1, 2, 3)]
    assert [(item.opcode[:3], item.file, item.line, item.executed) for item in first.instructions] == [
        ("mma", "loop.cu", 12, 12)
    ]

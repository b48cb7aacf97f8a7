"""Triton's output is known to be right on hardware, so the emulator must reproduce its results and find no fault."""

import re

import ml_dtypes
import numpy as np
import pytest
import triton
from cuda.bindings import driver
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource

import emulator
from emulator import triton_kernels
from emulator.harness import DriverError, call, launch, load_kernel

TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp8e4nv": ml_dtypes.float8_e4m3fn}
TYPE_NAMES = {np.dtype(dtype): name for name, dtype in TYPES.items()}


@pytest.fixture
def run(use_card, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(function, *arguments, grid, uses, architecture=80, stages=3, warps=4, **constants):
        kinds = [
            f"*{TYPE_NAMES[value.dtype]}" if isinstance(value, np.ndarray) else {int: "i32", float: "fp32"}[type(value)]
            for value in arguments
        ]
        signature = dict(zip(function.arg_names, kinds + ["constexpr"] * len(constants), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(kinds) if kind.startswith("*")}
        source = (GluonASTSource if function.is_gluon() else triton.compiler.ASTSource)(
            function, signature, constants, aligned
        )
        compiled = triton.compile(
            source, GPUTarget("cuda", architecture, 32), {"num_stages": stages, "num_warps": warps}
        )

        # Every thread of a warp-specialised kernel stores the same constant in one place, which we take for a race.
        ptx = re.sub(r"st(\.shared\.b32\s+\[global_smem\+\d+\], \d+;)", r"st.volatile\1", compiled.asm["ptx"])
        assert ptx == compiled.asm["ptx"] or function.is_gluon()

        use_card(architecture)
        kernel = load_kernel(ptx.encode(), compiled.name)
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, kernel, limit, compiled.metadata.shared)
        scratch = [driver.CUdeviceptr(0)] * 2  # Triton's two hidden parameters
        with emulator.block_order(seed=1):
            launch(
                kernel,
                *arguments,
                *scratch,
                grid=grid,
                block=32 * compiled.metadata.num_warps,
                shared_bytes=compiled.metadata.shared,
            )
        assert [instruction for instruction in uses if instruction not in ptx] == []
        return ptx

    return run


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("name", "ptx_type"), [("fp16", "f16"), ("bf16", "bf16")])
def test_pipelined_matmul(run, name, ptx_type, transposed):
    a, b, c = normal(0, (128, 256), TYPES[name]), normal(1, (256, 192), TYPES[name]), np.zeros((128, 192), np.float32)
    uses = ["cp.async.cg", "cp.async.wait_group", "ldmatrix", f"m16n8k16.row.col.f32.{ptx_type}.{ptx_type}.f32"]
    stored = b.T.copy() if transposed else b
    constants = {"N": 192, "K": 256, "TILE": 64, "B_TRANSPOSED": transposed, "WIDTH": 64, "STEP": 32}

    ptx = run(triton_kernels.matmul, a, stored, c, 256, grid=(2, 3), uses=uses, **constants)

    assert (".trans." in ptx) != transposed
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_matmul(run, transposed):
    a, b = normal(0, (128, 256), TYPES["fp8e4nv"]), normal(1, (256, 192), TYPES["fp8e4nv"])
    c, stored = np.zeros((128, 192), np.float32), b.T.copy() if transposed else b
    constants = {"N": 192, "K": 256, "TILE": 64, "B_TRANSPOSED": transposed, "WIDTH": 64, "STEP": 32}
    uses = ["m16n8k32.row.col.f32.e4m3.e4m3.f32"]

    with emulator.profile() as launches:
        ptx = run(triton_kernels.matmul, a, stored, c, 256, grid=(2, 3), uses=uses, architecture=89, **constants)

    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)
    assert launches[0].tensor_flops == 2 * 128 * 192 * 256
    with pytest.raises(DriverError, match="INVALID_PTX: the target must be sm_89 or later in `mma"):
        load_kernel(ptx.replace(".target sm_89", ".target sm_86").encode())


# A row of a tile in shared memory is as long as its swizzle: 32, 64 or 128 bytes. Longer rows are cut into panels.
@pytest.mark.parametrize(
    ("name", "transposed", "width", "step", "warps"),
    [
        ("fp16", False, 256, 64, 4),
        ("bf16", True, 128, 128, 8),
        ("fp16", False, 32, 16, 4),
        pytest.param("bf16", False, 16, 32, 4, marks=pytest.mark.exhaustive),
        pytest.param("fp16", True, 64, 32, 4, marks=pytest.mark.exhaustive),
        pytest.param("bf16", True, 16, 16, 4, marks=pytest.mark.exhaustive),
    ],
)
def test_warpgroup_matmul(run, name, transposed, width, step, warps):
    a, b, c = normal(0, (128, 512), TYPES[name]), normal(1, (512, 256), TYPES[name]), np.zeros((128, 256), np.float32)
    constants = {"N": 256, "K": 512, "TILE": 16 * warps, "B_TRANSPOSED": transposed, "WIDTH": width, "STEP": step}
    uses = [
        f"wgmma.mma_async.sync.aligned.m64n{width}k16",
        f"1, 1, 0, {int(not transposed)};",
        "wait_group.sync.aligned 1",
    ]
    stored, grid = b.T.copy() if transposed else b, (8 // warps, 256 // width)

    with emulator.profile() as launches:
        run(triton_kernels.matmul, a, stored, c, 512, grid=grid, uses=uses, architecture=90, warps=warps, **constants)

    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=2e-4)
    assert launches[0].tensor_flops == 2 * 128 * 256 * 512


def test_warpgroups_that_meet_at_mbarriers(run):
    a, b, c = normal(0, (64, 320), np.float16), normal(1, (320, 64), np.float16), np.zeros((64, 64), np.float32)
    uses = ["setmaxnreg.inc", "setmaxnreg.dec", "mbarrier.try_wait.parity", "cp.async.mbarrier.arrive.noinc", "wgmma"]

    run(triton_kernels.specialised_matmul, a, b, c, 5, grid=1, uses=uses, architecture=90)

    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "size", "uses"),
    [
        (80, 64, ["cp.async.cg", "ldmatrix.sync.aligned.m8n8.x4.trans", "mma.sync", "shfl.sync.bfly", "ex2.approx"]),
        (90, 128, ["m64n64k16", "m64n128k16", "}, {%r", "fence.proxy.async"]),  # the weights are an A in registers
    ],
)
def test_flash_attention(run, architecture, size, uses):
    length, scale = 150, 0.125  # the last tile is partial, so its copies fill with zeros
    query, key, value, output = arrays = [normal(seed, (length, size), np.float16) for seed in range(4)]
    options = {"grid": 3, "uses": uses, "architecture": architecture}

    run(triton_kernels.causal_attention, *arrays, length, scale, **options, HEAD=size, TILE=64)

    scores = np.where(np.tri(length), query.astype(np.float64) @ key.astype(np.float64).T * scale, -np.inf)
    np.testing.assert_allclose(output, softmax(scores) @ value, atol=2e-3)


def test_softmax(run):
    source, target = normal(0, (5, 1000), np.float32), np.zeros((5, 1000), np.float32)

    run(triton_kernels.softmax, source, target, 1000, grid=5, uses=["shfl.sync", "st.shared", "bar.sync"], TILE=1024)

    np.testing.assert_allclose(target, softmax(source.astype(np.float64)), rtol=1e-5)


def test_softmax_of_a_row_shorter_than_the_block(run):
    source, target = normal(0, (3, 12), np.float32), np.zeros((3, 12), np.float32)

    run(triton_kernels.softmax, source, target, 12, grid=3, uses=["shfl.sync"], TILE=16)

    np.testing.assert_allclose(target, softmax(source.astype(np.float64)), rtol=1e-5)


def test_every_half_rounds_to_e4m3(run):
    source = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    target = np.zeros(source.shape, TYPES["fp8e4nv"])

    run(triton_kernels.convert, source, target, grid=64, uses=["cvt.rn.satfinite.e4m3x2"], architecture=89, TILE=1024)

    with np.errstate(invalid="ignore"):
        expected = np.clip(source.astype(np.float32), -448, 448).astype(target.dtype)
    np.testing.assert_array_equal(target.astype(np.float32), expected.astype(np.float32))


def test_every_e4m3_widens(run):
    source = np.arange(1024).astype(np.uint8).view(TYPES["fp8e4nv"])
    target = np.zeros(source.shape, np.float16)

    run(triton_kernels.convert, source, target, grid=1, uses=["cvt.rn.f16x2.e4m3x2"], architecture=89, TILE=1024)

    np.testing.assert_array_equal(target, source.astype(np.float16))


def test_matmul_that_leaves_through_stmatrix(run):
    a, b, c = normal(0, (32, 64), np.float16), normal(1, (64, 32), np.float16), np.zeros((32, 32), np.float16)
    constants = {"N": 32, "K": 64, "TILE": 32, "B_TRANSPOSED": False, "WIDTH": 32, "STEP": 32}  # too low for wgmma

    run(triton_kernels.matmul, a, b, c, 64, grid=1, uses=["stmatrix"], architecture=90, **constants)

    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), rtol=1e-3, atol=1e-4)

"""The planners, which need no device."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvplug.cuda.device import Device
from kvplug.cuda.plans import plan_call, reachable_kernels
from kvplug.cuda.plans.tiling import TILE_ROWS, choose_tiling
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import FLOAT8, FLOAT16, INT8, INT32
from kvplug.ops import OPS
from kvplug.ops.checks import check_call
from kvplug.ops.schema import TensorSpec

pytestmark = pytest.mark.fast

H100 = Device(90, 132, 50 * 2**20)


def plan(tokens, batch, heads=(32, 8), size=128, width=256, device=H100, words=0, **attributes):
    cache = TensorSpec(FLOAT16, (1000, 16, heads[1], size))
    indices = [TensorSpec(INT32, shape) for shape in ((batch, width), (batch,), (batch + 1,))]
    if words:
        indices.append(TensorSpec(INT32, (tokens, words)))
    specs = [TensorSpec(FLOAT16, (tokens, heads[0], size)), cache, cache, *indices]
    return plan_call(OPS["XQAAttention"], check_call(OPS["XQAAttention"], specs, attributes), device)


def tile_heights(plan):
    macros = [dict(launch.kernel.macros) for launch in plan.launches if launch.kernel.name == "tensor_attention"]
    return [int(shape["ROW_WARPS"]) * int(shape["WARP_ROWS"]) for shape in macros]


@pytest.mark.parametrize(
    "tokens, batch, heights",
    [
        (1, 1, [16]),
        (64, 64, [16]),
        (3, 64, [16]),
        (16, 1, [64]),
        (2048, 1, [128]),
        (8 * 64, 64, [32, 128]),
        (2048 + 62, 63, [16, 128]),
        (256, 128, [16, 128]),
        (200, 256, [16, 128]),
    ],
)
def test_short_and_long_queries_get_tiles_of_their_own(tokens, batch, heights):
    assert tile_heights(plan(tokens, batch)) == heights


def test_trees_of_one_size_launch_no_prefill_kernel():
    assert tile_heights(plan(8 * 64, 64, words=1)) == [32]
    assert tile_heights(plan(8 * 64 + 1, 64, words=1)) == [64, 128]


@pytest.mark.parametrize("tokens, merges", [(1, 0), (8, 0), (16, 1), (32, 1)])
def test_tall_tiles_merge_their_splits_in_a_launch_of_their_own(tokens, merges):
    assert [launch.kernel.name for launch in plan(tokens, 1).launches[2:]] == ["merge_splits"] * merges


@given(*[st.lists(st.integers(1, most), min_size=2, max_size=2).map(sorted) for most in (600, 300, 300)])
def test_a_workspace_serves_all_smaller_steps(tokens, batch, width):
    small, large = (plan(tokens[i], batch[i], (14, 2), width=width[i]).workspace_bytes for i in range(2))
    assert small <= large


@given(st.integers(1, 5000), st.integers(0, 300), st.integers(1, 40), st.sampled_from([64, 100, 256]))
def test_precompiling_covers_every_plan(tokens, batch, group, size):
    kernels = {launch.kernel for launch in plan(tokens, batch, (2 * group, 2), size).launches}
    assert kernels <= reachable_kernels(Variant("XQAAttention", FLOAT16, FLOAT16, size, size), H100)


def mla_plans(tokens, keys, batch, heads):
    cache, table = TensorSpec(FLOAT16, (1000, 16, 1, 576)), TensorSpec(INT32, (batch, 600))
    lengths, bounds = TensorSpec(INT32, (batch,)), TensorSpec(INT32, (batch + 1,))
    q, absorbed = (TensorSpec(FLOAT16, (tokens, heads, size)) for size in (192, 576))
    packed = TensorSpec(FLOAT16, (keys, heads, 128))
    calls = {
        "MLAPrefill": ([q, packed, packed, cache, table, bounds, bounds], {}),
        "MLADecode": ([absorbed, cache, table, lengths, bounds], {"latent_size": 512, "scale": 1.0}),
    }
    return [plan_call(OPS[op], check_call(OPS[op], *call), H100) for op, call in calls.items()]


@given(*[st.lists(st.integers(1, most), min_size=2, max_size=2).map(sorted) for most in (600, 9000, 300)])
def test_mla_workspaces_and_kernels_serve_all_smaller_steps(tokens, keys, batch):
    variants = (
        Variant("MLAPrefill", FLOAT16, FLOAT16, 128, 128, 64, 576),
        Variant("MLADecode", FLOAT16, FLOAT16, 576, 512),
    )
    plans = (mla_plans(tokens[i], keys[i], batch[i], 6) for i in range(2))
    for variant, small, large in zip(variants, *plans, strict=True):
        assert small.workspace_bytes <= large.workspace_bytes
        assert small.kernels <= reachable_kernels(variant, H100)


def tuned_variants():
    sizes = range(8, 257, 8)
    for cache in (FLOAT16, INT8):
        yield from (Variant("XQAAttention", FLOAT16, cache, *pair) for pair in product(sizes, sizes))
        for latent, rotary in product(range(8, 513, 8), (0, 32, 128)):
            yield Variant("MLADecode", FLOAT16, cache, latent + rotary, latent)
    for types in ((FLOAT16, FLOAT16), (FLOAT16, INT8), (FLOAT8, FLOAT8)):
        for nope, value, rotary in product((16, 48, 128, 192), (16, 128, 144, 256), (16, 64)):
            yield Variant("MLAPrefill", *types, nope, value, rotary, 576)


@pytest.mark.parametrize("architecture", [80, 86, 90])  # each size of shared memory that there is
def test_every_tuned_size_has_a_tiling_that_fits(architecture):
    device = Device(architecture)
    for variant, rows in product(tuned_variants(), TILE_ROWS):
        tiling = choose_tiling(variant, rows, device)
        assert tiling.kernel.name == "tensor_attention"
        assert tiling.shared_bytes <= device.shared_bytes(tiling.resident_blocks)
        assert tiling.keys // (tiling.threads // 32) in range(4, 33, 4)


def test_the_workspace_does_not_grow_with_the_context():
    assert plan(1, 1, width=2**12).workspace_bytes == plan(1, 1, width=2**20).workspace_bytes < 2**25


def test_no_tokens_need_no_launch():
    assert plan(0, 3).launches == ()

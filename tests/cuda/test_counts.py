"""What the emulator can count of the things that decide speed. They are evidence, not timings."""

import heapq

import numpy as np
import pytest

import emulator
import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.launch import PreparedPlan
from kvplug.cuda.memory import uploaded
from kvplug.cuda.plan import Plan
from kvplug.cuda.plans import planned
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, INT8, INT32
from kvplug.ops.schema import TensorSpec
from kvplug_cli.selftest.inputs import attention_inputs, ints, write_inputs
from support.device import foreign, with_outputs

MMA_FLOPS = 2 * 16 * 8 * 16


@pytest.fixture(autouse=True)
def card(emulated):
    with driver.on_device(emulated.ordinal):
        yield


def profiled(inputs, **attributes):
    arrays = foreign(with_outputs(inputs))
    with emulator.profile() as launches:
        kvplug.cuda.xqa_attention(**arrays, **attributes)
    return launches[-1], [launches[-1].loads[arrays[name].view.address] for name in ("key_cache", "value_cache")]


def main_loop_conflicts(launch):
    """Of everything but the storing and merging of partial results, which comes after the loop."""
    after = ("softmax.cuh", "finish.cuh", "vector.cuh")
    counts = [count for count in launch.instructions if not count.file.endswith(after)]
    assert sum(count.executed for count in counts if count.opcode.startswith("ldmatrix")) > 1000
    return sum(count.bank_conflicts for count in counts)


def tensor_core_flops(launch):
    return MMA_FLOPS * sum(count.executed for count in launch.instructions if count.opcode.startswith("mma"))


@pytest.mark.parametrize(
    "size, dtype, cache, drafts",
    [
        (64, FLOAT16, FLOAT16, 1),
        (80, FLOAT16, FLOAT16, 1),
        (96, BFLOAT16, BFLOAT16, 1),
        (128, FLOAT16, FLOAT16, 1),
        (256, BFLOAT16, BFLOAT16, 1),
        (64, FLOAT16, INT8, 1),
        (128, BFLOAT16, FLOAT8, 1),
        (128, FLOAT16, FLOAT16, 8),
        (128, FLOAT16, FLOAT16, 16),
    ],
    ids=str,
)
def test_decode_reads_the_cache_once_in_whole_sectors(size, dtype, cache, drafts):
    launch, reads = profiled(
        attention_inputs([4096], [drafts], heads=(8, 2), sizes=(size, size), dtype=dtype, cache=cache)
    )
    minimum = 2 * 4096 * 2 * size * cache.itemsize
    requested, fetched = sum(read.bytes for read in reads), sum(read.sector_bytes for read in reads)
    everything = sum(read.sector_bytes for read in launch.loads.values())
    print(
        f"cache {fetched / minimum:.3f}x, efficiency {requested / fetched:.1%}, all loads {everything / minimum:.3f}x"
    )
    assert minimum <= fetched <= 1.05 * minimum
    if cache.itemsize == 2 and drafts == 1:  # even with the queries, the table and the splits' partial results
        assert everything <= 1.05 * minimum
    assert requested >= 0.95 * fetched
    assert main_loop_conflicts(launch) == 0


def test_a_window_reads_only_its_own_keys():
    _, reads = profiled(attention_inputs([4096], heads=(8, 2), sizes=(64, 64), dtype=FLOAT16, window=1000), window=1000)
    assert [read.sector_bytes for read in reads] == [1000 * 2 * 64 * 2] * 2


@pytest.mark.parametrize("window, most", [(0, 1.1), (256, 1.35)])
def test_prefill_skips_masked_tiles(window, most):
    launch, _ = profiled(attention_inputs([1024], [1024], heads=(4, 1), sizes=(128, 128), dtype=FLOAT16), window=window)
    useful = 4 * 4 * 128 * np.minimum(np.arange(1, 1025), window or 1024).sum()
    print(f"tensor-core work {tensor_core_flops(launch) / useful:.3f}x")
    assert useful <= tensor_core_flops(launch) <= most * useful
    assert main_loop_conflicts(launch) == 0


@pytest.mark.parametrize(
    "lengths, kv_heads",
    [
        ([1000] * 255 + [16000], 8),
        ([2000] * 63 + [8000], 8),
        ([1000] * 63 + [20000], 32),
        ([4096] * 34, 8),
        ([32768] * 9, 32),
    ],
    ids=lambda value: value if isinstance(value, int) else f"{len(value)} up to {max(value)}",
)
def test_a_ragged_step_keeps_the_card_busy(lengths, kv_heads):
    """The real schedule, dealt out as the blocks would draw it, with an item's cost as its keys plus 64."""
    cache = TensorSpec(FLOAT16, (1, max(lengths), kv_heads, 128))
    indices = [TensorSpec(INT32, shape) for shape in ((len(lengths), 1), (len(lengths),), (len(lengths) + 1,))]
    specs = (TensorSpec(FLOAT16, (len(lengths), 32, 128)), cache, cache, *indices)
    _, plan = planned("XQAAttention", specs, (), driver.device_facts(0))
    (schedule, attention), workspace = plan.launches, uploaded(np.zeros(plan.workspace_bytes // 4, INT32))
    views = [uploaded(ints(lengths)), uploaded(ints(range(len(lengths) + 1))), workspace]
    prepared = PreparedPlan(Plan((schedule,)), ["seq_lens", "cu_seqlens_q", "workspace"])
    prepared.launch([view.address for view in views], 0)

    items = workspace.download()[: schedule.pointers[3].offset // 4].reshape(-1, 8)
    blocks = [0] * attention.grid[0]
    for _, _, _, _, length, _, _, splits in items[items[:, 0] > 0].repeat(kv_heads, axis=0):
        heapq.heapreplace(blocks, blocks[0] + length / splits + 64)
    busy = sum(lengths) * kv_heads / (2 * 132) / max(blocks)
    print(f"{busy:.0%} busy")
    assert busy >= 0.75


def test_a_prefill_among_decodes_takes_the_high_tiles():
    inputs = attention_inputs([129] + [1] * 127, [129] + [1] * 127, heads=(8, 2), sizes=(64, 64), dtype=FLOAT16)
    _, (keys, _) = profiled(inputs)
    assert keys.bytes == (32 + 64 + 96 + 128 + 129) * 2 * 64 * 2


@pytest.mark.parametrize("cache", [FLOAT16, FLOAT8], ids=str)
def test_an_aligned_write_moves_16_bytes_at_a_time(cache):
    arrays = foreign(write_inputs(8, heads=8, sizes=(128, 128), dtype=FLOAT16, cache=cache))
    with emulator.profile() as launches:
        kvplug.cuda.reshape_and_cache(**arrays)
    stores = sum(count.executed for count in launches[0].instructions if count.opcode.startswith("st."))
    assert stores * 32 * 16 == 2 * 8 * 8 * 128 * cache.itemsize
    assert all(traffic.bytes == traffic.sector_bytes for traffic in launches[0].stores.values())

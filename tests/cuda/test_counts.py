"""What the emulator can count of the things that decide speed. They are evidence, not timings."""

import numpy as np
import pytest

import emulator
import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.device import Device
from kvplug.cuda.memory import uploaded
from kvplug.cuda.plans import planned
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, INT8, INT32
from kvplug.ops.schema import TensorSpec
from kvplug.testing.backends import OnGpu, reference
from kvplug.testing.inputs import attention_inputs, mla_decode_inputs, mla_prefill_inputs, write_inputs
from kvplug.testing.judge import allowance_for, assert_close
from kvplug.testing.mla_cases import prefill
from support.device import foreign, with_outputs
from support.figures import publish
from support.simulation import scheduled

FP8_MMA_FLOPS = 2 * 16 * 8 * 32
DEEPSEEK = (128, 64, 128, 512)


@pytest.fixture(autouse=True)
def card(emulated):
    with driver.on_device(emulated.ordinal):
        yield


def profiled(inputs, **attributes):
    arrays = foreign(with_outputs(inputs))
    with emulator.profile() as launches:
        kvplug.cuda.xqa_attention(**arrays, **attributes)
    last = [launch for launch in launches if launch.kernel == "tensor_attention"][-1]
    return last, [last.loads[arrays[name].view.address] for name in ("key_cache", "value_cache")]


def publish_products(row, launch, useful):
    publish("gpu-products", row, {"Tensor-core work, over the useful": f"{launch.tensor_flops / useful:.3f}"})


def bank_conflicts(launch, outside=()):
    assert sum(count.executed for count in launch.instructions if count.opcode.startswith("ldmatrix")) > 1000
    return sum(count.bank_conflicts for count in launch.instructions if not count.file.endswith(outside))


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
    figures = {"Cache bytes read, over the minimum": f"{fetched / minimum:.3f}"}
    figures |= {"Sector efficiency": f"{requested / fetched:.0%}", "All loads": f"{everything / minimum:.3f}"}
    publish("gpu-decode", f"Size {size}, {cache}" + f", {drafts} drafts" * (drafts > 1), figures)
    assert minimum <= fetched <= 1.05 * minimum
    if cache.itemsize == 2 and drafts == 1:  # even with the queries, the table and the splits' partial results
        assert everything <= 1.05 * minimum
    assert requested >= 0.95 * fetched
    # After the loop, a warp reads its outputs back across the end of a row, which costs if that is part of a line.
    assert bank_conflicts(launch, outside=("finish.cuh",) if size % 32 else ()) == 0


def test_many_blocks_merge_the_splits_of_a_tall_tile(emulated):
    inputs = attention_inputs([4096], [32], heads=(4, 1), sizes=(128, 128), dtype=FLOAT16)
    arrays = foreign(with_outputs(inputs))
    with emulator.profile() as launches:
        kvplug.cuda.xqa_attention(**arrays)
    _, attention, merge = launches
    output = arrays["output"].view
    assert output.address not in attention.stores
    assert merge.stores[output.address].bytes == output.nbytes
    assert_close(
        [arrays["output"].get()], reference("XQAAttention", inputs), allowance_for(emulated, "XQAAttention", inputs, {})
    )


def test_a_window_reads_only_its_own_keys():
    _, reads = profiled(attention_inputs([4096], heads=(8, 2), sizes=(64, 64), dtype=FLOAT16, window=1000), window=1000)
    assert [read.sector_bytes for read in reads] == [1000 * 2 * 64 * 2] * 2


@pytest.mark.parametrize("window, most", [(0, 1.1), (256, 1.35)])
def test_prefill_skips_masked_tiles(window, most):
    launch, _ = profiled(attention_inputs([1024], [1024], heads=(4, 1), sizes=(128, 128), dtype=FLOAT16), window=window)
    useful = 4 * 4 * 128 * np.minimum(np.arange(1, 1025), window or 1024).sum()
    publish_products("Prefill of 1,024" + f", under a window of {window}" * bool(window), launch, useful)
    assert useful <= launch.tensor_flops <= most * useful
    assert bank_conflicts(launch) == 0


def test_mla_prefill_does_little_more_than_the_useful_products(emulated):
    inputs = mla_prefill_inputs([2048], heads=(1, 1), sizes=DEEPSEEK, dtype=FLOAT16)
    with emulator.profile() as launches:
        emulated("MLAPrefill", inputs)
    useful = 2 * (192 + 128) * 2048 * 2049 // 2
    publish_products("MLAPrefill of 2,048, at DeepSeek's sizes", launches[1], useful)
    assert useful <= launches[1].tensor_flops <= 1.15 * useful
    assert bank_conflicts(launches[1]) == 0


def test_full_tiles_are_not_masked(emulated, monkeypatch):
    def loads_for_masks(keys, causal):
        inputs = mla_prefill_inputs([keys], [128], heads=(2, 2), sizes=DEEPSEEK, dtype=FLOAT16)
        with emulator.profile() as launches:
            emulated("MLAPrefill", inputs, causal=causal)
        return sum(count.executed for count in launches[1].instructions if count.file.endswith("tile.cuh"))

    monkeypatch.setattr(driver, "device_facts", lambda _: Device(90, multiprocessors=1))  # so that nothing is split
    assert loads_for_masks(192, causal=1) == loads_for_masks(384, causal=1) > loads_for_masks(384, causal=0)


@pytest.mark.parametrize("architecture, in_fp8", [(80, 0), (89, 0), (120, 192 / 320)])
def test_fp8_queries_meet_their_keys_on_fp8_tensor_cores_that_sum_in_float32(architecture, in_fp8):
    inputs = mla_prefill_inputs([500], heads=(1, 1), sizes=DEEPSEEK, dtype=FLOAT8)
    with emulator.profile() as launches:
        OnGpu(emulator.CARDS[architecture])("MLAPrefill", inputs)
    fp8 = sum(count.executed for count in launches[1].instructions if "mma" in count.opcode and "e4m3" in count.opcode)
    assert FP8_MMA_FLOPS * fp8 / launches[1].tensor_flops == pytest.approx(in_fp8)
    assert bank_conflicts(launches[1]) == 0


def test_the_longest_tiles_of_all_sequences_start_first():
    counts, lengths = [300, 2000, 130, 900] * 8, [300, 2000, 1500, 900] * 8
    q, packed = TensorSpec(FLOAT16, (sum(counts), 128, 192)), TensorSpec(FLOAT16, (sum(lengths), 128, 128))
    indices = [TensorSpec(INT32, shape) for shape in ((32, 1), (33,), (33,))]
    specs = (q, packed, packed, TensorSpec(FLOAT16, (1, 2000, 1, 576)), *indices)
    _, plan = planned("MLAPrefill", specs, (), driver.device_facts(0))
    items = scheduled(plan, 1, cu_seqlens_q=np.cumsum([0, *counts]), cu_seqlens_k=np.cumsum([0, *lengths]))
    tiles = [(sequence, tile) for sequence, count in enumerate(counts) for tile in range(-(-count // 128))]
    assert sorted(items[["sequence", "row_tile"]].tolist()) == tiles
    keys = items["length"] - items["count"] + np.minimum(128 * (items["row_tile"] + 1), items["count"])
    assert (keys <= 9 / 8 * np.minimum.accumulate(keys)).all()


def test_heads_taken_a_few_at_a_time_are_all_done(emulated, monkeypatch):
    monkeypatch.setattr(driver, "device_facts", lambda _: Device(90, 2, l2_bytes=4 * 210 * 256 * 2))
    prefill(emulated, lengths=[140, 4, 66], counts=[140, 1, 66], heads=(6, 6))


@pytest.mark.parametrize("heads, cache, times", [(16, FLOAT16, 1), (16, FLOAT8, 1), (128, FLOAT16, 2)], ids=str)
def test_mla_decode_reads_a_latent_once_for_up_to_64_heads(heads, cache, times):
    arrays = foreign(mla_decode_inputs([1024], heads=heads, size=576, dtype=FLOAT16, cache=cache))
    output = uploaded(np.zeros((1, heads, 512), FLOAT16))
    with emulator.profile() as launches:
        kvplug.cuda.mla_decode(**arrays, output=output, latent_size=512, scale=0.1)
    read = launches[1].loads[arrays["latent_cache"].view.address]
    assert read.bytes == read.sector_bytes == times * 1024 * 576 * cache.itemsize
    assert launches[1].tensor_flops == 2 * heads * 1024 * (576 + 512)
    assert bank_conflicts(launches[1]) == 0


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

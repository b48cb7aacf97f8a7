"""The kernels for sm_90a: their results, what the assembler makes of them, and the switch that turns them on."""

import os
import re
import subprocess
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

import emulator
from kvplug import KvplugError
from kvplug.backends import precompile
from kvplug.cuda import cubins, driver, launch
from kvplug.cuda.compiler import compile_kernel
from kvplug.cuda.device import Device
from kvplug.cuda.plans import reachable_kernels, sample
from kvplug.cuda.plans.tiling import choose_tiling
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.testing import gpu_cases, on_engine
from kvplug.testing.backends import OnGpu, one_node_model
from kvplug.testing.cases import CASES, attend
from kvplug.testing.gpu_suite import gpu_suite
from kvplug.testing.hopper_cases import HOPPER_CASES, ON_EVERY_BACK_END
from kvplug.testing.inputs import attention_inputs, mla_decode_inputs, mla_prefill_inputs
from kvplug.testing.judge import assert_same
from kvplug.testing.mla_cases import decode, prefill
from kvplug.testing.on_provider import run_on_provider
from kvplug.trt.builder import build_engine
from kvplug.trt.engine import Engine
from kvplug_bench.gpu import suite
from kvplug_bench.gpu.mla_workload import MLADecodeWorkload
from kvplug_bench.gpu.workload import GpuWorkload
from support.commands import run_json
from support.cuda_provider import emulated_cuda_provider

H100 = Device(90, 132, 50 * 2**20, hopper=True)
PREFILL = Variant("XQAAttention", FLOAT16, FLOAT16, 64, 64)
MLA_PREFILL = Variant("MLAPrefill", FLOAT16, FLOAT16, 128, 128, 64, 576)
MLA_DECODE = Variant("MLADecode", FLOAT16, FLOAT16, 576, 512)
SHAPES = [("XQAAttention", size, size) for size in (8, 80, 96, 128, 192, 256)]
SHAPES += [("XQAAttention", 256, 128), ("MLAPrefill", 128, 128, 64, 576), ("MLAPrefill", 192, 256, 64, 576)]
SHAPES += [("MLADecode", 576, 512), ("MLADecode", 288, 256), ("MLADecode", 360, 328), ("MLADecode", 16, 8)]
# Each needs one more kernel compiled, or many tiles.
COSTLY = "bfloat16|size 80|size 128|size 256|sizes 192|sizes 40|under load"

compiled = cache(compile_kernel)


def kernel_of(variant):
    return choose_tiling(variant, 128, H100).kernel


def are_hoppers(launches):
    return any(each.kernel.startswith("wgmma") for each in launches)


def exhaustive_if(condition, *values):
    return pytest.param(*values, marks=[pytest.mark.exhaustive] if condition else [])


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    """The cache on disk keeps no logs, so these tests share their own."""
    monkeypatch.setenv(driver.HOPPER_SWITCH, "1")
    monkeypatch.setattr(launch, "cubin", lambda k: compiled(k).cubin if k.target == "sm_90a" else cubins.cubin(k))


@pytest.fixture
def card(emulated):
    with driver.on_device(emulated.ordinal):
        yield emulated


@pytest.fixture
def small_card(card, monkeypatch):
    """Each block takes item after item, so its barriers go through many phases."""
    monkeypatch.setattr(driver, "device_facts", lambda _: replace(H100, multiprocessors=2))
    return card


@pytest.mark.parametrize("name", [exhaustive_if(re.search(COSTLY, name), name) for name in HOPPER_CASES])
def test_case(card, monkeypatch, name):
    monkeypatch.setattr(gpu_cases, "REPLAYS", 1)
    with emulator.block_order(seed=1), emulator.profile() as launches:
        HOPPER_CASES[name](card)
    assert are_hoppers(launches)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("XQA", "MLA"))])
def test_the_other_kernels_cases_pass_with_the_switch_on(cuda, name):
    CASES[name](cuda)


@pytest.mark.parametrize("seed", [exhaustive_if(seed > 1, seed) for seed in range(12)])
def test_random_steps_on_few_blocks_in_any_order(small_card, seed):
    random = np.random.default_rng(seed)
    counts = [70, *random.choice([0, 1, 33, 129], 3).tolist()]
    lengths = (counts + random.choice([0, 1, 127, 128, 400], 4)).tolist()
    step = {"lengths": lengths, "padding": 3, "block_size": int(random.choice([1, 7, 64])), "window": seed % 2 * 150}
    with emulator.block_order(seed):
        attend(small_card, **step, counts=counts, heads=(4, 2), tree_words=seed // 2 % 2 * 3)
        prefill(small_card, **step, counts=counts, heads=(1, 1))
        decode(small_card, **step, counts=[count % 6 for count in counts], tree_words=seed // 2 % 2)


def test_many_splits_merge_to_the_same_bits_in_any_order(card):
    inputs = attention_inputs([9300], [9], heads=(8, 1), sizes=(64, 64), dtype=FLOAT16, block_size=256)
    with emulator.profile() as launches:
        expected = card("XQAAttention", inputs, return_lse=1)
    with emulator.block_order(seed=2):
        assert_same(card("XQAAttention", inputs, return_lse=1), expected)
    assert sum(count > 2000 for count in launches[-1].block_instructions) > 16  # so they merge in two levels


@pytest.mark.parametrize("value", [-1, 2**31 - 1])
@pytest.mark.parametrize(
    "op, name, at",
    [
        ("XQAAttention", "block_table", (1, 9)),
        ("XQAAttention", "seq_lens", 1),
        ("MLAPrefill", "block_table", (1, 0)),
        ("MLAPrefill", "cache_offsets", 1),
        ("MLADecode", "block_table", (1, 9)),
        ("MLADecode", "seq_lens", 1),
    ],
    ids=str,
)
def test_a_bad_index_spoils_its_sequence_alone(small_card, op, name, at, value):
    lengths, count, attributes = [70, 200, 130], 66, {}
    if op == "XQAAttention":
        inputs = attention_inputs(lengths, [count] * 3, heads=(1, 1), sizes=(64, 64), dtype=FLOAT16)
    elif op == "MLAPrefill":
        shape = {"offsets": [0, 5, 0], "heads": (1, 1), "sizes": (128, 64, 128, 512)}
        inputs = mla_prefill_inputs(lengths, [count] * 3, **shape, dtype=FLOAT16)
    else:
        count, attributes = 1, {"latent_size": 512, "scale": 0.1}
        inputs = mla_decode_inputs(lengths, heads=16, size=576, dtype=FLOAT16)
    inputs[name][at] = value
    with emulator.profile() as launches:
        output = small_card(op, inputs, **attributes)[0].reshape(3, -1)
    assert are_hoppers(launches)
    assert np.isnan(output[1]).all()
    assert np.isfinite(output[[0, 2]]).all()


@pytest.mark.parametrize(
    "right, wrong, fault",
    [
        ("fence.proxy.async.shared::cta;", "", "missing proxy fence"),
        ("wgmma.fence.sync.aligned;", "", "missing wgmma.fence"),
        ("wait_group.sync.aligned 1", "wait_group.sync.aligned 2", "wgmma in flight"),
        ("cp.async.mbarrier.arrive.noinc.shared::cta.b64", "mbarrier.arrive.shared::cta.b64 _,", "cp.async in flight"),
    ],
)
def test_the_emulator_would_notice_a_mistake_in_the_real_kernel(card, monkeypatch, right, wrong, fault):
    """It runs the PTX text in the cubin."""
    kernel = kernel_of(PREFILL)
    mutant = compiled(kernel).cubin.replace(right.encode(), wrong.ljust(len(right)).encode())
    monkeypatch.setattr(launch, "cubin", lambda k: mutant if k == kernel else cubins.cubin(k))
    with pytest.raises(KvplugError, match=fault):
        attend(card, lengths=[300], counts=[20])


@pytest.mark.parametrize(
    "variant",
    [
        *(PREFILL, MLA_PREFILL, MLA_DECODE, Variant("XQAAttention", BFLOAT16, BFLOAT16, 72, 136)),
        *(
            exhaustive_if(True, Variant(op, dtype, dtype, *sizes))
            for (op, *sizes), dtype in product(SHAPES, (FLOAT16, BFLOAT16))
        ),
    ],
    ids=lambda variant: f"{variant.op} {variant.key_size}/{variant.value_size} {variant.activation}",
)
def test_the_assembler_neither_spills_nor_serialises_the_products(variant):
    kernel = kernel_of(variant)
    log = compiled(kernel).log
    assert kernel.target == "sm_90a"
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log) == ["0"] * 3, log
    assert not re.search("warning|serialized|Performance Loss|ignored|injected", log), log
    # With fewer, setmaxnreg would wait for ever. Static shared memory would move the panels off their alignment.
    assert "Used 168 registers" in log
    assert "smem" not in log


def test_the_assembler_says_when_it_serialises(monkeypatch):
    files = cubins.sources()
    name, wait = "attention/hopper/wgmma_latent.cu", b"wgmma_wait<0>(consumer.scores);"
    assert wait in files[name]
    monkeypatch.setitem(files, name, files[name].replace(wait, b""))
    assert re.search("serialized|injected", compile_kernel(kernel_of(MLA_DECODE)).log)


@pytest.mark.parametrize(
    "variant, start, least",
    [(PREFILL, "DEPBAR.LE gsb0, 0x1", 48), (MLA_PREFILL, "DEPBAR.LE gsb0, 0x1", 48), (MLA_DECODE, "HGMMA.64x256", 16)],
    ids=["prefill", "MLAPrefill", "MLADecode"],
)
def test_the_machine_code_exponentiates_while_a_product_runs(variant, start, least, tmp_path):
    """A thread has 64 scores of a prefill's tile, and 32 of a latent's."""
    tool = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    (path := tmp_path / "kernel.cubin").write_bytes(compiled(kernel_of(variant)).cubin)
    code = subprocess.run([tool, "--print-code", path], capture_output=True, text=True, check=True).stdout
    in_flight = re.findall(f"{start}.*?DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
    # Only the last straight runs count, since softcap's branch has exponentials too.
    assert max(part.rpartition("FMNMX")[2].count("MUFU.EX2") for part in in_flight) >= least


def test_prefill_skips_hidden_tiles_and_copies_without_bank_conflicts(card):
    with emulator.profile() as launches:
        attend(card, lengths=[1024], counts=[1024], heads=(2, 1))
    useful = 4 * 2 * 64 * np.arange(1, 1025).sum()
    assert useful <= launches[1].tensor_flops <= 1.13 * useful
    assert sum(count.bank_conflicts for count in launches[1].instructions) == 0


def test_latent_decode_reads_each_row_once_in_whole_sectors(card):
    with emulator.profile() as launches:
        decode(card, lengths=[1000], heads=64)
    reads = launches[1].loads.values()
    assert 1000 * 576 * 2 in [read.sector_bytes for read in reads if read.bytes == read.sector_bytes]
    assert sum(count.bank_conflicts for count in launches[1].instructions) == 0


def test_every_size_that_the_manual_promises_has_tiles_that_fit():
    sizes = range(8, 257, 8)
    variants = [replace(PREFILL, key_size=key, value_size=value) for key, value in product(sizes, sizes)]
    variants += [replace(MLA_PREFILL, key_size=key, rotary_size=256 - key, value_size=256) for key in sizes[:-1]]
    variants += [replace(MLA_DECODE, key_size=key, value_size=min(key, 512)) for key in range(8, 577, 8)]
    for variant in variants:
        tiling = choose_tiling(variant, 65, H100)
        assert tiling.kernel.target == "sm_90a", variant
        assert tiling.shared_bytes <= 227 * 1024, variant


@pytest.mark.parametrize(
    "variant, rows",
    [
        (PREFILL, 64),
        (replace(PREFILL, cache=FLOAT8), 128),
        (replace(PREFILL, activation=FLOAT32), 128),
        (replace(PREFILL, key_size=60), 128),
        (replace(MLA_PREFILL, activation=FLOAT8, cache=FLOAT8), 128),
        (replace(MLA_DECODE, cache=INT8), 16),
        (replace(MLA_DECODE, key_size=584), 16),
    ],
)
def test_the_rest_is_left_to_the_other_kernels(variant, rows):
    assert choose_tiling(variant, rows, H100) == choose_tiling(variant, rows, replace(H100, hopper=False))


@pytest.mark.parametrize(
    "switch, architecture, on",
    [("1", 90, True), ("0", 90, False), ("", 90, False), ("1", 80, False), ("1", 100, False)],
)
def test_only_sm_90_heeds_the_switch(emulated, monkeypatch, tmp_path, switch, architecture, on):
    monkeypatch.setenv(driver.HOPPER_SWITCH, switch)
    device, written = driver.device_facts(emulator.CARDS[architecture]), set()
    monkeypatch.setattr(precompile, "precompile_kernel", lambda kernel: written.add(kernel) or tmp_path)
    run_json("precompile", "--head-size", 64, "--mla", "128/64/128/512", "--dtype", "float16", "--arch", architecture)
    variants = PREFILL, MLA_PREFILL, MLA_DECODE
    written.remove(sample.kernel(device))
    assert written == {kernel for variant in variants for kernel in reachable_kernels(variant, device)}
    assert {kernel for kernel in written if kernel.target == "sm_90a"} == {*map(kernel_of, variants * on)}


@pytest.mark.parametrize("switch", ["off", "false", "true", "00"])
def test_an_unclear_switch_is_refused(card, monkeypatch, switch):
    monkeypatch.setenv(driver.HOPPER_SWITCH, switch)
    with pytest.raises(KvplugError, match=f"KVPLUG_CUDA_HOPPER is '{switch}', but must be 1"):
        attend(card, lengths=[20], counts=[20])


@pytest.mark.parametrize("name", ON_EVERY_BACK_END)
def test_on_the_cuda_provider(emulated, monkeypatch, name):
    with emulated_cuda_provider(monkeypatch), emulator.profile() as launches:
        HOPPER_CASES[name](OnGpu(execute=run_on_provider))
    assert are_hoppers(launches)


@pytest.mark.parametrize("name", ON_EVERY_BACK_END)
def test_in_an_engine(stand_in, name):
    with emulator.profile() as launches:
        HOPPER_CASES[name](replace(stand_in, execute=on_engine.run_on_engine))
    assert are_hoppers(launches)


@pytest.mark.parametrize("built_with", [True, False])
def test_an_engine_keeps_the_switch_of_its_build(stand_in, monkeypatch, built_with):
    inputs = attention_inputs([40], [20], heads=(8, 2), sizes=(64, 64), dtype=FLOAT16)
    monkeypatch.setenv(driver.HOPPER_SWITCH, str(int(built_with)))
    model = one_node_model("XQAAttention", inputs)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    built = build_engine(model.SerializeToString(), [])
    monkeypatch.setenv(driver.HOPPER_SWITCH, str(int(not built_with)))
    with emulator.profile() as launches:
        Engine(built).run(inputs)
    assert are_hoppers(launches) == built_with


@pytest.mark.parametrize("switch, paths", [(None, 2), ("1", 2), ("0", 1)])
def test_selftest_tries_both_paths_unless_the_switch_says_no(card, monkeypatch, switch, paths):
    monkeypatch.setenv(driver.HOPPER_SWITCH, switch) if switch else monkeypatch.delenv(driver.HOPPER_SWITCH)
    with emulator.profile() as launches:
        report = run_json("selftest", "--only", "MLADecode: two tokens")
    assert report["selftest"] == {"cases": paths, "passed": paths, "failures": {}}
    assert [each.kernel for each in launches[1::3]] == ["tensor_attention", "wgmma_latent"][:paths]
    assert ("the Hopper kernels" in report["untested"]) == (paths == 1)
    assert os.environ.get(driver.HOPPER_SWITCH) == switch


def test_selftest_has_no_hopper_cases_for_other_cards(emulated):
    cases, _ = gpu_suite(OnGpu(emulator.CARDS[100]))
    assert not [name for name in cases if name.startswith("Hopper")]


def test_bench_times_both_paths_where_they_differ(card, monkeypatch):
    monkeypatch.setattr(suite, "MAX_COPIES", 1)
    works = [GpuWorkload(8, 2, 64, 16, 1), MLADecodeWorkload(16, 1, 576, 40, 1)]
    same, different = (suite.benchmarks(works, 1)[work.title] for work in works)
    assert list(same()["microseconds"]) == [suite.OURS]
    with emulator.profile() as launches:
        result = different()
    assert (list(result["microseconds"]), result["fastest_peer"]) == ([suite.OURS, suite.WITHOUT_HOPPER], None)
    assert {"wgmma_latent", "tensor_attention"} < {each.kernel for each in launches}

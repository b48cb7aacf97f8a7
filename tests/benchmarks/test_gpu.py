"""`kvplug bench --device cuda`. In the emulator, times are those of the interpreter."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import emulator
from kvplug.cuda import driver
from kvplug.cuda.memory import empty
from kvplug.dtypes import BFLOAT16, FLOAT8
from kvplug.ops.fused.matrices import INT4
from kvplug.testing import backends
from kvplug.testing.backends import reference
from kvplug.testing.judge import Mismatch
from kvplug_bench.gpu import layer, ours, suite
from kvplug_bench.gpu.matmul import MatmulWorkload
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.peers import gpu
from support import commands
from support.device import finished, python

DECODE = GpuWorkload(8, 2, 64, context=40, queries=1, batch=2)
WORKS = [DECODE, replace(DECODE, queries=8), replace(DECODE, queries=40, batch=1)]
SMALL = ["--shape=8/2/64", "--context=16", "--prefill=40", "--batch=2", "--rounds=2", "--only=size 21"]


def run(*arguments, status=0):
    result = commands.run(*arguments)
    assert result.exit_code == status, result.output
    return result.output


def our_attention(work, copies):
    output = empty(work.output_shape, work.activation)
    return ours.attention(work, ours.attention_inputs(work, copies), output, driver.device_facts(0))


def assert_attends(work, output):
    keys, values = (np.concatenate([cache] * work.batch) for cache in work.paged_caches)
    arrays = (work.batch_query, keys, values, work.block_table(0), work.seq_lens, work.cu_seqlens_q)
    (expected,) = reference("XQAAttention", dict(enumerate(arrays)))
    np.testing.assert_allclose(np.reshape(output, expected.shape), expected, atol=4e-3)


def test_a_failed_case_fails_the_report_and_the_workloads_are_still_timed(cuda, monkeypatch):
    monkeypatch.setattr(suite, "MAX_COPIES", 1)
    monkeypatch.setattr(backends.OnGpu.__init__, "__defaults__", (0, lambda *_: None))
    report = commands.run_json("bench", "--device", "cuda", *SMALL, status=1)
    assert (report["passed"], report["finished"], report["selftest"]["passed"]) == (False, True, 0)
    assert report["races"] and not report["failed_races"]
    assert "first at (0, 0, 0): 77.0" in report["selftest"]["failures"]["MergeAttention: size 21, float32"]


def test_bench_reports_every_workload(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "MAX_COPIES", 2)
    printed = run("bench", "--device", "cuda", *SMALL, "-o", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["races"]) == 11
    for result in report["races"]:
        assert result["title"] in printed
        assert result["share_of_peak"] == pytest.approx(
            result["gigabytes_per_second"] / report["peak_gigabytes_per_second"], rel=1e-3
        )
        assert (result["speedup"] is None) == (result["microseconds"].keys() <= {"kvplug", suite.UNFUSED})
    assert "SDPA flash" in report["races"][0]["microseconds"] | report["races"][0]["not_timed"]


def test_a_wrong_output_fails_its_workload_and_spares_the_others(cuda, monkeypatch):
    monkeypatch.setattr(GpuWorkload, "attributes", {"window": 20})
    monkeypatch.setattr(suite, "MAX_COPIES", 1)
    report = commands.run_json("bench", "--device", "cuda", *SMALL, status=1)
    assert list(report["failed_races"]) == ["decode 8/2/64, 1 x 128", "prefill 8/2/64, 1 x 40"]
    assert len(report["races"]) == 9


def test_a_peer_that_fails_or_differs_is_reported_and_not_timed(cuda, monkeypatch):
    def torch_graph(peer, work, copies):
        ours_again = our_attention(work, copies)
        return replace(ours_again, output=lambda: peer(ours_again.output()))

    peers = {"same": np.copy, "wrong": np.negative, "broken": lambda _: 1 / 0}
    monkeypatch.setattr(suite, "MAX_COPIES", 2)
    monkeypatch.setattr(suite, "why_no_torch", lambda: None)
    monkeypatch.setattr(gpu, "torch_graph", torch_graph)
    monkeypatch.setattr(gpu, "attention_peers", lambda _: peers)
    result = suite.benchmarks([DECODE], 1)[DECODE.title]()
    times = result["microseconds"]
    assert (list(times), result["fastest_peer"]) == (["kvplug", "same"], "same")
    assert result["speedup"] == pytest.approx(times["same"] / times["kvplug"])
    assert "differs" in result["not_timed"]["wrong"]
    assert "ZeroDivisionError" in result["not_timed"]["broken"]


@pytest.mark.parametrize("work", [*WORKS, replace(DECODE, cache=FLOAT8)], ids=lambda work: work.title)
def test_what_is_timed_of_ours_is_attention(cuda, work):
    implementation = our_attention(work, 2)
    implementation.run()
    assert_attends(work, implementation.output())


@pytest.mark.parametrize("work", WORKS, ids=lambda work: work.title)
@pytest.mark.parametrize("make", [layer.fused, layer.unfused])
def test_what_is_timed_of_a_layer_writes_the_cache_and_attends(cuda, make, work):
    implementation = make(work, 2)
    implementation.run()
    assert_attends(work, implementation.output())


def test_the_layers_that_are_timed_share_one_schedule(emulated):
    with driver.on_device(emulated.ordinal):
        implementation = layer.fused(DECODE, 2)
        with emulator.profile() as launches:
            implementation.run()
    kernels = ["schedule", *["prepare_layer", "tensor_attention"] * implementation.steps]
    assert [launch.kernel for launch in launches] == kernels


@pytest.mark.parametrize("work", WORKS, ids=lambda work: work.title)
def test_sdpa_is_given_the_same_step(work):
    assert_attends(work, gpu.torch_sdpa(work, 2, "cpu", "MATH")(1).numpy())


class Wrapper:
    """What FlashInfer documents of its paged wrappers, over our reference."""

    def __init__(self, workspace, kv_layout, use_tensor_cores=False):
        assert (workspace.dtype, kv_layout) == (torch.uint8, "NHD")

    def plan(self, *arguments, q_data_type, kv_data_type, causal=True):
        *bounds, pages, indices, last_page, _, _, _, page_size = arguments
        self.bounds = bounds[0] if bounds else torch.arange(len(pages), dtype=torch.int32)
        self.table = torch.stack(indices.split(pages.diff().tolist()))
        self.lengths = (pages.diff() - 1) * page_size + last_page

    def run(self, query, caches):
        tensors = (query, *caches, self.table, self.lengths, self.bounds)
        return reference("XQAAttention", {i: tensor.numpy() for i, tensor in enumerate(tensors)})[0]


@pytest.mark.parametrize("work", WORKS, ids=lambda work: work.title)
def test_flashinfer_is_given_the_same_step(work, monkeypatch):
    module = SimpleNamespace(BatchDecodeWithPagedKVCacheWrapper=Wrapper, BatchPrefillWithPagedKVCacheWrapper=Wrapper)
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    monkeypatch.setattr(gpu, "FLASHINFER_WORKSPACE_BYTES", 16)
    assert_attends(work, gpu.flashinfer_wrapper(work, 2, "cpu")(1))


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("bench --device cuda --grid", "--grid does not apply to --backend cuda"),
        ("bench --device cuda --threads 2", "--threads does not apply to --backend cuda"),
    ],
)
def test_bad_options_are_named(arguments, words):
    assert words in run(*arguments.split(), status=1)


def test_without_a_gpu_cuda_is_an_error():
    code = "from kvplug_cli.main import main; main()"
    process = python(code, "bench", "--device", "cuda", driver=False, CUDA_VISIBLE_DEVICES="")
    assert finished(process, status=1)[1].startswith("kvplug: This needs an NVIDIA GPU")


@pytest.mark.parametrize("experts", [1, 4])
def test_a_matmul_is_checked_and_timed(cuda, monkeypatch, experts):
    monkeypatch.setattr(suite, "MAX_COPIES", 2)
    work = MatmulWorkload(3, 64, 64, INT4, experts, top_k=min(experts, 2))
    result = suite.benchmarks([DECODE], 1, [work])[work.title]()
    assert suite.CUBLAS in result["microseconds"] | result["not_timed"]
    assert result["gigabytes_per_second"] > 0
    with pytest.raises(Mismatch):
        work.check(np.zeros((3, work.top_k, 64), BFLOAT16))

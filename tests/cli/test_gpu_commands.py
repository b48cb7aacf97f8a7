"""`kvplug selftest` and `kvplug bench --device cuda`. In the emulator, times are those of the interpreter."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvplug.cuda
from kvplug.dtypes import FLOAT8
from kvplug.testing import backends
from kvplug.testing.backends import reference
from kvplug_bench.gpu import ours, suite
from kvplug_bench.gpu.workload import BatchWorkload
from kvplug_bench.peers import gpu
from support import commands
from support.cuda_provider import cuda_provider
from support.device import ROOT, finished, python

DECODE = BatchWorkload(8, 2, 64, context=40, queries=1, batch=2)
WORKS = [DECODE, replace(DECODE, queries=8), replace(DECODE, queries=40, batch=1)]
SMALL = [
    "--shape",
    "8/2/64",
    "--context",
    "16",
    "--prefill",
    "40",
    "--batch",
    "2",
    "--rounds",
    "2",
    "--only",
    "size 21",
]


def run(*arguments, status=0):
    result = commands.run(*arguments)
    assert result.exit_code == status, result.output
    return result.stdout if "--json" in arguments else result.output


def assert_attends(work, output):
    keys, values = (np.concatenate([cache] * work.batch) for cache in work.paged_caches)
    arrays = (work.batch_query, keys, values, work.block_table(0), work.seq_lens, work.cu_seqlens_q)
    (expected,) = reference("XQAAttention", dict(enumerate(arrays)))
    np.testing.assert_allclose(np.reshape(output, expected.shape), expected, atol=4e-3)


def test_selftest_uses_the_gpu_and_writes_its_report(cuda, tmp_path):
    printed = run("selftest", "--only", "size 21", "-o", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["selftest"] == {"cases": 3, "passed": 3, "failures": {}}
    assert report["device"] == "cuda"
    assert report["card"] in printed
    assert "3 of 3 cases pass" in printed


def test_without_a_gpu_selftest_says_so_and_cuda_is_an_error():
    def start(*arguments):
        return python("from kvplug_cli.main import main; main()", *arguments, driver=False, CUDA_VISIBLE_DEVICES="")

    default, asked = start("selftest", "--only", "size 21"), start("bench", "--device", "cuda")
    printed, _ = finished(default)
    assert "device: cpu" in printed
    assert "Not tested: cuda" in printed
    assert finished(asked, status=1)[1].startswith("kvplug: This needs an NVIDIA GPU")


def test_a_wrong_result_fails_and_nothing_is_timed(cuda, monkeypatch):
    monkeypatch.setattr(backends.OnGpu.__init__, "__defaults__", (0, lambda *_: None))
    report = json.loads(run("bench", "--device", "cuda", *SMALL, "--json", status=1))
    assert (report["selftest"]["passed"], report["races"]) == (0, [])
    assert "first at (0, 0, 0): 77.0" in report["selftest"]["failures"]["MergeAttention: size 21, float32"]


def test_bench_reports_every_race(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "MOST_COPIES", 2)
    printed = run("bench", "--device", "cuda", *SMALL, "-o", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["races"]) == 7
    for race in report["races"]:
        assert race["title"] in printed
        assert race["share_of_peak"] == pytest.approx(
            race["gigabytes_per_second"] / report["peak_gigabytes_per_second"], rel=1e-3
        )
        assert (race["speedup"] is None) == (list(race["microseconds"]) == ["kvplug"])
    assert "SDPA flash" in report["races"][0]["microseconds"] | report["races"][0]["not_timed"]


def test_a_wrong_output_fails_its_race_and_spares_the_others(cuda, monkeypatch):
    attend = kvplug.cuda.xqa_attention
    monkeypatch.setattr(kvplug.cuda, "xqa_attention", lambda *inputs, **rest: attend(*inputs, **rest, window=20))
    monkeypatch.setattr(suite, "MOST_COPIES", 1)
    report = json.loads(run("bench", "--device", "cuda", *SMALL, "--json", status=1))
    assert list(report["failed_races"]) == ["decode 8/2/64, 1 x 128", "prefill 8/2/64, 1 x 40"]
    assert len(report["races"]) == 5


def test_a_peer_that_fails_or_differs_is_reported_and_not_timed(cuda, monkeypatch):
    def contestant(peer, work, copies):
        ours_again = ours.attention(work, copies)
        return ours_again._replace(output=lambda: peer(ours_again.output()))

    monkeypatch.setattr(suite, "MOST_COPIES", 2)
    monkeypatch.setattr(suite, "why_no_torch", lambda: None)
    monkeypatch.setattr(gpu, "contestant", contestant)
    monkeypatch.setattr(gpu, "peers", lambda _: {"same": np.copy, "wrong": np.negative, "broken": lambda _: 1 / 0})
    race = suite.races([DECODE], 0, 1)[DECODE.title]()
    assert (list(race.microseconds), race.fastest_peer) == (["kvplug", "same"], "same")
    assert race.speedup == pytest.approx(race.microseconds["same"] / race.microseconds["kvplug"])
    assert "differs" in race.not_timed["wrong"]
    assert "ZeroDivisionError" in race.not_timed["broken"]


@pytest.mark.parametrize("work", [*WORKS, replace(DECODE, cache=FLOAT8)], ids=lambda work: work.title)
def test_what_is_timed_of_ours_is_attention(cuda, work):
    contestant = ours.attention(work, [0, 1])
    contestant.replay()
    assert_attends(work, contestant.output())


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
        ("selftest --device cpu --only nothing", "No case has 'nothing' in its name"),
        ("selftest -o .", "is a folder"),
    ],
)
def test_bad_options_are_named(arguments, words):
    assert words in run(*arguments.split(), status=1)


def test_a_bare_host_runs_them_from_the_source_tree(cuda, tmp_path):
    absent = ("typer", "rich", "polygraphy", "onnxruntime", "onnx_ir", "onnxscript", "tokenizers", "jinja2", "torch")
    code = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = (ROOT / "tools/on_gpu.py", "selftest", "--only", "size 21", "-o", tmp_path / "report.json")
    assert "3 of 3 cases pass" in finished(python(code, *arguments, without=absent))[0]
    assert json.loads((tmp_path / "report.json").read_text())["driver"].startswith("CUDA 1")


def test_generate_and_compare_on_the_cuda_provider(llama, monkeypatch):
    (expected,) = commands.run_json("generate", llama, "Hi", "-n", 5)
    with cuda_provider(monkeypatch):
        (answer,) = commands.run_json("generate", llama, "Hi", "-n", 5, "--backend", "cuda")
        for result in (answer, expected):
            result["stats"] = {name: value for name, value in result["stats"].items() if "second" not in name}
        assert answer == expected
        report = commands.run_json("compare", llama, "--backend", "cuda")
    assert (list(report["backends"]), len(report["checks"])) == (["cuda"], 6)


@pytest.mark.parametrize("arguments", ["generate {} Hi", "compare {}", "bench {}"])
def test_cuda_where_there_is_none_is_an_error(llama, monkeypatch, arguments):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    arguments = [argument.format(llama) for argument in arguments.split()]
    assert "no CUDA provider" in run(*arguments, "--backend", "cuda", status=1)

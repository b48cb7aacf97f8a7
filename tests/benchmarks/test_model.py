"""The whole-model benchmark, at small sizes. No test judges a time."""

import importlib.util
import json
import os
import runpy
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from kvplug import LLM
from kvplug_bench.model import parts, report
from kvplug_bench.model.footprint import kl_divergence
from kvplug_bench.model.peer import Request
from kvplug_bench.model.report import SIZES
from kvplug_bench.model.workloads import Sizes, Workloads
from kvplug_bench.peers import genai
from kvplug_cli.model_bench.__main__ import app

SMALL = Sizes((8, 40), 3, 50, 6, (3, 20), (2, 7), prefix=32, question=4, copied=12, prefills=(20,), judged=(2, 30))


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(report, "SIZES", SMALL)
    monkeypatch.setattr(genai, "BATCH_SIZES", (2, 3))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Ours and the peer's, from the same weights."""
    if not importlib.util.find_spec("onnxruntime_genai"):
        pytest.skip(f"{genai.PEER} is not installed")
    from safetensors.torch import load_file, save_file

    from kvplug_export import rewrite
    from support.models import GROUPED, byte_tokenizer, save_model

    source, theirs, ours, cache = map(tmp_path_factory.mktemp, ("source", "theirs", "ours", "cache"))
    save_model(source, "llama", **GROUPED, head_dim=16)  # its attention needs a multiple of 16
    weights = load_file(file := source / "model.safetensors")
    weights["lm_head.weight"][-1] = 0  # the peer is forbidden the last token
    save_file(weights, file, {"format": "pt"})
    byte_tokenizer().save_pretrained(source)
    genai.import_genai()
    with pytest.MonkeyPatch.context() as patch:
        options = ["-p", "fp32", "-e", "cpu", "--extra_options", "prune_lm_head=true", "hf_token=false"]
        patch.setattr(sys, "argv", ["builder", "-i", str(source), "-o", str(theirs), "-c", str(cache), *options])
        patch.setattr(sys, "path", [*sys.path])
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    rewrite(theirs / "model.onnx", ours / "model")
    return ours / "model", theirs


def test_the_peer_gives_our_tokens_in_every_part(pair):
    result = run(pair[0], "--peer", pair[1], "--threads", 1, "--rounds", 1, "--json")
    rows = json.loads(result.stdout)["rows"]
    assert [row["part"] for row in rows] == [
        "decode",
        "decode",
        "prefill",
        "first-token",
        "throughput",
        "prefix",
        "speculation",
    ]
    assert {row["agreement"] for row in rows} == {1}


def test_without_a_peer_the_other_parts_run(llama):
    lines = run(llama, "--threads", 1, "--rounds", 1).stdout.splitlines()
    assert "in float32" in lines[0]
    assert ["no shared prefix" in lines[2], "plain decoding" in lines[3], lines[-1].split()[0]] == [
        True,
        True,
        "kvplug",
    ]


def test_only_our_side_of_the_prefix_part_finds_a_prefix(llama, monkeypatch):
    hits, generate = [], LLM.generate

    def recording(self, *arguments, **options):
        answers = generate(self, *arguments, **options)
        hits.append(answers[0].stats.cached_tokens)
        return answers

    monkeypatch.setattr(LLM, "generate", recording)
    run(llama, "--part", "prefix", "--threads", 1, "--rounds", 1)
    assert hits[1::2] == [SMALL.prefix, 0, 0, SMALL.prefix]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--part", "speed"], "--part is 'speed', but must be one of decode"),
        (["--part", "prefix", "--part", "decode"], "needs --peer"),
        (["--peer", "."], "pip install onnxruntime-genai"),
        (["--peer", __file__], "pip install llama-cpp-python"),
        (["--peer", "absent.gguf"], "there is no such file or folder"),
        (["--reference", "."], "is not a model folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(llama, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    result = run(llama, *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert "Timing" not in result.stderr


def test_a_model_that_is_too_short_is_refused_before_anything_is_timed(llama, monkeypatch):
    monkeypatch.setattr(report, "SIZES", SIZES)
    result = run(llama)
    assert result.exit_code == 1
    assert "has a context of 200 tokens, but the benchmark needs 4129" in result.stderr


def test_telemetry_is_off_before_the_peer_is_imported(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_genai.py").write_text("import os; switch = os.environ['ORT_DISABLE_TELEMETRY']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {"ORT_DISABLE_TELEMETRY": "0"})  # a copy: the real switch stays off
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)  # so that the stand-in is removed afterwards
    del sys.modules["onnxruntime_genai"]
    assert genai.import_genai().switch == "1"


@pytest.fixture
def scripted(monkeypatch):
    """Compare two sides, on a clock that gives the listed seconds in the order of the runs."""

    def compare(seconds, **options):
        remaining = iter(seconds)
        monkeypatch.setattr(parts, "runtime_clock", lambda side: side.run() or next(remaining))
        ours = parts.recording(lambda: [[1], [2]])
        peer = parts.recording(lambda: [[1], [3]])
        return parts.compare("", ours, {"peer": peer}, rounds=len(seconds) // 2, **options)

    return compare


@pytest.mark.fast
def test_the_sides_alternate_in_going_first(scripted):
    result = scripted([2, 3, 4, 5])
    assert result["spread"] == [2 / 3, 5 / 4]


@pytest.mark.fast
def test_a_result_has_the_median_of_the_rounds_ratios_and_the_share_of_equal_answers(scripted):
    seconds = [3, 1, 2, 10, 2, 4]  # ours takes 1, 2 and 4, and the peer 3, 10 and 2
    rate = scripted(seconds, tokens=60)
    assert [rate[key] for key in ("ours", "peer", "ratio", "spread", "agreement")] == [30, 20, 3, [0.5, 5], 0.5]
    time = scripted(seconds)
    assert [time[key] for key in ("ours", "peer", "unit", "ratio")] == [2000, 3000, "ms", 3]


def test_each_peer_runs_in_its_fastest_setting_and_the_fastest_peer_sets_the_ratio(monkeypatch):
    def taking(seconds):
        return parts.Implementation(lambda: seconds, lambda: [[1]])

    monkeypatch.setattr(parts, "runtime_clock", lambda side: side.run())
    peers = {"a": [("slow", taking(9)), ("fast", taking(4))], "b": [("fast", taking(3)), ("slow", taking(5))]}
    result = parts._beside_peers("", taking(2), peers, rounds=1, tokens=12)
    assert result["settings"] == {"a": "fast", "b": "fast"}
    assert [result[key] for key in ("peers", "peer_name", "ratio")] == [{"a": 3, "b": 4}, "b", 1.5]


def test_the_footprint_has_the_size_the_memory_and_the_loss(llama):
    (model,) = json.loads(run(llama, "--part", "footprint", "--reference", llama, "--json").stdout)["models"]
    assert model["megabytes"] == (llama / "model.onnx.data").stat().st_size / 1e6
    assert model["kl_divergence"] == 0
    assert 30 < model["resident_megabytes"] < 300


@pytest.mark.fast
def test_the_kl_divergence_is_from_the_reference_and_ignores_a_shift():
    expected, found = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]]) + 7
    assert kl_divergence(expected, found) == pytest.approx(0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1))


def test_mixed_requests_span_their_lengths_and_share_no_block(llama):
    prompts, answers = zip(*Workloads(llama).mixed(SIZES), strict=True)
    assert (min(map(len, prompts)), max(map(len, prompts)), min(answers), max(answers)) == (16, 128, 8, 64)
    assert len({tuple(prompt[:16]) for prompt in prompts}) == 64


@pytest.mark.fast
def test_static_batches_put_like_with_like():
    requests = [Request([0] * prompt, answer) for prompt, answer in [(9, 4), (1, 3), (8, 1), (2, 2)]]
    assert list(genai.static_batches(requests, (2,)).values()) == [[[2, 3], [1, 0]], [[3, 1], [2, 0]]]

"""The whole-model benchmark, at small sizes. No test judges a time."""

import importlib.util
import json
import os
import runpy
import sys

import pytest
from typer.testing import CliRunner

from kvplug_bench.model import engines
from kvplug_bench.model.race import Lap, Race, race
from kvplug_bench.model.workloads import SIZES, Request, Sizes, Workloads, static_batches
from kvplug_cli.model_bench import command
from kvplug_cli.model_bench.__main__ import app

SMALL = Sizes((8, 40), 3, 50, 6, (3, 20), (2, 7), (2, 3), prefix=32, question=4, copied=12)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(command, "SIZES", SMALL)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Ours and the peer's, from the same weights."""
    if not importlib.util.find_spec("onnxruntime_genai"):
        pytest.skip(f"{engines.PEER} is not installed")
    from safetensors.torch import load_file, save_file

    from kvplug_export import rewrite
    from support.models import GROUPED, byte_tokenizer, save_model

    source, theirs, ours, cache = map(tmp_path_factory.mktemp, ("source", "theirs", "ours", "cache"))
    save_model(source, "llama", **GROUPED, head_dim=16)  # its attention needs a multiple of 16
    weights = load_file(file := source / "model.safetensors")
    weights["lm_head.weight"][-1] = 0  # the peer is forbidden the last token
    save_file(weights, file, {"format": "pt"})
    byte_tokenizer().save_pretrained(source)
    engines.genai()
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
    assert [(row["part"], row["target"], row["agreement"]) for row in rows] == [
        ("decode", 1.0, 1),
        ("decode", 1.2, 1),
        ("first-token", 1.2, 1),
        ("throughput", 1.5, 1),
        ("prefix", 10, 1),
        ("speculation", 1.5, 1),
    ]


def test_without_a_peer_the_other_parts_run(llama):
    lines = run(llama, "--threads", 1, "--rounds", 1).stdout.splitlines()
    assert "in float32" in lines[0]
    assert ["no shared prefix" in lines[2], "plain decoding" in lines[3], len(lines)] == [True, True, 4]


def test_only_our_side_of_the_prefix_race_finds_a_prefix(llama, monkeypatch):
    hits, generate = [], engines.LLM.generate

    def recording(self, *arguments, **options):
        answers = generate(self, *arguments, **options)
        hits.append(answers[0].stats.cached_tokens)
        return answers

    monkeypatch.setattr(engines.LLM, "generate", recording)
    run(llama, "--part", "prefix", "--threads", 1, "--rounds", 1)
    assert hits[1::2] == [SMALL.prefix, 0, 0, SMALL.prefix]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--part", "speed"], "--part is 'speed', but must be one of decode"),
        (["--part", "prefix", "--part", "decode"], "needs --peer"),
        (["--peer", "."], "pip install onnxruntime-genai"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(llama, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)
    result = run(llama, *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert "Timing" not in result.stderr


def test_a_model_that_is_too_short_is_refused_before_anything_is_timed(llama, monkeypatch):
    monkeypatch.setattr(command, "SIZES", SIZES)
    result = run(llama)
    assert result.exit_code == 1
    assert "has a context of 200 tokens, but the benchmark needs 4113" in result.stderr


def test_telemetry_is_off_before_the_peer_is_imported(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_genai.py").write_text("import os; switch = os.environ['ORT_DISABLE_TELEMETRY']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {"ORT_DISABLE_TELEMETRY": "0"})  # a copy: the real switch stays off
    monkeypatch.setitem(sys.modules, "onnxruntime_genai", None)  # so that the stand-in is removed afterwards
    del sys.modules["onnxruntime_genai"]
    assert engines.genai().switch == "1"


def test_contestants_take_turns_to_go_first_and_the_first_round_is_dropped():
    clock = iter(range(6))
    ours, peer = race(*[lambda: Lap(next(clock), [])] * 2, rounds=2)
    assert [[lap.seconds for lap in laps] for laps in (ours, peer)] == [[3, 4], [2, 5]]


def test_a_row_has_the_median_of_the_rounds_ratios_and_the_share_of_equal_answers():
    laps = Race([Lap(each, [[1], [2]]) for each in (1, 2, 4)], [Lap(each, [[1], [3]]) for each in (3, 10, 2)])
    rate, time = laps.row("", "", 1, tokens=60), laps.row("", "", 1)
    assert (rate.ours, rate.peer, rate.ratio, rate.spread, rate.agreement) == (30, 20, 3, (0.5, 5), 0.5)
    assert (time.ours, time.peer, time.unit, time.ratio) == (2000, 3000, "ms", 3)


def test_mixed_requests_span_their_lengths_and_share_no_block(llama):
    prompts, answers = zip(*Workloads(llama).mixed(SIZES), strict=True)
    assert (min(map(len, prompts)), max(map(len, prompts)), min(answers), max(answers)) == (16, 128, 8, 64)
    assert len({tuple(prompt[:16]) for prompt in prompts}) == 64


def test_static_batches_put_like_with_like():
    requests = [Request([0] * prompt, answer) for prompt, answer in [(9, 4), (1, 3), (8, 1), (2, 2)]]
    assert list(static_batches(requests, (2,)).values()) == [[[2, 3], [1, 0]], [[3, 1], [2, 0]]]

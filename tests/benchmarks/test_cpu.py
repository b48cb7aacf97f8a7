"""`kvplug bench` on the CPU, at tiny sizes. No test depends on a time."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvplug
from kvplug.dtypes import INT8
from kvplug_bench import clocks, machine
from kvplug_bench.cpu import compare, ours, suite
from kvplug_bench.cpu.compare import Settings
from kvplug_bench.cpu.grid import WHOLE_GRID, needed_bytes
from kvplug_bench.cpu.step_data import INT8_SCALE, exact_normal, stored
from kvplug_bench.cpu.workload import CACHE_TYPES, CpuWorkload, LatentWorkload
from kvplug_bench.harness import Implementation
from kvplug_bench.peers.ggml import find_ggml
from support.commands import run, run_json

TINY = ["bench", "--shape", "4/2/32", "--context", 1000, "--prefill", 40, "--rounds", 1]


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(machine, "last_level_cache_bytes", lambda: 2**17)
    monkeypatch.setattr(machine, "PROBE_FLOPS", 1000)
    monkeypatch.setattr(suite, "MAX_COPIES", 2)
    monkeypatch.setattr(suite, "LARGE_POOL_BYTES", 2**20)
    monkeypatch.setattr(clocks, "MAX_SETTLE_SECONDS", 0)
    monkeypatch.setattr(clocks, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr("shutil.which", lambda _: None)


def test_the_quick_run_times_every_implementation():
    report = run_json(*TINY)
    decode, prefill = report["races"]
    assert (report["mla_races"], len(report["pools"]), report["llama.cpp"]) == ([], 2, None)
    assert list(prefill["milliseconds"]) == ["kvplug", "GroupQueryAttention", "torch SDPA"]
    assert list(decode["milliseconds"]) == [*prefill["milliseconds"], "torch SDPA, group folded"]
    times = decode["milliseconds"]
    assert decode["speedup"] == pytest.approx(times[decode["fastest_peer"]] / times["kvplug"])
    assert "of memory's" in run(*TINY).stdout


def test_the_grid_compares_each_type_with_the_peers_that_have_it():
    results = run_json(*TINY, "--grid", "--batch", 2, "--threads", 2)["races"]
    kinds = [result["work"]["kind"] for result in results]
    assert kinds == ["decode"] * 5 + ["drafts"] * 5 + ["prefill"] * 2 + ["write"] * 5
    peers = {
        result["work"]["cache"]: {name.partition(",")[0] for name in result["milliseconds"]} - {"kvplug"}
        for result in results[:5]
    }
    both = {"GroupQueryAttention", "torch SDPA"}
    assert peers == {
        "float32": both,
        "float16": both,
        "bfloat16": {"torch SDPA"},
        "int8": {"GroupQueryAttention"},
        "fp8": set(),
    }
    assert [bool(result["over_baseline"]) for result in results] == [False] + [True] * 9 + [False] * 7


def test_latent_attention_is_timed_unless_shapes_are_given(monkeypatch):
    monkeypatch.setattr("kvplug_bench.cpu.grid.Grid.decodes", lambda _: iter([CpuWorkload(2, 1, 16, 40, 1)]))
    decode, prefill = run_json("bench", "--context", 40, "--prefill", 40, "--rounds", 1)["mla_races"]
    assert list(decode["milliseconds"]) == ["kvplug", "transformers"]
    assert list(prefill["milliseconds"]) == ["kvplug", "GroupQueryAttention", "torch SDPA"]


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP does not name a build of llama.cpp")
@pytest.mark.parametrize(
    "work, routes",
    [
        *((CpuWorkload(6, 2, 32, 1001, 1, 3, cache), 3) for cache in ("float32", "float16", "bfloat16")),
        (CpuWorkload(6, 2, 32, 1001, 1, 3, "int8"), 1),
        (CpuWorkload(6, 2, 24, 1001, 1, 3, "int8"), 0),
        (CpuWorkload(4, 2, 24, 530, 530, kind="prefill"), 2),
        (LatentWorkload(70, 70, cache="bfloat16"), 2),
    ],
)
def test_llama_cpp_gives_our_output(work, routes):
    (result,) = suite.Suite([Settings(2, 1)], find_ggml(Path(os.environ["LLAMA_CPP"]))).run(work)
    assert sum(name.startswith("llama.cpp") for name in result["milliseconds"]) == routes


@pytest.mark.parametrize("cache", CACHE_TYPES)
def test_a_wrong_result_is_not_timed(monkeypatch, cache):
    attention = ours.attention

    def wrong(data, threads):
        right = attention(data, threads)
        return replace(right, output=lambda: right.output() * (1.1 if data.work.cache == cache else 1))

    monkeypatch.setattr(ours, "attention", wrong)
    with pytest.raises(kvplug.KvplugError, match="different outputs"):
        list(suite.Suite([Settings(1, 1)]).run(CpuWorkload(2, 1, 16, 8, 1, cache=cache)))


@pytest.fixture
def scripted(monkeypatch):
    """Compare implementations that take the seconds listed for them, and use them all. Ours comes first."""

    def run_script(seconds, settings):
        def clock(implementation):
            is_probe = implementation.steps > 1
            return 1 if is_probe else seconds[implementation.run()].pop(0)

        monkeypatch.setattr(compare, "host_clock", clock)
        first, *others = (Implementation(lambda name=name: name) for name in seconds)
        peers = {peer.run(): lambda peer=peer: peer for peer in others}
        result = compare.compare(CpuWorkload(2, 1, 16, 8, 1), first, peers, settings)
        assert not any(seconds.values())
        return result

    return run_script


@pytest.mark.fast
def test_peers_that_may_be_the_fastest_get_the_rounds(scripted):
    seconds = {"ours": [1] * 3, "slow at first": [4, 2, 2, 2, 2], "close": [2.5] * 5, "behind": [3, 3], "slow": [7]}
    result = scripted(seconds, Settings(1, rounds=9, seconds=1))
    assert (result["fastest_peer"], result["speedup"], result["rounds"]) == ("slow at first", 2, 3)


@pytest.mark.fast
def test_a_peer_is_not_judged_by_the_cost_of_its_first_call(scripted):
    seconds = {"ours": [0.001], "slow at first": [0.02, 0.002, 0.002], "steady": [0.004] * 2}
    assert scripted(seconds, Settings(1, rounds=1))["fastest_peer"] == "slow at first"


@pytest.mark.fast
def test_all_rounds_run_if_they_have_different_winners(scripted):
    result = scripted({"ours": [1, 4, 1, 1, 1], "peer": [2] * 6}, Settings(1, rounds=5, seconds=1))
    assert (result["rounds"], result["speedup_range"]) == (5, [0.5, 2])


def test_a_peer_that_was_far_behind_is_skipped_only_on_costly_steps_of_the_same_series(monkeypatch):
    seconds = {"GroupQueryAttention": 2, "torch SDPA, group folded": 3, "torch SDPA": 7}

    def scripted_compare(work, implementation, peers, *_):
        return {"milliseconds": {"kvplug": 1} | {name: seconds[name] for name in peers}}

    monkeypatch.setattr(suite, "compare", scripted_compare)
    run_suite = suite.Suite([Settings(1, 1)]).run
    steps = [(64, 1), (128, 1), (8192, 1), (8192, 2)]
    results = [next(run_suite(CpuWorkload(2, 1, 16, context, 1, batch))) for context, batch in steps]
    skipped = [seconds.keys() - result["milliseconds"].keys() for result in results]
    assert skipped == [set(), set(), {"torch SDPA"}, set()]


@pytest.mark.fast
def test_a_cache_write_is_timed_beside_memcpy_and_the_report_has_no_targets():
    arguments = [*TINY, "--part", "write", "--part", "pool", "--cache", "int8"]
    report = run_json(*arguments)
    (result,) = report["races"]
    assert result["fastest_peer"] == "memcpy"
    assert "verdicts" not in report
    printed = run(*arguments).stdout
    assert result["title"] in printed
    assert "target" not in printed


@pytest.mark.fast
@pytest.mark.parametrize("dtype", CACHE_TYPES.values(), ids=str)
def test_every_type_holds_the_data_exactly(dtype):
    values = exact_normal(0, (10000,))
    assert values.std() == pytest.approx(1, abs=0.05)
    assert np.array_equal(stored(values, dtype).astype(np.float32) * (INT8_SCALE if dtype == INT8 else 1), values)


def test_only_the_largest_caches_are_left_out_of_the_grid():
    left_out = {work.sizes for work in WHOLE_GRID.decodes() if needed_bytes(work) > 10 * 2**30}
    assert left_out == {"32/8/128, 16 x 32768", "32/32/128, 16 x 32768"}


@pytest.mark.fast
@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--cache int4", "--cache is 'int4', but must be one of float32,"),
        ("--part all", "--part is 'all', but must be one of decode,"),
        ("--llama-cpp {}/none", "there is no libggml-cpu.so"),
        ("--llama-cpp {}", "cannot be used"),
        ("--part decode --batch 100000000", "too much memory"),
    ],
)
def test_a_bad_option_is_named(tmp_path, arguments, message):
    (tmp_path / "libggml-cpu.so").write_text("not a library")
    assert message in run_json("bench", *arguments.format(tmp_path).split(), status=1)["error"]

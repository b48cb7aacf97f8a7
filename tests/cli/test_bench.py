"""`kvplug bench` on the CPU, at tiny sizes. No test depends on a time."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvplug
from kvplug.dtypes import INT8
from kvplug.machine import core_count
from kvplug.ort.library import multiply_add
from kvplug_bench import machine, timing
from kvplug_bench.cpu import contestants, race, suite
from kvplug_bench.cpu.grid import WHOLE_GRID, needed_bytes
from kvplug_bench.cpu.race import Effort, Race
from kvplug_bench.cpu.step_data import INT8_SCALE, exact_normal, stored
from kvplug_bench.cpu.workload import CACHE_TYPES, CpuWorkload, LatentWorkload
from kvplug_bench.peers.ggml import find_ggml
from support.commands import run, run_json

TINY = ["bench", "--shape", "4/2/32", "--context", 1000, "--prefill", 40, "--rounds", 1]


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(machine, "last_level_cache_bytes", lambda: 2**17)
    monkeypatch.setattr(machine, "PROBE_FLOPS", 1000)
    monkeypatch.setattr(suite, "MOST_COPIES", 2)
    monkeypatch.setattr(suite, "LARGE_POOL_BYTES", 2**20)
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(timing, "WARM_SECONDS", 0)
    monkeypatch.setattr("shutil.which", lambda _: None)


def test_the_quick_run_times_every_contestant():
    report = run_json(*TINY)
    decode, prefill = report["races"]
    assert (report["mla_races"], len(report["pools"]), report["llama.cpp"]) == ([], 2, None)
    assert list(prefill["milliseconds"]) == ["kvplug", "GroupQueryAttention", "torch SDPA"]
    assert list(decode["milliseconds"]) == [*prefill["milliseconds"], "torch SDPA, group folded"]
    times = decode["milliseconds"]
    assert decode["speedup"] == pytest.approx(times[decode["fastest_peer"]] / times["kvplug"])
    assert "of memory's" in run(*TINY).stdout


def test_the_grid_races_each_type_against_the_peers_that_have_it():
    races = [*map(Race.from_json, run_json(*TINY, "--grid", "--batch", 2, "--threads", 2)["races"])]
    assert [each.work.kind for each in races] == ["decode"] * 5 + ["drafts"] * 5 + ["prefill"] * 2 + ["write"] * 5
    peers = {each.work.cache: {name.partition(",")[0] for name in each.milliseconds} - {"kvplug"} for each in races[:5]}
    both = {"GroupQueryAttention", "torch SDPA"}
    assert peers == {
        "float32": both,
        "float16": both,
        "bfloat16": {"torch SDPA"},
        "int8": {"GroupQueryAttention"},
        "fp8": set(),
    }
    assert [bool(each.over_baseline) for each in races] == [False] + [True] * 9 + [False] * 7


def test_latent_attention_is_raced_unless_shapes_are_given(monkeypatch):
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
    (result,) = suite.Suite([Effort(2, 1)], find_ggml(Path(os.environ["LLAMA_CPP"]))).races(work)
    assert sum(name.startswith("llama.cpp") for name in result.milliseconds) == routes


@pytest.mark.parametrize("cache", CACHE_TYPES)
def test_a_wrong_result_is_not_timed(monkeypatch, cache):
    def wrong(data, threads):
        ours = contestants.kvplug_ops(data, threads)
        return replace(ours, output=lambda: ours.output() * (1.1 if data.work.cache == cache else 1))

    monkeypatch.setattr(suite, "kvplug_ops", wrong)
    with pytest.raises(kvplug.KvplugError, match="different outputs"):
        list(suite.Suite([Effort(1, 1)]).races(CpuWorkload(2, 1, 16, 8, 1, cache=cache)))


@pytest.fixture
def scripted(monkeypatch):
    """A race whose contestants take the seconds that are listed for them, and use them all. Ours comes first."""

    def run_race(turns, effort):
        monkeypatch.setattr(timing.Contestant, "turn", lambda self: turns[self.run()].pop(0) if self.steps == 1 else 1)
        ours, *field = (timing.Contestant(lambda name=name: name) for name in turns)
        peers = {peer.run(): lambda peer=peer: peer for peer in field}
        result = race.run_race(CpuWorkload(2, 1, 16, 8, 1), ours, peers, effort)
        assert not any(turns.values())
        return result

    return run_race


def test_peers_that_may_be_the_fastest_get_the_rounds(scripted):
    turns = {"ours": [1] * 3, "slow at first": [4, 2, 2, 2, 2], "close": [2.5] * 5, "behind": [3, 3], "slow": [7]}
    result = scripted(turns, Effort(1, rounds=9, seconds=1))
    assert (result.fastest_peer, result.speedup, result.rounds) == ("slow at first", 2, 3)
    assert result.far_behind == {"slow"}


def test_a_peer_is_not_judged_by_the_cost_of_its_first_call(scripted):
    turns = {"ours": [0.001], "slow at first": [0.02, 0.002, 0.002], "steady": [0.004] * 2}
    assert scripted(turns, Effort(1, rounds=1)).fastest_peer == "slow at first"


def test_a_race_whose_rounds_have_different_winners_runs_them_all(scripted):
    result = scripted({"ours": [1, 4, 1, 1, 1], "peer": [2] * 6}, Effort(1, rounds=5, seconds=1))
    assert (result.rounds, result.speedup_range) == (5, [0.5, 2])


def test_a_peer_that_was_far_behind_sits_out_only_costly_steps_of_the_same_series(monkeypatch):
    monkeypatch.setattr(Race, "far_behind", {"torch SDPA"})
    races = suite.Suite([Effort(1, 1)]).races
    steps = [(64, 1), (128, 1), (8192, 1), (8192, 2)]
    results = [next(races(CpuWorkload(2, 1, 16, context, 1, batch))) for context, batch in steps]
    assert ["torch SDPA" in result.milliseconds for result in results] == [True, True, False, True]


@pytest.mark.parametrize("dtype", CACHE_TYPES.values(), ids=str)
def test_every_type_holds_the_data_exactly(dtype):
    values = exact_normal(0, (10000,))
    assert values.std() == pytest.approx(1, abs=0.05)
    assert np.array_equal(stored(values, dtype).astype(np.float32) * (INT8_SCALE if dtype == INT8 else 1), values)


def test_a_busy_thread_is_seen():
    worker = threading.Thread(target=multiply_add, args=(10**10,))
    worker.start()
    seen = False
    while worker.is_alive() and not seen:
        seen = timing.others_running()
    worker.join()
    assert seen


@pytest.mark.skipif(core_count() < 2, reason="there is one core")
def test_a_turn_has_its_own_core_and_then_frees_the_others():
    cores, during = os.sched_getaffinity(0), []
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.get_native_id).result()
        timing.Contestant(lambda: during.extend(map(os.sched_getaffinity, (0, worker)))).turn()
        assert during == [cores, cores - {min(cores)}]
        assert os.sched_getaffinity(worker) == cores


def test_only_the_largest_caches_are_left_out_of_the_grid():
    left_out = {
        (work.shape, work.batch, work.context) for work in WHOLE_GRID.decodes() if needed_bytes(work) > 10 * 2**30
    }
    assert left_out == {("32/8/128", 16, 32768), ("32/32/128", 16, 32768)}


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

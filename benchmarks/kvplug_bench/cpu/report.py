"""The CPU kernels beside their peers, as a report."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.machine import installed_version
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import plain_errors, runtime
from kvplug_bench.cpu.grid import Grid, needed_bytes
from kvplug_bench.cpu.race import OURS, Effort, Race
from kvplug_bench.cpu.suite import PoolCost, Suite, pool_costs
from kvplug_bench.cpu.verdicts import judge, summary
from kvplug_bench.cpu.workload import LatentWorkload
from kvplug_bench.machine import cpu_name, last_level_cache_bytes
from kvplug_bench.peers.ggml import find_ggml
from kvplug_cli.output import showing_progress
from kvplug_cli.text import deliver_json, print_table


def bench_cpu_kernels(grid: Grid, rounds: int, llama_cpp: Path | None, output: Path | None, as_json: bool) -> None:
    efforts = [Effort(threads, rounds, grid.race_seconds) for threads in grid.threads]
    ggml, last = find_ggml(llama_cpp), efforts[-1]
    setting = {
        "cpu": cpu_name(),
        "threads": last.threads,
        "kernels": selected_kernels(),
        "onnxruntime": runtime().__version__,
        "torch": installed_version("torch"),
        "transformers": installed_version("transformers"),
        "llama.cpp": ggml.description if ggml else None,
    }
    works = [work for work in grid.workloads() if work.kind != "layer" or setting["transformers"]]
    too_large = [work for work in works if needed_bytes(work) > grid.most_bytes]
    if works and too_large == works:
        raise KvplugError(f"{works[0].title} needs {needed_bytes(works[0]) / 2**30:.0f} GiB, which is too much memory.")

    suite, races, pools = Suite(efforts, ggml), list[Race](), list[PoolCost]()
    pooled = next(work for work in grid.decodes() if work.context == grid.middle_context)
    with showing_progress(animated=False) as progress:
        for done, work in enumerate(works):
            if work not in too_large:
                progress(f"Timing {work.title} ({done + 1} of {len(works)})")
                with plain_errors(f"{work.title} cannot be timed"):
                    races += suite.races(work)
        if "pool" in grid.parts and needed_bytes(pooled) <= grid.most_bytes:
            progress("Timing decode in a small pool and a large one")
            pools = pool_costs(pooled, last.threads, last.rounds)

    verdicts = judge(races, last_level_cache_bytes())
    results = {
        "last_level_cache_bytes": last_level_cache_bytes(),
        "races": [asdict(race) for race in races if not isinstance(race.work, LatentWorkload)],
        "mla_races": [asdict(race) for race in races if isinstance(race.work, LatentWorkload)],
        "pools": [*map(asdict, pools)],
        "pooled": pooled.title,
        "too_large": [*map(asdict, too_large)],
        "verdicts": [asdict(verdict) | {"met": verdict.met} for verdict in verdicts],
    }
    if deliver_json(setting | results, output, as_json):
        return
    print(", ".join(f"{name}: {value or 'not installed, so not timed'}" for name, value in setting.items()))
    print("Medians in milliseconds, and kvplug's speed over the fastest peer (lowest-highest round)")
    for _, group in groupby(races, key=lambda race: (race.work.kind, type(race.work))):
        print()
        print_table(_race_table(list(group)))
    if pools:
        print(f"\n{pooled.title}, repeated on one cache")
        print_table(_pool_table(pools))
    if verdicts:
        print()
        print_table([["target", "", "rows", "the worst"], *summary(verdicts)])
    for work in too_large:
        print(f"Not timed, for lack of memory: {work.title}")
    for name, reason in dict.fromkeys(item for race in races for item in race.left_out.items()):
        print(f"{name} was left out of some rows. {reason}")


def _race_table(races: list[Race]) -> list[list[str]]:
    names = list(dict.fromkeys(name for race in races for name in race.milliseconds))
    rows = [["", *names, "speed", OURS + "'s rate"]]
    for race in races:
        times = [f"{race.milliseconds[name]:.3g}" if name in race.milliseconds else "" for name in names]
        speed = f"{race.speedup:.2f}x ({span[0]:.2f}-{span[1]:.2f})" if (span := race.speedup_range) else ""
        rows.append([race.title, *times, speed, _rates(race)])
    return rows


def _rates(race: Race) -> str:
    rates = []
    if (read := race.gigabytes_per_second) and (limit := race.memory_gigabytes_per_second):
        rates.append(f"{read:.1f} GB/s, {race.memory_share:.0%} of memory's {limit:.1f}")
    if race.gigaflops:
        rates.append(f"{race.gigaflops:.0f} GFLOPS, {race.arithmetic_share:.0%} of {race.peak_gigaflops:.0f}")
    if race.over_baseline:
        rates.append(f"{race.over_baseline:.2f}x {'one token' if race.work.kind == 'drafts' else 'float32'}")
    return "; ".join(rates)


def _pool_table(pools: list[PoolCost]) -> list[list[str]]:
    rows = [["pool", "ms", "process grew by"]]
    for pool in pools:
        growth = "not measured" if pool.extra_megabytes is None else f"{pool.extra_megabytes:.1f} MB"
        rows.append([f"{pool.pool_megabytes:.0f} MB", f"{pool.milliseconds:.3g}", growth])
    return rows

"""The CPU kernels beside their peers, as a report."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kvplug.ort.library import selected_kernels
from kvplug.ort.session import plain_errors, runtime
from kvplug_cli.bench.machine import cpu_name
from kvplug_cli.bench.suite import OURS, PoolCost, Race, latent_race, pool_costs, race
from kvplug_cli.bench.workload import LatentWorkload, Workload
from kvplug_cli.output import showing_progress
from kvplug_cli.packages import installed_version
from kvplug_cli.text import deliver_json, print_table


def bench_cpu_kernels(
    shapes: Sequence[tuple[int, int, int]],
    context: int,
    prefill: int,
    with_mla: bool,
    threads: int,
    rounds: int,
    output: Path | None,
    as_json: bool,
) -> None:
    setting = {
        "cpu": cpu_name(),
        "threads": threads,
        "kernels": selected_kernels(),
        "onnxruntime": runtime().__version__,
        "torch": installed_version("torch"),
        "transformers": installed_version("transformers"),
    }
    decodes = [Workload(*sizes, context, 1) for sizes in shapes]
    latents = [LatentWorkload(context, 1)] if setting["transformers"] else []
    latents = [*latents, LatentWorkload(prefill, prefill)] if with_mla and setting["torch"] else []
    with showing_progress(animated=False) as progress:

        def timed(work: Workload | LatentWorkload) -> Race:
            progress(f"Timing {work.title}")
            with plain_errors(f"{work.title} cannot be timed"):
                return race(work, threads, rounds) if isinstance(work, Workload) else latent_race(work, threads, rounds)

        races = [*map(timed, decodes + [Workload(*sizes, prefill, prefill) for sizes in shapes])]
        mla_races = [*map(timed, latents)]
        progress("Timing decode in a small pool and a large one")
        pools = pool_costs(decodes[0], threads, rounds)

    results = {"races": [*map(asdict, races)], "mla_races": [*map(asdict, mla_races)], "pools": [*map(asdict, pools)]}
    if deliver_json(setting | results, output, as_json):
        return
    print(", ".join(f"{name}: {value or 'not installed, so not timed'}" for name, value in setting.items()))
    for title, table in (
        (
            "Medians in milliseconds, and kvplug's speed over the fastest peer (lowest-highest round)",
            _race_table(races),
        ),
        *([("The same for latent attention", _race_table(mla_races))] if mla_races else []),
        (f"{decodes[0].title}, repeated on one cache", _pool_table(pools)),
    ):
        print(f"\n{title}")
        print_table(table)


def _race_table(races: list[Race]) -> list[list[str]]:
    names = list(dict.fromkeys(name for result in races for name in result.milliseconds))
    rows = [["", *names, "speed", OURS + "'s rate"]]
    for result in races:
        rate = f"{result.gigaflops:.0f} GFLOPS"
        if (read := result.gigabytes_per_second) and (limit := result.memory_gigabytes_per_second):
            rate = f"{read:.1f} GB/s, {read / limit:.0%} of memory's {limit:.1f}"
        times = [f"{result.milliseconds[name]:.3g}" if name in result.milliseconds else "" for name in names]
        low, high = result.speedup_range
        rows.append([result.work.title, *times, f"{result.speedup:.2f}x ({low:.2f}-{high:.2f})", rate])
    return rows


def _pool_table(pools: list[PoolCost]) -> list[list[str]]:
    rows = [["pool", "ms", "process grew by"]]
    for pool in pools:
        growth = "not measured" if pool.extra_megabytes is None else f"{pool.extra_megabytes:.1f} MB"
        rows.append([f"{pool.pool_megabytes:.0f} MB", f"{pool.milliseconds:.3g}", growth])
    return rows

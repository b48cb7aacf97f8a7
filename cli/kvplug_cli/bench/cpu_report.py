"""The CPU kernels beside their peers, as a report."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from kvplug.ort.library import selected_kernels
from kvplug.ort.session import plain_errors, runtime
from kvplug_cli.bench.machine import cpu_name
from kvplug_cli.bench.suite import OURS, PoolCost, Race, pool_costs, race
from kvplug_cli.bench.workload import Workload
from kvplug_cli.output import showing_progress
from kvplug_cli.packages import installed_version
from kvplug_cli.text import deliver_json, print_table


def bench_cpu_kernels(
    shapes: Sequence[tuple[int, int, int]],
    context: int,
    prefill: int,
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
    }
    decodes = [Workload(*sizes, context, 1) for sizes in shapes]
    races = []
    with showing_progress(animated=False) as progress:
        for work in decodes + [Workload(*sizes, prefill, prefill) for sizes in shapes]:
            progress(f"Timing {_title(work)}")
            with plain_errors(f"{_title(work)} cannot be timed"):
                races.append(race(work, threads, rounds))
        progress("Timing decode in a small pool and a large one")
        pools = pool_costs(decodes[0], threads, rounds)

    report = {**setting, "races": [*map(asdict, races)], "pools": [*map(asdict, pools)]}
    if deliver_json(report, output, as_json):
        return
    print(", ".join(f"{name}: {value or 'not installed, so not timed'}" for name, value in setting.items()))
    for title, table in (
        (
            "Medians in milliseconds, and kvplug's speed over the fastest peer (lowest-highest round)",
            _race_table(races),
        ),
        (f"{_title(decodes[0])}, repeated on one cache", _pool_table(pools)),
    ):
        print(f"\n{title}")
        print_table(table)


def _title(work: Workload) -> str:
    return f"{'decode' if work.is_decode else 'prefill'} {work.heads}/{work.kv_heads}/{work.size} at {work.context}"


def _race_table(races: list[Race]) -> list[list[str]]:
    names = list(races[0].milliseconds)
    rows = [["", *names, "speed", OURS + "'s rate"]]
    for result in races:
        rate = f"{result.gigaflops:.0f} GFLOPS"
        if (read := result.gigabytes_per_second) and (limit := result.memory_gigabytes_per_second):
            rate = f"{read:.1f} GB/s, {read / limit:.0%} of memory's {limit:.1f}"
        times = [f"{result.milliseconds[name]:.3g}" if name in result.milliseconds else "" for name in names]
        low, high = result.speedup_range
        rows.append([_title(result.work), *times, f"{result.speedup:.2f}x ({low:.2f}-{high:.2f})", rate])
    return rows


def _pool_table(pools: list[PoolCost]) -> list[list[str]]:
    rows = [["pool", "ms", "process grew by"]]
    for pool in pools:
        growth = "not measured" if pool.extra_megabytes is None else f"{pool.extra_megabytes:.1f} MB"
        rows.append([f"{pool.pool_megabytes:.0f} MB", f"{pool.milliseconds:.3g}", growth])
    return rows

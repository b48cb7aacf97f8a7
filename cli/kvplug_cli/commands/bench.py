import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import plain_errors, runtime
from kvplug_cli.bench.machine import core_count, cpu_name
from kvplug_cli.bench.suite import OURS, PoolCost, Race, pool_costs, race
from kvplug_cli.bench.workload import CONTEXT, PREFILL, ROUNDS, SHAPES, Workload
from kvplug_cli.commands.selftest import deliver
from kvplug_cli.gpu_bench.report import gpu_report
from kvplug_cli.gpu_bench.workload import workloads
from kvplug_cli.options import DeviceName, JsonFlag, ReportPath
from kvplug_cli.output import showing_progress
from kvplug_cli.packages import installed_version
from kvplug_cli.text import print_json, print_table, write_json


def bench(
    shape: Annotated[
        list[str] | None, typer.Option(help="HEADS/KV_HEADS/SIZE. Repeatable. Default: 32/8/128 and 9/3/64.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="Tokens in the cache for decode.")] = CONTEXT,
    prefill: Annotated[int, typer.Option(min=2, help="Tokens in the prompt for prefill.")] = PREFILL,
    threads: Annotated[int | None, typer.Option(min=1, help="For cpu. Default: all cores.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contestant.")] = ROUNDS,
    device: Annotated[DeviceName, typer.Option(help="cuda runs the self-test first.")] = DeviceName.cpu,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="For cuda. Repeatable. Default: 1, 8 and 64.")] = None,
    only: Annotated[str, typer.Option(help="For cuda: run only the self-test's cases with this in their name.")] = "",
    output: ReportPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the kernels beside their peers: GroupQueryAttention and torch SDPA, or on a GPU, SDPA and FlashInfer."""
    shapes = [_parse_shape(text) for text in shape] if shape else SHAPES
    others = {"--threads": threads} if device == DeviceName.cuda else {"--batch": batch, "--only": only}
    if misplaced := [name for name, value in others.items() if value]:
        raise KvplugError(f"{misplaced[0]} does not apply to --device {device}.")
    check_writable(output)
    if device == DeviceName.cpu:
        _bench_cpu(shapes, context, prefill, threads or core_count(), rounds, output, as_json)
        return
    with showing_progress(animated=False) as progress:
        report = gpu_report(progress, only, list(workloads(shapes, context, prefill, batch or ())), rounds)
    deliver(report, output, as_json)


def _bench_cpu(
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
    if output:
        write_json(output, report)
    if as_json:
        print_json(report)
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


def _parse_shape(text: str) -> tuple[int, int, int]:
    if not re.fullmatch(r"[1-9]\d*/[1-9]\d*/[1-9]\d*", text):
        raise KvplugError(f"--shape is '{text}', but must be HEADS/KV_HEADS/SIZE, such as 32/8/128.")
    heads, kv_heads, size = map(int, text.split("/"))
    if heads % kv_heads or size % 8 or size > 1024:
        raise KvplugError(f"--shape is {text}, but HEADS must be a multiple of KV_HEADS, and SIZE of 8, up to 1024.")
    return heads, kv_heads, size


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

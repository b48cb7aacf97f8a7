"""`kvplug bench`: time a grid of workloads on the CPU, and report the results."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.machine import installed_version
from kvplug.ort.library import selected_kernels
from kvplug.ort.session import runtime, translate_errors
from kvplug.testing.report import Progress, Report, Table
from kvplug_bench.cpu.compare import Settings
from kvplug_bench.cpu.grid import Grid, needed_bytes
from kvplug_bench.cpu.suite import Suite, pool_costs
from kvplug_bench.cpu.workload import CpuWorkload, LatentWorkload
from kvplug_bench.harness import Result
from kvplug_bench.machine import cpu_name, last_level_cache_bytes
from kvplug_bench.peers.ggml import find_ggml
from kvplug_bench.tables import LEGEND, comparison_table, skipped_peers


def benchmark_cpu(grid: Grid, rounds: int, llama_cpp: Path | None, progress: Progress) -> Report:
    settings = [Settings(threads, rounds, grid.seconds) for threads in grid.threads]
    ggml = find_ggml(llama_cpp)
    setting = {
        "cpu": cpu_name(),
        "threads": grid.threads[-1],
        "kernels": selected_kernels(),
        "onnxruntime": runtime().__version__,
        "torch": installed_version("torch"),
        "transformers": installed_version("transformers"),
        "llama.cpp": ggml.description if ggml else None,
    }
    works = [work for work in grid.workloads() if work.kind != "layer" or setting["transformers"]]
    too_large = [work for work in works if needed_bytes(work) > grid.max_bytes]
    if works and too_large == works:
        raise KvplugError(f"{works[0].title} needs {needed_bytes(works[0]) / 2**30:.0f} GiB, which is too much memory.")

    suite = Suite(settings, ggml)
    results = {}
    for number, work in enumerate(works, 1):
        if work not in too_large:
            progress(f"Timing {work.title} ({number} of {len(works)})")
            with translate_errors(f"{work.title} cannot be timed"):
                results[work] = list(suite.run(work))
    text: list[str | Table] = [
        ", ".join(f"{name}: {value or 'not installed, so not timed'}" for name, value in setting.items()),
        LEGEND.format("milliseconds"),
    ]
    by_type: dict[type, list[Result]] = {CpuWorkload: [], LatentWorkload: []}
    for (work_type, _), group in groupby(results, key=lambda work: (type(work), work.kind)):
        rows = [result for work in group for result in results[work]]
        text += ["", comparison_table(rows, "milliseconds", ".3g", _rates)]
        by_type[work_type] += rows

    pooled = next(work for work in grid.decodes() if work.context == grid.middle_context)
    pools = []
    if "pool" in grid.parts and needed_bytes(pooled) <= grid.max_bytes:
        progress("Timing decode in a small pool and a large one")
        pools = pool_costs(pooled, settings[-1])
        text += [
            "",
            f"{pooled.title}, repeated on one cache",
            [["pool", "ms", "process grew by"], *map(_pool_row, pools)],
        ]

    recurrent = _time_recurrent(grid, rounds, progress) if "recurrent" in grid.parts else []
    if recurrent:
        text += ["", comparison_table(recurrent, "milliseconds", ".3g", _token_rate)]

    text += [f"Not timed, for lack of memory: {work.title}" for work in too_large]
    text += skipped_peers(by_type[CpuWorkload] + by_type[LatentWorkload] + recurrent, "left_out")
    data = {
        "last_level_cache_bytes": last_level_cache_bytes(),
        "races": by_type[CpuWorkload],
        "mla_races": by_type[LatentWorkload],
        "recurrent": recurrent,
        "pools": pools,
        "pooled": pooled.title,
        "too_large": [asdict(work) for work in too_large],
    }
    return Report(setting | data, text)


def _time_recurrent(grid: Grid, rounds: int, progress: Progress) -> list[Result]:
    from kvplug_bench.cpu.recurrent import recurrent_workloads, time_recurrent  # it imports onnx_ir, which is slow

    results = []
    for work in recurrent_workloads(grid.batches, grid.prefills):
        progress(f"Timing {work.title}")
        with translate_errors(f"{work.title} cannot be timed"):
            results += [time_recurrent(work, threads, rounds) for threads in grid.threads]
    return results


def _token_rate(result: Result) -> str:
    return f"{result['tokens_per_second']:,.0f} tokens/s"


def _rates(result: Result) -> str:
    rates = []
    if read := result["gigabytes_per_second"]:
        limit = result["memory_gigabytes_per_second"]
        rates.append(f"{read:.1f} GB/s, {read / limit:.0%} of memory's {limit:.1f}")
    if gigaflops := result["gigaflops"]:
        peak = result["peak_gigaflops"]
        rates.append(f"{gigaflops:.0f} GFLOPS, {gigaflops / peak:.0%} of {peak:.0f}")
    if speedup := result["over_baseline"]:
        rates.append(f"{speedup:.2f}x {'one token' if result['work']['kind'] == 'drafts' else 'float32'}")
    return "; ".join(rates)


def _pool_row(pool: Result) -> list[str]:
    growth = "not measured" if pool["extra_megabytes"] is None else f"{pool['extra_megabytes']:.1f} MB"
    return [f"{pool['pool_megabytes']:.0f} MB", f"{pool['milliseconds']:.3g}", growth]

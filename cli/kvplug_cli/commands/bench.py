import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug_bench.cpu.grid import PARTS, chosen_grid
from kvplug_bench.cpu.report import benchmark_cpu
from kvplug_bench.cpu.workload import CACHE_TYPES
from kvplug_bench.gpu.enqueue import benchmark_enqueue
from kvplug_bench.gpu.grid import gpu_workloads
from kvplug_bench.gpu.matmul import matmul_workloads
from kvplug_bench.gpu.report import benchmark_gpu
from kvplug_bench.gpu.tune import tune_card
from kvplug_bench.model.steps import benchmark_steps
from kvplug_bench.workload import CONTEXT, PREFILL, ROUNDS
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, JsonFlag, ReportPath
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_report, save_report

# The options without a default that each benchmark takes.
TAKES = {
    "a model": {"--batch", "--threads"},
    "--backend cpu": {"--shape", "--batch", "--threads", "--grid", "--part", "--cache", "--llama-cpp"},
    "--backend cuda": {"--shape", "--batch", "--only", "--tune"},
    "--backend trt": set(),
}


def bench(
    model: Annotated[str | None, typer.Argument(help="Time this model's steps, and not the ops alone.")] = None,
    backend: Annotated[
        list[BackendName] | None, typer.Option("--backend", "--device", help="Repeatable with a model. Default: cpu.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="HEADS/KV_HEADS/SIZE. Repeatable. Default: 32/8/128, 9/3/64 and MLA.")
    ] = None,
    context: Annotated[int | None, typer.Option(min=1, help=f"Cached tokens for decode. Default: {CONTEXT}.")] = None,
    prefill: Annotated[int | None, typer.Option(min=2, help=f"Tokens in the prompt. Default: {PREFILL}.")] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeatable. Default: 1, but 1, 8, 34 and 64 for cuda.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For cpu. Default: all cores.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each implementation.")] = ROUNDS,
    only: Annotated[str, typer.Option(help="For cuda: only the cases, or what is tuned, with this in the name.")] = "",
    output: ReportPath = None,
    as_json: JsonFlag = False,
    grid: Annotated[
        bool, typer.Option("--grid", help="For cpu: all parts, sizes and types, which other options narrow. Minutes.")
    ] = False,
    part: Annotated[list[str] | None, typer.Option(help=f"For cpu: {', '.join(PARTS)}. Repeatable.")] = None,
    cache: Annotated[list[str] | None, typer.Option(help=f"For cpu: {', '.join(CACHE_TYPES)}. Repeatable.")] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(help="For cpu: a build of llama.cpp to compare with. Default: llama-cli's, on PATH.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="For cuda: find and store this card's fastest tiles.")] = False,
) -> None:
    """Time a model's steps, or the ops beside their peers. For trt, that is the plugins' time on the host."""
    shapes = [_parse_shape(text) for text in shape or []]
    backends = list(dict.fromkeys(name.value for name in backend or [BackendName.cpu]))
    if len(backends) > 1 and model is None:
        raise KvplugError("--backend can be repeated only with a model.")
    subject = f"--backend {backends[0]}" if model is None else "a model"
    given = {
        "--shape": shape,
        "--batch": batch,
        "--threads": threads,
        "--only": only,
        "--grid": grid,
        "--part": part,
        "--cache": cache,
        "--llama-cpp": llama_cpp,
        "--tune": tune,
    }
    if misplaced := [name for name, value in given.items() if value and name not in TAKES[subject]]:
        raise KvplugError(f"{misplaced[0]} does not apply to {subject}.")
    check_writable(output)

    folder = None if model is None else model_folder(model)
    with showing_progress(animated=False) as progress:
        if folder:
            progress("Timing the model's steps")
            sizes = context or CONTEXT, prefill or PREFILL, batch or [1]
            report = benchmark_steps(folder, backends, threads, *sizes, rounds)
        elif backends == ["cpu"]:
            chosen = chosen_grid(grid, part, shapes, batch, context, prefill, cache, threads)
            report = benchmark_cpu(chosen, rounds, llama_cpp, progress)
        elif backends == ["cuda"]:
            works = gpu_workloads(shapes, context or CONTEXT, prefill or PREFILL, batch or ())
            if tune:
                report = tune_card(works, rounds, only, progress)
            else:
                matmuls = [] if shapes else matmul_workloads()
                report = benchmark_gpu(works, rounds, only, progress, partial(save_report, output), matmuls=matmuls)
        else:
            report = benchmark_enqueue(rounds)
    print_report(report, as_json, output)


def _parse_shape(text: str) -> tuple[int, int, int]:
    if not re.fullmatch(r"[1-9]\d*/[1-9]\d*/[1-9]\d*", text):
        raise KvplugError(f"--shape is '{text}', but must be HEADS/KV_HEADS/SIZE, such as 32/8/128.")
    heads, kv_heads, size = map(int, text.split("/"))
    if heads % kv_heads or size % 8 or size > 1024:
        raise KvplugError(f"--shape is {text}, but HEADS must be a multiple of KV_HEADS, and SIZE of 8, up to 1024.")
    return heads, kv_heads, size

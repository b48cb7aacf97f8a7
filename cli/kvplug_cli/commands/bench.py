import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvplug.backends.registry import open_model
from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug.trt.library import product
from kvplug_bench.cpu.grid import PARTS, chosen_grid
from kvplug_bench.cpu.report import bench_cpu_kernels
from kvplug_bench.cpu.workload import CACHE_TYPES, CONTEXT, PREFILL, ROUNDS, SHAPES
from kvplug_bench.gpu.enqueue import enqueue_times
from kvplug_bench.gpu.mla_workload import mla_workloads
from kvplug_bench.gpu.report import gpu_report
from kvplug_bench.gpu.tune import tune_card
from kvplug_bench.gpu.workload import workloads
from kvplug_bench.model.steps import StepTimes, time_steps
from kvplug_cli.commands.selftest import deliver
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, JsonFlag, ReportPath
from kvplug_cli.output import showing_progress
from kvplug_cli.text import deliver_json, print_table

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
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contestant.")] = ROUNDS,
    only: Annotated[str, typer.Option(help="For cuda: only the cases, or what is tuned, with this in the name.")] = "",
    output: ReportPath = None,
    as_json: JsonFlag = False,
    grid: Annotated[
        bool, typer.Option("--grid", help="For cpu: all parts, sizes and types, which other options narrow. Minutes.")
    ] = False,
    part: Annotated[list[str] | None, typer.Option(help=f"For cpu: {', '.join(PARTS)}. Repeatable.")] = None,
    cache: Annotated[list[str] | None, typer.Option(help=f"For cpu: {', '.join(CACHE_TYPES)}. Repeatable.")] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(help="For cpu: a build of llama.cpp to race too. Default: llama-cli's, on PATH.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="For cuda: find and store this card's fastest tiles.")] = False,
) -> None:
    """Time a model's steps, or the ops beside their peers. For trt, that is the plugins' time on the host."""
    shapes = [_parse_shape(text) for text in shape] if shape else SHAPES
    backends = list(dict.fromkeys(name.value for name in backend or [BackendName.cpu]))
    if len(backends) > 1 and model is None:
        raise KvplugError("--backend can be repeated only with a model.")
    subject = f"--backend {backends[0]}" if model is None else "a model"
    given: dict[str, object] = {"--shape": shape, "--batch": batch, "--threads": threads, "--only": only}
    given |= {"--grid": grid, "--part": part, "--cache": cache, "--llama-cpp": llama_cpp, "--tune": tune}
    if misplaced := [name for name, value in given.items() if value and name not in TAKES[subject]]:
        raise KvplugError(f"{misplaced[0]} does not apply to {subject}.")
    check_writable(output)

    if subject == "--backend cpu":
        chosen = chosen_grid(grid, part, shapes if shape else None, batch, context, prefill, cache, threads)
        return bench_cpu_kernels(chosen, rounds, llama_cpp, output, as_json)
    context, prefill = context or CONTEXT, prefill or PREFILL
    if model is not None:
        folder = model_folder(model)
        with showing_progress(animated=False) as progress:
            progress("Timing the model's steps")
            models = {name: open_model(folder, name, threads if name == "cpu" else None) for name in backends}
            steps = [step for size in batch or [1] for step in time_steps(models, context, prefill, size, rounds)]
        _report_steps(list({step.title: step for step in steps}.values()), output, as_json)
    elif backends == ["trt"]:
        _report_enqueues(rounds, output, as_json)
    else:
        with showing_progress(animated=False) as progress:
            works = list(workloads(shapes, context, prefill, batch or ()))
            works += [] if shape else mla_workloads(context, prefill, batch or ())
            report = (tune_card if tune else gpu_report)(progress, only, works, rounds)
        deliver(report, output, as_json)


def _report_steps(steps: list[StepTimes], output: Path | None, as_json: bool) -> None:
    if deliver_json({"steps": [*map(asdict, steps)]}, output, as_json):
        return
    rows = [["", "back end", "ms", "tokens/s", "speed over the first", "logits within"]]
    for step in steps:
        for name, milliseconds in step.milliseconds.items():
            rates = [f"{milliseconds:.4g}", f"{step.tokens_per_second[name]:.0f}", f"{step.speedup[name]:.2f}x"]
            rows.append([step.title, name, *rates, f"{step.largest_logit_difference:.1e}"])
    print_table(rows)


def _report_enqueues(rounds: int, output: Path | None, as_json: bool) -> None:
    setting = {"tensorrt": product(), "card": driver.device_name(0)}
    times = list(enqueue_times(rounds))
    if deliver_json({**setting, "enqueues": [*map(asdict, times)]}, output, as_json):
        return
    print(f"{setting['tensorrt']} on {setting['card']}. Microseconds on the host, and their ratio to one bare launch.")
    rows = [["", "launches", "bare launch", "enqueue", "with new addresses"]]
    for time in times:
        ours = [f"{time.microseconds[key]:.2f} ({ratio:.2f}x)" for key, ratio in time.over_bare_launch.items()]
        rows.append([time.op, str(time.launches), f"{time.microseconds['bare launch']:.2f}", *ours])
    print_table(rows)


def _parse_shape(text: str) -> tuple[int, int, int]:
    if not re.fullmatch(r"[1-9]\d*/[1-9]\d*/[1-9]\d*", text):
        raise KvplugError(f"--shape is '{text}', but must be HEADS/KV_HEADS/SIZE, such as 32/8/128.")
    heads, kv_heads, size = map(int, text.split("/"))
    if heads % kv_heads or size % 8 or size > 1024:
        raise KvplugError(f"--shape is {text}, but HEADS must be a multiple of KV_HEADS, and SIZE of 8, up to 1024.")
    return heads, kv_heads, size

"""Running the parts, and reporting their rows."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kvplug.errors import KvplugError
from kvplug.files import check_writable
from kvplug.machine import core_count, installed_version
from kvplug.model.folder import read_manifest
from kvplug_bench.machine import cpu_name
from kvplug_bench.model.engines import PEER
from kvplug_bench.model.parts import ALONE, PARTS, WITH_PEER, Bench
from kvplug_bench.model.workloads import SIZES
from kvplug_cli.options import JsonFlag, ReportPath
from kvplug_cli.output import showing_progress
from kvplug_cli.text import deliver_json, print_table


def model_bench(
    model: Annotated[Path, typer.Argument(help="A model folder.")],
    peer: Annotated[Path | None, typer.Option(help=f"The same weights, from {PEER}'s builder.")] = None,
    part: Annotated[
        list[str] | None, typer.Option(metavar="|".join(PARTS), help="Repeatable. Default: all that can run.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For both sides. Default: all cores.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each contestant.")] = 3,
    output: ReportPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Time whole requests on the CPU, beside onnxruntime-genai."""
    names = list(dict.fromkeys(part or (PARTS if peer else ALONE)))
    if unknown := [name for name in names if name not in PARTS]:
        raise KvplugError(f"--part is '{unknown[0]}', but must be one of {', '.join(PARTS)}.")
    check_writable(output)
    manifest, bench = read_manifest(model), Bench(model, peer, threads or core_count(), rounds, SIZES)
    if manifest.max_context < SIZES.longest:
        raise KvplugError(
            f"{model} has a context of {manifest.max_context} tokens, but the benchmark needs {SIZES.longest}."
        )
    if WITH_PEER.keys() & names:
        _ = bench.peer  # one that is missing is refused before anything is timed
    rows: list[dict[str, Any]] = []
    with showing_progress(animated=False) as progress:
        for name in names:
            progress(f"Timing: {name}")
            rows += [{"part": name, **asdict(row)} for row in PARTS[name](bench)]
    report = {
        "model": model.resolve().name,
        "dtype": manifest.weights or manifest.dtype,
        "cpu": cpu_name(),
        "threads": bench.threads,
        "versions": {package: installed_version(package) for package in ("onnxruntime", PEER)},
        "rows": rows,
    }
    if not deliver_json(report, output, as_json):
        print("{model} in {dtype}, on {threads} threads of {cpu}".format(**report))
        print_table(
            [["", "kvplug", "against", "speed (least to most)", "target", "same tokens", ""], *map(_cells, rows)]
        )


def _cells(row: dict[str, Any]) -> list[str]:
    forms = [
        "{name}",
        "{ours:.1f} {unit}",
        "{peer:.1f}, {peer_name}",
        "{ratio:.2f}x ({spread[0]:.2f} to {spread[1]:.2f})",
        "{target:g}x" + " missed" * (row["ratio"] < row["target"]),
        "{agreement:.0%}",
        "{note}",
    ]
    return [form.format(**row) for form in forms]

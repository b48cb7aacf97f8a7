"""`python -m kvplug_cli.model_bench`: time whole requests on the CPU, and report the results."""

from collections.abc import Sequence
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.machine import core_count, installed_version
from kvplug.model.folder import read_manifest
from kvplug.testing.report import Progress, Report
from kvplug_bench.harness import OURS, Result
from kvplug_bench.machine import cpu_name
from kvplug_bench.model.parts import PARTS, WITH_PEER, WITHOUT_PEER, Bench
from kvplug_bench.model.workloads import Sizes
from kvplug_bench.peers.genai import PEER
from kvplug_bench.tables import speedup_cell

SIZES = Sizes()


def benchmark_model(
    folder: Path, peer: Path | None, parts: Sequence[str], threads: int | None, rounds: int, progress: Progress
) -> Report:
    """Run the named parts or, without any, all that can run."""
    names = list(dict.fromkeys(parts or (PARTS if peer else WITHOUT_PEER)))
    if unknown := [name for name in names if name not in PARTS]:
        raise KvplugError(f"--part is '{unknown[0]}', but must be one of {', '.join(PARTS)}.")
    manifest = read_manifest(folder)
    if manifest.max_context < SIZES.longest:
        raise KvplugError(
            f"{folder} has a context of {manifest.max_context} tokens, but the benchmark needs {SIZES.longest}."
        )
    bench = Bench(folder, peer, threads or core_count(), rounds, SIZES)
    if WITH_PEER.keys() & names:
        _ = bench.peer  # one that is missing is refused before anything is timed

    results = []
    for name in names:
        progress(f"Timing: {name}")
        results += [{"part": name, **result} for result in PARTS[name](bench)]
    data = {
        "model": folder.resolve().name,
        "dtype": manifest.weights or manifest.dtype,
        "cpu": cpu_name(),
        "threads": bench.threads,
        "versions": {package: installed_version(package) for package in ("onnxruntime", PEER)},
        "rows": results,
    }
    table = [["", OURS, "against", "speed (lowest-highest round)", "same tokens", ""], *map(_row, results)]
    return Report(data, ["{model} in {dtype}, on {threads} threads of {cpu}".format(**data), table])


def _row(result: Result) -> list[str]:
    return [
        result["name"],
        f"{result['ours']:.1f} {result['unit']}",
        f"{result['peer']:.1f}, {result['peer_name']}",
        speedup_cell(result["ratio"], *result["spread"]),
        f"{result['agreement']:.0%}",
        result["note"],
    ]

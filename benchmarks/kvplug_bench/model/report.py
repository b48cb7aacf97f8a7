"""`python -m kvplug_cli.model_bench`: time whole requests on the CPU, and report the results."""

from collections.abc import Sequence
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.machine import core_count, installed_version
from kvplug.model.folder import read_manifest
from kvplug.testing.report import Progress, Report
from kvplug_bench.harness import OURS, Result
from kvplug_bench.machine import cpu_name
from kvplug_bench.model.bench import Bench
from kvplug_bench.model.footprint import footprints
from kvplug_bench.model.parts import PARTS, WITH_PEER
from kvplug_bench.model.workloads import Sizes
from kvplug_bench.peers import genai, gguf, openvino
from kvplug_bench.tables import speedup_cell

SIZES = Sizes()
FOOTPRINT = "footprint"
PART_NAMES = (*PARTS, FOOTPRINT)
PACKAGES = ("onnxruntime", genai.PEER, gguf.PACKAGE, openvino.PACKAGE)


def benchmark_model(
    folder: Path,
    peers: Sequence[Path],
    reference: Path | None,
    parts: Sequence[str],
    threads: int | None,
    rounds: int,
    progress: Progress,
) -> Report:
    """Run the named parts or, without any, all that can run."""
    names = list(dict.fromkeys(parts or (name for name in PART_NAMES if peers or name not in WITH_PEER)))
    bench = Bench(folder, peers, reference, threads or core_count(), rounds, SIZES)
    _check(bench, names)

    results = []
    for name in filter(PARTS.__contains__, names):
        progress(f"Timing: {name}")
        results += [{"part": name, **result} for result in PARTS[name](bench)]
    models = []
    if FOOTPRINT in names:
        progress("Measuring size, memory and loss")
        models = list(footprints(bench))

    manifest = read_manifest(folder)
    data = {
        "model": folder.resolve().name,
        "dtype": manifest.weights or manifest.dtype,
        "cpu": cpu_name(),
        "threads": bench.threads,
        "versions": {package: installed_version(package) for package in PACKAGES},
        "rows": results,
        "models": models,
    }
    speeds = [["", OURS, "against", "speed (lowest-highest round)", "same tokens", ""], *map(_row, results)]
    sizes = [["", "weights, MB", "resident, MB", "KL divergence"], *map(_footprint_row, models)]
    tables = [table for table in (speeds, sizes) if len(table) > 1]
    return Report(data, ["{model} in {dtype}, on {threads} threads of {cpu}".format(**data), *tables])


def _check(bench: Bench, names: Sequence[str]) -> None:
    """Refuse bad input before anything is timed."""
    if unknown := [name for name in names if name not in PART_NAMES]:
        raise KvplugError(f"--part is '{unknown[0]}', but must be one of {', '.join(PART_NAMES)}.")
    if (context := read_manifest(bench.folder).max_context) < SIZES.longest:
        raise KvplugError(f"{bench.folder} has a context of {context} tokens, but the benchmark needs {SIZES.longest}.")
    if bench.reference and read_manifest(bench.reference).vocab_size != bench.vocab_size:
        raise KvplugError(f"--reference is {bench.reference}, which has another vocabulary than {bench.folder}.")
    if WITH_PEER.keys() & names and not bench.peers:
        raise KvplugError("That part needs --peer: the same weights for llama.cpp, OpenVINO or onnxruntime-genai.")
    if len({peer.name for peer in bench.peers}) < len(bench.peers):
        raise KvplugError("Two peers have the same name. Give one of them, or rename its file or folder.")


def _footprint_row(model: Result) -> list[str]:
    loss = "" if model["kl_divergence"] is None else f"{model['kl_divergence']:.2g}"
    return [model["name"], f"{model['megabytes']:.0f}", f"{model['resident_megabytes']:.0f}", loss]


def _row(result: Result) -> list[str]:
    return [
        result["name"],
        f"{result['ours']:.1f} {result['unit']}",
        "; ".join(f"{figure:.1f}, {peer}" for peer, figure in result["peers"].items()),
        speedup_cell(result["ratio"], *result["spread"]),
        f"{result['agreement']:.0%}",
        result["note"],
    ]

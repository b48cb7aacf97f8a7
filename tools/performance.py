"""Measure kvplug, and rewrite the marked regions of docs/performance.md and its plots.

Each part's raw results are kept, so that one part can be run again, or the page written without running any.
Options after `--` go to `kvplug bench --grid`, and narrow it.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug.files import staged_file
from kvplug.machine import core_count
from kvplug_bench.cpu.grid import PARTS as OP_PARTS
from kvplug_bench.cpu.race import Race
from kvplug_cli.text import write_json
from performance_plots import batch_plot, op_plots
from performance_tables import model_regions, op_regions, published_regions

ROOT = Path(__file__).resolve().parent.parent
# The parts whose figures are published by the tests that check them.
TESTS = {
    "gpu": ["tests/cuda/test_counts.py", "tests/cuda/test_balance.py", "-m", ""],
    "accuracy": ["tests/export/test_real_models.py"],
}
PARTS = (*OP_PARTS, "batches", "model", *TESTS)
BATCH_SWEEP = ["--part=decode", "--shape=32/8/128", "--context=512", "--cache=float32", f"--threads={core_count()}"]
BATCH_SWEEP += [f"--batch={2**power}" for power in range(7)]
FIGURE_LINE = re.compile(r"figures: (\{.*\})$", re.MULTILINE)
FAILURE_LINE = re.compile(r"^(?:FAILED|ERROR) .*", re.MULTILINE)


def output_of(module: str, *arguments: object, statuses: Sequence[int] = (0,)) -> str:
    """Each part has a process of its own, so that none inherits another's memory or threads."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode not in statuses:
        raise KvplugError(f"{' '.join(command)} failed with status {done.returncode}.\n{done.stdout[-2000:]}")
    return done.stdout


def measure(part: str, options: argparse.Namespace) -> Any:
    if part in TESTS:
        output = output_of("pytest", "-qs", "-rfE", *TESTS[part], statuses=(0, 1))  # a miss is a figure too
        return {"figures": [*map(json.loads, FIGURE_LINE.findall(output))], "failures": FAILURE_LINE.findall(output)}
    if part == "model":
        peer = ["--peer", options.genai.resolve()] if options.genai else []
        return json.loads(output_of("kvplug_cli.model_bench", options.model.resolve(), *peer, "--json"))
    peer = ["--llama-cpp", options.llama_cpp.resolve()] if options.llama_cpp else []
    chosen = BATCH_SWEEP if part == "batches" else ["--part", part, *options.narrowing]
    report = json.loads(output_of("kvplug_cli", "bench", "--grid", *chosen, *peer, "--json"))
    return report | {"narrowing": options.narrowing}


def races_of(report: Mapping[str, Any]) -> list[Race]:
    return [Race.from_json(row) for row in report["races"] + report["mla_races"]]


def render(results: Mapping[str, Any], page: Path) -> None:
    """What lacks its results stays as it is. Nothing is written until everything has been drawn."""
    regions, plots = dict[str, str](), dict[str, str]()
    if missing := [part for part in OP_PARTS if part not in results]:
        print(f"The ops' figures stay as they are, since there are no results for: {', '.join(missing)}.")
    else:
        races = [race for part in OP_PARTS for race in races_of(results[part])]
        regions |= op_regions(races, results["decode"], results["pool"])
        plots |= op_plots(races, results["decode"]["last_level_cache_bytes"])
    if "batches" in results:
        plots["batch"] = batch_plot(races_of(results["batches"]))
    if "model" in results:
        regions |= model_regions(results["model"])
    tested = [results[part] for part in TESTS if part in results]
    regions |= published_regions([row for result in tested for row in result["figures"]])

    files = {page.with_name("plots") / f"{name}.svg": plot for name, plot in plots.items()}
    for path, text in (files | {page: with_regions(page.read_text(encoding="utf-8"), regions)}).items():
        with staged_file(path) as staged:
            staged.write_text(text, encoding="utf-8")
    if failures := [line for result in tested for line in result["failures"]]:
        raise KvplugError("\n".join(["The page is written, but check what it says of these tests:", *failures]))


def with_regions(page: str, regions: Mapping[str, str]) -> str:
    for name, text in regions.items():
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
        before, _, rest = page.partition(start)
        if end not in rest:
            raise KvplugError(f"The page has no region from {start.strip()} to {end.strip()}.")
        page = f"{before}{start}\n{text.strip()}\n\n{end}{rest.partition(end)[2]}"
    return page


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=["ops", *PARTS], help="Repeatable. Default: all.")
    parser.add_argument("--render", action="store_true", help="Measure nothing.")
    parser.add_argument("--llama-cpp", type=Path, help="A build of llama.cpp. Default: llama-cli's, on PATH.")
    parser.add_argument("--model", type=Path, help="An export of SmolLM2-135M-Instruct, for the part 'model'.")
    parser.add_argument("--genai", type=Path, help="The same model, built for onnxruntime-genai.")
    parser.add_argument("--results", type=Path, default=ROOT / "build/performance")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    parser.add_argument("narrowing", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.render and options.part:
        parser.error("--render measures nothing, so it takes no --part")
    asked = [] if options.render else options.part or PARTS
    options.parts = [part for part in PARTS if part in asked or ("ops" in asked and part in (*OP_PARTS, "batches"))]
    if "model" in options.parts and not options.model:
        parser.error("the part 'model' needs --model. Give that, or choose other parts with --part")
    for path in (options.page, options.llama_cpp, options.model, options.genai):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    paths = {part: options.results / f"{part}.json" for part in PARTS}
    try:
        for part in options.parts:
            start = time.monotonic()
            write_json(paths[part], measure(part, options))
            print(f"{part}: {time.monotonic() - start:.0f} s", flush=True)
        render({part: json.loads(path.read_bytes()) for part, path in paths.items() if path.exists()}, options.page)
    except KvplugError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

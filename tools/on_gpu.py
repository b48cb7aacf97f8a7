"""`kvplug selftest` or `kvplug bench --device cuda` from a checkout, with nothing built or installed.

It needs only NumPy, ml_dtypes, onnx, cuda-bindings and NVRTC. torch and FlashInfer are timed if they are there.
"""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("py_plugins", "benchmarks", "cli")]

from kvplug.errors import KvplugError  # noqa: E402
from kvplug.files import check_writable  # noqa: E402
from kvplug_bench.gpu.mla_workload import mla_workloads  # noqa: E402
from kvplug_bench.gpu.report import gpu_report  # noqa: E402
from kvplug_bench.gpu.workload import workloads  # noqa: E402
from kvplug_cli.text import write_json  # noqa: E402


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["selftest", "bench"])
    parser.add_argument("--only", default="", help="run only the cases with this in their name")
    parser.add_argument("--output", "-o", type=Path, help="also write the report here, as JSON")
    options = parser.parse_args()
    works = [*workloads(), *mla_workloads()] if options.command == "bench" else []
    try:
        check_writable(options.output)
        report = gpu_report(lambda stage: print(stage, file=sys.stderr), options.only, works)
        report.print()
        if options.output:
            write_json(options.output, report.as_json())
    except KvplugError as error:
        return f"kvplug: {error}"
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())

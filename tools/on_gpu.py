"""`kvplug selftest` or `kvplug bench --device cuda` from a checkout, with nothing built or installed.

It needs only NumPy, ml_dtypes, onnx, cuda-bindings and NVRTC. torch and FlashInfer are timed if they are there.
The report is saved before each case. `bench` goes on in a new process after a fault on the GPU, a crash or a hang.
`selftest` stays in one process, for compute-sanitizer.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("py_plugins", "benchmarks", "cli")]

from kvplug.errors import KvplugError  # noqa: E402
from kvplug.files import check_writable  # noqa: E402
from kvplug.testing.selftest import gpu_selftest  # noqa: E402
from kvplug_bench.gpu.grid import gpu_workloads  # noqa: E402
from kvplug_bench.gpu.matmul import matmul_workloads  # noqa: E402
from kvplug_bench.gpu.report import benchmark_gpu  # noqa: E402
from kvplug_bench.gpu.supervisor import supervised  # noqa: E402
from kvplug_bench.workload import ROUNDS  # noqa: E402
from kvplug_cli.text import print_report, save_report  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["selftest", "bench"])
    parser.add_argument("--only", default="", help="run only the cases with this in their name")
    parser.add_argument("--output", "-o", type=Path, help="also write the report here, as JSON")
    options = parser.parse_args()
    progress = partial(print, file=sys.stderr)
    save = partial(save_report, options.output)
    try:
        check_writable(options.output)
        if options.command == "bench":
            run = partial(benchmark_gpu, gpu_workloads(), ROUNDS, options.only, progress, matmuls=matmul_workloads())
            report = supervised(run, save)
        else:
            report = gpu_selftest(options.only, progress, save)
        print_report(report, path=options.output)
    except KvplugError as error:
        sys.exit(f"kvplug: {error}")


if __name__ == "__main__":
    main()

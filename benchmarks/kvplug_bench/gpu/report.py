"""`kvplug bench --device cuda`: run the self-test and, if it passes, time the workloads."""

from collections.abc import Sequence

from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.machine import installed_version
from kvplug.testing.report import Progress, Report
from kvplug.testing.selftest import ORDINAL, gpu_selftest
from kvplug_bench.gpu.suite import benchmarks, peak_gigabytes_per_second
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Result
from kvplug_bench.tables import LEGEND, comparison_table, skipped_peers


def benchmark_gpu(works: Sequence[GpuWorkload], rounds: int, matching: str, progress: Progress) -> Report:
    """Time the workloads, after the self-test's cases that have `matching` in their name."""
    # A failure of kernels that are not to be timed must not stop the timing of the others.
    selftest = gpu_selftest(matching, progress, hopper_by_default=False)
    chosen = benchmarks(works, rounds) if selftest.passed else {}
    results = []
    failures = {}
    with driver.on_device(ORDINAL):
        for title, benchmark in chosen.items():
            progress(f"Timing {title}")
            try:
                results.append({"title": title, **benchmark()})
            except KvplugError as error:
                failures[title] = str(error)

    passed = selftest.passed and not failures
    setting = {
        "peak_gigabytes_per_second": round(peak_gigabytes_per_second()),
        "flashinfer": installed_version("flashinfer-python"),
    }
    text = [*selftest.text, *(f"FAILED {title}: {reason}" for title, reason in failures.items())]
    if results:
        text += [
            "",
            ", ".join(f"{name}: {value or 'none'}" for name, value in setting.items()),
            LEGEND.format("microseconds"),
            comparison_table(results, "microseconds", ".1f", _rates),
            *skipped_peers(results, "not_timed"),
        ]
    data = selftest.data | setting | {"passed": passed, "races": results, "failed_races": failures}
    return Report(data, text, passed)


def _rates(result: Result) -> str:
    rates = f"{result['gigabytes_per_second']:.0f} GB/s"
    if result["share_of_peak"] is not None:
        rates += f", {result['share_of_peak']:.0%} of peak"
    if result["teraflops"]:
        rates += f", {result['teraflops']:.0f} TFLOPS"
    return rates

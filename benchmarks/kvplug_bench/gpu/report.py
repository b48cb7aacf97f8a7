"""`kvplug bench --device cuda`: run the self-test, and time the workloads."""

from collections.abc import Sequence

from kvplug.cuda import driver
from kvplug.machine import installed_version
from kvplug.testing.report import INTERRUPTED, Progress, Report, Save, describe_failure
from kvplug.testing.selftest import ORDINAL, gpu_selftest
from kvplug_bench.gpu.matmul import MatmulWorkload
from kvplug_bench.gpu.suite import benchmarks, peak_gigabytes_per_second
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.harness import Result
from kvplug_bench.tables import LEGEND, comparison_table, skipped_peers


def benchmark_gpu(
    works: Sequence[GpuWorkload],
    rounds: int,
    matching: str,
    progress: Progress,
    save: Save,
    earlier: Report | None = None,
    matmuls: Sequence[MatmulWorkload] = (),
) -> Report:
    """Run the self-test's cases that have `matching` in their name, and time the workloads.

    A failure stops the run only if it leaves the GPU unusable. Another process can go on from that `earlier` report.
    """
    results = list(earlier.data["races"]) if earlier else []
    failures = dict(earlier.data["failed_races"]) if earlier else {}

    def save_selftest(selftest: Report) -> None:
        save(_report(selftest, results, failures, finished=False))

    # A fault in kernels that are not to be timed must not stop the timing of the others.
    selftest = gpu_selftest(matching, progress, save_selftest, hopper_by_default=False, earlier=earlier)
    if not selftest.data["finished"]:
        return _report(selftest, results, failures, finished=False)
    with driver.on_device(ORDINAL):
        for title, benchmark in list(benchmarks(works, rounds, matmuls).items())[len(results) + len(failures) :]:
            save(_report(selftest, results, failures | {title: INTERRUPTED}, finished=False))
            progress(f"Timing {title}")
            try:
                results.append({"title": title, **benchmark()})
            except Exception as error:
                failures[title] = describe_failure(error)
                if driver.has_faulted():
                    return _report(selftest, results, failures, finished=False)
    return _report(selftest, results, failures, finished=True)


def _report(selftest: Report, results: list[Result], failures: dict[str, str], finished: bool) -> Report:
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
    if not finished:
        text.append("The rest was not run. After a fault on the GPU, tools/on_gpu.py goes on in a new process.")
    outcome = {"passed": passed, "finished": finished, "races": list(results), "failed_races": dict(failures)}
    data = selftest.data | setting | outcome
    return Report(data, text, passed)


def _rates(result: Result) -> str:
    rates = f"{result['gigabytes_per_second']:.0f} GB/s"
    if result["share_of_peak"] is not None:
        rates += f", {result['share_of_peak']:.0%} of peak"
    if result["teraflops"]:
        rates += f", {result['teraflops']:.0f} TFLOPS"
    return rates

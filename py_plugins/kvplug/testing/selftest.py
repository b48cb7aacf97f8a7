"""`kvplug selftest`: run the cases on this machine's GPU or CPU, and report those that fail."""

from typing import Any

import kvplug.cuda
from kvplug.cuda import driver
from kvplug.cuda.compiler import compiler_version
from kvplug.errors import KvplugError
from kvplug.machine import installed_version
from kvplug.ort.library import selected_kernels
from kvplug.testing.backends import BoundCases, OnCpu, OnGpu, bind_cases
from kvplug.testing.cases import CASES
from kvplug.testing.gpu_suite import gpu_suite
from kvplug.testing.report import INTERRUPTED, Progress, Report, Save, Table, describe_failure

ORDINAL = 0  # CUDA_VISIBLE_DEVICES chooses another card
MAX_FAILURES = 10


def run_selftest(device: str | None, matching: str, progress: Progress, save: Save) -> Report:
    """Run the cases that have `matching` in their name. The default device is the GPU, if there is one."""
    untested = {}
    if device is None:
        try:
            driver.bindings()
        except KvplugError as error:
            untested["cuda"] = str(error)
    if device == "cpu" or untested:
        setting = {"device": "cpu", "kernels": selected_kernels()}
        return _run(_matching(bind_cases(CASES, OnCpu()), matching), setting, untested, progress, save)
    return gpu_selftest(matching, progress, save)


def gpu_selftest(
    matching: str, progress: Progress, save: Save, hopper_by_default: bool = True, earlier: Report | None = None
) -> Report:
    """Run the cases on the GPU, or those that an `earlier` report has not reached.

    `hopper_by_default` decides on the Hopper kernels where their switch is not set.
    """
    setting = _describe_card()
    switch = driver.hopper_switch()
    with driver.on_device(ORDINAL):
        cases, untested = gpu_suite(OnGpu(ORDINAL), with_hopper=hopper_by_default if switch is None else switch)
        return _run(_matching(cases, matching), setting, untested, progress, save, earlier)


def _matching(cases: BoundCases, matching: str) -> BoundCases:
    if chosen := {name: case for name, case in cases.items() if matching in name}:
        return chosen
    raise KvplugError(f"No case has '{matching}' in its name. One that exists: '{next(iter(cases))}'.")


def _run(
    cases: BoundCases,
    setting: dict[str, Any],
    untested: dict[str, str],
    progress: Progress,
    save: Save,
    earlier: Report | None = None,
) -> Report:
    """Run the cases, and go on after a failure unless it has left the GPU unusable."""
    passed = earlier.data["selftest"]["passed"] if earlier else 0
    failures = dict(earlier.data["selftest"]["failures"]) if earlier else {}

    def report(failures: dict[str, str], finished: bool) -> Report:
        outcome = {"cases": len(cases), "passed": passed, "failures": failures}
        not_run = len(cases) - passed - len(failures)
        text: list[str | Table] = [
            ", ".join(f"{name}: {value or 'none'}" for name, value in setting.items()),
            *(f"Not tested: {name}: {reason}" for name, reason in untested.items()),
            *(f"FAILED {name}: {reason}" for name, reason in failures.items()),
            f"{passed} of {len(cases)} cases pass" + (f"; {not_run} not run" if not_run else ""),
        ]
        data = setting | {"untested": untested, "passed": not failures, "finished": finished, "selftest": outcome}
        return Report(data, text, passed=not failures)

    for name in list(cases)[passed + len(failures) :]:
        if len(failures) >= MAX_FAILURES:
            break
        save(report(failures | {name: INTERRUPTED}, finished=False))
        progress(f"Case {passed + len(failures) + 1} of {len(cases)}: {name}")
        try:
            cases[name]()
        except Exception as error:
            failures[name] = describe_failure(error)
            if setting["device"] == "cuda" and driver.has_faulted():
                return report(failures, finished=False)
        else:
            passed += 1
    return report(failures, finished=True)


def _describe_card() -> dict[str, Any]:
    device = driver.device_facts(ORDINAL)
    try:
        nvrtc = compiler_version()
    except KvplugError:
        nvrtc = None
    return {
        "device": "cuda",
        "kvplug": kvplug.__version__,
        "card": driver.device_name(ORDINAL),
        "architecture": f"sm_{device.architecture}",
        "hopper": "on" if device.hopper else "off",
        "multiprocessors": device.multiprocessors,
        "driver": f"CUDA {driver.cuda_version()}",
        "nvrtc": nvrtc,
        "torch": installed_version("torch"),
    }

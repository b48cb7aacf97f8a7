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
from kvplug.testing.judge import Mismatch
from kvplug.testing.report import Progress, Report

ORDINAL = 0  # CUDA_VISIBLE_DEVICES chooses another card
# After a fault on the device, every later call in the process fails too.
MAX_FAILURES = 10


def run_selftest(device: str | None, matching: str, progress: Progress) -> Report:
    """Run the cases that have `matching` in their name. The default device is the GPU, if there is one."""
    untested = {}
    if device is None:
        try:
            driver.bindings()
        except KvplugError as error:
            untested["cuda"] = str(error)
    if device == "cpu" or untested:
        setting = {"device": "cpu", "kernels": selected_kernels()}
        return _run(bind_cases(CASES, OnCpu()), setting, untested, matching, progress)
    return gpu_selftest(matching, progress)


def gpu_selftest(matching: str, progress: Progress, hopper_by_default: bool = True) -> Report:
    """Run the cases on the GPU. `hopper_by_default` decides on the Hopper kernels where their switch is not set."""
    setting = _describe_card()
    switch = driver.hopper_switch()
    with driver.on_device(ORDINAL):
        cases, untested = gpu_suite(OnGpu(ORDINAL), with_hopper=hopper_by_default if switch is None else switch)
        return _run(cases, setting, untested, matching, progress)


def _run(
    cases: BoundCases, setting: dict[str, Any], untested: dict[str, str], matching: str, progress: Progress
) -> Report:
    names = [name for name in cases if matching in name]
    if not names:
        raise KvplugError(f"No case has '{matching}' in its name. One that exists: '{next(iter(cases))}'.")
    failures = {}
    for done, name in enumerate(names, 1):
        progress(f"Case {done} of {len(names)}: {name}")
        try:
            cases[name]()
        except (Mismatch, KvplugError) as error:
            failures[name] = str(error)
        if len(failures) == MAX_FAILURES:
            break

    outcome = {"cases": len(names), "passed": done - len(failures), "failures": failures}
    not_run = f"; {len(names) - done} not run" if done < len(names) else ""
    return Report(
        setting | {"untested": untested, "passed": not failures, "selftest": outcome},
        [
            ", ".join(f"{name}: {value or 'none'}" for name, value in setting.items()),
            *(f"Not tested: {name}: {reason}" for name, reason in untested.items()),
            *(f"FAILED {name}: {reason}" for name, reason in failures.items()),
            f"{outcome['passed']} of {len(names)} cases pass{not_run}",
        ],
        passed=not failures,
    )


def _describe_card() -> dict[str, Any]:
    device = driver.device_facts(ORDINAL)
    version = driver.call("cuDriverGetVersion")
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
        "driver": f"CUDA {version // 1000}.{version % 1000 // 10}",
        "nvrtc": nvrtc,
        "torch": installed_version("torch"),
    }

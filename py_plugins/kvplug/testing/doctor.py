"""`kvplug doctor`: probe what runs on this machine. A probe returns a description, or raises KvplugError."""

import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import kvplug.trt
from kvplug.cuda import driver, tuning
from kvplug.cuda.compiler import compiler_version
from kvplug.errors import KvplugError
from kvplug.files import cache_folder
from kvplug.machine import installed_version
from kvplug.ort.cuda_session import gpu_runtime
from kvplug.ort.library import available_kernels, library_path, selected_kernels
from kvplug.ort.session import runtime, translate_errors
from kvplug.testing.backends import OnCpu
from kvplug.testing.cases import CASES
from kvplug.testing.judge import Mismatch
from kvplug.testing.report import Report
from kvplug.trt.library import is_rtx, product


def diagnose() -> Report:
    """Run every probe. The report passes if models can run on the CPU."""
    needed = {"library": lambda: str(library_path()), "kernels": _kernels, "onnxruntime": _runtime, "ops": _try_ops}
    optional = {
        "cuda": _cuda,
        "tuning": _tuning,
        "nvrtc": compiler_version,
        "onnxruntime-gpu": lambda: str(gpu_runtime().__version__),
        "tensorrt": _tensorrt,
        "export": _export,
        "polygraphy": _polygraphy,
        "cache": lambda: str(cache_folder()),
    }
    checks = {name: _run_probe(probe) for name, probe in (needed | optional).items()}
    healthy = all(checks[name]["ok"] for name in needed)
    heading = f"kvplug {kvplug.__version__}, Python {platform.python_version()}, {platform.machine()}"
    table = [[name, "ok" if check["ok"] else "no", check["detail"]] for name, check in checks.items()]
    return Report({"version": kvplug.__version__, "ok": healthy, "checks": checks}, [heading, table], healthy)


def _run_probe(probe: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"ok": True, "detail": probe()}
    except KvplugError as error:
        return {"ok": False, "detail": str(error)}


def _kernels() -> str:
    return f"{selected_kernels()} (this CPU runs: {', '.join(available_kernels())})"


def _runtime() -> str:
    version = str(runtime().__version__)
    if installed_version("onnxruntime") and installed_version("onnxruntime-gpu"):
        return f"{version}, but onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, and install one"
    return version


def _try_ops() -> str:
    with translate_errors("The ops do not run"):
        try:
            for name in ("ReshapeAndCache: aligned, float32", "XQAAttention: decode, float32"):
                CASES[name](OnCpu(threads=1))
        except Mismatch as error:
            raise KvplugError(
                "A decode step differs from the reference. Try KVPLUG_CPU_ISA=portable, and report this."
            ) from error
    return "a decode step on the CPU equals the reference"


def _cuda() -> str:
    return f"{driver.device_name(0)} (sm_{driver.device_facts(0).architecture}); `kvplug selftest` tries the kernels"


def _tuning() -> str:
    try:
        device = driver.device_facts(0)
    except KvplugError:
        return "not in use: there is no GPU"
    path = tuning.store_path(device, driver.device_name(0))
    store = tuning.read_store(path, device)
    state = f"{len(store.tuned)} tuned choices are in use, from {path}" if store.tuned else "not in use"
    if store.faults:
        raise KvplugError(f"{state}. {' '.join(store.faults)} {tuning.REMEDY}")
    return state if store.tuned else f"{state}: `kvplug bench --device cuda --tune` may find faster tiles"


def _tensorrt() -> str:
    if is_rtx():
        raise KvplugError(f"{product()} has no plugins: it can only `kvplug build --no-plugins`.")
    kvplug.trt.register()
    return f"{product()}, with the plugins registered"


def _export() -> str:
    versions = {package: installed_version(package) for package in ("torch", "transformers")}
    if missing := [package for package, version in versions.items() if not version]:
        raise KvplugError(f"Exporting needs {' and '.join(missing)}. Install kvplug with its 'export' extra.")
    return ", ".join(f"{package} {version}" for package, version in versions.items())


def _polygraphy() -> str:
    if not installed_version("polygraphy") or not metadata.entry_points(group="polygraphy.run.plugins", name="kvplug"):
        raise KvplugError("Polygraphy, or kvplug's extension of it, is not installed. Reinstall kvplug with pip.")
    return f"{installed_version('polygraphy')}, with --kvplug-ort, --kvplug-cuda, --kvplug-trt and --kvplug-lowered"

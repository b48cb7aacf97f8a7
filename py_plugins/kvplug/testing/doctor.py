"""`kvplug doctor`: probe what runs on this machine. A probe returns a description, or raises KvplugError."""

import os
import platform
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx.parser

import kvplug.trt
from kvplug.cuda import driver, tuning
from kvplug.cuda.compiler import compiler_version
from kvplug.errors import KvplugError
from kvplug.files import cache_folder
from kvplug.machine import installed_version
from kvplug.model.folder import MODEL, read_manifest
from kvplug.ort.cuda_session import create_cuda_session, gpu_runtime
from kvplug.ort.library import available_kernels, library_path, selected_kernels
from kvplug.ort.placement import ALLOW_SWITCH
from kvplug.ort.session import quiet_options, runtime, translate_errors
from kvplug.testing.backends import OnCpu
from kvplug.testing.cases import CASES
from kvplug.testing.judge import Mismatch
from kvplug.testing.report import Report
from kvplug.trt.library import is_rtx, product

ONE_NODE = '<ir_version: 10, opset_import: ["": 21]> one (float[2] x) => (float[2] y) { y = Neg(x) }'


def diagnose(model: Path | None = None) -> Report:
    """Run every probe, and one for a model folder if it is given. The report passes if models can run on the CPU."""
    needed = {"library": lambda: str(library_path()), "kernels": _kernels, "onnxruntime": _runtime, "ops": _try_ops}
    optional = {
        "cuda": _cuda,
        "tuning": _tuning,
        "nvrtc": compiler_version,
        "onnxruntime-gpu": _cuda_provider,
        "tensorrt": _tensorrt,
        "export": _export,
        "polygraphy": _polygraphy,
        "cache": lambda: str(cache_folder()),
    }
    if model is not None:
        read_manifest(model)  # a wrong path is the caller's error, and no finding
        optional["model-on-cuda"] = lambda: _model_on_cuda(model)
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
    card = f"{driver.device_name(0)} (sm_{driver.device_facts(0).architecture})"
    return f"{card}, with a driver for CUDA {driver.cuda_version()}; `kvplug selftest` tries the kernels"


def _cuda_provider() -> str:
    _load_on_cuda(onnx.parser.parse_model(ONE_NODE).SerializeToString())
    return f"{gpu_runtime().__version__}, and its CUDA provider loads"


def _model_on_cuda(folder: Path) -> str:
    _load_on_cuda(folder / MODEL)
    if os.environ.get(ALLOW_SWITCH) == "1":
        return f"{folder} loads, but {ALLOW_SWITCH} may have left some of it on the CPU"
    return f"{folder} loads, with nothing but shape arithmetic on the CPU"


def _load_on_cuda(model: Path | bytes) -> None:
    gpu_runtime()
    driver.device_facts(0)  # it refuses a card that is too old
    with redirect_stdout(sys.stderr):  # ONNX Runtime prints there when a CUDA library is missing
        create_cuda_session(model, quiet_options())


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
    try:
        driver.device_facts(0)
    except KvplugError as error:
        raise KvplugError(f"{product()} is installed, but cannot run. {error}") from error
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

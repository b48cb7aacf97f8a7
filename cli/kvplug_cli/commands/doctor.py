import platform
from collections.abc import Callable
from importlib import metadata

import numpy as np
import typer

import kvplug
from kvplug.cuda import driver, tuning
from kvplug.cuda.compiler import compiler_version
from kvplug.errors import KvplugError
from kvplug.files import cache_folder
from kvplug.machine import installed_version
from kvplug.ort.cuda_session import gpu_runtime
from kvplug.ort.library import available_kernels, library_path, selected_kernels
from kvplug.ort.session import plain_errors, runtime
from kvplug.trt.library import is_rtx, product
from kvplug_bench.cpu.contestants import kvplug_ops
from kvplug_bench.cpu.step_data import StepData
from kvplug_bench.cpu.workload import CpuWorkload
from kvplug_cli.options import JsonFlag
from kvplug_cli.text import print_json, print_table, printable


def doctor(as_json: JsonFlag = False) -> None:
    """Say what runs here, and why the rest does not. Fails if models cannot run."""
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
    findings = {name: _examine(probe) for name, probe in (needed | optional).items()}
    healthy = all(findings[name][0] for name in needed)
    if as_json:
        checks = {name: {"ok": ok, "detail": detail} for name, (ok, detail) in findings.items()}
        print_json({"version": kvplug.__version__, "ok": healthy, "checks": checks})
    else:
        print(f"kvplug {kvplug.__version__}, Python {platform.python_version()}, {platform.machine()}")
        print_table([[name, "ok" if ok else "no", printable(detail)] for name, (ok, detail) in findings.items()])
    if not healthy:
        raise typer.Exit(1)


def _examine(probe: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, probe()
    except KvplugError as error:
        return False, str(error)


def _kernels() -> str:
    return f"{selected_kernels()} (this CPU runs: {', '.join(available_kernels())})"


def _runtime() -> str:
    version = str(runtime().__version__)
    if installed_version("onnxruntime") and installed_version("onnxruntime-gpu"):
        return f"{version}, but onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, and install one"
    return version


def _try_ops() -> str:
    data = StepData(CpuWorkload(heads=4, kv_heads=2, size=32, context=40, queries=1))
    with plain_errors("The ops do not run"):
        ops = kvplug_ops(data, threads=1)
        ops.run()
    indices = [np.array(values, np.int32) for values in ([[0]], [data.work.context], [0, 1])]
    caches = [cache[0].swapaxes(1, 2).copy() for cache in (data.dense.keys, data.dense.values)]
    (expected,) = kvplug.ops.reference("XQAAttention", data.query[0], *caches, *indices)
    if not np.allclose(ops.output(), expected, atol=1e-5):
        raise KvplugError("A decode step differs from the reference. Try KVPLUG_CPU_ISA=portable, and report this.")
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

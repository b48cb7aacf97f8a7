"""Everything that can be tested on this machine's GPU."""

import importlib
import importlib.util
from collections.abc import Callable, Container
from dataclasses import replace

from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.ort.cuda_session import gpu_runtime
from kvplug.ort.library import library_path
from kvplug.testing.backends import BoundCases, OnGpu, bind_cases
from kvplug.testing.cases import CASES
from kvplug.testing.gpu_cases import GPU_CASES, TORCH_CASES
from kvplug.testing.hopper_cases import HOPPER_CASES, ON_EVERY_BACK_END, hopper_switched
from kvplug.testing.layer_cases import LAYER_CASES
from kvplug.testing.on_engine import CHOSEN_CASES, engine_cases, execute
from kvplug.testing.on_provider import OnProvider

TENSORRT = "TensorRT"
PROVIDER = "the CUDA provider"


def gpu_suite(gpu: OnGpu, with_hopper: bool = True) -> tuple[BoundCases, dict[str, str]]:
    """Return the cases, and the reason for each group of them that cannot run here."""
    cases = bind_cases(CASES | LAYER_CASES | GPU_CASES, gpu)
    untested = {}
    groups: dict[str, Callable[[OnGpu], BoundCases]] = {
        "torch tensors": _torch_cases,
        TENSORRT: engine_cases,
        PROVIDER: _provider_cases,
    }
    for name, group in groups.items():
        try:
            cases |= group(gpu)
        except KvplugError as error:
            untested[name] = str(error)
    cases = _switched(cases, on=False)
    if driver.device_facts(gpu.ordinal).architecture != 90:
        return cases, untested
    if not with_hopper:
        return cases, untested | {"the Hopper kernels": f"{driver.HOPPER_SWITCH} is not 1"}
    # Last, since a fault on the device fails every case after it.
    return cases | _switched(_hopper_cases(gpu, untested), on=True), untested


def why_no_torch() -> str | None:
    if not importlib.util.find_spec("torch"):
        return "torch is not installed"
    return None if importlib.import_module("torch").cuda.is_available() else "this torch cannot use the GPU"


def _switched(cases: BoundCases, on: bool) -> BoundCases:
    prefix = "Hopper: " if on else ""
    return {prefix + name: hopper_switched(on)(case) for name, case in cases.items()}


def _hopper_cases(gpu: OnGpu, untested: Container[str]) -> BoundCases:
    cases = bind_cases(HOPPER_CASES, gpu)
    for group, backend in ((TENSORRT, replace(gpu, execute=execute)), (PROVIDER, OnProvider(gpu.ordinal))):
        if group not in untested:
            cases |= bind_cases({f"{name}, on {group}": case for name, case in ON_EVERY_BACK_END.items()}, backend)
    return cases


def _provider_cases(gpu: OnGpu) -> BoundCases:
    gpu_runtime()
    library_path()
    return bind_cases({f"CUDA provider: {name}": case for name, case in CHOSEN_CASES.items()}, OnProvider(gpu.ordinal))


def _torch_cases(gpu: OnGpu) -> BoundCases:
    if reason := why_no_torch():
        raise KvplugError(reason)
    return bind_cases(TORCH_CASES, gpu)

"""Everything that can be tested on this machine's GPU."""

import importlib.util
import os
from dataclasses import replace
from unittest.mock import patch

from kvplug.cuda import driver
from kvplug.errors import KvplugError
from kvplug.ort.cuda_session import gpu_runtime
from kvplug.ort.library import library_path
from kvplug.testing.backends import BoundCases, OnGpu, bind_cases
from kvplug.testing.cases import CASES
from kvplug.testing.gpu_cases import GPU_CASES, TORCH_CASES
from kvplug.testing.hopper_cases import HOPPER_CASES, ON_EVERY_BACK_END
from kvplug.testing.layer_cases import LAYER_CASES
from kvplug.testing.matmul_cases import MATMUL_CASES
from kvplug.testing.on_engine import CHOSEN_CASES, engine_cases, run_on_engine
from kvplug.testing.on_provider import run_on_provider


def gpu_suite(gpu: OnGpu, with_hopper: bool = True) -> tuple[BoundCases, dict[str, str]]:
    """Return the cases, and the reason for each group of them that cannot run here."""
    cases = bind_cases(CASES | LAYER_CASES | MATMUL_CASES | GPU_CASES, gpu)
    hopper_cases = bind_cases(HOPPER_CASES, gpu)
    untested = {}
    if reason := why_no_torch():
        untested["torch tensors"] = reason
    else:
        cases |= bind_cases(TORCH_CASES, gpu)
    for host, host_cases, execute in (
        ("TensorRT", engine_cases, run_on_engine),
        ("the CUDA provider", _provider_cases, run_on_provider),
    ):
        try:
            cases |= host_cases(gpu)
        except KvplugError as error:
            untested[host] = str(error)
        else:
            named = {f"{name}, on {host}": case for name, case in ON_EVERY_BACK_END.items()}
            hopper_cases |= bind_cases(named, replace(gpu, execute=execute))

    cases = _switched(cases, on=False)
    if driver.device_facts(gpu.ordinal).architecture != 90:
        return cases, untested
    if not with_hopper:
        return cases, untested | {"the Hopper kernels": f"{driver.HOPPER_SWITCH} is not 1"}
    # Last, since a fault on the device fails every case after it.
    return cases | _switched(hopper_cases, on=True), untested


def why_no_torch() -> str | None:
    if not importlib.util.find_spec("torch"):
        return "torch is not installed"
    return None if importlib.import_module("torch").cuda.is_available() else "this torch cannot use the GPU"


def _switched(cases: BoundCases, on: bool) -> BoundCases:
    """Return cases that turn the Hopper kernels on or off while they run."""
    prefix = "Hopper: " if on else ""
    switch = {driver.HOPPER_SWITCH: str(int(on))}
    return {prefix + name: patch.dict(os.environ, switch)(case) for name, case in cases.items()}


def _provider_cases(gpu: OnGpu) -> BoundCases:
    gpu_runtime()
    library_path()
    return bind_cases(
        {f"CUDA provider: {name}": case for name, case in CHOSEN_CASES.items()}, replace(gpu, execute=run_on_provider)
    )

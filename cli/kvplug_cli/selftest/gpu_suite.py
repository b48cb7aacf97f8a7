"""Everything that can be tested on this machine's GPU."""

import importlib
import importlib.util
from collections.abc import Callable

from kvplug.errors import KvplugError
from kvplug.ort.cuda_session import gpu_runtime
from kvplug.ort.library import library_path
from kvplug_cli.selftest.backends import OnGpu
from kvplug_cli.selftest.cases import CASES
from kvplug_cli.selftest.gpu_cases import GPU_CASES, TORCH_CASES
from kvplug_cli.selftest.on_engine import CHOSEN, engine_cases
from kvplug_cli.selftest.on_provider import OnProvider
from kvplug_cli.selftest.suite import Runs, bound


def gpu_suite(gpu: OnGpu) -> tuple[Runs, dict[str, str]]:
    """The cases, and the reason for each group of them that cannot run here."""
    cases, untested = bound(CASES, gpu) | bound(GPU_CASES, gpu), {}
    groups: dict[str, Callable[[OnGpu], Runs]] = {
        "torch tensors": _torch_cases,
        "TensorRT": engine_cases,
        "the CUDA provider": _provider_cases,
    }
    for name, group in groups.items():
        try:
            cases |= group(gpu)
        except KvplugError as error:
            untested[name] = str(error)
    return cases, untested


def why_no_torch() -> str | None:
    if not importlib.util.find_spec("torch"):
        return "torch is not installed"
    return None if importlib.import_module("torch").cuda.is_available() else "this torch cannot use the GPU"


def _provider_cases(gpu: OnGpu) -> Runs:
    gpu_runtime()
    library_path()
    return bound({f"CUDA provider: {name}": CASES[name] for name in CHOSEN}, OnProvider(gpu.ordinal))


def _torch_cases(gpu: OnGpu) -> Runs:
    if reason := why_no_torch():
        raise KvplugError(reason)
    return bound(TORCH_CASES, gpu)

import gc
import importlib.util
import os
import platform
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import emulator
import kvplug
import null_device
import tensorrt_host
from kvplug.cuda.driver import on_device
from kvplug.ort.library import available_kernels
from kvplug.testing.backends import OnCpu, OnGpu, reference
from support.backends import lowered
from support.cuda_provider import cuda_provider

ROOT = Path(__file__).parent.parent
# Under sanitize.py its library stands in for the installed one, and only its kernels are tested.
if SANITIZED := os.environ.get("KVPLUG_TEST_SANITIZED"):
    kvplug.__path__.insert(0, SANITIZED)
# These differ from another set only in the ops of ops/test_cpu_matmul.py, which runs them on every set.
DOT_PRODUCTS = ("avx512vnni", "avxvnni", "neondot")
KERNELS = [name for name in available_kernels() if name not in DOT_PRODUCTS]
if "avx512bf16" in KERNELS:  # which runs the same code, except on bfloat16
    KERNELS[KERNELS.index("avx512")] = pytest.param("avx512", marks=pytest.mark.exhaustive)
KERNELS += [] if SANITIZED else ["emulator", "gpu"]
LOWERED, REFERENCE = ([], []) if SANITIZED else (["lowered"], ["reference"])
# Last, so that a real TensorRT comes first.
sys.path.append(str(tensorrt_host.SHIM))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # A background job ignores SIGINT, and the tests' child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The workers fill the cores. A pool's threads would spin while they wait for one that has no core.
    if config.getoption("numprocesses", None):
        for library in ("OMP", "OPENBLAS", "ORT_INTRA_OP"):
            os.environ.setdefault(f"{library}_NUM_THREADS", "1")


def pytest_collection_finish():
    """torch and transformers are millions of objects, which every full collection would walk."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: not item.parent.get_closest_marker("slow"))


def _cuda(name, monkeypatch):
    """A process has one driver: the real one where there is a GPU, and otherwise the emulator."""
    if emulator.real_gpu() != (name == "gpu"):
        pytest.skip("there is no GPU" if name == "gpu" else "the GPU is in use; set KVPLUG_TEST_EMULATOR=1")
    if name == "emulator":
        emulator.load()
    monkeypatch.setenv("KVPLUG_CACHE", str(ROOT / "build/cache"))
    return OnGpu()


@pytest.fixture(params=["emulator", "gpu"])
def cuda(request, monkeypatch):
    """The CUDA back end, with its device's context current."""
    backend = _cuda(request.param, monkeypatch)
    with on_device(backend.ordinal):
        yield backend


@pytest.fixture
def provider(cuda, monkeypatch):
    with cuda_provider(monkeypatch):
        yield


@pytest.fixture
def emulated(monkeypatch):
    return _cuda("emulator", monkeypatch)


def _tensorrt(request, monkeypatch):
    """TensorRT on a GPU, or its stand-in in the emulator."""
    is_real = not importlib.util.find_spec("tensorrt").origin.startswith(str(tensorrt_host.SHIM))
    if is_real != (request.param == "tensorrt"):
        pytest.skip("TensorRT itself is installed" if is_real else "building real engines needs TensorRT and a GPU")
    if not is_real and platform.machine() != "x86_64":
        pytest.skip("TensorRT-RTX, whose parser the stand-in uses, is only installed on x86-64")
    with on_device((backend := _cuda("gpu" if is_real else "emulator", monkeypatch)).ordinal):
        yield backend


tensorrt = pytest.fixture(_tensorrt, params=["stand-in", "tensorrt"], name="tensorrt")
stand_in = pytest.fixture(_tensorrt, params=["stand-in"], name="stand_in")
real_tensorrt = pytest.fixture(_tensorrt, params=["tensorrt"], name="real_tensorrt")


@pytest.fixture
def with_tensorrt(tensorrt, monkeypatch, tmp_path):
    """For child processes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if not emulator.real_gpu():
        monkeypatch.setenv("LD_LIBRARY_PATH", str(emulator.library_folder()))
        monkeypatch.setenv("PYTHONPATH", f"{tensorrt_host.SHIM}{os.pathsep}{Path(__file__).parent}")


def _backend(request, monkeypatch):
    name = request.param
    if name in ("lowered", "reference"):
        return lowered if name == "lowered" else reference
    if name in ("emulator", "gpu"):
        return _cuda(name, monkeypatch)
    monkeypatch.setenv("KVPLUG_CPU_ISA", name)
    return OnCpu()


kernels = pytest.fixture(_backend, params=KERNELS, name="kernels")
# What is compared with the reference.
backend = pytest.fixture(_backend, params=[*KERNELS, *LOWERED], name="backend")
# What is compared with values that the test works out itself.
any_backend = pytest.fixture(_backend, params=[*KERNELS, *LOWERED, *REFERENCE], name="any_backend")


@pytest.fixture(scope="session")
def llama_source(tmp_path_factory):
    from support.models import GROUPED, byte_tokenizer, save_model

    folder = save_model(tmp_path_factory.mktemp("source"), "llama", **GROUPED)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llama(llama_source, tmp_path_factory):
    """A small exported model. Tests that change it take `llama_copy`."""
    from kvplug_export import export

    folder = tmp_path_factory.mktemp("exports") / "llama modèle"
    export(llama_source, folder)
    return folder


@pytest.fixture(scope="session")
def exported_family(tmp_path_factory):
    """Gives a family's checkpoint and its export, made once for all workers. Tests that change one copy it first."""
    from support.families import export_once

    root = tmp_path_factory.getbasetemp()
    return partial(export_once, root.parent if "PYTEST_XDIST_WORKER" in os.environ else root)


@pytest.fixture
def llama_copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVPLUG_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def on_null_device():
    """Calls a function in a process where onnxruntime-gpu's own CUDA provider runs: see null_device/README.md."""
    if platform.machine() != "x86_64":
        pytest.skip("the null device has only been built on x86-64")
    with null_device.Process() as process:
        yield process

"""A stand-in for onnxruntime-gpu's CUDA provider: the real CPU provider runs the library's CUDA ops, in the emulator.

A graph's other nodes run on the CPU, which can reach the emulator's device memory. So there is no bfloat16 MatMul.
Sessions that do not ask for CUDA are as ever.
"""

import ctypes
import hashlib
import math
import os
import shutil
import subprocess
import tempfile
import weakref
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import onnxruntime
import pytest
from onnx import helper

import emulator
from cmake_build import ROOT
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug.ort import library
from support.fusion import without_swiglu

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_register = onnxruntime.SessionOptions.register_custom_ops_library
_allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type


@contextmanager
def emulated_cuda_provider(monkeypatch):
    """Inside it, ONNX Runtime has a CUDA provider. Options and sessions made there should not be used afterwards."""
    emulator.load()
    folder, native = _built()
    with monkeypatch.context() as patch:
        patch.setenv("KVPLUG_CACHE", str(ROOT / "build/cache"))
        patch.setattr(library, "_library", lambda: _product(folder))
        patch.setattr(
            onnxruntime.SessionOptions, "register_custom_ops_library", lambda self, _: _register(self, native._name)
        )
        patch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
        patch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
        patch.setattr(onnxruntime, "InferenceSession", Session)
        patch.setattr(
            onnxruntime.OrtValue, "ortvalue_from_shape_and_type", lambda shape, dtype, *_: _allocate(shape, dtype)
        )
        yield


@contextmanager
def cuda_provider(monkeypatch):
    """The real provider where there is a GPU, and otherwise the stand-in."""
    if not emulator.real_gpu():
        with emulated_cuda_provider(monkeypatch):
            yield
    elif CUDA in onnxruntime.get_available_providers():
        yield
    else:
        pytest.skip("onnxruntime-gpu is not installed")


@cache
def _product(folder):
    return ctypes.CDLL(str(folder / "libkvplug_ort.so"))


@cache
def _built():
    """The shipped library is copied, because it keeps its API table and its ops for the life of the process."""
    source, product = Path(__file__).with_suffix(".cpp"), library.library_path()
    digest = hashlib.sha256(source.read_bytes() + product.read_bytes()).hexdigest()
    folder = ROOT / "build/cuda_provider" / digest[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(dir=folder.parent))
        shutil.copy(product, aside)
        flags = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{ROOT / 'plugins'}"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", aside / "stand_in.so", "-ldl"], check=True)
        try:
            aside.rename(folder)
        except OSError:  # another process was first
            shutil.rmtree(aside)
    native = ctypes.CDLL(str(folder / "stand_in.so"))
    native.stand_in_for(_product(folder).RegisterCustomOps)
    native.use_stream.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    return folder, native


class Session(onnxruntime.InferenceSession):
    """It takes the options `device_id`, `user_compute_stream` and, for a graph of kvplug's nodes alone,
    `enable_cuda_graph`. A run on a stream that is being captured becomes one node, which runs the session."""

    def __init__(self, model, sess_options=None, providers=None, **keywords):
        asked = dict((item, {}) if isinstance(item, str) else item for item in providers or [])
        self.settings, self.context, self.stream, self.graph = None, 0, 0, None
        if CUDA in asked:
            self.settings = {"device_id": "0"} | {name: str(value) for name, value in asked[CUDA].items()}
            with driver.on_device(int(self.settings["device_id"])):
                self.context = int(driver.call("cuCtxGetCurrent"))
                self.stream = int(self.settings.get("user_compute_stream") or driver.call("cuStreamCreate", 1))
        with self._on(self.stream):
            super().__init__(without_swiglu(model) if self.settings else model, sess_options, [CPU], **keywords)

    def get_providers(self):
        return [CUDA, CPU] if self.settings else [CPU]

    def get_provider_options(self):
        return {CPU: {}} | ({CUDA: self.settings} if self.settings else {})

    def get_provider_graph_assignment_info(self):
        """Placement is tested on the real provider, over the null device."""
        return []

    def io_binding(self):
        return Binding(self) if self.settings else super().io_binding()

    def run(self, *arguments, **keywords):
        with self._on(self.stream):
            return super().run(*arguments, **keywords)

    def run_with_iobinding(self, binding, run_options=None):
        def enqueue(stream):
            with self._on(stream):
                super(Session, self).run_with_iobinding(binding, run_options)

        if self.graph:
            return self.graph.launch(self.stream)
        if self.settings and driver.call("cuStreamIsCapturing", self.stream):
            assert run_options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
            return binding.capture(self, run_options)
        enqueue(self.stream)
        if self.settings and self.settings.get("enable_cuda_graph") == "1":
            with driver.on_device(int(self.settings["device_id"])):
                self.graph = Graph(enqueue)

    @contextmanager
    def _on(self, stream):
        _built()[1].use_stream(self.context, stream)
        try:
            yield
        finally:
            _built()[1].use_stream(0, 0)


class Binding(onnxruntime.IOBinding):
    def __init__(self, session):
        super().__init__(session)
        self.stream, self.inputs, self.replay = session.stream, {}, None

    def capture(self, session, run_options):
        binding = weakref.ref(self)
        self.replay = HostFunction(lambda _: session.run_with_iobinding(binding(), run_options))
        address = ctypes.c_void_p()
        emulator.load().cuGetProcAddress_v2(
            b"emulatorLaunchAsKernel", ctypes.byref(address), 0, ctypes.c_uint64(0), None
        )
        launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, HostFunction, ctypes.c_void_p)(address.value)
        assert launch(self.stream, self.replay, None) == 0

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        _check_place(device_type, device_id, shape, buffer_ptr)
        self.inputs[name] = buffer_ptr
        super().bind_input(name, "cpu", 0, element_type, shape, buffer_ptr)

    def bind_output(self, name, device_type="cpu", device_id=0, element_type=None, shape=None, buffer_ptr=None):
        on_device = buffer_ptr and _check_place(device_type, device_id, shape, buffer_ptr)
        if on_device and buffer_ptr not in self.inputs.values():
            # The emulator does not see what the CPU's nodes write, and would take it for uninitialised.
            dtype = helper.tensor_dtype_to_np_dtype(element_type)
            driver.call("cuMemsetD8Async", buffer_ptr, 0xFF, math.prod(shape) * dtype.itemsize, self.stream)
        super().bind_output(name, "cpu", 0, element_type, shape, buffer_ptr)


def _check_place(device_type, device_id, shape, address):
    """Whether there is anything on the device, which must be where it is said to be."""
    if device_type == "cpu" or not math.prod(shape):
        return False
    attribute = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    assert (device_type, device_id) == ("cuda", driver.call("cuPointerGetAttribute", attribute, address))
    return True

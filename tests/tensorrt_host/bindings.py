"""TensorRT's real Python bindings. The lean runtime and some stubs stand in for the libraries that they link to.

KVPLUG_TEST_BINDINGS names a folder with the bindings of TensorRT 10. Those get no runtime, and so a registry of ours.
"""

import ctypes
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

STUBS = [
    *(f"create{name}_INTERNAL" for name in ("InferBuilder", "InferRefitter", "InferRuntime")),
    *(f"create{name}_INTERNAL" for name in ("NvOnnxParser", "NvOnnxParserRefitter")),
    *("getBuilderPluginRegistry", "getPluginRegistry", "getNvOnnxParserVersion", "initLibNvInferPlugins"),
]


class Registry:
    def __init__(self):
        self.all_creators = []

    def register_creator(self, creator, namespace):
        self.all_creators.append(creator)
        return True

    def get_creator(self, *identity):
        known = {(each.name, each.plugin_version, each.plugin_namespace): each for each in self.all_creators}
        return known.get(identity)


def _bindings(major):
    source = "".join(f"void* {name}(void) {{ return 0; }}" for name in STUBS)
    with tempfile.TemporaryDirectory() as folder:
        for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            stub = Path(folder, f"lib{library}.so.{major}")
            command = ["cc", "-shared", "-xc", "-", "-o", stub, f"-Wl,-soname,{stub.name}"]
            subprocess.run(command, input=source, text=True, check=True)
            ctypes.CDLL(str(stub))
    return importlib.import_module("tensorrt_bindings")


if older := os.environ.get("KVPLUG_TEST_BINDINGS"):
    sys.path.insert(0, older)
    real, registry = _bindings(10), Registry()
    real.get_plugin_registry = lambda: registry
else:
    # Loaded first and for all to see, its symbols win over the stubs.
    lean = Path(importlib.import_module("tensorrt_lean_libs").__file__).with_name("libnvinfer_lean.so.11")
    ctypes.CDLL(str(lean), ctypes.RTLD_GLOBAL)
    real = _bindings(11)

"""TensorRT's real Python bindings. The lean runtime and some stubs stand in for the libraries that they link to."""

import ctypes
import importlib
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

BUILDER_ONLY = [
    "createInferBuilder_INTERNAL",
    "createNvOnnxParser_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "getBuilderPluginRegistry",
    "getNvOnnxParserVersion",
    "initLibNvInferPlugins",
]


def _load():
    lean = importlib.import_module("tensorrt_lean_libs")
    major = metadata.version(metadata.packages_distributions()["tensorrt_lean_libs"][0]).partition(".")[0]
    ctypes.CDLL(str(Path(lean.__file__).with_name(f"libnvinfer_lean.so.{major}")), ctypes.RTLD_GLOBAL)
    source = "".join(f"void* {name}(void) {{ return 0; }}" for name in BUILDER_ONLY)
    with tempfile.TemporaryDirectory() as folder:
        for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            stub = Path(folder, f"lib{library}.so.{major}")
            command = ["cc", "-shared", "-xc", "-", "-o", stub, f"-Wl,-soname,{stub.name}"]
            subprocess.run(command, input=source, text=True, check=True)
            ctypes.CDLL(str(stub))
    return importlib.import_module("tensorrt_bindings")


real = _load()

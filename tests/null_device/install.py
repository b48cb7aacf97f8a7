"""Installing onnxruntime-gpu aside, and building the CUDA libraries that its provider asks for."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from cmake_build import ROOT
from support.packages import install_aside

SOURCES = sorted(path for path in Path(__file__).parent.iterdir() if path.suffix in (".cpp", ".h"))
DRIVER = "libcuda.so.1"
PROVIDER = "onnxruntime/capi/libonnxruntime_providers_cuda.so"
# The functions of cuBLAS and cuDNN that launch a kernel. The first argument of each is a handle.
COMPUTES = re.compile(
    r"cublas(?!Lt).*(?i:gemm|geam|copy|scal)|cublasLtMatmul$|cudnn.*Forward$|cudnn(Reduce|Add)Tensor$"
)


@cache
def installed(version: str) -> tuple[Path, Path]:
    """Return the folder that has this onnxruntime-gpu, and the folder of its libraries."""
    folder = ROOT / "build/null_device" / version
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (*SOURCES, Path(__file__)))).hexdigest()
    packages = folder / "packages"
    libraries = folder / digest[:16]
    with (folder / "lock").open("w") as lock:  # other test processes want it too
        fcntl.flock(lock, fcntl.LOCK_EX)
        _make(packages, lambda aside: install_aside(f"onnxruntime-gpu=={version}", aside))
        _make(libraries, lambda aside: _build(packages / PROVIDER, aside))
    return packages, libraries


def _make(folder, fill):
    if not folder.exists():
        aside = folder.with_name("unfinished")
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir()
        fill(aside)
        aside.rename(folder)


def _build(provider, folder):
    """One library has every function, under the name of each library that the provider needs."""
    wanted = re.findall(r" U (_*cu\w+)", _output("nm", "--dynamic", "--undefined-only", provider))
    # Later versions load cuDNN only when a node needs it.
    wanted = {*wanted, *re.findall(r"(?m)^cudnn[A-Z]\w+$", _output("strings", provider))}
    stubs = folder / "stubs.c"
    declarations = "int null_device_compute(const char*, void*), null_device_ignore(const char*);\n"
    stubs.write_text(declarations + "".join(map(_stub, sorted(wanted))))
    sources = [path for path in SOURCES if path.suffix == ".cpp"]
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{DRIVER}", "-o", folder / DRIVER]
    _output(os.environ.get("CC", "cc"), "-c", "-fPIC", stubs, "-o", folder / "stubs.o")
    _output(os.environ.get("CXX", "c++"), "-std=c++20", *flags, *sources, folder / "stubs.o", "-ldl")
    needed = re.findall(r"\[(libcu[\w.]+)\]", _output("readelf", "--dynamic", provider))
    for name in {*needed, "libcudnn.so.9"} - {DRIVER}:
        (folder / name).symlink_to(DRIVER)


def _stub(name):
    """It is weak, so a definition in the sources takes its place."""
    call = f'null_device_compute("{name}", first)' if COMPUTES.match(name) else f'null_device_ignore("{name}")'
    return f"__attribute__((weak)) int {name}(void* first) {{ return {call}; }}\n"


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

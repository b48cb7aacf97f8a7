"""Compiling and launching for the emulator's own tests, with nothing of the product in between."""

import ctypes
from functools import cache

import numpy as np
from cuda.bindings import driver, nvrtc


class DriverError(Exception):
    """Reads as the status without CUDA_ERROR_, a colon, and the diagnosis."""


def call(function, *arguments):
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{status.name.removeprefix('CUDA_ERROR_')}: {driver.cuGetErrorString(status)[1].decode()}")
    return results[0] if len(results) == 1 else results


@cache
def compile_cubin(source: str, architecture: int | str = 90, options: tuple[str, ...] = ("-lineinfo",)) -> bytes:
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])[1]
    flags = [flag.encode() for flag in (f"-arch=sm_{architecture}", "-std=c++20", *options)]
    if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        raise ValueError(log.decode())
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return cubin


def load_kernel(image: bytes, name: str = "kernel"):
    return call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, image), name.encode())


def compile_kernel(source: str, architecture: int | str = 90, name: str = "kernel"):
    """In the source, KERNEL stands for `extern "C" __global__ void`."""
    return load_kernel(compile_cubin(source.replace("KERNEL", 'extern "C" __global__ void'), architecture), name)


def upload(array: np.ndarray) -> driver.CUdeviceptr:
    pointer = call(driver.cuMemAlloc, array.nbytes)
    call(driver.cuMemcpyHtoD, pointer, array.ctypes.data, array.nbytes)
    return pointer


def download(pointer, count: int, dtype=np.int32) -> np.ndarray:
    array = np.empty(count, dtype)
    call(driver.cuMemcpyDtoH, array.ctypes.data, pointer, array.nbytes)
    return array


def launch(kernel, *arguments, grid=1, block=32, shared_bytes=0, stream=0, overlapping=False) -> None:
    """Arrays are copied to the device and back. Python's numbers pass as int or float, and bytes as a struct."""
    arrays = {index: upload(value) for index, value in enumerate(arguments) if isinstance(value, np.ndarray)}
    values = [_parameter(arrays.get(index, value)) for index, value in enumerate(arguments)]
    pointers = (ctypes.c_void_p * (len(values) + 1))(*map(ctypes.addressof, values))

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*np.atleast_1d(grid), 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*np.atleast_1d(block), 1, 1)[:3]
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    if overlapping:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    call(driver.cuLaunchKernelEx, config, kernel, ctypes.addressof(pointers), 0)

    for index, pointer in arrays.items():
        call(driver.cuMemcpyDtoH, arguments[index].ctypes.data, pointer, arguments[index].nbytes)
        call(driver.cuMemFree, pointer)


def _parameter(value):
    if isinstance(value, driver.CUdeviceptr):
        return ctypes.c_uint64(int(value))
    if isinstance(value, bytes):
        return ctypes.create_string_buffer(value)
    return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int32(value)

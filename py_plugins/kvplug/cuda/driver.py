"""The CUDA driver through cuda-python, with its failures as KvplugError."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from kvplug.cuda import tuning
from kvplug.cuda.device import Device
from kvplug.errors import KvplugError, OutOfDeviceMemoryError, require
from kvplug.machine import is_jetson

HOPPER_SWITCH = "KVPLUG_CUDA_HOPPER"
OLDEST_CUDA = 13000  # as cuDriverGetVersion writes 13.0
NO_GPU = "This needs an NVIDIA GPU and its driver; on the CPU, use the cpu back end."


@cache
def bindings() -> Any:
    """Import and initialise `cuda.bindings.driver`, and check that the driver is new enough."""
    driver = require("cuda.bindings.driver", "Running on a GPU", "cuda", package="cuda-bindings")
    try:
        (status,) = driver.cuInit(0)
    except (OSError, RuntimeError) as error:
        raise KvplugError(f"{NO_GPU} There is no NVIDIA driver: libcuda.so.1 could not be loaded.") from error
    if status:
        raise KvplugError(f"{NO_GPU} {_failure(driver, 'cuInit', status)}")
    # With an older one, our kernels do not load, and TensorRT crashes.
    if (version := driver.cuDriverGetVersion()[1]) < OLDEST_CUDA:
        remedy = "Install JetPack 7 or later." if is_jetson() else "Install driver 580 or later."
        raise KvplugError(
            f"The NVIDIA driver supports CUDA {_dotted(version)}, but kvplug needs {_dotted(OLDEST_CUDA)}. {remedy}"
        )
    return driver


def cuda_version() -> str:
    """Return the newest CUDA version that the driver supports."""
    return _dotted(call("cuDriverGetVersion"))


def call(function: str, *arguments: Any) -> Any:
    """Call a driver function, and return its result, or a tuple if it has several. A failure raises KvplugError."""
    status, *results = getattr(bindings(), function)(*arguments)
    check(function, status)
    return results[0] if len(results) == 1 else tuple(results)


def check(function: str, status: Any) -> None:
    if status:
        kind = OutOfDeviceMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else KvplugError
        raise kind(_failure(bindings(), function, status))


def has_faulted() -> bool:
    """Return whether a kernel has faulted in the current context. Every later call in the process then fails."""
    return bool(bindings().cuCtxSynchronize()[0])


def device_attribute(ordinal: int, name: str) -> int:
    attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, ordinal))


def device_name(ordinal: int) -> str:
    return bytes(call("cuDeviceGetName", 256, ordinal)).partition(b"\0")[0].decode()


def device_facts(ordinal: int) -> Device:
    return as_switched(_card_facts(ordinal))


def as_switched(device: Device) -> Device:
    """Enable the Hopper kernels for a device, if it can run them and the environment asks for them."""
    return replace(device, hopper=True) if hopper_switch() and device.architecture == 90 else device


def hopper_switch() -> bool | None:
    """Read KVPLUG_CUDA_HOPPER, or return None if it is not set. Only 0 and 1 pass, so that "off" cannot turn it on."""
    value = os.environ.get(HOPPER_SWITCH, "")
    if value not in ("", "0", "1"):
        raise KvplugError(f"{HOPPER_SWITCH} is {value!r}, but must be 1 for the Hopper kernels, or 0.")
    return value == "1" if value else None


@cache
def _card_facts(ordinal: int) -> Device:
    major, minor = (device_attribute(ordinal, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    count, l2_bytes = (device_attribute(ordinal, name) for name in ("MULTIPROCESSOR_COUNT", "L2_CACHE_SIZE"))
    # Read once, since a process sizes its workspaces for the plans that it has seen.
    return tuning.applied(Device(10 * major + minor, count, l2_bytes), device_name(ordinal))


def current_device() -> int | None:
    """Return the device of this thread's context, or None if it has no context."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else None


def default_device() -> int:
    return current_device() or 0


def context_id() -> int:
    """Return the current context's id. Unlike a handle, an id is never reused for another context."""
    return int(call("cuCtxGetId", call("cuCtxGetCurrent")))


@contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make a device's context current: the caller's if it is on that device, or else the primary one, as torch does."""
    if current_device() == ordinal:
        yield
        return
    call("cuCtxPushCurrent", _primary_context(ordinal))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@cache
def _primary_context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", ordinal)


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _failure(driver: Any, function: str, status: Any) -> str:
    unknown, text = driver.cuGetErrorString(status)
    return f"{function} failed with {status.name}" + ("." if unknown else f": {text.decode(errors='replace')}.")

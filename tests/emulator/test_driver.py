"""The driver's API, through cuda-python."""

import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

import emulator
from emulator.harness import DriverError, call, compile_cubin, compile_kernel, download, launch, load_kernel, upload

ADD = 'extern "C" __global__ __launch_bounds__(64) void kernel(int* data, int step) { data[threadIdx.x] += step; }'
GLOBAL_MODE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def fails(status):
    return pytest.raises(DriverError, match=f"^{status}")


def zeros():
    return np.zeros(32, np.int32)


def device_attribute(name, device):
    return call(driver.cuDeviceGetAttribute, getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)


def pointer_attribute(name, pointer):
    return int(
        call(driver.cuPointerGetAttribute, getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), pointer)
    )


@pytest.mark.parametrize("architecture", emulator.CARDS)
def test_each_card_enforces_the_shared_memory_that_it_reports(use_card, architecture):
    use_card(architecture)
    device, kernel = call(driver.cuCtxGetDevice), compile_kernel(ADD, architecture)
    limit = device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", device)

    assert call(driver.cuDeviceGetName, 64, device).startswith(f"PTX emulator sm_{architecture}\0".encode())
    assert [device_attribute(f"COMPUTE_CAPABILITY_{part}", device) for part in ("MAJOR", "MINOR")] == [
        *divmod(architecture, 10)
    ]
    launch(kernel, zeros(), 1, shared_bytes=48 << 10)
    with fails("INVALID_VALUE.*opt-in"):
        launch(kernel, zeros(), 1, shared_bytes=(48 << 10) + 1)
    with fails("INVALID_VALUE"):
        call(driver.cuFuncSetAttribute, kernel, SHARED_LIMIT, limit + 1)
    call(driver.cuFuncSetAttribute, kernel, SHARED_LIMIT, limit)
    launch(kernel, zeros(), 1, shared_bytes=limit)


@pytest.mark.parametrize("shape", [{"grid": 0}, {"grid": (1, 65536)}, {"block": 65}, {"block": (1, 1, 0)}])
def test_launch_limits(shape):
    with fails("INVALID_VALUE"):
        launch(compile_kernel(ADD), zeros(), 1, **shape)


def test_a_required_block_size():
    kernel = load_kernel(b".version 8.0\n.target sm_80\n.entry kernel() .reqntid 64 { ret; }")
    launch(kernel, block=64)
    with fails("INVALID_VALUE.*must be"):
        launch(kernel, block=32)


def test_overlapping_launches_need_sm_90(use_card):
    use_card(80)
    with fails("NOT_SUPPORTED"):
        launch(compile_kernel(ADD, 80), zeros(), 1, overlapping=True)


@pytest.mark.parametrize(("built_for", "runs_on"), [(80, {80, 86, 89}), (89, {89}), ("90a", {90}), ("100f", {100})])
def test_a_cubin_loads_on_its_own_family_alone(use_card, built_for, runs_on):
    for architecture in emulator.CARDS:
        use_card(architecture)
        status = driver.cuModuleLoadData(compile_cubin(ADD, built_for))[0]
        assert status.name == ("CUDA_SUCCESS" if architecture in runs_on else "CUDA_ERROR_NO_BINARY_FOR_GPU")


def test_bad_images():
    cubin = compile_cubin(ADD)
    for image in (b"not a kernel", cubin[:4] + bytes(100), cubin[:200].ljust(len(cubin), b"\0")):
        with fails("INVALID_IMAGE"):
            load_kernel(image)
    with fails("NOT_SUPPORTED.*-lineinfo"):
        load_kernel(compile_cubin(ADD, options=()))
    with fails("NOT_FOUND"):
        load_kernel(cubin, "absent")


def test_unknown_functions_are_not_supported():
    with fails("NOT_SUPPORTED"):
        call(driver.cuMemAllocManaged, 4, 1)


def test_contexts_are_a_stack_for_each_thread(use_card):
    first, kernel, second = call(driver.cuCtxGetCurrent), compile_kernel(ADD), use_card(90)
    assert call(driver.cuCtxGetId, first) != call(driver.cuCtxGetId, second)
    with fails("INVALID_HANDLE"):
        launch(kernel, zeros(), 1)
    with ThreadPoolExecutor(1) as pool, fails("INVALID_CONTEXT"):
        pool.submit(upload, zeros()).result()

    call(driver.cuCtxPushCurrent, first)
    launch(kernel, zeros(), 1)
    assert int(call(driver.cuCtxPopCurrent)) == int(first)
    assert int(call(driver.cuCtxGetCurrent)) == int(second)


def test_threads_share_a_context():
    context, data = call(driver.cuCtxGetCurrent), upload(zeros())
    kernel = compile_kernel(ADD)
    with ThreadPoolExecutor(4, initializer=driver.cuCtxSetCurrent, initargs=[context]) as pool:
        list(pool.map(lambda step: launch(kernel, data, step), range(200)))
    assert (download(data, 32) == sum(range(200))).all()


def test_a_primary_context_is_shared_and_outlives_one_release():
    device = emulator.CARDS[75]
    context, again = (call(driver.cuDevicePrimaryCtxRetain, device) for _ in range(2))
    call(driver.cuCtxPushCurrent, context)
    data = upload(zeros())
    call(driver.cuCtxPopCurrent)

    call(driver.cuDevicePrimaryCtxRelease, device)
    assert pointer_attribute("CONTEXT", data) == int(again)
    call(driver.cuDevicePrimaryCtxRelease, device)


def test_memory_dies_with_its_context():
    context, data = call(driver.cuCtxCreate, None, 0, 0), upload(zeros())
    call(driver.cuCtxDestroy, context)
    with fails("INVALID_VALUE"):
        pointer_attribute("CONTEXT", data)


def test_large_allocations_cost_what_is_touched(use_card):
    use_card(86)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    base = int(call(driver.cuMemAlloc, 40 << 30))
    end = driver.CUdeviceptr(base + (40 << 30) - 128)
    call(driver.cuMemsetD32, end, 5, 32)
    launch(load_kernel(compile_cubin(ADD, 80)), end, 2)

    assert (download(end, 32) == 7).all()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20  # KiB
    assert base % 256 == 0
    names = ["RANGE_START_ADDR", "RANGE_SIZE", "DEVICE_ORDINAL", "MEMORY_TYPE"]
    assert [pointer_attribute(name, end) for name in names] == [base, 40 << 30, emulator.CARDS[86], 2]
    with fails("INVALID_VALUE"):
        download(end, 33)
    for size in (40 << 30, 1 << 63):
        with fails("OUT_OF_MEMORY"):
            call(driver.cuMemAlloc, size)


def test_registered_arrays_are_used_in_place():
    array, kernel = zeros(), compile_kernel(ADD)
    call(driver.cuMemHostRegister, array.ctypes.data, array.nbytes, 2)
    pointer = call(driver.cuMemHostGetDevicePointer, array.ctypes.data, 0)

    launch(kernel, pointer, 3)
    assert (array == 3).all()
    with fails("ILLEGAL_ADDRESS"):
        launch(kernel, pointer, 3, block=33)
    with fails("HOST_MEMORY_ALREADY_REGISTERED"):
        call(driver.cuMemHostRegister, array.ctypes.data + 64, 4, 2)
    call(driver.cuMemHostUnregister, array.ctypes.data)
    with fails("ILLEGAL_ADDRESS"):
        launch(kernel, pointer, 3)


def create_pool():
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    pool = call(driver.cuMemPoolCreate, properties)
    call(
        driver.cuMemPoolSetAttribute,
        pool,
        driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        driver.cuuint64_t(1 << 30),
    )
    return pool


def test_a_graph_runs_at_each_replay_and_not_before():
    kernel, data, pool = compile_kernel(ADD), upload(zeros()), create_pool()
    stream, side, event = call(driver.cuStreamCreate, 1), call(driver.cuStreamCreate, 1), call(driver.cuEventCreate, 0)
    call(driver.cuStreamBeginCapture, stream, GLOBAL_MODE)
    scratch = call(driver.cuMemAllocFromPoolAsync, 128, pool, stream)
    call(driver.cuMemcpyDtoDAsync, scratch, data, 128, stream)
    call(driver.cuEventRecord, event, stream)
    call(driver.cuStreamWaitEvent, side, event, 0)
    launch(kernel, scratch, 5, stream=side)
    call(driver.cuEventRecord, event, side)
    call(driver.cuStreamWaitEvent, stream, event, 0)
    call(driver.cuMemcpyDtoDAsync, data, scratch, 128, stream)
    call(driver.cuMemsetD32Async, data, 1, 1, stream)
    call(driver.cuMemFreeAsync, scratch, stream)
    assert call(driver.cuStreamIsCapturing, side) == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    graph = call(driver.cuStreamEndCapture, stream)
    executable = call(driver.cuGraphInstantiate, graph, 0)
    call(driver.cuGraphDestroy, graph)

    assert not download(data, 32).any()
    for replays in (1, 2):
        call(driver.cuGraphLaunch, executable, stream)
        assert download(data, 32).tolist() == [1] + [5 * replays] * 31
    call(driver.cuMemFree, data)
    with fails("INVALID_VALUE"):
        call(driver.cuGraphLaunch, executable, stream)
    call(driver.cuGraphExecDestroy, executable)


@pytest.mark.parametrize(
    ("operation", "status"),
    [
        (lambda stream, data: call(driver.cuStreamSynchronize, stream), "UNSUPPORTED"),
        (lambda stream, data: call(driver.cuCtxSynchronize), "UNSUPPORTED"),
        (lambda stream, data: call(driver.cuMemAlloc, 4), "UNSUPPORTED"),
        (lambda stream, data: call(driver.cuMemFree, data), "UNSUPPORTED"),
        (lambda stream, data: download(data, 1), "IMPLICIT"),
    ],
)
def test_what_cannot_be_captured_invalidates_the_capture(operation, status):
    stream, data = call(driver.cuStreamCreate, 0), upload(zeros())
    call(driver.cuStreamBeginCapture, stream, GLOBAL_MODE)

    with fails(f"STREAM_CAPTURE_{status}"):
        operation(stream, data)
    with fails("STREAM_CAPTURE_INVALIDATED"):
        call(driver.cuMemsetD8Async, data, 0, 1, stream)
    with fails("STREAM_CAPTURE_INVALIDATED"):
        call(driver.cuStreamEndCapture, stream)
    operation(stream, data)


def test_events_time_the_work_between_them():
    start, end = call(driver.cuEventCreate, 0), call(driver.cuEventCreate, 0)
    call(driver.cuEventRecord, start, 0)
    with fails("INVALID_HANDLE"):
        call(driver.cuEventElapsedTime, start, end)
    launch(compile_kernel(ADD), zeros(), 1)
    call(driver.cuEventRecord, end, 0)
    call(driver.cuEventSynchronize, end)
    assert call(driver.cuEventElapsedTime, start, end) > 0


def test_a_child_process_finds_the_library_in_its_folder():
    script = """from cuda.bindings.driver import *
print(cuDeviceGetCount()[0].name, cuInit(0)[0].name, cuDriverGetVersion()[1])"""
    environment = {**os.environ, "LD_LIBRARY_PATH": str(emulator.library_folder())}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["CUDA_ERROR_NOT_INITIALIZED", "CUDA_SUCCESS", "13000"]

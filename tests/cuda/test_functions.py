"""kvplug.cuda, as a user of another array library meets it."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import emulator
import kvplug.cuda
from kvplug import KvplugError
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph
from kvplug.cuda.launch import CacheCopyWarning
from kvplug.cuda.memory import uploaded
from kvplug.cuda.run import run_op
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, INT8
from kvplug.ops import OPS
from kvplug.testing import gpu_cases
from kvplug.testing.backends import OnGpu, reference
from kvplug.testing.gpu_cases import GPU_CASES, TORCH_CASES
from kvplug.testing.inputs import attention_inputs, merge_inputs, write_inputs
from kvplug.testing.judge import assert_close, assert_same
from support.backends import bits
from support.device import Foreign, attend, finished, foreign, python, with_outputs

OP = "XQAAttention"


def step(lengths=(300, 20), counts=None, **shape):
    return attention_inputs(lengths, counts, **{"heads": (8, 2), "sizes": (64, 64), "dtype": FLOAT16} | shape)


def test_a_write_then_attention_then_a_merge(cuda):
    writing, merging, inputs = write_inputs(cache=FLOAT8), merge_inputs(BFLOAT16), attention_inputs([40, 9])
    arrays = foreign(writing)
    kvplug.cuda.reshape_and_cache(**arrays, k_scales=[0.5, 0.25])
    expected = reference("ReshapeAndCache", writing, k_scales=[0.5, 0.25])
    assert_same([arrays["key_cache"].get(), arrays["value_cache"].get()], expected)

    assert_close(attend(inputs, window=7), reference(OP, inputs, window=7, return_lse=1))

    outputs = foreign({"output": merging["output_a"], "lse": merging["lse_a"]})
    kvplug.cuda.merge_attention(**foreign(merging), **outputs)
    assert_close([array.get() for array in outputs.values()], reference("MergeAttention", merging))


def test_one_cache_is_written_without_saying_has_value(cuda):
    inputs = dict(list(write_inputs().items())[:3])
    arrays = foreign(inputs)
    kvplug.cuda.reshape_and_cache(*arrays.values())
    assert_same([arrays["key_cache"].get()], reference("ReshapeAndCache", inputs, has_value=0))


def test_a_cache_bound_elsewhere_is_copied_first(cuda):
    inputs = write_inputs()
    outputs = [uploaded(0 * inputs[name]) for name in ("key_cache", "value_cache")]
    with pytest.warns(CacheCopyWarning):
        run_op(OPS["ReshapeAndCache"], [*map(uploaded, inputs.values())], outputs, {})
    assert_same([output.download() for output in outputs], reference("ReshapeAndCache", inputs))


class Mapped:
    """torch's own DLPack capsule, of host memory that the device can reach."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, **versions):
        self.streams.append(stream)
        return self.tensor.__dlpack__(**versions)


class OldMapped(Mapped):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream)


@contextmanager
def mapped(arrays, kind=Mapped):
    tensors = {name: torch.from_numpy(a.view("u1")).view(getattr(torch, a.dtype.name)) for name, a in arrays.items()}
    for array in arrays.values():
        driver.call("cuMemHostRegister", array.ctypes.data, array.nbytes, 0)
    try:
        yield {name: kind(tensor) for name, tensor in tensors.items()}
    finally:
        for array in arrays.values():
            driver.call("cuMemHostUnregister", array.ctypes.data)


@pytest.mark.parametrize("kind", [Mapped, OldMapped])
def test_dlpack_capsules(emulated, kind):
    inputs = step(dtype=BFLOAT16, cache=FLOAT8)
    arrays = with_outputs(inputs)
    with driver.on_device(0), mapped(arrays, kind) as tensors:
        kvplug.cuda.xqa_attention(**tensors)
        # Joining the producer's stream to another would end a capture, and has no use in asking for a size.
        Graph(lambda stream: kvplug.cuda.xqa_attention(**tensors, stream=stream))
        kvplug.cuda.xqa_workspace_bytes(**{name: tensors[name] for name in inputs})
        assert tensors["query"].streams == [1, -1, -1]
        tensors["query"].tensor = tensors["query"].tensor.transpose(0, 1)
        with pytest.raises(KvplugError, match=r"query has shape \[8, 2, 64\] and strides \[64, 512, 1\]"):
            kvplug.cuda.xqa_attention(**tensors)
    assert_same([arrays["output"], arrays["lse"]], emulated(OP, inputs, return_lse=1))


@pytest.mark.parametrize("name", GPU_CASES | TORCH_CASES)
def test_case(cuda, monkeypatch, name):
    if name in TORCH_CASES and not torch.cuda.is_available():
        pytest.skip("torch has no GPU here")
    if not emulator.real_gpu():
        monkeypatch.setattr(gpu_cases, "REPLAYS", 1)  # the emulator finds races by other means
    (GPU_CASES | TORCH_CASES)[name](cuda)


@pytest.mark.parametrize(
    "dress",
    [
        int,
        lambda stream: stream,
        lambda stream: SimpleNamespace(cuda_stream=int(stream)),
        lambda stream: SimpleNamespace(ptr=int(stream)),
        lambda stream: SimpleNamespace(__cuda_stream__=lambda: (0, int(stream))),
    ],
    ids=["handle", "cuda-python", "torch", "cupy", "protocol"],
)
def test_work_goes_on_the_given_stream(cuda, dress):
    inputs = step()
    expected, arrays = attend(inputs), foreign(with_outputs(inputs))
    graph = Graph(lambda stream: kvplug.cuda.xqa_attention(**arrays, stream=dress(driver.bindings().CUstream(stream))))
    assert (arrays["output"].get() == 1).all()
    graph.launch(0)
    assert_same([arrays["output"].get(), arrays["lse"].get()], expected)


def test_an_arrays_own_stream_is_waited_for(cuda, monkeypatch):
    inputs, calls, call = step(), [], driver.call
    producer = int(driver.call("cuStreamCreate", 1))
    arrays = foreign(with_outputs(inputs)) | {"query": Foreign(inputs["query"], stream=producer)}
    monkeypatch.setattr(driver, "call", lambda *arguments: calls.append(arguments) or call(*arguments))
    kvplug.cuda.xqa_attention(**arrays)
    ((_, event, recorded_on),) = [entry for entry in calls if entry[0] == "cuEventRecord"]
    assert recorded_on == producer
    assert ("cuStreamWaitEvent", 0, event, 0) in calls


def test_a_context_of_the_callers_own_is_used_and_kept(cuda):
    expected = attend(step())
    for _ in range(2):  # the second context may get the first one's handle
        context = driver.call("cuCtxCreate", None, 0, 0)
        try:
            assert_same(attend(step()), expected)
            assert int(driver.call("cuCtxGetCurrent")) == int(context)
        finally:
            driver.call("cuCtxDestroy", context)


def test_threads_with_no_context_work_and_get_none(cuda):
    expected = attend(step())

    def run(arrays):
        kvplug.cuda.xqa_attention(**arrays)
        return driver.current_device()

    calls = [foreign(with_outputs(step())) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, calls)) == [None] * 4
    for arrays in calls:
        np.testing.assert_array_equal(bits(arrays["output"].get()), bits(expected[0]))


def moved(array, distance):
    """Its start is `distance` bytes into an allocation."""
    buffer = Foreign(np.zeros(array.nbytes + distance, np.uint8))
    shifted = Foreign(array, data=(buffer.view.address + distance, False))
    shifted.buffer = buffer
    return shifted


def read_only(array):
    array = Foreign(array)
    array.__cuda_array_interface__["data"] = (array.view.address, True)
    return array


REFUSALS = {
    "query is a null pointer": lambda a, _: {"query": Foreign(a["query"], data=(0, False))},
    "seq_lens is at 0x.*2, but must be aligned to 4 bytes": lambda a, _: {"seq_lens": moved(a["seq_lens"], 2)},
    "key_cache is at 0x.*8, but must be aligned to 16 bytes": lambda a, _: {"key_cache": moved(a["key_cache"], 8)},
    "output is at 0x.*2, but must be aligned to 16 bytes": lambda a, _: {"output": moved(a["output"], 2)},
    "workspace is at 0x.*4, but must be aligned": lambda *_: {"workspace": moved(np.zeros(2**23, INT8), 4)},
    "query is at 0x.*, which is not memory that CUDA knows": lambda a, _: {
        "query": Foreign(a["query"], data=(a["query"].ctypes.data, False))
    },
    "query is not in a GPU's memory": lambda a, _: {"query": a["query"]},
    "seq_lens is a list, but must have __dlpack__": lambda *_: {"seq_lens": [300, 20]},
    "key_cache is missing": lambda *_: {"key_cache": None},
    "output is missing": lambda *_: {"output": None},
    r"value_cache has .* strides \[8192, 256, 128, 2\], but must be dense": lambda a, _: {
        "value_cache": Foreign(a["value_cache"], strides=(8192, 256, 128, 2))
    },
    "seq_lens is int64, but must be int32": lambda *_: {"seq_lens": Foreign(np.array([300, 20]))},
    "seq_lens is >i4, but must be int32": lambda *_: {"seq_lens": Foreign(np.array([300, 20], ">i4"))},
    r"output is float32 \[2, 8, 64\], but must be float16 \[2, 8, 64\]": lambda a, _: {
        "output": Foreign(a["output"].astype(np.float32))
    },
    "lse is given, but return_lse is 0": lambda *_: {"return_lse": 0},
    "lse is missing": lambda *_: {"return_lse": 1, "lse": None},
    "output is read-only": lambda a, _: {"output": read_only(a["output"])},
    "output overlaps query": lambda _, arrays: {"output": arrays["query"]},
    r"workspace has 16 bytes, but these shapes need \d+": lambda *_: {"workspace": Foreign(np.zeros(16, INT8))},
    "stream is 'default', but must be a CUDA stream": lambda *_: {"stream": "default"},
    "there is no attribute windw": lambda *_: {"windw": 3},
    "attribute window is 4.0, but must be of type int": lambda *_: {"window": 4.0},
    "num_blocks times block_size is 2147483648, but on a GPU it can be at most 2147483647": lambda a, _: {
        name: Foreign(a[name], shape=(2**27, 16, 2, 64)) for name in ("key_cache", "value_cache")
    },
}


@pytest.mark.parametrize("words", REFUSALS)
def test_bad_arguments_are_refused(cuda, words):
    on_host = with_outputs(step())
    arrays = foreign(on_host)
    with pytest.raises(KvplugError, match=f"^XQAAttention: {words}"):
        kvplug.cuda.xqa_attention(**arrays | REFUSALS[words](on_host, arrays))
    assert (arrays["output"].get() == 1).all()


def test_arrays_on_two_devices_are_refused(emulated):
    with driver.on_device(0):
        arrays = foreign(with_outputs(step()))
    with driver.on_device(1):
        arrays["lse"] = Foreign(np.ones((2, 8), np.float32))
    with pytest.raises(KvplugError, match="output is on device 0 and lse is on device 1"):
        kvplug.cuda.xqa_attention(**arrays)


def test_an_old_card_is_refused(emulated):
    with pytest.raises(KvplugError, match="The card is sm_75, but the kernels need sm_80"):
        OnGpu(emulator.CARDS[75])(OP, step())


def test_a_driver_error_names_the_op_and_the_call(emulated):
    with driver.on_device(0):
        arrays = foreign(with_outputs(step()))
        # The interface claims more memory than there is behind it.
        arrays["query"] = Foreign(np.zeros(8, FLOAT16), shape=(2, 8, 64))
        with pytest.raises(
            KvplugError, match=r"^XQAAttention: cuLaunchKernelEx failed with CUDA_ERROR_ILLEGAL_ADDRESS"
        ):
            kvplug.cuda.xqa_attention(**arrays)


def test_an_in_place_write_warns_of_nothing(cuda):
    with warnings.catch_warnings(action="error"):
        kvplug.cuda.reshape_and_cache(**foreign(write_inputs()))


TRY = """
import kvplug
try:
    kvplug.cuda.merge_attention(*range(4), output=4, lse=5, stream=0)
except kvplug.KvplugError as error:
    print(error)
"""


def test_a_missing_binding_says_what_to_install():
    assert re.search("'cuda' extra, or run: pip install cuda-bindings", finished(python(TRY, without=("cuda",)))[0])


def test_a_missing_driver_or_card_is_named():
    printed, _ = finished(python(TRY, driver=False, CUDA_VISIBLE_DEVICES=""))
    assert re.search("needs an NVIDIA GPU.*(There is no NVIDIA driver|CUDA_ERROR_NO_DEVICE)", printed)

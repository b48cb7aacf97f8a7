"""The self-test's cases on the NEON kernels."""

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

import arm
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, INT8
from kvplug.ops import OPS
from kvplug.ops.checks import check_call
from kvplug.ops.cpu import CPU_OPS
from kvplug.ops.schema import TensorSpec
from kvplug.testing.cases import CASES, TYPE_PAIRS
from kvplug.testing.inputs import attention_inputs
from kvplug.testing.judge import check
from kvplug.testing.recurrent_cases import RECURRENT_CASES
from ops import test_reshape_and_cache as conversions

pytestmark = pytest.mark.skipif(not arm.is_installed(), reason=f"it needs {arm.COMPILER} and {arm.EMULATOR}")

NAMES = [name for name in CASES if "past 32 bits" not in name]  # those would send gigabytes down the pipe
SAMPLE = [name for name in NAMES if name.startswith(("ReshapeAndCache", "MergeAttention"))]
SAMPLE += [name for name in RECURRENT_CASES if "float32" in name and "256" not in name]


def counted(items):
    return " ".join(map(str, [len(items), *items]))


class OnArm:
    """A request is a line that describes a node, and then the memory of its tensors. host.cpp sends that back."""

    def __init__(self, host):
        self.host, self.kernels = host, host.stdout.readline().decode().strip()

    def __call__(self, op, inputs, **attributes):
        schema = (OPS | CPU_OPS)[op]
        call = check_call(schema, [TensorSpec(array.dtype, array.shape) for array in inputs.values()], attributes)
        outputs = [
            inputs[tensor.updates] if tensor.updates else np.full(call.shape(tensor), 77, spec.dtype)
            for tensor, spec in zip(schema.outputs, call.outputs, strict=False)
        ]
        memory, offsets = bytearray(), {}
        for array in {id(array): array for array in (*inputs.values(), *outputs)}.values():
            offsets[id(array)] = len(memory)
            memory += array.tobytes() + bytes(-array.nbytes % 16)

        words = [op]
        for kind in (int, float):
            names = [each.name for each in schema.attributes if each.name in attributes and each.kind is kind]
            words += [counted(names), *(counted(np.ravel(attributes[name])) for name in names)]
        for side in (inputs.values(), outputs):
            words.append(
                counted([f"{np_dtype_to_tensor_dtype(x.dtype)} {counted(x.shape)} {offsets[id(x)]}" for x in side])
            )
        self.host.stdin.write(f"{' '.join(words)} {len(memory)}\n".encode() + memory)
        self.host.stdin.flush()

        failure, memory = self.host.stdout.readline(), self.host.stdout.read(len(memory))
        assert failure == b"\n", failure or "the host has stopped"
        for array in outputs:
            array[...] = np.frombuffer(memory, array.dtype, array.size, offsets[id(array)]).reshape(array.shape)
        return outputs


def _on_arm(shipped):
    with arm.start_host(shipped) as host:
        yield OnArm(host)


@pytest.fixture(scope="module")
def quick():
    yield from _on_arm(shipped=False)


@pytest.fixture(scope="module")
def shipped():
    yield from _on_arm(shipped=True)


def test_neon_is_the_default(quick):
    assert quick.kernels == "neon"


@pytest.mark.parametrize("name", SAMPLE)
def test_case(quick, name):
    CASES[name](quick)


@pytest.mark.parametrize("dtype, cache", TYPE_PAIRS, ids=str)
def test_decode_drafts_and_prefill(quick, dtype, cache):
    inputs = attention_inputs([135, 20, 30], [1, 4, 30], heads=(5, 1), sizes=(32, 21), dtype=dtype, cache=cache)
    check(quick, "XQAAttention", inputs, scale=0.01, return_lse=1)


@pytest.mark.parametrize("cache", [None, FLOAT16, BFLOAT16, INT8, FLOAT8], ids=str)
def test_each_small_count_of_rows(quick, cache):
    inputs = attention_inputs([20] * 8, range(1, 9), heads=(2, 2), sizes=(48, 32), cache=cache)
    check(quick, "XQAAttention", inputs, scale=0.01)


@pytest.mark.parametrize("cache", [FLOAT16, BFLOAT16, FLOAT8, INT8], ids=str)
def test_every_stored_value_is_read_back(quick, cache):
    conversions.test_attention_reads_back_every_stored_value(quick, cache)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_case_as_shipped(shipped, name):
    CASES[name](shipped)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cache", [FLOAT16, BFLOAT16, FLOAT8, INT8], ids=str)
def test_rounding_as_shipped(shipped, cache):
    conversions.test_rounding_at_and_beside_every_tie(shipped, cache)

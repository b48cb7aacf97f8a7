"""What differs between architectures, and between runs on one."""

import numpy as np
import pytest

import emulator
from kvplug import KvplugError
from kvplug.cuda import compiler, cubins, launch
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32
from kvplug.testing.backends import OnGpu, reference
from kvplug.testing.cases import CASES, attend
from kvplug.testing.inputs import attention_inputs, ints
from kvplug.testing.judge import assert_same, check
from support.backends import bits

OP = "XQAAttention"


@pytest.mark.parametrize(
    "architecture, name",
    [
        (80, "decode, size 128 over fp8"),
        (80, "mixed step, size 128"),
        (86, "decode, size 256"),
        (89, "decode, size 128 over fp8"),
        (100, "decode, size 128"),
        (120, "decode, size 128"),
        pytest.param(86, "mixed step, size 256", marks=pytest.mark.exhaustive),
        pytest.param(89, "drafts, size 128", marks=pytest.mark.exhaustive),
        pytest.param(100, "trees in a window, float32", marks=pytest.mark.exhaustive),
        pytest.param(120, "trees in a window, float16", marks=pytest.mark.exhaustive),
    ],
)
def test_other_cards(emulated, architecture, name):
    CASES[f"{OP}: {name}"](OnGpu(emulator.CARDS[architecture]))


@pytest.mark.parametrize(
    "architecture, name",
    [(80, "MLAPrefill: all float8_e4m3fn"), (80, "MLADecode: 128 heads"), (86, "MLADecode: decode, float16")],
)
def test_mla_on_other_cards(emulated, architecture, name):
    CASES[name](OnGpu(emulator.CARDS[architecture]))


def test_fp8_without_its_instructions(emulated):
    ampere, ties = OnGpu(emulator.CARDS[80]), np.arange(2**13, dtype=np.uint32) << 19
    key = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32).reshape(1, 1, -1)
    inputs = {"key": key, "key_cache": np.zeros((1, *key.shape), FLOAT8), "slot_mapping": ints([0])}
    check(ampere, "ReshapeAndCache", inputs, has_value=0)

    inputs = attention_inputs([1], heads=(1, 1), sizes=(1, 256), cache=FLOAT8)
    inputs["value_cache"][:] = np.arange(256, dtype=np.uint8).view(FLOAT8)
    assert_same(ampere(OP, inputs), reference(OP, inputs))


@pytest.mark.parametrize("exponent", [-100, -20, 20, 100])
def test_bfloat16_queries_outside_float16s_range_over_fp8(cuda, exponent):
    inputs = attention_inputs([200, 9], heads=(8, 2), sizes=(64, 64), dtype=BFLOAT16, cache=FLOAT8)
    inputs["query"][:, 1:] *= BFLOAT16.type(2.0**exponent)
    inputs["query"][:, 0] = 0
    check(cuda, OP, inputs, scale=2.0 ** (-3 - exponent), return_lse=1)


def test_small_weights_beside_a_sink_token_still_count(cuda):
    inputs = attention_inputs([48], heads=(8, 2), sizes=(64, 64), block_size=48, dtype=BFLOAT16, cache=FLOAT8)
    keys, values = (inputs[name][inputs["block_table"][0, 0]] for name in ("key_cache", "value_cache"))
    inputs["query"][:], keys[:], values[:] = 1, 0, 448
    keys[0], values[0] = 2.25, 0
    check(cuda, OP, inputs)


@pytest.mark.parametrize("scale", [5e6, 1e20])
def test_huge_scores_give_no_nan(cuda, scale):
    attend(cuda, lengths=[200, 9], attributes={"scale": scale})


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_results_do_not_depend_on_the_order_of_blocks(emulated, dtype):
    inputs = attention_inputs([2000, 900], heads=(8, 2), sizes=(64, 64), dtype=dtype)
    expected = emulated(OP, inputs, return_lse=1)
    for seed in range(3):
        with emulator.block_order(seed):
            for got, want in zip(emulated(OP, inputs, return_lse=1), expected, strict=True):
                np.testing.assert_array_equal(bits(got), bits(want))


@pytest.mark.parametrize(
    "file, right, wrong",
    [
        ("attention/tensor_attention.cu", "kWarps == kKeyWarps ? __syncwarp() : __syncthreads();", ""),
        ("ptx.cuh", "atom.acq_rel.gpu", "atom.relaxed.gpu"),
        ("attention/tensor_attention.cu", "follow_previous_launch();", ""),
    ],
    ids=["barrier", "fence", "wait"],
)
def test_the_emulator_would_notice_a_mistake_in_the_real_kernel(emulated, monkeypatch, file, right, wrong):
    files = compiler.sources()
    assert right.encode() in files[file]
    monkeypatch.setitem(files, file, files[file].replace(right.encode(), wrong.encode()))
    monkeypatch.setattr(launch, "cubin", cubins.cubin.__wrapped__)
    with pytest.raises(KvplugError, match="CUDA_ERROR_LAUNCH_FAILED"):
        attend(emulated, lengths=[20000])

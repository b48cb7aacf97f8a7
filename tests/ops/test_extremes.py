"""Extreme attributes, indices, sizes and buffers give a result or an error, and never a crash or a stray access."""

import math
import os

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from onnx import TensorProto

from kvplug import KvplugError
from kvplug.dtypes import FLOAT16, FLOAT32
from kvplug.ops import OPS
from kvplug.ops.checks import check_arrays
from kvplug.ops.schema import FLOAT32_MAX, INDEX, INT32_MAX
from kvplug.ort import create_session
from kvplug.ort.binding import run_bound
from kvplug.ort.session import translate_errors
from kvplug.testing.backends import OnCpu, one_node_model, reference
from kvplug.testing.inputs import attention_inputs, ints, write_inputs
from kvplug.testing.judge import allowance_for, assert_close, check
from support.attention import both_cuda_kernels
from support.drawn_calls import DrawnCall, calls, one_of
from support.examples import drawing_options, efforts, examples
from support.extremes import GOOD_CALLS, holding, out_of_range, specs_of
from support.guarded import JUNK, guarded

WRITE, ATTEND = "ReshapeAndCache", "XQAAttention"
IN_RANGE = {int: [INT32_MAX, 0, 1, 2**16, 2**30], float: [FLOAT32_MAX, -FLOAT32_MAX, 1e-45, 1e-20, 1e20, -0.0]}


@pytest.mark.parametrize("backend", [reference, guarded(OnCpu())], ids=["python", "native"])
@pytest.mark.parametrize("op", GOOD_CALLS)
def test_every_attribute_refuses_values_out_of_its_range(backend, op):
    for words, call in out_of_range(op):
        with pytest.raises(KvplugError, match=f"{op}: {words}"):
            call.on(backend)


def outcome(backend, call):
    """The outputs, or None for a refusal."""
    try:
        with np.errstate(all="ignore"):
            return call.on(backend)
    except KvplugError:
        return None


@efforts
@pytest.mark.parametrize("op", GOOD_CALLS)
def test_attributes_at_the_ends_of_their_ranges_are_refused_or_write_every_row(kernels, op, effort):
    @examples(kernels, effort * 20)
    def _(draw):
        call = draw(calls(op, **drawing_options(kernels) | {"longest": 20}))
        attribute = draw(one_of(*OPS[op].attributes))
        call = holding(call, attribute, draw(one_of(*IN_RANGE[attribute.kind])), at=draw(one_of(0, 1)))
        outputs = outcome(guarded(kernels), call)
        if outputs and call.attributes.get("return_lse"):
            assert (outputs[1] != JUNK).all()
        # A GPU has limits of its own, and does not refuse the bad blocks that a wider window reaches.
        if isinstance(kernels, OnCpu):
            assert bool(outputs) == bool(outcome(reference, call))


@both_cuda_kernels
@pytest.mark.parametrize("harmless", [{"softcap": FLOAT32_MAX}, {"sinks": [-FLOAT32_MAX] * 4}], ids=["cap", "sink"])
def test_the_largest_cap_and_the_lowest_sink_change_nothing(backend, dtype, harmless):
    inputs = attention_inputs([70, 5], sizes=(64, 64), dtype=dtype)
    outputs, expected = backend(ATTEND, inputs, return_lse=1, **harmless), reference(ATTEND, inputs, return_lse=1)
    assert_close(outputs, expected, allowance_for(backend, ATTEND, inputs, {}))


@efforts
@pytest.mark.parametrize("op", GOOD_CALLS)
def test_any_indices_are_refused_as_by_the_reference_or_give_its_result(kernels, op, effort):
    if not isinstance(kernels, OnCpu):
        pytest.skip("a GPU cannot refuse: see cuda/test_bad_indices.py")

    @examples(kernels, effort * 25)
    def _(draw):
        call = draw(calls(op, longest=20))
        # What was never to be read may be now.
        inputs = {name: np.where(array == array, array, 0).astype(array.dtype) for name, array in call.inputs.items()}
        names = [tensor.name for tensor in OPS[op].inputs if tensor.group is INDEX and tensor.name in inputs]
        if (indices := inputs[draw(one_of(*names))].reshape(-1)).size:
            at = draw(st.integers(0, indices.size - 1))
            near = [min(max(int(indices[at]) + step, -INT32_MAX), INT32_MAX) for step in (1, -1, 16)]
            indices[at] = draw(one_of(*near, -1, 0, -(2**31), INT32_MAX))
        if outcome(reference, call := call.given(**inputs)):
            check(guarded(kernels), op, inputs, **call.attributes)
        else:
            assert not outcome(guarded(kernels), call)


def test_empty_tensors_may_have_any_other_sizes(kernels):
    """No memory stands behind such sizes, so nothing may be allocated by them."""
    huge = np.empty((0, 2**15, 2**15, 2**15), FLOAT32)
    write = {"key": huge[:, 0], "key_cache": huge, "slot_mapping": ints([])}
    assert kernels(WRITE, write, has_value=0)[0].shape == huge.shape
    cache = np.empty((0, INT32_MAX, 2**16, 1024), FLOAT32)
    step = {"block_table": np.empty((0, INT32_MAX), np.int32), "seq_lens": ints([]), "cu_seqlens_q": ints([0])}
    (output,) = kernels(ATTEND, {"query": cache[:, 0], "key_cache": cache, "value_cache": cache, **step})
    assert output.shape == (0, 2**16, 1024)


@efforts
@pytest.mark.parametrize("op", OPS)
def test_any_sizes_beside_a_zero_are_refused_or_served_by_the_cpu(op, effort):
    @examples(OnCpu(), effort * 20)
    def _(draw):
        names = sorted({dim.name for tensor in OPS[op].inputs for dim in tensor.dims if not dim.is_fixed})
        extremes = one_of(INT32_MAX, 2**30, 1024, 2**16, 0, 2**32 + 1)
        sizes = draw(st.dictionaries(one_of(*names), extremes, min_size=1, max_size=3))
        specs = specs_of(
            op, FLOAT32, **dict.fromkeys(("tokens", "keys", "num_blocks", "num_slots", "batch"), 0) | sizes
        )
        assume(all(math.prod(shape) < 2**20 and math.prod(filter(None, shape)) < 2**60 for _, shape in specs.values()))
        inputs = {name: np.zeros(shape, dtype) for name, (dtype, shape) in specs.items()}
        call = DrawnCall(op, inputs, {"latent_size": 1, "scale": 1.0} if op == "MLADecode" else {})
        assert bool(outcome(OnCpu(), call)) == is_valid(call)


def is_valid(call):
    op = OPS[call.op]
    try:
        checked = check_arrays(op, call.inputs.values(), call.attributes)
        if op.check_indices:
            op.check_indices(checked, call.inputs)
    except KvplugError:
        return False
    return True


@pytest.mark.skipif("KVPLUG_TEST_SANITIZED" in os.environ, reason="AddressSanitizer's `new` aborts, and never throws")
@pytest.mark.parametrize("tokens", [2**6, 2**22], ids=["past the address space", "past 64 bits"])
def test_an_output_too_large_to_exist_is_an_error(tokens):
    """With strides of 0, no memory stands behind the number of heads."""
    inputs = attention_inputs([], heads=(1, 1), sizes=(1, 1024)) | {"query": np.zeros((tokens, 1), FLOAT32)}
    with pytest.raises(KvplugError, match=r"(?i)allocat|overflow"):
        OnCpu()(ATTEND, inputs, q_strides=[0, 0, 1], num_heads=INT32_MAX)


def run_on(call, outputs, model=None):
    model = model or one_node_model(call.op, call.inputs, **call.attributes)
    with translate_errors("The run failed"):
        return run_bound(create_session(model.SerializeToString()), call.inputs, outputs)


def test_an_output_over_the_indices_is_refused():
    """It would change them after they were checked."""
    inputs = attention_inputs([20, 5], [1, 5])
    memory, table = np.zeros((6, 4, 32), FLOAT32), inputs["block_table"]
    inputs["block_table"] = memory.view(np.int32).reshape(-1)[-table.size :].reshape(table.shape)
    inputs["block_table"][:] = table
    with pytest.raises(KvplugError, match="XQAAttention: output overlaps block_table, but must have memory of its own"):
        run_on(DrawnCall(ATTEND, inputs, {}), {"output": memory})
    np.testing.assert_array_equal(inputs["block_table"], table)


def test_caches_bound_to_each_others_memory_are_refused():
    inputs = write_inputs(sizes=(8, 8))
    inputs["value_cache"][:] = 3
    crossed = {"key_cache_out": inputs["value_cache"], "value_cache_out": inputs["key_cache"]}
    with pytest.raises(KvplugError, match="ReshapeAndCache: key_cache_out overlaps value_cache"):
        run_on(DrawnCall(WRITE, inputs, {}), crossed)
    assert (inputs["key_cache"] == 7).all()
    assert (inputs["value_cache"] == 3).all()


@pytest.mark.parametrize("shape, dtype", [((5, 4, 32), FLOAT32), ((6, 4, 32), FLOAT16)])
@pytest.mark.parametrize("declared", [False, True])
def test_an_output_buffer_that_is_too_small_is_refused(shape, dtype, declared):
    call, memory = GOOD_CALLS[ATTEND], np.ones((6, 4, 32), FLOAT32)
    model = one_node_model(call.op, call.inputs, **call.attributes)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    if declared:
        model.graph.output[0].type.tensor_type.elem_type = (
            TensorProto.FLOAT16 if dtype == FLOAT16 else TensorProto.FLOAT
        )
    with pytest.raises(KvplugError):
        run_on(call, {"output": memory.reshape(-1).view(dtype)[: np.prod(shape)].reshape(shape)}, model)
    assert (memory == 1).all()

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from kvplug import KvplugError
from kvplug.dtypes import BFLOAT16, FLOAT16, FLOAT32
from kvplug.ort.binding import run_bound
from kvplug.ort.session import UpcastWarning, create_cpu_session, quiet_options, stock_session
from kvplug.testing.backends import one_node_model, reference
from kvplug.testing.inputs import attention_inputs
from kvplug.testing.judge import assert_close
from kvplug_export.lowering.graph import lower_model
from kvplug_export.precision.baseline import precision_of, to_float32, to_plain_run
from support.backends import described, make_model

pytestmark = pytest.mark.fast
both_types = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)


def retyped(inputs, dtype):
    return {name: array if array.dtype.kind == "i" else array.astype(dtype) for name, array in inputs.items()}


def run(model, inputs, session=stock_session):
    proto = ir.to_proto(model)
    onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    return session(proto.SerializeToString(), quiet_options(1)).run(None, retyped(inputs, FLOAT32))


def arithmetic(dtype):
    """x * x + 3, times a weight. The values in between have no stated type."""
    x, weight = np.random.default_rng(0).uniform(-9, 9, (2, 500)).astype(dtype)
    nodes = [
        helper.make_node("Mul", ["x", "x"], ["square"]),
        helper.make_node("Constant", [], ["three"], value=numpy_helper.from_array(np.array(3, dtype))),
        helper.make_node("Add", ["square", "three"], ["sum"]),
        helper.make_node("Mul", ["sum", "weight"], ["y"]),
    ]
    model = make_model(nodes, [described("x", x)], [described("y", x)])
    model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    return model, x, weight


@both_types
def test_the_upcast_rounds_nothing(dtype):
    proto, x, weight = arithmetic(dtype)
    to_float32(model := ir.from_proto(proto))
    assert precision_of(model) == FLOAT32
    np.testing.assert_array_equal(run(model, {"x": x})[0], (x.astype(FLOAT32) ** 2 + 3) * weight.astype(FLOAT32))


@both_types
def test_the_low_precision_baseline_rounds_after_each_op_and_overflows(dtype):
    proto, x, weight = arithmetic(dtype)
    x[0] = 300
    to_plain_run(model := ir.from_proto(proto))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(model, {"x": x})[0], ((x * x + dtype.type(3)) * weight).astype(FLOAT32))


@both_types
def test_the_upcast_of_one_node_is_the_op_in_float32(dtype):
    inputs = retyped(attention_inputs([9, 20]), dtype)
    model = ir.from_proto(one_node_model("XQAAttention", inputs))
    assert precision_of(model) == dtype
    to_float32(model)
    assert_close(run(model, inputs, create_cpu_session), reference("XQAAttention", retyped(inputs, FLOAT32)))


@both_types
def test_a_16_bit_cache_alone_does_not_set_the_precision(dtype):
    assert precision_of(ir.from_proto(one_node_model("XQAAttention", attention_inputs([9], cache=dtype)))) == FLOAT32


@both_types
@pytest.mark.parametrize("stored_lowered", [False, True])
def test_the_low_precision_baseline_rounds_attention_weights(dtype, stored_lowered):
    # The weights are 1 and exp(-2**-13), which rounds to 1. Only then do the values 1 and -1 cancel.
    inputs = {
        "query": np.ones((1, 1, 1), dtype),
        "key_cache": np.array([0, -(2**-13)], dtype).reshape(1, 2, 1, 1),
        "value_cache": np.array([1, -1], dtype).reshape(1, 2, 1, 1),
        "block_table": np.array([[0]], np.int32),
        "seq_lens": np.array([2], np.int32),
        "cu_seqlens_q": np.array([0, 1], np.int32),
    }
    model = ir.from_proto(one_node_model("XQAAttention", inputs))
    if stored_lowered:
        lower_model(model)
        model = ir.from_proto(ir.to_proto(model))
    to_plain_run(model)
    assert run(model, inputs)[0] == 0 != reference("XQAAttention", inputs)[0]


def test_an_upcast_session_keeps_the_types_at_its_edges():
    proto, x, weight = arithmetic(BFLOAT16)
    with pytest.warns(UpcastWarning, match="runs upcast to float32"):
        session = create_cpu_session(proto.SerializeToString())
    expected = ((x.astype(FLOAT32) ** 2 + 3) * weight.astype(FLOAT32)).astype(BFLOAT16)
    assert run_bound(session, {"x": x}, {})["y"].tobytes() == expected.tobytes()


def test_our_ops_alone_run_in_bfloat16_as_they_are():
    model = one_node_model("XQAAttention", retyped(attention_inputs([9]), BFLOAT16))
    with warnings.catch_warnings(action="error"):
        create_cpu_session(model.SerializeToString())


def test_another_missing_kernel_is_still_an_error():
    x = np.ones((2, 2), np.float64)
    model = make_model([helper.make_node("Acosh", ["x"], ["y"])], [described("x", x)], ["y"])
    with pytest.raises(KvplugError, match="Could not find an implementation for Acosh"):
        create_cpu_session(model.SerializeToString(), quiet_options())

"""The arithmetic of the stand-in's standard ops."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from kvplug.dtypes import BFLOAT16, FLOAT16
from kvplug.ort.one_op import value_info


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_16_bit_matmul_sums_in_float32_and_rounds_once(stand_in, dtype):
    from tensorrt_host.graph import Graph

    ones = np.ones((4096, 1), dtype)  # a 16-bit running sum would stop growing at 256 or 2,048
    node = helper.make_node("MatMul", ["x", "weight"], ["y"])
    inputs, outputs = [value_info("x", dtype, (1, 4096))], [value_info("y", dtype, (1, 1))]
    model = helper.make_model(
        helper.make_graph([node], "g", inputs, outputs, [numpy_helper.from_array(ones, "weight")])
    )
    values = {"x": ones.T, "weight": ones}
    Graph(model).compute(0, values)
    assert (values["y"].dtype, values["y"].item()) == (dtype, 4096)

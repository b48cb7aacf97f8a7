import numpy as np
import onnx
import pytest
from onnx import helper

import kvplug
from generate import generated
from kvplug.dtypes import FLOAT8, FLOAT16, INT8
from kvplug.ops.onnx_schema import tensor_spec
from kvplug.testing.backends import one_node_model
from kvplug.testing.inputs import (
    attention_inputs,
    merge_inputs,
    mla_decode_inputs,
    mla_prefill_inputs,
    write_inputs,
)
from support.backends import described

pytestmark = pytest.mark.fast


def inferred_by_onnx(model):
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    onnx.checker.check_model(model, full_check=True)
    return [(spec.dtype.name, list(spec.shape)) for spec in (tensor_spec(out.type) for out in model.graph.output)]


def inferred_by_onnxruntime(model):
    outputs = kvplug.ort.create_session(model.SerializeToString()).get_outputs()
    return [(kvplug.ort.binding.numpy_type(output.type).name, output.shape) for output in outputs]


PACKED = attention_inputs([9], sizes=(32, 20)) | {"query": np.zeros((1, 300), np.float32)}
CASES = [
    ("XQAAttention", attention_inputs([9], sizes=(32, 20), dtype=FLOAT16, cache=INT8), {"return_lse": 1},
     [("float16", ["T", 4, 20]), ("float32", ["T", 4])]),
    ("XQAAttention", PACKED, {"q_strides": [300, 32, 1], "num_heads": 6, "plugin_namespace": "kvplug"},
     [("float32", ["T", 6, 20])]),
    ("MLAPrefill", mla_prefill_inputs([9], dtype=FLOAT16, cache=INT8), {}, [("float16", ["T", 4, 32])]),
    ("MLAPrefill", mla_prefill_inputs([9], dtype=FLOAT8), {"return_lse": 1},
     [("bfloat16", ["T", 4, 32]), ("float32", ["T", 4])]),
    ("MLADecode", mla_decode_inputs([9], cache=INT8), {"latent_size": 24, "scale": 0.2}, [("float32", ["T", 4, 24])]),
    ("ReshapeAndCache", write_inputs(cache=INT8), {}, [("int8", [3, 4, 2, 24]), ("int8", [3, 4, 2, 40])]),
]  # fmt: skip


@pytest.mark.parametrize("infer", [inferred_by_onnx, inferred_by_onnxruntime])
@pytest.mark.parametrize("op, inputs, attributes, expected", CASES)
def test_types_and_symbolic_shapes_are_inferred(infer, op, inputs, attributes, expected):
    model = one_node_model(op, inputs, **attributes)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "T"
    assert infer(model) == expected


def test_a_size_known_on_either_side_is_kept():
    inputs = merge_inputs()
    model = one_node_model("MergeAttention", inputs)
    model.graph.input[0].CopyFrom(described("output_a", inputs["output_a"], ["T", None, None]))
    expected = [("float32", [5, 3, 21]), ("float32", [5, 3])]
    assert inferred_by_onnx(model) == inferred_by_onnxruntime(model) == expected


def test_onnx_reports_a_wrong_node():
    model = one_node_model("XQAAttention", attention_inputs([9], heads=(3, 2)))
    with pytest.raises(onnx.shape_inference.InferenceError, match="query has 3 heads"):
        inferred_by_onnx(model)
    model = one_node_model("XQAAttention", attention_inputs([9]))
    model.graph.node[0].attribute.append(helper.make_attribute("windw", 3))
    with pytest.raises(onnx.checker.ValidationError, match="windw"):
        inferred_by_onnx(model)


def test_generated_files_are_current():
    for path, text in generated().items():
        assert path.read_text(encoding="utf-8") == text, "run `make generate`"

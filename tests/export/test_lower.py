import platform

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import kvplug
from kvplug import KvplugError
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, INT8
from kvplug.model.step import Segment, pack_step
from kvplug.testing.backends import one_node_model, reference
from kvplug.testing.inputs import attention_inputs, mla_decode_inputs, mla_prefill_inputs
from kvplug.testing.judge import assert_close
from kvplug_export import lower
from kvplug_export.io import onnx_files
from support.backends import bits, described, lowered, make_model
from support.device import finished, python
from support.models import contents


@pytest.mark.parametrize("output, file", [("plain", "plain/model.onnx"), ("plain.onnx", "plain.onnx")])
def test_stock_onnxruntime_runs_the_lowered_model(llama, tmp_path, output, file):
    assert lower(llama, tmp_path / output) == 4
    onnx.checker.check_model(tmp_path / file, full_check=True)
    assert [opset.domain for opset in onnx.load(tmp_path / file).opset_import] == [""]

    ours, stock = kvplug.ort.create_session(llama / "model.onnx"), onnxruntime.InferenceSession(tmp_path / file)
    feed = pack_step([Segment([4, 5, 6], 2, [2, 0]), Segment([7], 0, [1])], 4).inputs()
    for cache in ours.get_inputs()[len(feed) :]:
        feed[cache.name] = np.random.default_rng(0).standard_normal((3, 4, 2, 8), np.float32)
    assert [output.name for output in stock.get_outputs()] == [output.name for output in ours.get_outputs()]
    assert_close(stock.run(None, feed), ours.run(None, feed))


def test_a_lowered_folder_generates_the_same_text(llama, tmp_path):
    lower(llama, tmp_path / "plain")
    prompts = ["Hello there, how are you?", "Hi"]
    ours, plain = (kvplug.LLM(folder).generate(prompts, max_new_tokens=20) for folder in (llama, tmp_path / "plain"))
    assert ours == plain


@pytest.mark.parametrize("output", ["", "model.onnx"])
def test_the_source_is_never_overwritten(llama_copy, output):
    before = contents(llama_copy)
    with pytest.raises(KvplugError, match="would overwrite"):
        lower(llama_copy, llama_copy / output)
    assert contents(llama_copy) == before


@pytest.mark.parametrize("bare", [False, True])
def test_lowering_replaces_its_own_output_but_no_export(llama, llama_copy, tmp_path, bare):
    source = llama
    if bare:
        onnx.save(one_node_model("XQAAttention", attention_inputs([9])), source := tmp_path / "in.onnx")
    assert lower(source, tmp_path / "plain") == lower(source, tmp_path / "plain") > 0
    with pytest.raises(KvplugError, match="other than a lowered model"):
        lower(source, llama_copy)
    assert contents(llama_copy) == contents(llama)


def test_an_empty_name_stands_for_an_absent_output(tmp_path):
    inputs = attention_inputs([9])
    model = one_node_model("XQAAttention", inputs)
    model.graph.node[0].output.append("")
    onnx.save(model, tmp_path / "in.onnx")
    lower(tmp_path / "in.onnx", tmp_path / "out.onnx")
    for name in ("in.onnx", "out.onnx"):
        assert_close(kvplug.ort.create_session(tmp_path / name).run(None, inputs), reference("XQAAttention", inputs))


@pytest.mark.parametrize("name, words", [("model.onnx", "not a readable ONNX"), ("model.onnx.data", "cut short")])
def test_a_damaged_source_is_refused(llama_copy, tmp_path, name, words):
    (llama_copy / name).write_bytes((llama_copy / name).read_bytes()[:999])
    with pytest.raises(KvplugError, match=words):
        lower(llama_copy, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_weights_too_large_for_one_file_are_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "MAX_SINGLE_FILE_WEIGHTS", 1000)
    with pytest.raises(KvplugError, match="Write to a folder"):
        lower(llama, tmp_path / "out.onnx")


def test_a_node_inside_a_function_with_untyped_inputs_is_lowered(tmp_path):
    inputs = attention_inputs([9, 20])
    body = [
        helper.make_node("Identity", ["query"], ["untyped"]),
        helper.make_node("XQAAttention", ["untyped", *list(inputs)[1:]], ["output"], domain="kvplug"),
    ]
    call = helper.make_node("Attend", list(inputs), ["output"], domain="local")
    model = make_model([call], [described(*item) for item in inputs.items()], ["output"])
    model.functions.append(helper.make_function("local", "Attend", list(inputs), ["output"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    onnx.save(model, tmp_path / "in.onnx")
    lower(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert_close(
        onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, inputs), reference("XQAAttention", inputs)
    )


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda model: setattr(model.graph.node[0], "op_type", "Future"), "no op Future"),
        (lambda model: setattr(model.opset_import[0], "version", 13), "ONNX opset 13"),
        (lambda model: setattr(model.opset_import[1], "version", 2), "opset 2 of kvplug"),
        (lambda model: model.graph.node[0].attribute.append(helper.make_attribute("windw", 3)), "no attribute windw"),
        (lambda model: model.graph.node[0].output.append("lse"), "has 2 outputs"),
    ],
)
def test_what_cannot_be_lowered_is_named(tmp_path, damage, words):
    model = one_node_model("XQAAttention", attention_inputs([9]))
    damage(model)
    onnx.save(model, tmp_path / "in.onnx")
    with pytest.raises(KvplugError, match=words):
        lower(tmp_path / "in.onnx", tmp_path / "out.onnx")


DECODE = {"latent_size": 24, "scale": 0.2}
FP8_SCALES = {"q_scale": 0.5, "k_scale": 2.0, "v_scale": 3.0, "cache_scale": 0.25}
MLA_STEPS = {
    "no tokens": ("MLAPrefill", mla_prefill_inputs([4], [0]), {}),
    "no keys": ("MLAPrefill", mla_prefill_inputs([0, 0], [2, 1]), {}),
    "nothing": ("MLAPrefill", mla_prefill_inputs([0]), {}),
    "padding alone": ("MLAPrefill", mla_prefill_inputs([0], padding=2), {}),
    "more queries than keys": ("MLAPrefill", mla_prefill_inputs([3, 0, 9], [7, 2, 12], window=2), {"window": 2}),
    "a chunk of the context": ("MLAPrefill", mla_prefill_inputs([5, 20], [9, 1], offsets=[70, 3]), {"causal": 0}),
    "fp8": (
        "MLAPrefill",
        mla_prefill_inputs([40, 7], [6, 7], offsets=[13, 0], heads=(6, 2), dtype=FLOAT8, window=9, padding=3),
        FP8_SCALES | {"window": 9},
    ),
    "no tokens to decode": ("MLADecode", mla_decode_inputs([4], [0]), DECODE),
    "an empty prefix": ("MLADecode", mla_decode_inputs([0, 2], [3, 5], padding=1), DECODE | {"causal": 0}),
    "trees in a window": (
        "MLADecode",
        mla_decode_inputs([70, 50], [9, 40], dtype=BFLOAT16, cache=INT8, window=5, tree_words=1, padding=2),
        DECODE | {"window": 5, "cache_scale": 0.03},
    ),
}


@pytest.mark.parametrize("op, inputs, attributes", MLA_STEPS.values(), ids=MLA_STEPS)
@pytest.mark.fast
def test_lowered_mla_keeps_the_contract(op, inputs, attributes):
    assert_close(lowered(op, inputs, **attributes, return_lse=1), reference(op, inputs, **attributes, return_lse=1))


@pytest.mark.parametrize("name", ["k_nope", "v"])
def test_nan_among_packed_keys_stays_in_its_sequence(name):
    inputs = mla_prefill_inputs([3, 9])
    (clean,) = lowered("MLAPrefill", inputs)
    inputs[name][3] = np.nan  # within the room of the first sequence
    (output,) = lowered("MLAPrefill", inputs)
    assert np.isnan(output[3:]).all()
    np.testing.assert_array_equal(bits(output[:3]), bits(clean[:3]))


BUILD = """
import onnx
from kvplug.trt.builder import build_engine
from kvplug.trt.shapes import ShapeRange

def ranges(tensor):
    dims = tensor.type.tensor_type.shape.dim
    extra = tensor.name.startswith("cu_")
    return ShapeRange(*(tuple(dim.dim_value or size + extra for dim in dims) for size in (1, 2, 8)))

for path in sys.argv[1:]:
    model = onnx.load(path)
    assert build_engine(model.SerializeToString(), [{tensor.name: ranges(tensor) for tensor in model.graph.input}])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorRT-RTX is only installed on x86-64")
def test_tensorrt_builds_lowered_mla_with_open_shapes(tmp_path):
    steps = {
        "MLAPrefill": (mla_prefill_inputs([9], offsets=[3], heads=(4, 2), dtype=FLOAT16), {}),
        "MLADecode": (mla_decode_inputs([9], dtype=FLOAT16, tree_words=1), DECODE),
    }
    for op, (inputs, attributes) in steps.items():
        model = one_node_model(op, inputs, **attributes, window=4, return_lse=1)
        for tensor in model.graph.input:
            for axis, dim in enumerate(tensor.type.tensor_type.shape.dim[: 1 + (tensor.name == "block_table")]):
                dim.dim_param = f"{tensor.name}{axis}"
        onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "in.onnx")
        lower(tmp_path / "in.onnx", tmp_path / f"{op}.onnx")
    finished(python(BUILD, *(tmp_path / f"{op}.onnx" for op in steps), driver=False, KVPLUG_TENSORRT_RTX="1"))

"""Quantised and 16-bit weights on TensorRT: through the plugins in the stand-in, and without them on TensorRT-RTX."""

import json
import pickle
import platform
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

from kvplug import KvplugError
from kvplug.dtypes import FLOAT8, FLOAT16, INT8
from kvplug.graph.passes.tensorrt_weights import fit_weights
from kvplug.model.folder import MODEL, WEIGHTS
from kvplug.ops.fused.matrices import INT4, UINT4
from kvplug.trt.parsing import check_model
from kvplug_export import export
from kvplug_export.engine import card_memory
from support.commands import run, run_json
from support.device import finished, python
from support.models import GROUPED, byte_tokenizer, save_model
from support.weights import TiedModel, evaluated

SIZES = ["--max-batch", 4, "--max-tokens", 64, "--max-context", 64]
SOURCE = GROUPED | {"hidden_size": 96, "tie_word_embeddings": True, "num_local_experts": 4, "dtype": "bfloat16"}
SOURCE |= {"initializer_range": 0.1}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorRT-RTX is only installed on x86-64")

RTX_RATIOS = """
import json, onnx_ir as ir
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8
from kvplug.ops.fused.matrices import INT4
from kvplug.trt.builder import build_engine
from kvplug.trt.shapes import ShapeRange
from support.weights import TiedModel

forms = [(dtype, stored) for dtype in (FLOAT32, FLOAT16, BFLOAT16) for stored in (INT4, INT8, FLOAT8)]
ratios = {}
for dtype, stored in [*forms, (FLOAT32, BFLOAT16)]:
    graph = TiedModel(dtype)
    table = graph.weight(stored if stored == BFLOAT16 else INT8, (8192, 576), axis=1)
    blocks = {"block_size": 0, "axis": 1} if stored == FLOAT8 else {"sign": -1 if stored == INT4 else 1}
    siblings = [graph.weight(stored, (576, 1024), **blocks) for _ in range(3)]
    model = graph.model(table, [siblings, graph.weight(stored, (1024, 576), **blocks)])
    file = ir.to_proto(model).SerializeToString()
    ratios[f"{dtype} over {stored}"] = len(build_engine(file, [{"ids": ShapeRange((1,), (4,), (8,))}])) / len(file)
print(json.dumps(ratios))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def folder_of(dtype, weights):
        folder = tmp_path_factory.mktemp("weights")
        byte_tokenizer().save_pretrained(source := save_model(folder / "source", "mixtral", **SOURCE))
        export(source, folder / "model", dtype=dtype, weights=weights)
        return folder / "model"

    return folder_of


@pytest.mark.parametrize(
    "dtype, weights",
    [
        ("float16", "int4"),
        *(
            pytest.param(*model, marks=pytest.mark.exhaustive)
            for model in [("float32", None), ("float32", "int4"), ("bfloat16", "int8"), ("float32", "fp8")]
        ),
    ],
)
def test_the_plugins_read_every_weight_as_it_is_stored_and_pass_compare(stand_in, exported, dtype, weights):
    folder = exported(dtype, weights)
    run_json("build", folder, *SIZES)
    graph = onnx.load_from_string(pickle.loads((folder / "model.engine").read_bytes())["model"]).graph
    assert not {"DequantizeLinear", "MatMul"} & {node.op_type for node in graph.node}
    assert sum(node.op_type == "WeightMatMul" and len(node.input) == 10 for node in graph.node) == 2  # Q, K and V
    stored = (folder / WEIGHTS).stat().st_size
    assert sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in graph.initializer) < 1.05 * stored
    checks = run_json("compare", folder, "--backend", "trt")["checks"]
    assert {check["result"] for check in checks if check["backend"] == "trt"} == {"passed"}


def test_the_cache_is_sized_beside_the_weights_as_the_engine_holds_them(stand_in, exported):
    folder = exported("float16", "int4")
    stored = (folder / WEIGHTS).stat().st_size
    assert card_memory(folder, plugins=True).weights == pytest.approx(stored, rel=0.1)
    assert card_memory(folder, plugins=False).weights > 1.1 * stored  # the int8 table, at least, is widened


def test_tensorrt_without_the_plugins_names_what_it_does_not_take(stand_in, exported):
    result = run("build", exported("float16", "int4"), "--no-plugins")
    assert result.exit_code == 1
    assert "in blocks of 32" in result.output and "with TensorRT and the plugins" in result.output


def test_an_older_quantised_folder_is_refused_with_the_remedy():
    with pytest.raises(KvplugError, match=r"MatMulNBits.*kvplug quantise FOLDER -o OUT --weights int4"):
        check_model(Path(__file__).parents[1] / "stored/format1-int8" / MODEL)


@on_x86
def test_tensorrt_rtx_stores_each_weight_once_and_quantised_ones_as_they_are():
    ratios = json.loads(finished(python(RTX_RATIOS, driver=False, KVPLUG_TENSORRT_RTX="1"))[0])
    # Without the plugins, TensorRT folds a Cast, and so holds 16-bit weights in the type of the arithmetic.
    assert ratios.pop("float32 over bfloat16") == pytest.approx(2, rel=0.02)
    assert len(ratios) == 9
    assert {form: ratio for form, ratio in ratios.items() if not 1 < ratio <= 1.3} == {}


@on_x86
def test_the_real_builder_takes_the_graph_around_the_plugins(exported):
    code = "from support.rtx import build_around_plugins; print(build_around_plugins(sys.argv[1]))"
    assert int(finished(python(code, exported("float16", "int4"), driver=False, KVPLUG_TENSORRT_RTX="1"))[0]) > 10


def test_short_blocks_siblings_and_a_tied_head_are_restated_with_the_same_values():
    graph = TiedModel()
    matrices = [graph.weight(INT4, (48, 32), block_size=128, sign=-1), [graph.weight(INT8, (32, 48)) for _ in range(3)]]
    model = graph.model(graph.weight(INT8, (11, 48), axis=1), matrices)
    ids = np.array([3, 10])
    expected = evaluated(model, ids)
    fit_weights(model, architecture=None)
    for node in (node for node in model.graph if node.op_type == "DequantizeLinear"):
        assert node.inputs[0].shape[node.attributes["axis"].value] % node.attributes["block_size"].value == 0
    assert [node.op_type for node in model.graph].count("MatMul") == 2
    np.testing.assert_allclose(evaluated(model, ids), expected, atol=1e-6)


@pytest.mark.parametrize(
    "architecture, stored, form, words",
    [
        (None, INT4, {"zero_points": True}, "zero points.*TensorRT-RTX.*kvplug quantise FOLDER -o OUT --weights int4"),
        (None, UINT4, {}, "zero points"),
        (None, INT8, {"sign": -1}, "not positive.*kvplug quantise"),
        (90, INT4, {"block_size": 64, "sign": -1}, "not positive.*the plugins"),
        (90, INT4, {}, "int4 in blocks of 32.*the plugins"),
        (90, INT8, {"block_size": 64}, "int8 in blocks of 64"),
        (86, FLOAT8, {"block_size": 0, "axis": 1}, "fp8 on an sm_86 card"),
        (89, FLOAT8, {"block_size": 0, "axis": 1}, None),
        (80, INT4, {"block_size": 64}, None),
    ],
)
def test_a_weight_that_tensorrts_own_layers_do_not_take_is_refused_by_name(architecture, stored, form, words):
    graph = TiedModel(FLOAT16)
    matrix = graph.weight(stored, (128, 128), **form)
    model = graph.model(graph.weight(FLOAT16, (8, 128)), [matrix])
    if words is None:
        fit_weights(model, lambda: architecture)
        assert matrix.scales.uses()
    else:
        with pytest.raises(KvplugError, match=f"The weight {matrix.data.name} .*{words}"):
            fit_weights(model, architecture and (lambda: architecture))

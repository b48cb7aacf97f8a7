import json
import shutil
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import MODEL, MODEL_TYPES, WEIGHTS, read_manifest
from kvplug.model.step import Segment, pack_step
from kvplug.ort.session import UpcastWarning, create_cpu_session, quiet_options
from kvplug_export import export, lower
from kvplug_export.io.onnx_files import load_model
from kvplug_export.precision.baseline import precision_of
from kvplug_export.verify.checks import check_logits
from kvplug_export.verify.policy import usual_limit
from support.models import (
    GROUPED,
    assert_passes_as_on_a_gpu,
    byte_tokenizer,
    contents,
    load_source,
    plain_run,
    save_model,
    scale_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::kvplug.ort.session.UpcastWarning")

ONE_LAYER = {**GROUPED, "num_hidden_layers": 1}
# The first layer's MLP reaches about a million, and so does the residual stream from there on.
OVERFLOWING = {"0.mlp.up_proj.weight": 3e4}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("narrow")
    for name, model_type, settings, factors in [
        ("bfloat16", "llama", {**ONE_LAYER, "max_position_embeddings": 5000}, {}),
        ("float16", "llama", GROUPED, OVERFLOWING),
    ]:
        source = scale_weights(save_model(root / f"{name} source", model_type, **settings), factors)
        byte_tokenizer().save_pretrained(source)
        export(source, root / name, dtype=name)
    return root


@pytest.fixture(params=["float16", "bfloat16"])
def folder(request, exports):
    return exports / request.param


def test_the_graph_is_valid_and_has_the_type(folder):
    onnx.checker.check_model(folder / MODEL, full_check=True)
    model, manifest = load_model(folder / MODEL), read_manifest(folder)
    dtype = ir.DataType.from_numpy(MODEL_TYPES[folder.name])
    assert {manifest.dtype, precision_of(model).name, *(cache.dtype for cache in manifest.caches)} == {folder.name}
    assert [output.dtype for output in model.graph.outputs] == [ir.DataType.FLOAT] + [dtype] * len(manifest.caches)
    assert {node.inputs[0].dtype for node in model.graph if node.domain == "kvplug"} == {dtype}
    assert {node.inputs[0].dtype for node in model.graph if node.op_type in ("Pow", "Cos")} == {ir.DataType.FLOAT}
    matrices = [value for value in model.graph.initializers.values() if len(value.shape) == 2]
    # The overflowing MLP's up and down projections.
    assert sum(value.dtype != dtype for value in matrices) == {"float16": 2, "bfloat16": 0}[folder.name]


def test_a_run_that_rounds_every_tensor_is_within_the_stored_bound(folder, tmp_path):
    stored = assert_passes_as_on_a_gpu(folder.with_name(f"{folder.name} source"), folder, tmp_path / "plain")
    assert usual_limit(stored.noise[folder.name].error, 1e-3) < stored.logits.std() / 2


def test_the_overflowing_model_does_overflow_in_transformers(exports):
    assert load_source(exports / "float16 source").half()(torch.tensor([[5, 6, 7]])).logits.isnan().any()


def test_values_too_large_for_a_float16_cache_are_refused(tmp_path):
    source = scale_weights(save_model(tmp_path / "source", "llama", **ONE_LAYER), {"v_proj.weight": 3e4})
    with pytest.raises(KvplugError, match=r"value_cache\.0 would hold .* Export it in bfloat16"):
        export(source, tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()


def test_an_unknown_type_is_refused(tmp_path):
    with pytest.raises(KvplugError, match="'int8', but must be one of float32, float16, bfloat16"):
        export("unused", tmp_path / "out", dtype="int8")


@pytest.mark.parametrize("as_on_a_gpu", [True, False])
def test_far_positions_keep_their_own_angles(exports, tmp_path, as_on_a_gpu):
    folder = exports / "bfloat16"
    runner = (plain_run(folder, tmp_path / "plain") if as_on_a_gpu else CpuModel(folder)).runner(257)
    runner.run(pack_step([Segment([7, 7], 4096, range(257))], 16))
    found = runner.caches["key_cache.0"][256, :2].astype(np.float32)
    with torch.no_grad():
        output = load_source(exports / "bfloat16 source")(
            torch.tensor([[7, 7]]), position_ids=torch.tensor([[4096, 4097]])
        )
    exact = output.cache.layers[0].keys[0].transpose(0, 1).numpy()
    assert np.abs(found - exact).max() < 2**-6 * np.abs(exact).max() < np.abs(found[0] - found[1]).max()


def test_only_bfloat16_runs_upcast_and_says_so_once(folder):
    before = contents(folder)
    with warnings.catch_warnings(record=True, action="always") as caught:
        (answer,) = kvplug.LLM(folder).generate(["Hello"], max_new_tokens=4, stop_tokens=[])
    assert len(answer.tokens) == 4
    assert [warning.category for warning in caught] == [UpcastWarning] * (folder.name == "bfloat16")
    assert contents(folder) == before


def test_the_optimised_graph_casts_no_cache(folder, tmp_path):
    options = quiet_options()
    options.optimized_model_filepath = str(tmp_path / MODEL)
    create_cpu_session(folder / MODEL, options)
    nodes = onnx.load(tmp_path / MODEL, load_external_data=False).graph.node
    for cache in read_manifest(folder).caches:
        assert [node.op_type for node in nodes if cache.name in node.input] == ["ReshapeAndCache"]
        assert [node.op_type for node in nodes if f"{cache.name}.out" in node.input] == ["XQAAttention"]


def test_a_lowered_export_runs_on_the_cpu(folder, tmp_path):
    lower(folder, tmp_path / "lowered")
    onnx.checker.check_model(tmp_path / "lowered" / MODEL, full_check=True)
    assert check_logits(folder / MODEL, "lowered", CpuModel(tmp_path / "lowered")).result == "passed"


def test_tensorrt_parses_a_lowered_export(folder, tmp_path):
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    lower(folder, tmp_path / "lowered")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(tmp_path / "lowered" / MODEL)), parser.get_error(0)
    cache = {"float16": trt.float16, "bfloat16": trt.bfloat16}[folder.name]
    assert [network.get_output(index).dtype for index in (0, 1)] == [trt.float32, cache]


def test_a_head_that_is_a_fifth_too_large_is_outside_the_bound(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    head = [node for node in load_model(copy / MODEL).graph if node.op_type == "MatMul"][-1].inputs[1].const_value
    damaged = (head.numpy().astype(np.float32) * 1.2).astype(head.dtype.numpy()).tobytes()
    with (copy / WEIGHTS).open("r+b") as file:
        file.seek(head.offset)
        file.write(damaged)
    assert check_logits(copy / MODEL, "trt", CpuModel(copy)).result == "failed"  # with a GPU's wider limits


def test_a_manifest_without_a_type_means_float32(llama_copy):
    path = llama_copy / "kvplug.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps({name: value for name, value in fields.items() if name != "dtype"}))
    assert read_manifest(llama_copy).dtype == "float32"
    path.write_text(json.dumps(fields | {"dtype": "int8"}))
    with pytest.raises(KvplugError, match="dtype is 'int8'"):
        read_manifest(llama_copy)

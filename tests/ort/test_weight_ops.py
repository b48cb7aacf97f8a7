"""Stored weights and experts on the CUDA provider: values on its stand-in, and work and memory on the null device."""

import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import null_device
from kvplug import KvplugError
from kvplug.backends.cuda import CudaModel
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, INT8
from kvplug.graph.metadata import EXPERTS_KEY
from kvplug.graph.passes.weight_ops import group_experts, read_stored_weights
from kvplug.model.folder import MODEL, WEIGHTS
from kvplug.model.sampling import RowSettings
from kvplug.model.step import Segment, pack_step
from kvplug.ops.fused.matrices import INT4, UINT4
from kvplug.ort.cuda_passes import for_cuda
from kvplug.ort.cuda_session import create_cuda_session, run_on_device
from kvplug_export import export
from kvplug_export.io.onnx_files import load_model
from support.commands import run_json
from support.models import DEEPSEEK, GROUPED, byte_tokenizer, save_model
from support.weights import TiedModel, evaluated

STORED = Path(__file__).parents[1] / "stored"
DECODE = pack_step([Segment([1], 0, [block]) for block in range(4)], 16)
WORK = ("kvplug", "provider", "library")
# Weights, and not what a step needs, are most of these models' memory.
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 512}
WIDE |= {"tie_word_embeddings": True, "initializer_range": 0.05, "dtype": "bfloat16"}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SOURCES = {
    "llama": WIDE,
    "mixtral": WIDE | EXPERTS | {"intermediate_size": 128},
    "gpt_oss": GROUPED | EXPERTS | {"head_dim": 16, "dtype": "bfloat16"},
    "qwen3_moe": GROUPED | {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v3": DEEPSEEK | {"dtype": "bfloat16"},
}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def folder_of(family, dtype, weights):
        folder = tmp_path_factory.mktemp("weights")
        byte_tokenizer().save_pretrained(source := save_model(folder / "source", family, **SOURCES[family]))
        export(source, folder / "model", dtype=dtype, weights=weights)
        return folder / "model"

    return folder_of


def ops_of(model):
    return Counter(node.op_type for node in model.graph)


def test_each_stored_form_keeps_the_values_of_its_standard_ops(provider):
    graph = TiedModel()
    table = graph.weight(INT4, (11, 75), axis=1, zero_points=True)
    matrices = [
        graph.weight(UINT4, (75, 13), block_size=20, zero_points=True),
        graph.weight(FLOAT8, (13, 64), block_size=0, axis=1),
        graph.weight(BFLOAT16, (64, 64)),
        graph.weight(INT8, (64, 75), sign=-1),
    ]
    model = graph.model(table, matrices)
    ids = np.array([3, 10, -1])
    expected = evaluated(model, ids)
    read_stored_weights(model)
    assert ops_of(model).keys() == {"WeightRows", "WeightMatMul", "Reshape", "Unsqueeze"}
    assert sum(value.const_value.nbytes for value in model.graph.initializers.values()) < 200 + sum(
        weight.nbytes for weight in (table, *matrices)
    )
    session = create_cuda_session(ir.to_proto(model).SerializeToString())
    np.testing.assert_allclose(run_on_device(session, {"ids": ids})["logits"], expected, atol=1e-6)


def test_scales_that_run_across_the_columns_stay_with_the_standard_ops():
    graph = TiedModel()
    model = graph.model(graph.weight(FLOAT16, (8, 64)), [graph.weight(INT8, (64, 64), axis=1)])
    read_stored_weights(model)
    assert [ops_of(model)[name] for name in ("DequantizeLinear", "MatMul", "WeightMatMul")] == [1, 1, 1]


@pytest.mark.parametrize("name", ["format2", "format3"])
def test_the_experts_of_stored_folders_are_grouped_and_pass_compare(provider, name):
    assert ops_of(ir.from_proto(onnx.load_from_string(for_cuda(STORED / name / MODEL, True))))["ExpertMatMul"]
    assert run_json("compare", STORED / name, "--backend", "cuda")["passed"]


@pytest.mark.parametrize(
    "model",
    [
        ("mixtral", "float32", "int8"),
        exhaustive(("mixtral", "float16", "int4")),
        exhaustive(("llama", "float32", "fp8")),
        exhaustive(("gpt_oss", "float32", None)),
        exhaustive(("deepseek_v3", "float32", "int8")),
    ],
    ids=str,
)
def test_a_model_passes_compare(provider, exported, model):
    assert run_json("compare", exported(*model), "--backend", "cuda")["passed"]


def test_experts_that_were_edited_are_refused():
    model = load_model(STORED / "format3" / MODEL)
    del next(node for node in model.graph if EXPERTS_KEY in node.metadata_props).metadata_props[EXPERTS_KEY]
    with pytest.raises(KvplugError, match="not as they were exported"):
        group_experts(model)


def load_and_step(folder):
    """Return the events of loading, of a step and of its repetition."""
    with null_device.skipping_kernels(), warnings.catch_warnings(action="error"):
        with null_device.recording() as loading:
            runner = CudaModel(folder).runner(4)
        steps = []
        for _ in range(2):
            with null_device.recording() as events:
                runner.sample(DECODE, [RowSettings(1.0)] * 4)
            steps.append(events)
    return loading, *steps


def uploads_of_a_session(folder):
    with null_device.recording() as events:
        create_cuda_session(folder / MODEL)
    return sum(event.bytes for event in events if event.kind == "upload")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ("mixtral", "float32", "int8"),
        exhaustive(("mixtral", "float32", None)),
        exhaustive(("mixtral", "float16", "int4")),
        exhaustive(("mixtral", "bfloat16", "fp8")),
        exhaustive(("llama", "float32", None)),
        exhaustive(("llama", "float32", "fp8")),
        exhaustive(("llama", "bfloat16", "int4")),
    ],
    ids=str,
)
def test_the_real_provider_holds_the_files_bytes_and_widens_no_weight(on_null_device, exported, model):
    folder = exported(*model)
    assert 0.97 < on_null_device(uploads_of_a_session, folder) / (folder / WEIGHTS).stat().st_size < 1.03
    _, first, _ = on_null_device(load_and_step, folder)
    names = [event.name for event in first if event.kind in WORK]
    assert names.count("weight_rows") == 1
    assert not [name for name in names if "dequant" in name.lower()]
    # Only a 16-bit model's routers, which are small, have weights in the type of their arithmetic.
    assert sum(event.kind == "library" for event in first) <= 2 * (model[0] == "mixtral")
    # For each layer: Q, K and V; the output; the MLP's two products; and a router, unless cuBLAS has it.
    assert 2 * 4 + 1 <= names.count("weight_matmul") <= 2 * (4 + (model[0] == "mixtral")) + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "format2",
        "format3",
        ("mixtral", "float32", "int8"),
        exhaustive(("mixtral", "bfloat16", "fp8")),
        exhaustive(("gpt_oss", "float32", None)),
        exhaustive(("gpt_oss", "bfloat16", None)),
        exhaustive(("qwen3_moe", "float16", None)),
        exhaustive(("deepseek_v3", "float32", "int8")),
        exhaustive(("deepseek_v3", "bfloat16", None)),
    ],
    ids=str,
)
def test_the_real_provider_replays_a_step_of_experts_as_one_graph(on_null_device, exported, model):
    _, first, second = on_null_device(load_and_step, STORED / model if isinstance(model, str) else exported(*model))
    assert "route_experts" in [event.name for event in first]
    outside = [event.kind for event in second if not event.replayed and event.kind != "wait"]
    assert outside == ["upload", "graph", "download"]


def test_precompile_has_every_kernel_that_a_quantised_model_launches(exported, monkeypatch):
    from kvplug.backends import precompile

    compiled = []
    monkeypatch.setattr(precompile, "precompile_kernel", lambda kernel: compiled.append(kernel) or Path("cubin"))
    run_json("precompile", exported("mixtral", "float32", "int8"), "--arch", "sm_90")
    assert {"weight_matmul", "route_experts", "weight_rows"} <= {kernel.name for kernel in compiled}
    forms = {(dict(kernel.macros).get("WEIGHT"), dict(kernel.macros).get("TRANSPOSED")) for kernel in compiled}
    assert {("int8", "0"), ("int8", "1"), ("bfloat16", "1")} <= forms

"""What a session on the CUDA provider fuses: its values in the stand-in, and its launches on the null device."""

import re
from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file

import gpu_counts
from kvplug.graph.passes.experts import route_experts
from kvplug.graph.passes.fusion import fuse_for_cuda
from kvplug.graph.passes.upcast import upcast, upcast_clips
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.step import completed, pack_step
from kvplug.ort.binding import run_in_place
from kvplug.ort.cuda_passes import for_cuda
from kvplug.ort.cuda_session import create_cuda_session, run_on_device
from kvplug.ort.session import create_cpu_session, quiet_options
from kvplug_export import export
from support.cuda_provider import cuda_provider
from support.fusion import STEPS, providers_of, without_swiglu
from support.models import DEEPSEEK, GROUPED, save_model

pytestmark = pytest.mark.slow
FAMILIES = {
    # Its norms' weights are large enough to go in the weights' file, and its heads for the tensor cores.
    "llama": GROUPED | {"hidden_size": 384, "initializer_range": 0.05},
    "qwen3": GROUPED | {"head_dim": 16},
    "gemma2": GROUPED | {"head_dim": 16, "attn_logit_softcapping": 0.5, "sliding_window": 9},
    "gpt2": {},
    "deepseek_v3": DEEPSEEK,
}
SKIP_RMS, RMS = "SkipSimplifiedLayerNormalization", "SimplifiedLayerNormalization"
FUSED = {
    "llama": {"AttentionLayer": 2, SKIP_RMS: 4, RMS: 1, "SwiGLU": 2, "MatMul": 9},
    "qwen3": {"AttentionLayer": 2, SKIP_RMS: 4, RMS: 1, "SwiGLU": 2, "MatMul": 9},
    "gemma2": {"AttentionLayer": 2, SKIP_RMS: 4, RMS: 5},
    "gpt2": {"AttentionLayer": 2, "SkipLayerNormalization": 5, "FastGelu": 2},
    "deepseek_v3": {"HybridLatentLayer": 2, SKIP_RMS: 4, RMS: 3, "SwiGLU": 2},
}
SAMPLE = {("llama", "float16"), ("gpt2", "float32")}
EVERY_MODEL = pytest.mark.parametrize(
    "family, dtype",
    [
        pytest.param(family, dtype, marks=[] if (family, dtype) in SAMPLE else [pytest.mark.exhaustive])
        for family in FAMILIES
        for dtype in ("float32", "float16", "bfloat16")
    ],
)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def exported(family, dtype):
        """Norms' weights start as ones, which would hide their loss. These are exact in 16 bits, as a checkpoint's."""
        folder = tmp_path_factory.mktemp(family)
        file = save_model(folder / "source", family, **FAMILIES[family]) / "model.safetensors"
        weights = load_file(file)
        for name, weight in weights.items():
            if re.search(r"norm|\.ln_", name):
                weights[name] = ((weight + 0.2 * torch.randn_like(weight)) * 64).round() / 64
        save_file(weights, file, {"format": "pt"})
        export(folder / "source", folder / "out", dtype=dtype)
        return folder / "out"

    return exported


def ops_of(model):
    return Counter(node.op_type for node in onnx.load_from_string(model).graph.node)


def outputs(folder, run, cache_type=None):
    """Return the outputs of each step, including the caches."""
    spec = read_manifest(folder).spec
    caches = {state.name: np.zeros(state.shape(3, 16), cache_type or state.element_type) for state in spec.states}
    steps = (completed(pack_step(segments, 16), spec).inputs() for segments in STEPS)
    return [{name: array.astype(float) for name, array in run(inputs | caches).items()} for inputs in steps]


def assert_same(found, expected, tolerance):
    """`tolerance` is a share of each output's largest value."""
    for step, expected_step in zip(found, expected, strict=True):
        assert step.keys() == expected_step.keys()
        for name, array in expected_step.items():
            np.testing.assert_allclose(step[name], array, rtol=0, atol=tolerance * np.abs(array).max(), err_msg=name)


def unfused_options():
    options = quiet_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return options


def in_float32(folder, model):
    """Run a model with nothing rounded to 16 bits, so that a wrong fusion cannot hide in the rounding."""
    ir.external_data.load_to_model(model)
    upcast(model)
    session = create_cpu_session(without_swiglu(ir.to_proto(model).SerializeToString()), unfused_options())
    return outputs(folder, lambda inputs: run_in_place(session, inputs), np.float32)


def routed(folder):
    route_experts(model := ir.load(folder / MODEL))
    ir.external_data.set_base_dir(model.graph, folder)
    return model


def small_ops_fused(folder, model=None):
    model = model or routed(folder)
    fuse_for_cuda(model, folder, has_swiglu=True)
    return model


@EVERY_MODEL
def test_the_layers_are_fused(exported, family, dtype):
    ops = ops_of(for_cuda(exported(family, dtype) / MODEL, fused=True, has_swiglu=True))
    expected = FUSED[family]
    if family == "deepseek_v3" and dtype != "float32":
        expected = expected | {SKIP_RMS: 3, RMS: 4}  # the router reads a norm of a 16-bit sum in float32
    assert {name: ops[name] for name in expected} == expected
    assert not ops.keys() & {"Pow", "ReduceMean", "ReshapeAndCache", "GatherND"}


@EVERY_MODEL
def test_the_small_ops_compute_the_same_when_nothing_is_rounded(exported, family, dtype):
    folder = exported(family, dtype)
    assert_same(in_float32(folder, small_ops_fused(folder)), in_float32(folder, routed(folder)), 2e-5)


@EVERY_MODEL
def test_a_fused_session_gives_what_an_unfused_one_does(exported, cuda, monkeypatch, family, dtype):
    if dtype == "bfloat16":
        pytest.skip("the stand-in runs the standard ops on the CPU, which has no bfloat16")
    folder = exported(family, dtype)
    with cuda_provider(monkeypatch):
        fused, unfused = (create_cuda_session(folder / MODEL, each) for each in (quiet_options(1), unfused_options()))
        found = outputs(folder, lambda inputs: run_on_device(fused, inputs))
        expected = outputs(folder, lambda inputs: run_on_device(unfused, inputs))
    assert_same(found, expected, 2e-5 if dtype == "float32" else 0.01)


def norm_types(model):
    return [node.inputs[0].dtype.name for node in model.graph if node.op_type.endswith("LayerNormalization")]


def first_norm(model):
    return next(node for node in model.graph if node.op_type == "Mul" and node.inputs[0].shape == (384,))


def test_a_norm_drops_its_casts_only_if_it_is_known_to_lose_nothing(exported):
    folder = exported("llama", "float16")
    assert norm_types(small_ops_fused(folder)) == ["FLOAT16"] * 5

    inexact = ir.load(folder / MODEL)
    weight = first_norm(inexact).inputs[0]
    weight.const_value = ir.tensor(weight.const_value.numpy() + np.float32(1e-5))
    assert norm_types(small_ops_fused(folder, inexact)) == ["FLOAT", *["FLOAT16"] * 4]

    read_in_float32 = ir.load(folder / MODEL)
    read_in_float32.graph.outputs.append(first_norm(read_in_float32).outputs[0])
    assert norm_types(small_ops_fused(folder, read_in_float32)) == ["FLOAT", *["FLOAT16"] * 4]

    assert norm_types(small_ops_fused(folder / "elsewhere", ir.load(folder / MODEL))) == ["FLOAT"] * 5


def test_a_provider_without_swiglu_gets_none(exported):
    assert "SwiGLU" not in ops_of(for_cuda(exported("llama", "float16") / MODEL, fused=True))


def change_op(model, old, new):
    next(node for node in model.graph if node.op_type == old).op_type = new


def change_constant(model, old, new):
    """In the first node that reads it."""
    for node in model.graph:
        for index, value in enumerate(node.inputs):
            if value.const_value and value.const_value.size == 1 and value.const_value.numpy() == np.float32(old):
                changed = ir.val("changed", const_value=ir.tensor(np.float32(new)), dtype=value.dtype, shape=())
                model.graph.register_initializer(changed)
                return node.replace_input_with(index, changed)


def gate_by_the_other_projection(model):
    sigmoid = next(node for node in model.graph if node.op_type == "Sigmoid")
    (product,) = sigmoid.outputs[0].consumers()[0].outputs[0].consumers()
    sigmoid.replace_input_with(0, product.inputs[1])
    model.graph.sort()


NEAR_MISSES = {
    "a tanh for the sigmoid": ("llama", "float16", "SwiGLU", lambda model: change_op(model, "Sigmoid", "Tanh")),
    "the sigmoid of the other half": ("llama", "float16", "SwiGLU", gate_by_the_other_projection),
    "another cubic": ("gpt2", "float32", "FastGelu", lambda model: change_constant(model, 0.044715, 0.05)),
    "another scale": ("gpt2", "float32", "FastGelu", lambda model: change_constant(model, 0.7978845608, 0.8)),
    "a third for the half": ("gpt2", "float32", "FastGelu", lambda model: change_constant(model, 0.5, 1 / 3)),
    "a square": ("gpt2", "float32", "FastGelu", lambda model: change_constant(model, 3, 2)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(exported, name):
    family, dtype, op, edit = NEAR_MISSES[name]
    folder = exported(family, dtype)
    edit(model := ir.load(folder / MODEL))
    assert sum(node.op_type == op for node in small_ops_fused(folder, model).graph) == 1


SPLIT_MLP = """<ir_version: 10, opset_import: ["": 21]> g (float[2, 8] x) => (float[2, 4] y)
<float[2, 4] a, float[2, 4] b, float[2, 4] s, float[2, 4] silu> {
    %s = Split<axis = -1, num_outputs = 2>(x)  s = Sigmoid(a)  silu = Mul(a, s)  y = Mul(b, silu)
}"""


@pytest.mark.parametrize("halves, is_fused", [("a, b", True), ("b, a", False)])
def test_one_projection_is_not_split_if_its_gate_comes_first(halves, is_fused):
    model = ir.from_proto(source := onnx.parser.parse_model(SPLIT_MLP % halves))
    fuse_for_cuda(model, None, has_swiglu=True)
    assert ([node.op_type for node in model.graph] == ["SwiGLU"]) == is_fused
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 8), np.float32)}
    sessions = (create_cpu_session(without_swiglu(each.SerializeToString())) for each in (ir.to_proto(model), source))
    np.testing.assert_allclose(*(session.run(None, inputs)[0] for session in sessions), rtol=1e-5)


CLIP = """<ir_version: 10, opset_import: ["": 21]> g (bfloat16[n] x, bfloat16 high) => (bfloat16[n] y) {
    y = Clip(x, , high)
}"""


def test_a_bfloat16_clip_loads(on_null_device):
    upcast_clips(model := ir.from_proto(onnx.parser.parse_model(CLIP)))
    assert [node.op_type for node in model.graph] == ["Cast", "Cast", "Clip", "Cast"]
    assert on_null_device(providers_of, ir.to_proto(model).SerializeToString())[0] == "CUDAExecutionProvider"


@EVERY_MODEL
def test_the_real_provider_takes_the_fused_model(on_null_device, exported, family, dtype):
    assert on_null_device(providers_of, exported(family, dtype) / MODEL)[0] == "CUDAExecutionProvider"


def test_a_decode_step_keeps_to_its_budget(on_null_device, exported):
    """The bounds for SmolLM2's 30 layers are 64 launches of ours, 500 in all, and 4,096 bytes."""
    layers = 2
    counts = on_null_device(gpu_counts.count_decode_step, exported("llama", "float16"))
    assert 0 < counts["kvplug_launches"] <= 2 * layers + 4
    assert counts["kvplug_launches"] < counts["cuda_provider_launches"] <= 500 * layers // 30
    assert 0 < counts["downloaded_bytes"] <= 4096
    assert (counts["graph_launches"], counts["launches_outside_the_graph"]) == (1, 0)

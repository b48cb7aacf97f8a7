"""Engines of fused layers agree with the stored models, and TensorRT-RTX's builder takes the graph around them."""

import pickle
import platform
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest

import emulator
from kvplug.backends.trt import TrtModel
from kvplug.graph.passes.attention_layers import fuse_attention_layers
from kvplug.graph.toolkit import Builder
from kvplug.model.folder import MODEL
from kvplug.model.step import Segment, pack_step
from kvplug.ops.schema import DOMAIN, FUSED_DOMAIN
from kvplug_export import export
from kvplug_export.io.onnx_files import load_model
from support.commands import run_json
from support.decoders import CONTEXT, HEADS, INT32, MS, SIZE, Decoder, rewritten
from support.device import finished, python
from support.models import DEEPSEEK, GROUPED, byte_tokenizer, save_model

SIZES = ["--max-batch", 4, "--max-tokens", 64, "--max-context", 64]
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
SOURCES = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "gemma2": GROUPED | WINDOWS | {"head_dim": 16, "attn_logit_softcapping": 0.5},
    "gemma3_text": GROUPED | WINDOWS | {"head_dim": 16},
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "glm": GROUPED | {"head_dim": 16},
    "olmo2": GROUPED,
    "deepseek_v3": DEEPSEEK,
}
PLAIN = {"AttentionSchedule": 1, "AttentionLayer": 2}
WINDOWED = {"AttentionSchedule": 2, "AttentionLayer": 2}
HYBRID = {"AttentionSchedule": 2, "HybridLatentLayer": 2, "ExpertMatMul": 2}
LATENT = {"AttentionSchedule": 1, "LatentLayer": 2, "ExpertMatMul": 2}
HALF = {"dtype": "float16"}
# The source, the options of its export, and the engine's plugin nodes.
MODELS = {
    "Qwen3": ("qwen3", HALF, PLAIN),
    "DeepSeek-V3": ("deepseek_v3", {}, HYBRID),
    "Llama": ("llama", HALF, PLAIN),
    "Llama, int8 cache": ("llama", HALF | {"kv_cache": "int8"}, PLAIN),
    "Llama, speculative": ("llama", HALF | {"speculative": True}, PLAIN),
    "Qwen3, float32 over int8": ("qwen3", {"kv_cache": "int8"}, PLAIN),
    "Gemma-2": ("gemma2", HALF, WINDOWED),
    "Gemma-3, bfloat16": ("gemma3_text", {"dtype": "bfloat16"}, WINDOWED),
    "GPT-2": ("gpt2", {}, PLAIN),
    "GPT-NeoX": ("gpt_neox", {}, PLAIN),
    "GLM": ("glm", {}, PLAIN),
    "OLMo-2": ("olmo2", HALF, PLAIN),
    "DeepSeek-V3, float16": ("deepseek_v3", HALF, HYBRID),
    "DeepSeek-V3, int8 cache": ("deepseek_v3", {"kv_cache": "int8"}, HYBRID),
    "DeepSeek-V3, speculative": ("deepseek_v3", {"speculative": True}, LATENT),
}


def by_default(names, *defaults):
    return [pytest.param(name, marks=[] if name in defaults else [pytest.mark.exhaustive]) for name in names]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def folder_of(name):
        model_type, options, _ = MODELS[name]
        folder = tmp_path_factory.mktemp("fused")
        byte_tokenizer().save_pretrained(source := save_model(folder / "source", model_type, **SOURCES[model_type]))
        export(source, folder / "model", **options)
        return folder / "model"

    return folder_of


def built_graph(folder):
    """Build the folder's engine, and return the graph that the stand-in was given."""
    run_json("build", folder, *SIZES)
    return onnx.load_from_string(pickle.loads((folder / "model.engine").read_bytes())["model"]).graph


def plugin_nodes(graph):
    return [node for node in graph.node if node.domain in (DOMAIN, FUSED_DOMAIN)]


def assert_compare_passes(folder):
    checks = run_json("compare", folder, "--backend", "trt")["checks"]
    assert {check["result"] for check in checks if check["backend"] == "trt"} == {"passed"}


@pytest.mark.parametrize("name", by_default(MODELS, "Qwen3", "DeepSeek-V3"))
def test_an_engine_has_one_node_for_each_layer_and_passes_compare(stand_in, exported, name):
    graph = built_graph(exported(name))
    assert Counter(node.op_type for node in plugin_nodes(graph)) == MODELS[name][2]
    for name_in in (value.name for value in graph.input if "cache" in value.name):
        (reader,) = [node for node in graph.node if name_in in node.input]
        assert f"{name_in}.out" in reader.output
        assert not any(f"{name_in}.out" in node.input for node in graph.node)
    assert_compare_passes(exported(name))


@pytest.mark.parametrize("changed", ["weight", "lengths"])
def test_an_mla_layer_whose_two_forms_may_differ_keeps_its_stored_ops(exported, changed):
    model = load_model(exported("DeepSeek-V3") / MODEL)
    op = Builder(model.graph)
    prefill, decode = (
        next(node for node in model.graph if node.op_type == name) for name in ("MLAPrefill", "MLADecode")
    )
    # The matmul that up-projects the step's values, or the subtraction that gives the prefixes' lengths.
    node = prefill.inputs[2].producer().inputs[0].producer() if changed == "weight" else decode.inputs[3].producer()
    with op.before(node):
        node.replace_input_with(1, op("Add", node.inputs[1], node.inputs[1]))
    fuse_attention_layers(model)
    assert prefill in model.graph
    assert sum(node.op_type == "HybridLatentLayer" for node in model.graph) == (changed == "weight")


def rotary_group_query(g, hidden):
    """A `Decoder`'s attention: ONNX Runtime's GroupQueryAttention, with norms before it and its own rotation."""
    lengths = [g("Cast", value, to=INT32) for value in (g("Reshape", g("Sub", g.total, 1), [1]), g.total)]
    angles = np.outer(np.arange(CONTEXT), 0.5 ** np.arange(SIZE // 2))
    operands = [g.project(hidden, heads) for heads in (HEADS, 2, 2)]
    for index, heads in enumerate((HEADS, 2)):
        rows = g("Reshape", operands[index], [1, -1, SIZE])
        normed = g("SimplifiedLayerNormalization", rows, g.weight(SIZE, spread=1), epsilon=1e-6)
        operands[index] = g("Reshape", normed, [1, -1, SIZE * heads])
    after = [*lengths, g.number(np.cos(angles)), g.number(np.sin(angles))]
    return g.fused(MS + "GroupQueryAttention", *operands, after=after, num_heads=HEADS, kv_num_heads=2, do_rotary=1)


def test_a_rewritten_graph_is_fused_with_its_norms_and_rotation(stand_in, tmp_path):
    rewritten(Decoder(attention=rotary_group_query), tmp_path)
    _, *layers = plugin_nodes(built_graph(tmp_path / "out"))
    assert len(layers) == 2
    for node in layers:
        assert {"q_epsilon", "k_epsilon", "rotary_size"} <= {each.name for each in node.attribute}
    assert_compare_passes(tmp_path / "out")


@pytest.mark.parametrize(
    "name, layer",
    [
        ("Qwen3", ["prepare_layer", "tensor_attention"]),
        ("DeepSeek-V3", ["prepare_layer", "plain_attention", "merge_splits"]),
    ],
)
@pytest.mark.parametrize("tokens", [1, 3])
def test_decode_and_drafts_have_one_schedule_and_no_prefill_kernel(stand_in, exported, name, layer, tokens):
    built_graph(exported(name))
    runner = TrtModel(exported(name)).runner(4)
    segments = [Segment([5] * tokens, 0, [block], logits=tokens) for block in range(4)]
    with emulator.profile() as launches:
        runner.run(pack_step(segments, runner.block_size))
    others = [launch.kernel for launch in launches if launch.kernel not in ("route_experts", "weight_matmul")]
    assert others == ["schedule", *layer, *layer, "sample"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorRT-RTX is only installed on x86-64")
@pytest.mark.parametrize(
    "name", by_default(["Qwen3", "Llama, speculative", "Gemma-2", "GPT-2", "DeepSeek-V3, float16"], "Qwen3")
)
def test_the_real_builder_takes_the_graph_around_the_plugins(exported, name):
    code = "from support.rtx import build_around_plugins; print(build_around_plugins(sys.argv[1]))"
    printed, warned = finished(python(code, exported(name), driver=False, KVPLUG_TENSORRT_RTX="1"))
    assert int(printed) == sum(MODELS[name][2].values())
    assert "Int64" not in warned

"""Latent attention, from transformers to every back end."""

import runpy
import shutil
from collections import Counter
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.backends.registry import open_model
from kvplug.dtypes import BFLOAT16
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.step import Segment, pack_step, padded
from kvplug.ops import DOMAIN
from kvplug.ort.session import quiet_options
from kvplug_export import export, lower
from kvplug_export.hf.attention import LatentAttention
from kvplug_export.io.onnx_files import load_model, save_in_folder
from kvplug_export.precision.downcast import downcast
from kvplug_export.verify.policy import usual_limit
from support.commands import run_json
from support.cuda_provider import cuda_provider
from support.models import (
    DEEPSEEK,
    GROUPED,
    LATENT,
    YARN,
    all_logits,
    assert_passes_as_on_a_gpu,
    byte_tokenizer,
    greedy,
    load_source,
    logit_error,
    save_model,
    set_attribute,
)
from support.rtx import check_rtx_build
from support.work import work_of

pytestmark = pytest.mark.filterwarnings("ignore::kvplug.ort.UpcastWarning")

V2 = DEEPSEEK | {"topk_method": "group_limited_greedy", "rope_parameters": YARN}
V3 = DEEPSEEK | {"q_lora_rank": 40, "rope_parameters": YARN}
LITE = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "initializer_range": 0.02,
    "num_hidden_layers": 1,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
MODELS = {
    "v2": ("deepseek_v2", V2),
    "v3": ("deepseek_v3", V3),
    "lite": ("deepseek_v2", DEEPSEEK | LITE),
    "v2, one layer": ("deepseek_v2", V2 | ONE_LAYER | {"q_lora_rank": 40}),
    "minicpm3": ("minicpm3", LATENT | {"q_lora_rank": 40}),
    "youtu": ("youtu", LATENT | {"q_lora_rank": 40}),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK | {"q_lora_rank": 40}),
    "mixtral": ("mixtral", GROUPED),
    "qwen3_moe": ("qwen3_moe", GROUPED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 20}),
    "gpt_oss": ("gpt_oss", GROUPED | {"num_local_experts": 8, "head_dim": 8, "sliding_window": 9}),
}
CORE = ["v2", "v3"]
SEQUENCES = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (90, 40, 21)]
TABLES = np.random.default_rng(0).permutation(18).reshape(3, 6).tolist()
# (sequence, start, end) for each segment.
STEPS = {
    "prefill": [(0, 0, 37), (1, 0, 38)],
    "chunked prefill": [(0, 37, 80)],
    "decode": [(0, 80, 81), (1, 38, 39)],
    "mixed": [(1, 39, 40), (2, 0, 21), (0, 81, 90)],
}
PROMPTS, FREE = [SEQUENCES[0][:30], [9, 8, 7], [5]], {"max_new_tokens": 4, "stop_tokens": []}
SMALL_ENGINE = ["--max-batch", 4, "--max-tokens", 24, "--max-context", 48, "--block-size", 8]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(name, dtype="float32"):
        root, (model_type, settings) = tmp_path_factory.mktemp("latent"), MODELS[name]
        byte_tokenizer().save_pretrained(source := save_model(root / "source", model_type, **settings))
        export(source, root / "model", dtype=dtype)
        return SimpleNamespace(source=load_source(source), folder=root / "model")

    return make


def step_of(shares):
    return pack_step(
        [Segment(SEQUENCES[at][start:end], start, TABLES[at], end - start) for at, start, end in shares], 16
    )


def logits_of(folder, change=lambda step: step):
    runner = CpuModel(folder, threads=1).runner(18)
    for array in runner.caches.values():
        array[...] = np.nan
    return {kind: runner.run(change(step_of(shares))) for kind, shares in STEPS.items()}


def feed_of(folder, step):
    caches = read_manifest(folder).caches
    return step.inputs() | {cache.name: np.zeros((18, 16, 1, cache.head_size), np.float32) for cache in caches}


def own_session(folder, options):
    kvplug.ort.register(options)
    return onnxruntime.InferenceSession(folder / MODEL, options)


def assert_generates(model, backend, folder=None):
    answers = kvplug.LLM(folder or model.folder, backend=backend).generate(PROMPTS, **FREE)
    assert [answer.tokens for answer in answers] == [greedy(model.source, prompt, 4)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("name", [name if name in CORE else thorough(name) for name in MODELS])
def test_every_kind_of_step_matches_transformers_and_compare_passes(made, name):
    model = made(name)
    expected = [all_logits(model.source, sequence) for sequence in SEQUENCES]
    for kind, found in logits_of(model.folder).items():
        wanted = np.concatenate([expected[at][start:end] for at, start, end in STEPS[kind]])
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, err_msg=kind)
    assert run_json("compare", model.folder, "--backend", "cpu", "--atol", 1e-4)["source_checked"]


@pytest.mark.parametrize("name", ["v2", "v3"])
def test_prefill_and_decode_both_have_the_scale_that_yarn_gives_the_source(made, name):
    model = made(name)
    scales = [
        node.attributes["scale"].value for node in load_model(model.folder / MODEL).graph if "MLA" in node.op_type
    ]
    assert scales == pytest.approx([model.source.model.layers[0].self_attn.scaling] * 4, rel=1e-6)
    assert scales[0] == pytest.approx((1 + 0.1 * 0.7 * np.log(40)) ** 2 / np.sqrt(16 + 8), rel=1e-6)


def test_the_cache_holds_576_values_a_token_a_layer(made):
    folder = made("lite").folder
    manifest, caches = read_manifest(folder), CpuModel(folder).runner(3).caches
    assert {name: array.shape for name, array in caches.items()} == {"latent_cache.0": (3, 16, 1, 576)}
    assert manifest.spec.bytes_per_token == 576 * 4 * manifest.layers


@pytest.mark.parametrize("op, changed", [("MLAPrefill", [*STEPS]), ("MLADecode", [*STEPS][1:])])
def test_a_prompt_runs_through_mla_prefill_and_only_a_context_through_mla_decode(made, tmp_path, op, changed):
    folder = made("v2").folder
    set_attribute(copy := shutil.copytree(folder, tmp_path / "copy"), "scale", 0.1, op)
    before, after = logits_of(folder), logits_of(copy)
    assert [kind for kind in STEPS if not np.array_equal(before[kind], after[kind])] == changed
    error = logit_error(folder, CpuModel(copy, threads=1))
    assert error.value > 100 * error.limit


def test_the_graph_has_fixed_shapes_and_does_its_index_arithmetic_once(made):
    path = made("v3").folder / MODEL
    onnx.checker.check_model(path, full_check=True)
    graph = load_model(path).graph
    ours = Counter(node.op_type for node in graph if node.domain)
    assert ours == dict.fromkeys(["ReshapeAndCache", "MLAPrefill", "MLADecode", "MergeAttention"], 2)
    assert {node.domain for node in graph} == {"", DOMAIN}
    assert not {node.op_type for node in graph} & {"If", "Loop", "NonZero", "Compress", "Unique"}
    assert (
        len({node.inputs[{"MLAPrefill": 7, "MLADecode": 3}[node.op_type]] for node in graph if "MLA" in node.op_type})
        == 1
    )


def test_each_weight_is_stored_once_and_used_as_it_is_stored(made):
    model = made("lite")
    weights = [
        value for value in load_model(model.folder / MODEL).graph.initializers.values() if value.const_value.size > 64
    ]
    assert sum(value.const_value.size for value in weights) == sum(each.numel() for each in model.source.parameters())
    assert {use.node.op_type for value in weights for use in value.uses()} == {"MatMul", "Gather", "Mul"}


def test_a_decode_step_does_not_up_project_its_context(made, tmp_path):
    folder = made("v2").folder
    session = partial(kvplug.ort.create_session, folder / MODEL)
    near, far = (work_of(session, feed_of(folder, step_of([(0, at, at + 1)])), tmp_path) for at in (1, 89))
    assert near == far


def test_a_token_costs_its_own_experts_unless_the_session_is_the_users(made, tmp_path):
    folder = made("v3").folder

    feed = feed_of(folder, step_of([(0, 0, 10)]))
    ours, plain = (
        work_of(each, feed, tmp_path)
        for each in (partial(kvplug.ort.create_session, folder / MODEL), partial(own_session, folder))
    )
    of_an_expert = 10 * 3 * 48 * 20
    assert (ours.routed, plain.routed) == (3 * of_an_expert, 0)
    assert plain.products - ours.products >= (8 - 3) * of_an_expert


def test_padding_changes_no_logit(made):
    folder = made("v3").folder
    grown = logits_of(folder, partial(padded, tokens=80, batch=5, table_width=7, rows=77))
    for kind, logits in logits_of(folder).items():
        np.testing.assert_allclose(grown[kind][: len(logits)], logits, rtol=0, atol=2e-5, equal_nan=False)


def test_generating_on_the_cpu_and_from_the_lowered_model(made, tmp_path):
    assert_generates(model := made("v3"), "cpu")
    assert lower(model.folder, tmp_path / "plain") == 8
    assert_generates(model, "cpu", tmp_path / "plain")
    assert run_json("generate", model.folder, "Why?", "--max-new-tokens", 2)


def test_samples_read_the_latents_that_another_writes_in_the_same_step(made):
    first, second = kvplug.LLM(made("v3").folder).generate(PROMPTS[:1], samples=2, **FREE)
    assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, 16)
    assert first.tokens == second.tokens


def test_generating_on_the_cuda_provider(made, cuda, monkeypatch):
    model = made("v3")
    with cuda_provider(monkeypatch):
        assert_generates(model, "cuda")


@pytest.mark.parametrize("name, flags", [("v3", []), thorough("v2", []), thorough("v2", ["--no-plugins"])])
def test_generating_and_comparing_on_tensorrt(made, tensorrt, tmp_path, name, flags):
    model = made(name)
    run_json("build", copy := shutil.copytree(model.folder, tmp_path / "copy"), *SMALL_ENGINE, *flags)
    assert_generates(model, "trt", copy)
    assert run_json("compare", copy, "--backend", "trt")["passed"]


NARROW = [
    ("v2, one layer", "float16"),
    thorough("gpt_oss", "float16"),
    *(thorough(name, dtype) for name in ("v2", "v3") for dtype in ("float16", "bfloat16")),
]


@pytest.mark.parametrize("name, dtype", NARROW)
def test_a_16_bit_export_passes_rounded_as_on_a_gpu_and_routes_in_float32(made, tmp_path, name, dtype):
    folder = made(name, dtype).folder
    stored = assert_passes_as_on_a_gpu(made(name, dtype).source.name_or_path, folder, tmp_path / "plain")
    assert usual_limit(stored.noise[dtype].error, 1e-3) < 0.2 * stored.largest_logit
    assert run_json("compare", folder, "--backend", "cpu")["passed"]
    graph = load_model(folder / MODEL).graph
    assert {node.inputs[0].dtype.name for node in graph if node.op_type in ("TopK", "Gemm")} == {"FLOAT"}
    stacks = [value for value in graph.initializers.values() if len(value.shape) == 3]
    assert {value.dtype.numpy().name for value in stacks} == {dtype}


def test_in_bfloat16_it_runs_upcast_over_its_own_cache_and_still_routed(made, tmp_path):
    folder = made("v3").folder
    downcast(model := load_model(folder / MODEL), BFLOAT16, {})
    save_in_folder(model, tmp_path)
    assert run_json("compare", tmp_path / MODEL, "--reference", tmp_path / MODEL, "--backend", "cpu")["passed"]
    with pytest.warns(kvplug.ort.UpcastWarning):
        assert kvplug.ort.create_session(tmp_path / MODEL).get_inputs()[-1].type == "tensor(bfloat16)"
    feed = feed_of(folder, step_of([(0, 0, 10)]))
    narrowed = {name: array.astype(BFLOAT16) if "cache" in name else array for name, array in feed.items()}
    wide, upcast = (
        work_of(partial(kvplug.ort.create_session, each / MODEL), inputs, tmp_path)
        for each, inputs in ((folder, feed), (tmp_path, narrowed))
    )
    assert upcast.products == wide.products


@pytest.mark.exhaustive
@pytest.mark.parametrize("name, dtype", [("v2", "float32"), ("v3", "bfloat16")])
def test_tensorrt_rtx_builds_the_routers_and_experts(made, tmp_path, name, dtype):
    check_rtx_build(made(name, dtype).folder, tmp_path / "model.engine")


def test_onnx_runtime_never_casts_a_float16_latent_cache(made, tmp_path):
    options = quiet_options()
    options.optimized_model_filepath = str(tmp_path / MODEL)
    own_session(made("v2, one layer", "float16").folder, options)
    nodes = onnx.load(tmp_path / MODEL, load_external_data=False).graph.node
    readers = {node.op_type for node in nodes if any(name.startswith("latent_cache") for name in node.input)}
    assert readers == {"ReshapeAndCache", "MLAPrefill", "MLADecode"}


def test_a_float16_export_runs_on_the_cuda_provider(made, cuda, monkeypatch):
    folder = made("v2, one layer", "float16").folder
    with cuda_provider(monkeypatch):
        found = open_model(folder, "cuda").runner(18)
        logits = {kind: found.run(step_of(shares)) for kind, shares in STEPS.items()}
    for kind, wanted in logits_of(folder).items():
        assert np.median(np.abs(logits[kind] - wanted).max(axis=1)) < 0.01 * np.abs(wanted).max()


@pytest.mark.parametrize(
    "attributes, bias, words", [({"softcap": 5.0}, 0, "has softcap"), ({}, 1, "not a plain projection")]
)
def test_latent_attention_that_the_ops_cannot_do_is_refused(attributes, bias, words):
    def expand(latent, rotary):
        return torch.cat([latent + bias, rotary], dim=3), latent

    with pytest.raises(KvplugError, match=words):
        LatentAttention(torch.zeros(2, 1, 12), torch.zeros(2, 1, 8), torch.zeros(2, 1, 4), attributes, expand)


def test_sparse_latent_attention_is_refused(tmp_path):
    with pytest.raises(KvplugError, match=r"deepseek_v32.*keys that an indexer chooses"):
        export(save_model(tmp_path / "source", "deepseek_v32", **V3 | ONE_LAYER), tmp_path / "out")


@pytest.mark.exhaustive
def test_the_sample(capsys):
    runpy.run_path(Path(__file__).parents[2] / "samples/deepseek.py")
    size, ours, theirs = capsys.readouterr().out.splitlines()[-3:]
    assert size.startswith("latent_cache.0: 576 values")
    assert ours.partition("[")[2] == theirs.partition("[")[2] != ""

"""Models with recurrent layers or shared caches: their states, their seams, and every option of the export."""

import threading
from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.lfm2 import modeling_lfm2

import kvplug
from kvplug import KvplugError
from kvplug.model.folder import MODEL, read_manifest
from kvplug_export import export, quantise
from kvplug_export.hf.discovery import discover_layers
from kvplug_export.hf.source import Source
from kvplug_export.hf.substitution import FUNCTIONS
from kvplug_export.io.onnx_files import load_model
from kvplug_export.verify.sequences import SAMPLE
from support import faults
from support.commands import run_json
from support.families import RECURRENT, UNEQUAL, family_config, random_model, save_family
from support.models import all_logits, byte_tokenizer, greedy, load_source
from support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvplug.ort.session.UpcastWarning")]

SHARED = "Gemma 4 E2B and E4B"
PROMPT = list(range(3, 23))
OPTIONS = {
    "float32": {},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"weights": "int8", "kv_cache": "int8"},
    "int4": {"weights": "int4", "kv_cache": "fp8"},
}


def case(*values, default=False):
    return pytest.param(*values, marks=[] if default else pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def exported(exported_family, tmp_path_factory):
    @cache
    def exported(name, option="float32"):
        source, plain = exported_family(name)
        if not (options := dict(OPTIONS[option])):
            return plain
        root = tmp_path_factory.mktemp("hybrid")
        if "dtype" in options:
            export(source, root / "out", **options)
            return root / "out"
        if name == "Mamba-2":
            del options["kv_cache"]
        (root / "text").write_text(SAMPLE.read_text(encoding="utf-8")[:1500], encoding="utf-8")
        quantise(plain, root / "out", text=root / "text", **options)
        return root / "out"

    return exported


EACH_FAMILY = pytest.mark.parametrize("name", [case(name, default=name == "Qwen3.5") for name in RECURRENT | UNEQUAL])


def types_of_large_weights(folder):
    weights = load_model(folder / MODEL).graph.initializers.values()
    return {value.dtype for value in weights if value.const_value.size > 2000}


@EACH_FAMILY
def test_a_bfloat16_checkpoint_is_stored_as_it_is(exported, name):
    assert types_of_large_weights(exported(name)) == {ir.DataType.BFLOAT16}


@EACH_FAMILY
def test_the_server_gives_transformers_text_and_reuses_a_prefix(exported_family, name):
    source, folder = exported_family(name)
    prompts = [PROMPT * 2, [*PROMPT * 2, 9, 8]]
    with serving(folder) as served:
        replies = [served.complete(prompt, max_tokens=6, temperature=0, logprobs=0) for prompt in prompts]
    model = load_source(source)
    for prompt, reply in zip(prompts, replies, strict=True):
        found = reply.choices[0].logprobs.token_logprobs
        tokens, logits = greedy(model, prompt, len(found))
        assert reply.choices[0].text == byte_tokenizer().decode(tokens, skip_special_tokens=True)
        np.testing.assert_allclose(found, torch.from_numpy(logits).log_softmax(1).amax(1), rtol=0, atol=1e-4)
    assert replies[1].usage.prompt_tokens_details.cached_tokens == 32


@pytest.mark.parametrize(
    "name, option",
    [
        case(name, option, default=(name, option) == ("Falcon-H1", "int8"))
        for name in RECURRENT | UNEQUAL
        for option in list(OPTIONS)[1:]
    ],
)
def test_16_bit_and_quantised_exports_pass_compare(exported, name, option):
    folder = exported(name, option)
    manifest = read_manifest(folder)
    options = OPTIONS[option]
    cache_type = {"fp8": "float8_e4m3fn"}.get(options.get("kv_cache"), option)
    assert {state.dtype for state in manifest.caches} == (set() if name == "Mamba-2" else {cache_type})
    assert bool(manifest.pools) == (name in RECURRENT)
    assert all(dtype.is_integer() == ("weights" in options) for dtype in types_of_large_weights(folder))
    assert run_json("compare", folder, "--backend", "cpu")["result"] == "passed"
    (answer,) = kvplug.LLM(folder).generate([PROMPT], max_new_tokens=4, stop_tokens=[])
    assert len(answer.tokens) == 4


def last(graph, op):
    return [node for node in graph if node.op_type == op][-1]


def reversed_taps(graph):
    faults.change(last(graph, "CausalConv1d").inputs[1], lambda weight: weight[:, ::-1])


def halved_decay(graph):
    waiting = [last(graph, "GatedLinearAttention").inputs[3]]
    while not ((value := waiting.pop(0)).is_initializer() and value.dtype.is_floating_point()):
        waiting += value.producer().inputs if value.producer() else ()
    faults.change(value, lambda rates: rates / 2)


def forgotten_state(graph, op="GatedLinearAttention"):
    """One layer starts every step from zeros, so only a later step can show it."""
    node = last(graph, op)
    index = node.inputs.index(next(value for value in graph.inputs if value.name == "initial_state_slots"))
    graph.register_initializer(none := ir.val("none", const_value=ir.tensor(np.int32(-1), name="none")))
    graph.insert_before(node, unread := ir.node("Min", [node.inputs[index], none]))
    node.replace_input_with(index, unread.outputs[0])


def forgotten_inputs(graph):
    forgotten_state(graph, "CausalConv1d")


@pytest.mark.parametrize(
    "name, option, fault",
    [
        case(name, option, fault, default=(name, option) == ("Qwen3.5", "float32"))
        for name in RECURRENT
        for option in (OPTIONS if name in ("Qwen3.5", "Falcon-H1") else ["float32"])
        for fault in (reversed_taps, forgotten_inputs, halved_decay, forgotten_state)
        if fault in (reversed_taps, forgotten_inputs) or not name.startswith("LFM")  # which has convolutions alone
    ],
)
def test_compare_fails_a_fault_in_a_recurrent_layer(exported, tmp_path, name, option, fault):
    folder = faults.planted(fault, exported(name, option), tmp_path)
    report = run_json("compare", folder, "--backend", "cpu", status=1)
    results = {check["name"]: check["result"] for check in report["checks"]}
    assert (results["sequences"], results["attributes"], results["files"]) == ("failed", "passed", "passed")


def model_of(name, **settings):
    return random_model(family_config(name, **settings)).eval()


def states_of(name, **settings):
    spec = discover_layers(model_of(name, **settings)).spec()
    return {state.name: tuple(state.symbols[1 + (state in spec.states) :]) for state in spec.all_states}


def test_states_are_named_by_their_layers():
    caches = {"key_cache.2": (2, 8), "value_cache.2": (2, 8)}
    pools = {
        f"{kind}_state.{layer}": shape
        for layer in (0, 3)
        for kind, shape in [("conv", (3, 160)), ("recurrent", (4, 16, 24))]
    }
    assert states_of("Nemotron-H") == caches | pools


def test_only_the_owner_of_a_shared_cache_has_one():
    assert states_of(SHARED) == {
        "key_cache.0": (2, 8),
        "value_cache.0": (2, 8),
        "key_cache.1": (2, 16),
        "value_cache.1": (2, 16),
    }
    assert len(states_of(SHARED, num_kv_shared_layers=0)) == 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [SHARED, "Gemma-3n"])
def test_a_shared_cache_is_written_once(exported, name):
    manifest = read_manifest(folder := exported(name))
    ops = [node.op_type for node in load_model(folder / MODEL).graph]
    assert (ops.count("ReshapeAndCache"), ops.count("XQAAttention"), manifest.layers) == (2, 4, 4)


def with_argument(model, module, **arguments):
    module.register_forward_pre_hook(lambda _, given, named: (given, named | arguments), with_kwargs=True)
    return model


def test_an_unknown_argument_to_a_recurrence_is_refused():
    model = model_of("LFM2")
    with pytest.raises(KvplugError, match="it passes `seq_idx` to a convolution, which kvplug does not apply"):
        discover_layers(with_argument(model, model.model.layers[0].conv, seq_idx=torch.zeros(1)))
    one = torch.zeros(1, 2, 1, 1)
    with pytest.raises(KvplugError, match="it passes `initial_state` to the gated delta rule"):
        FUNCTIONS["torch_chunk_gated_delta_rule"](one, one, one, one[0], one[0], initial_state=one)
    with pytest.raises(KvplugError, match="it passes `z` to Mamba-2's scan"):
        FUNCTIONS["mamba2_scan_forward"](None, one, one, one, one, None, z=one)


@pytest.mark.exhaustive
def test_a_dilation_and_another_activation_are_applied(tmp_path):
    """transformers' cache keeps too few inputs for a dilation, so its context must fit in one step."""
    model = model_of("LFM2")
    with_argument(model, model.model.layers[0].conv, dilation=2, activation="gelu")
    assert export(model, tmp_path / "out") <= 1e-4
    assert read_manifest(tmp_path / "out").pools[0].slot_shape == (4, 48)


@pytest.mark.exhaustive
def test_the_limits_of_a_time_step_are_applied(tmp_path):
    assert (
        export(model_of("Mamba-2", time_step_limit=(0.2, 0.5), max_position_embeddings=200), tmp_path / "out") <= 1e-4
    )


def test_a_modelling_file_gets_its_functions_back_and_other_threads_never_lose_them():
    original = modeling_lfm2.causal_conv1d_forward
    model, other = model_of("LFM2"), model_of("LFM2")
    found = []

    def run_the_other_and_fail(*_):
        assert modeling_lfm2.causal_conv1d_forward is not original
        thread = threading.Thread(target=lambda: found.append(all_logits(other, PROMPT)))
        thread.start()
        thread.join()
        raise KvplugError("stop")

    model.lm_head.register_forward_pre_hook(run_the_other_and_fail)
    with pytest.raises(KvplugError, match="stop"):
        discover_layers(model)
    assert modeling_lfm2.causal_conv1d_forward is original
    np.testing.assert_array_equal(found[0], all_logits(other, PROMPT))


@pytest.mark.parametrize("name", [case(name, default=name == "LFM2") for name in RECURRENT])
def test_trees_of_drafts_are_refused_before_the_weights_are_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Source, "load_weights", lambda _: pytest.fail("The weights were read."))
    with pytest.raises(KvplugError, match=r"--speculative is for trees of drafts.* verifies a chain"):
        export(save_family(tmp_path / "source", name), tmp_path / "out", speculative=True)


@pytest.mark.exhaustive
def test_shared_caches_verify_trees_of_drafts(tmp_path):
    assert export(save_family(tmp_path / "source", SHARED), tmp_path / "out", speculative=True) <= 1e-4


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 48}
GEMMA_VISION = VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 16}


def multimodal(model_type, name, vision, **settings):
    text = family_config(name, **settings)
    config = transformers.AutoConfig.for_model(model_type, text_config=text.to_dict(), vision_config=vision)
    return random_model(config, transformers.AutoModelForImageTextToText).eval()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model_type, name, vision",
    [
        ("qwen3_5", "Qwen3.5", QWEN_VISION),
        ("qwen3_5_moe", "Qwen3.5-MoE", QWEN_VISION),
        ("gemma4", SHARED, GEMMA_VISION),
    ],
)
def test_a_multimodal_checkpoint_with_heads_for_more_tokens(tmp_path, model_type, name, vision):
    model = multimodal(model_type, name, vision).bfloat16()
    model.save_pretrained(source := tmp_path / "source")
    byte_tokenizer().save_pretrained(source)
    extra = {"mtp.fc.weight": torch.ones(48, 96), "mtp.layers.0.mlp.up_proj.weight": torch.ones(64, 48)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors", {"format": "pt"})
    assert export(source, tmp_path / "out") <= 1e-4
    whole = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    (answer,) = kvplug.LLM(tmp_path / "out").generate([PROMPT], max_new_tokens=8, stop_tokens=[])
    assert answer.tokens == greedy(whole, PROMPT, 8)[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model_type, name, vision",
    [
        ("qwen3_vl", "Qwen3", QWEN_VISION),
        ("mistral3", "Ministral 3", VISION | {"head_dim": 16}),
        ("smolvlm", "Llama", VISION),
    ],
)
def test_a_loaded_model_of_images_and_text(tmp_path, model_type, name, vision):
    model = multimodal(model_type, name, vision)
    assert export(model, tmp_path / "out") <= 1e-4
    (answer,) = kvplug.LLM(tmp_path / "out").generate([PROMPT], max_new_tokens=8, stop_tokens=[])
    assert answer.tokens == greedy(model, PROMPT, 8)[0]

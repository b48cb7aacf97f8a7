"""A model that cannot be exported is refused for the true reason, from its configuration alone."""

import re

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kvplug
from kvplug import KvplugError
from kvplug_export import export
from kvplug_export.hf.discovery import discover_layers
from kvplug_export.hf.source import Source
from support.models import GROUPED, SMALL, greedy, load_source, save_model

NO_WEIGHTS = "cannot be loaded: it has no model.safetensors"
NO_INTERFACE = "no attention that goes through transformers' AttentionInterface"
GEMMA_4 = GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 9,
    "head_dim": 8,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": SMALL["vocab_size"],
    "hidden_size_per_layer_input": 4,
    "pad_token_id": 0,
    # Its scores have no scale. With the usual weights, transformers' own float32 is 2e-4 from its float64.
    "initializer_range": 0.05,
}


def refusal(config, folder):
    config.save_pretrained(folder)
    with pytest.raises(KvplugError) as caught:
        Source(folder)
    return str(caught.value)


@pytest.mark.parametrize(
    "model_type, settings, words",
    [
        ("qwen3_5_text", {"num_hidden_layers": 4}, "3 of its 4 layers are recurrent"),
        ("qwen3_next", {"num_hidden_layers": 4}, "3 of its 4 layers are recurrent"),
        ("lfm2", {"num_hidden_layers": 2, "full_attn_idxs": [1]}, "1 of its 2 layers are convolutions"),
        ("mamba2", {"num_hidden_layers": 2}, "2 of its 2 layers are recurrent"),
        ("falcon_h1", {"num_hidden_layers": 1}, "a recurrent or convolution state beside attention"),
        ("llama4_text", {"num_hidden_layers": 4, "attn_temperature_tuning": False}, "3 of its 4 layers have chunked"),
        ("qwen4_text", {"num_hidden_layers": 4}, "passes `indices` to attention"),
        ("phimoe", {"num_hidden_layers": 1, "sliding_window": 9}, "window of 9 tokens, but does not pass that"),
        ("falcon", {"num_hidden_layers": 1, "alibi": True}, "it adds ALiBi biases"),
        ("diffllama", {"num_hidden_layers": 1}, "its 1 layers call attention 2 times"),
        ("gpt_neo", {}, NO_INTERFACE),
        ("whisper", {}, "an encoder-decoder model"),
        ("qwen3_vl", {}, "Load it with AutoModelForImageTextToText"),
        ("deepseek_v2", {"num_hidden_layers": 1}, "run on tokens alone, with no attention mask: topk"),
        ("llama", {"hidden_act": "novel"}, "transformers cannot build it from its configuration: 'novel'"),
        ("gemma4", {}, NO_WEIGHTS),
        ("stablelm", {"num_hidden_layers": 1}, NO_WEIGHTS),
        ("afmoe", {"num_hidden_layers": 4}, NO_WEIGHTS),  # it passes its mask by name
        ("llama", {"num_hidden_layers": 1, "sliding_window": 9}, NO_WEIGHTS),  # which Llama does not read
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_the_reason_is_the_true_one(tmp_path, model_type, settings, words):
    assert words in refusal(transformers.AutoConfig.for_model(model_type, **settings), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_every_default_configuration_gets_a_true_reason(tmp_path, model_type):
    try:
        config = transformers.AutoConfig.for_model(model_type)
    except Exception:
        pytest.skip("it has no valid default configuration")
    message = refusal(config, tmp_path)
    if config.is_encoder_decoder:
        assert "encoder-decoder" in message
        return
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or [])
    has_state = bool(kinds & {"linear_attention", "conv", "hybrid", "hybrid_sliding"})
    assert bool(re.search("recurrent|convolution", message.removeprefix(str(tmp_path)).partition(": ")[2])) == has_state
    if NO_INTERFACE in message:
        code = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].forward.__globals__
        assert kinds == {"linear_attention"} or "ALL_ATTENTION_FUNCTIONS" not in code
    if "transformers cannot build it" in message:
        with pytest.raises((TypeError, KeyError, AttributeError, ImportError)), torch.device("meta"):
            transformers.AutoModelForCausalLM.from_config(config)


def with_attention_argument(llama_source, **arguments):
    model = load_source(llama_source)
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, given, named: (given, named | arguments), with_kwargs=True)
    return model


@pytest.mark.parametrize("value", [torch.zeros(2), 0.5, False])
def test_an_unknown_attention_argument_is_refused(llama_source, value):
    with pytest.raises(KvplugError, match="it passes `novel` to attention, which kvplug does not apply"):
        discover_layers(with_attention_argument(llama_source, novel=value))


def test_an_unknown_attention_argument_may_be_none(llama_source):
    assert len(discover_layers(with_attention_argument(llama_source, novel=None)).layers) == 2


def test_a_loaded_hybrid_is_refused_before_it_is_copied():
    config = transformers.Lfm2Config(**SMALL, **GROUPED, full_attn_idxs=[1])
    with pytest.raises(KvplugError, match="1 of its 2 layers are convolutions"):
        Source(transformers.Lfm2ForCausalLM(config))


@pytest.mark.parametrize(
    "hook, words",
    [
        (lambda _, given: (given[0] * 2,) if given[0].sum() > 0 else given, "branches on the values in a tensor"),
        (lambda _, given: (torch.special.airy_ai(given[0]),), "torch cannot trace it to ONNX: .*airy_ai"),
    ],
)
def test_a_failed_trace_gives_its_cause(tmp_path, hook, words):
    model = load_source(save_model(tmp_path / "source", "llama", **GROUPED, num_hidden_layers=1))
    model.lm_head.register_forward_pre_hook(hook)
    with pytest.raises(KvplugError, match=words):
        export(model, tmp_path / "out")


@pytest.mark.parametrize(
    "model_type, settings",
    [
        ("gemma4_text", GEMMA_4),
        pytest.param("gemma4", {"text_config": SMALL | GEMMA_4}, marks=pytest.mark.exhaustive),
        pytest.param("stablelm", GROUPED, marks=pytest.mark.exhaustive),
        pytest.param("falcon", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, model_type, settings):
    source = save_model(tmp_path / "source", model_type, **settings)
    assert export(source, tmp_path / "out") <= 1e-4
    prompt = list(range(3, 23))
    (answer,) = kvplug.LLM(tmp_path / "out").generate([prompt], max_new_tokens=8, stop_tokens=[])
    assert answer.tokens == greedy(load_source(source), prompt, 8)[0]

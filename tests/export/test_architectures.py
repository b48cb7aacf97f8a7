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
OTHER_MIXERS = {
    *("bailing_hybrid", "kimi_linear", "minimax", "recurrent_gemma", "zaya"),
    *("falcon_mamba", "jamba", "mamba", "zamba"),
}


def refusal(config, folder):
    config.save_pretrained(folder)
    with pytest.raises(KvplugError) as caught:
        Source(folder)
    return str(caught.value)


@pytest.mark.parametrize(
    "model_type, settings, words",
    [
        ("mamba", {"num_hidden_layers": 1}, "it mixes tokens in `mamba_selective_scan`"),
        ("kimi_linear", {"num_hidden_layers": 4}, "it mixes tokens in `chunk_kimi_delta_attention`"),
        ("minimax", {"num_hidden_layers": 2}, "it mixes tokens in `MiniMaxLightningAttention.forward`"),
        ("llama4_text", {"num_hidden_layers": 4, "attn_temperature_tuning": False}, "3 of its 4 layers have chunked"),
        ("qwen4_text", {"num_hidden_layers": 4}, "passes `indices` to attention"),
        ("phimoe", {"num_hidden_layers": 1, "sliding_window": 9}, "window of 9 tokens, but does not pass that"),
        ("falcon", {"num_hidden_layers": 1, "alibi": True}, "it adds ALiBi biases"),
        ("gpt_neo", {}, NO_INTERFACE),
        ("whisper", {}, "an encoder-decoder model"),
        ("qwen3_vl", {}, "Load it with AutoModelForImageTextToText"),
        ("deepseek_v2", {"num_hidden_layers": 1}, "run on tokens alone, with no attention mask: topk"),
        ("llama", {"hidden_act": "novel"}, "transformers cannot build it from its configuration: 'novel'"),
        ("gemma4", {}, NO_WEIGHTS),
        ("qwen3_5", {"text_config": {"num_hidden_layers": 4}}, NO_WEIGHTS),
        ("mamba2", {"num_hidden_layers": 1}, NO_WEIGHTS),  # it states no context length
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
    if kinds & {"chunked_attention", "indexed_attention"}:
        assert re.search("layers (have chunked attention|attend to the keys that an indexer chooses)", message)
    assert ("it mixes tokens" in message) == (model_type in OTHER_MIXERS)
    if NO_INTERFACE in message:
        code = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].forward.__globals__
        assert "ALL_ATTENTION_FUNCTIONS" not in code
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


def test_a_loaded_model_is_refused_before_it_is_copied():
    config = transformers.Llama4TextConfig(**SMALL, **GROUPED, intermediate_size_mlp=8, num_local_experts=2)
    with pytest.raises(KvplugError, match="2 of its 2 layers have chunked attention"):
        Source(transformers.Llama4ForCausalLM(config))


def with_hook(llama_source, change):
    """The model, with `change` applied to the output of an MLP, `[1, tokens, size]`."""
    model = load_source(llama_source)
    model.model.layers[0].mlp.register_forward_hook(lambda _, given, output: change(output))
    return model


def shifted_in_place(hidden):
    hidden[:, 1:] += hidden[:, :-1].clone()
    return hidden


MIXERS = {
    "cumulative sum": lambda hidden: hidden.cumsum(1),
    "mean": lambda hidden: hidden + hidden.mean(1, keepdim=True),
    "largest value": lambda hidden: hidden / hidden.abs().max(),
    "roll": lambda hidden: hidden.roll(1, 1),
    "flat roll": lambda hidden: hidden.roll(hidden.shape[2]),
    "softmax": lambda hidden: hidden.softmax(-2),
    "shift": lambda hidden: torch.nn.functional.pad(hidden, (0, 0, 1, -1)),
    "shift in place": shifted_in_place,
    "first token": lambda hidden: hidden + hidden[:, :1],
    "convolution": lambda hidden: torch.conv1d(hidden.mT, torch.ones(48, 48, 3), padding=1).mT,
    "pooling": lambda hidden: torch.avg_pool1d(hidden.mT, 3, 1, 1).mT,
    "attention": lambda hidden: hidden @ hidden.mT @ hidden,
    "fused attention": lambda hidden: torch.nn.functional.scaled_dot_product_attention(*[hidden[None]] * 3)[0],
    "norm": lambda hidden: torch.nn.functional.group_norm(hidden.mT, 1).mT,
    "no effect yet": lambda hidden: hidden + 0 * hidden.cumsum(1),
}


@pytest.mark.parametrize("name", MIXERS)
def test_code_that_mixes_tokens_is_refused(llama_source, name):
    with pytest.raises(KvplugError, match=r"it mixes tokens in `(<lambda>|shifted_in_place)`"):
        discover_layers(with_hook(llama_source, MIXERS[name]))


@pytest.mark.parametrize(
    "change",
    [
        lambda hidden: hidden.cumsum(2).softmax(-1).roll(1, 2),
        lambda hidden: hidden.reshape(-1, 8).sort().values.reshape(hidden.shape),
        lambda hidden: torch.conv1d(hidden.mT, torch.ones(48, 48, 1)).mT,
        lambda hidden: (hidden.mean(1), hidden)[1],  # as for a loss in training
    ],
)
def test_code_that_treats_each_token_alone_is_accepted(llama_source, change):
    assert len(discover_layers(with_hook(llama_source, change)).layers) == 2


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


@pytest.mark.exhaustive
def test_a_layer_that_attends_twice_has_two_caches(tmp_path):
    source = save_model(tmp_path / "source", "diffllama", **GROUPED, num_hidden_layers=1)
    assert export(source, tmp_path / "out") <= 1e-4
    prompt = list(range(3, 23))
    (answer,) = kvplug.LLM(tmp_path / "out").generate([prompt], max_new_tokens=8, stop_tokens=[])
    assert answer.tokens == greedy(load_source(source), prompt, 8)[0]

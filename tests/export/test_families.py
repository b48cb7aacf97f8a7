"""The model families that docs/export.md lists, each from a small random configuration."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import read_manifest
from kvplug.model.step import Segment, pack_step
from kvplug.trt.profiles import choose_sizes
from kvplug_export import export
from support.models import GROUPED, SMALL, all_logits, greedy, load_source, logit_error, save_model


class Family(NamedTuple):
    model_type: str
    covered: str
    settings: dict


WINDOW, SWITCH = 9, 24
EXPERTS = {"num_experts_per_tok": 2}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1, 1.1, 1.2], "long_factor": [2, 3, 5]}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "Llama": Family(
        "llama",
        "Grouped heads, Llama 3's rotary scaling",
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 50}},
    ),
    "Mistral": Family(
        "mistral",
        "A window, dynamic RoPE",
        {"sliding_window": WINDOW, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "Mixtral": Family("mixtral", "Experts, a window", EXPERTS | {"sliding_window": WINDOW}),
    "Qwen2": Family("qwen2", "Biases, a window on some layers", MIXED | {"use_sliding_window": True}),
    "Qwen3": Family("qwen3", "Norms on queries and keys", {"head_dim": 16}),
    "Qwen3-MoE": Family("qwen3_moe", "Experts", EXPERTS | {"num_experts": 8, "moe_intermediate_size": 20}),
    "Gemma-2": Family(
        "gemma2", "Softcaps, a window on some layers", MIXED | {"head_dim": 16, "attn_logit_softcapping": 0.5}
    ),
    "Gemma-3": Family("gemma3_text", "Two rotary embeddings, a window on some layers", MIXED | {"head_dim": 16}),
    "Phi-3": Family(
        "phi3",
        "Packed QKV, partial rotation, LongRoPE, a window",
        {
            "sliding_window": 30,
            "original_max_position_embeddings": SWITCH,
            "partial_rotary_factor": 0.75,
            "rope_parameters": LONG_ROPE,
        },
    ),
    "GPT-2": Family(
        "gpt2",
        "Learned positions, a scale for each layer",
        {"scale_attn_by_inverse_layer_idx": True, "max_position_embeddings": 60, "num_key_value_heads": 6},
    ),
    "GPT-NeoX": Family("gpt_neox", "Packed QKV, partial rotation, parallel residuals", {"num_key_value_heads": 6}),
    "OLMo-2": Family("olmo2", "Norms over all heads", {}),
    "Granite": Family(
        "granite",
        "Its own multipliers",
        {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "gpt-oss": Family(
        "gpt_oss",
        "Sinks, experts, YaRN, a window on some layers",
        MIXED | EXPERTS | {"num_local_experts": 8, "head_dim": 8},
    ),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def exported(name):
        model_type, _, settings = FAMILIES[name]
        folder = tmp_path_factory.mktemp(model_type)
        error = export(save_model(folder / "source", model_type, **GROUPED | settings), folder / "out")
        return load_source(folder / "source"), folder / "out", error

    return exported


# Each of these has little that one of the others does not.
ALIKE = {"Mixtral", "Qwen2", "Qwen3", "Gemma-3", "GPT-NeoX", "OLMo-2", "Granite"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in ALIKE)) for name in FAMILIES]
)
def test_logits_and_greedy_tokens_are_those_of_transformers(exported, name):
    source, folder, error = exported(name)
    assert error <= 1e-4  # over the self-check's prefill, chunks, decode and mixed steps
    sequences = [np.random.default_rng(0).integers(3, 259, length).tolist() for length in (40, 13)]
    segments = [Segment(tokens, 0, range(3 * i, 3 * i + 3), len(tokens)) for i, tokens in enumerate(sequences)]
    expected = np.concatenate([all_logits(source, tokens) for tokens in sequences])
    np.testing.assert_allclose(CpuModel(folder).runner(6).run(pack_step(segments, 16)), expected, rtol=0, atol=1e-4)
    answers = kvplug.LLM(folder).generate(sequences, max_new_tokens=16, stop_tokens=[])
    assert [answer.tokens for answer in answers] == [greedy(source, tokens, 16)[0] for tokens in sequences]


def test_of_a_multimodal_gemma_3_the_language_model_is_exported(tmp_path):
    text = SMALL | GROUPED | FAMILIES["Gemma-3"].settings
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    assert export(tmp_path / "source", tmp_path / "out") <= 1e-4


@pytest.mark.exhaustive
def test_gpt_oss_is_read_in_its_published_mxfp4_form(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    plain = save_model(tmp_path / "plain", "gpt_oss", **GROUPED | FAMILIES["gpt-oss"].settings | sizes)
    weights, packed = load_file(plain / "model.safetensors"), shutil.copytree(plain, tmp_path / "packed")
    stored, values = dict(weights), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
        weights[name] = (torch.cat([values, -values])[codes.long()] / 16).flatten(2).mT.contiguous()
    for folder, tensors in ((plain, weights), (packed, stored)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))

    export(packed, tmp_path / "out")
    found = CpuModel(tmp_path / "out").runner(1).run(pack_step([Segment([5, 6, 7], 0, [0], 3)], 16))
    np.testing.assert_allclose(found, all_logits(load_source(plain), [5, 6, 7]), rtol=0, atol=1e-4)


def test_the_docs_list_these_families():
    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| (.+) \| `(\w+)` \| (.+) \|$", page.partition("## Models")[2].partition("\n## ")[0], re.M)
    assert listed == [(name, *family[:2]) for name, family in FAMILIES.items()]


def test_long_rope_does_not_depend_on_how_prompts_share_steps(exported, monkeypatch):
    source, folder, _ = exported("Phi-3")
    limits = CpuModel(folder).limits._replace(max_tokens=SWITCH + 1)
    monkeypatch.setattr(CpuModel, "limits", limits)
    prompts = [list(range(3, 3 + length)) for length in (10, 70, SWITCH, SWITCH + 1)]
    answers = kvplug.LLM(folder).generate(prompts, max_new_tokens=20, stop_tokens=[])
    assert [answer.tokens for answer in answers] == [greedy(source, prompt, 20)[0] for prompt in prompts]


def test_a_long_sequence_is_not_compared_with_a_model_that_stops_before_the_switch(exported, monkeypatch):
    folder = exported("Phi-3")[1]
    monkeypatch.setattr(CpuModel, "limits", CpuModel(folder).limits._replace(max_context=SWITCH))
    assert logit_error(folder, CpuModel(folder)).value <= 1e-4


def test_an_engine_must_have_room_for_the_first_step_of_a_long_sequence(exported):
    manifest = replace(read_manifest(exported("Phi-3")[1]), long_rope_after=4096, max_context=2**17)
    assert choose_sizes(manifest, True).max_tokens > 4096
    assert choose_sizes(manifest, True, max_context=4096).max_tokens < 4096
    with pytest.raises(KvplugError, match="--max-tokens is 4096, but with LongRoPE"):
        choose_sizes(manifest, True, max_tokens=4096)

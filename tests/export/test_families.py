"""The model families that docs/models.md lists, each from a small random configuration."""

import json
import shutil
from dataclasses import replace
from functools import cache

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
from support.commands import run_json
from support.families import FAMILIES, PAGE, SWITCH, current_page
from support.models import GROUPED, SMALL, all_logits, greedy, load_source, logit_error, save_model

pytestmark = pytest.mark.slow

# Each of the others has little that one of these does not, or one that another file tests.
DEFAULT = {"Gemma-2", "Phi-3", "GPT-2", "Gemma 4 E2B and E4B", "Qwen3.5", "Falcon-H1"}


@pytest.fixture(scope="module")
def exported(exported_family):
    @cache
    def exported(name):
        source, folder = exported_family(name)
        return load_source(source), folder

    return exported


def stepped_logits(folder, first, second):
    """The logits of two sequences, through a prefill, a later chunk, mixed steps and decoding."""
    runner = CpuModel(folder).runner(6, num_slots=2)
    steps = [
        [(0, 0, SWITCH + 1)],  # as LongRoPE needs
        [(0, SWITCH + 1, 35)],
        [(0, 35, 36), (1, 0, 11)],
        [(1, 11, 12), (0, 36, 39)],
        [(0, 39, 40), (1, 12, 13)],
    ]
    rows = {}
    for step in steps:
        segments = [
            Segment((first, second)[own][start:end], start, range(3 * own, 3 * own + 3), end - start, slot=own)
            for own, start, end in step
        ]
        places = [(own, position) for own, start, end in step for position in range(start, end)]
        rows |= zip(places, runner.run(pack_step(segments, 16)).copy(), strict=True)
    return np.stack([rows[place] for place in sorted(rows)])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in DEFAULT else pytest.mark.exhaustive) for name in FAMILIES]
)
def test_logits_and_greedy_tokens_are_those_of_transformers(exported, name, monkeypatch):
    source, folder = exported(name)
    largest_error, *_ = read_manifest(folder).self_check
    assert largest_error["value"] <= 1e-4
    sequences = [np.random.default_rng(0).integers(3, 259, length).tolist() for length in (40, 13)]
    expected = np.concatenate([all_logits(source, tokens) for tokens in sequences])
    np.testing.assert_allclose(stepped_logits(folder, *sequences), expected, rtol=0, atol=1e-4)
    assert run_json("compare", folder, "--backend", "cpu")["result"] == "passed"

    # The long prompt takes several steps, which it shares with the other's decoding. Then its prefix is used again.
    monkeypatch.setattr(CpuModel, "limits", CpuModel(folder).limits._replace(max_tokens=SWITCH + 1))
    llm = kvplug.LLM(folder)
    for prompts in (sequences[::-1], sequences[:1]):
        answers = llm.generate(prompts, max_new_tokens=16, stop_tokens=[], logprobs=0)
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens, logits = greedy(source, prompt, 16)
            assert answer.tokens == tokens
            logprobs = torch.from_numpy(logits).log_softmax(1).amax(1)
            np.testing.assert_allclose([each.logprob for each in answer.logprobs], logprobs, rtol=0, atol=1e-4)


@pytest.mark.exhaustive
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
    found = CpuModel(tmp_path / "out", exact=True).runner(1).run(pack_step([Segment([5, 6, 7], 0, [0], 3)], 16))
    np.testing.assert_allclose(found, all_logits(load_source(plain), [5, 6, 7]), rtol=0, atol=1e-4)


def test_the_docs_list_these_families():
    assert PAGE.read_text(encoding="utf-8") == current_page(), "Run `python -m support.families` in tests."


def test_long_rope_does_not_depend_on_how_prompts_share_steps(exported, monkeypatch):
    source, folder = exported("Phi-3")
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

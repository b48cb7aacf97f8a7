"""Folders from transformers' own ONNX exporter give the logits of the torch model that they came from."""

import numpy as np
import pytest
import torch
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.utils import decompose_for_generation

from kvplug_export import rewrite
from support.decoders import PROMPTS, SEQUENCES, batched_logits
from support.families import family_config, random_model


def exported(model, folder, multi_token_decode=False, **settings):
    """Save what `export_for_generation` does for decoding. Its graph for prefill is not read, and takes minutes."""
    tokens = torch.tensor([SEQUENCES[0][:5], SEQUENCES[1][:5]])
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    decode = decompose_for_generation(model, inputs, multi_token_decode=multi_token_decode)["decode"]
    program, _ = OnnxExporter().export_program(*decode, OnnxConfig(dynamic=True, **settings))
    folder.mkdir()
    OnnxExporter.save_program(program, folder / "decode.onnx")
    return folder


def slow(name, **settings):
    return pytest.param(name, settings, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("LFM2", {}),
        slow("Llama"),
        slow("Llama", multi_token_decode=True),
        slow("Llama", ort_fusions="cpu"),
        slow("Mixtral"),
        slow("Gemma 4 E2B and E4B"),
        slow("LFM2", multi_token_decode=True),
        slow("Qwen3.5"),
        slow("Qwen3.5", ort_fusions="cpu"),
        slow("Qwen3.5-MoE"),
        slow("Falcon-H1"),
    ],
    ids=str,
)
def test_a_family(name, settings, tmp_path):
    model = random_model(family_config(name)).eval()
    rewrite(exported(model, tmp_path / "source", **settings), tmp_path / "out", max_context=64)
    for tokens, found in zip(SEQUENCES, batched_logits(tmp_path / "out", SEQUENCES, PROMPTS), strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([tokens])).logits[0]
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)

"""SmolLM2 and GPT-2, with their real weights, against transformers."""

import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

import kvplug
from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import read_manifest
from kvplug.runtime.engine import Engine
from kvplug_export import export
from kvplug_export.io.onnx_files import load_model
from support import faults
from support.commands import run_json
from support.figures import publish
from support.models import assert_passes_as_on_a_gpu, greedy, load_source, quantise
from support.rtx import check_rtx_build
from support.toy_model import Greedy, run_to_the_end

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Hi",
    "Write a short story about a lighthouse keeper who finds a message in a bottle, and what she does next. " * 3,
]


@pytest.fixture(scope="module", params=[SMOL, pytest.param("gpt2", marks=pytest.mark.exhaustive)])
def name(request):
    try:
        AutoConfig.from_pretrained(request.param)
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("the Hugging Face hub cannot be reached")
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    export(name, folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def expected(name):
    """For each prompt: its tokens, and transformers' 64 greedy tokens with their logits."""
    source, tokenizer = load_source(name), AutoTokenizer.from_pretrained(name)

    def encode(prompt):
        if not tokenizer.chat_template:
            return tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    return [(tokens, *greedy(source, tokens, 64)) for tokens in map(encode, PROMPTS)]


def test_64_greedy_tokens_are_equal_alone_and_in_a_batch(name, folder, expected):
    llm, options = kvplug.LLM(folder), {"max_new_tokens": 64, "stop_tokens": []}
    together = llm.generate(PROMPTS, **options)
    assert [answer.tokens for answer in together] == [tokens for _, tokens, _ in expected]
    assert [llm.generate(prompt, **options)[0] for prompt in PROMPTS] == together
    tokenizer = AutoTokenizer.from_pretrained(name)
    for answer in together:
        assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def logit_errors(name, folder, expected):
    """[prompt, step]: the largest difference from transformers, with the prompts in one batch."""

    class Following(Greedy):
        """It takes transformers' tokens, whatever its own logits say."""

        def __init__(self, prompt, _, source_logits):
            super().__init__(prompt, 64)
            self.source_logits, self.errors = source_logits, []
            self.sampler.sample = self.sample

        def sample(self, logits):
            wanted = self.source_logits[len(self.answer)]
            self.errors.append(np.abs(logits - wanted).max())
            return int(wanted.argmax())

    requests = run_to_the_end(Engine(CpuModel(folder)), *(Following(*known) for known in expected))
    errors = np.array([request.errors for request in requests])
    assert errors.shape == (len(PROMPTS), 64)
    figures = {"After the prompts": errors[:, 0].max(), "Median step": np.median(errors), "Worst step": errors.max()}
    publish("accuracy", name.rpartition("/")[2], {title: f"{error:.1e}" for title, error in figures.items()})
    return errors


def test_logits_agree_within_a_thousandth_after_each_prompt_and_at_the_median_step(logit_errors):
    assert logit_errors[:, 0].max() < 1e-3
    assert np.median(logit_errors, axis=1).max() < 1e-3


def test_logits_agree_at_every_step_within_a_thousandth_or_twice_transformers_own_noise(name, expected, logit_errors):
    assert logit_errors.max() < 1e-3 or logit_errors.max() < 2 * rounding_noise(name, expected)


@torch.no_grad()
def rounding_noise(name, expected):
    """GPT-2 magnifies float32 rounding at a few steps, where no two orders of summation agree."""
    exact = load_source(name).double()
    return max(
        np.abs(exact(torch.tensor([prompt + tokens[:-1]])).logits[0, -64:].numpy() - logits).max()
        for prompt, tokens, logits in expected
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [SMOL], indirect=True)
def test_a_float16_export_keeps_the_large_residual_stream_in_float32(name, tmp_path):
    export(name, tmp_path, dtype="float16")
    graph = load_model(tmp_path / "model.onnx").graph
    normed = [node.inputs[0].producer().op_type for node in graph if node.op_type == "Pow"]
    # The stream starts in float16, and needs a Cast for each norm, until a layer's output grows too large.
    assert (normed[0], normed[-1]) == ("Cast", "Add")
    assert_passes_as_on_a_gpu(name, tmp_path, tmp_path / "plain")
    # The first steps at this seed have a token that rounding moves by 2 logits, which would set the limit.
    prefill = run_json("compare", tmp_path, "--backend", "cpu", "--seed", 1)["checks"][0]
    assert next(each["limit"] for each in prefill["measures"] if each["output"] == "logits") < 1
    prompt = AutoTokenizer.from_pretrained(name).encode(PROMPTS[0])
    (answer,) = kvplug.LLM(tmp_path).generate([prompt], max_new_tokens=16, stop_tokens=[])
    assert answer.tokens == greedy(load_source(name), prompt, 16)[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [SMOL], indirect=True)
@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_an_8_bit_cache_raises_perplexity_by_under_two_percent(folder, tmp_path, kv_cache):
    quantise(shutil.copytree(folder, tmp_path / "copy"), kv_cache=kv_cache)
    figures = read_manifest(tmp_path / "copy").perplexity
    assert figures["kv_cache"] < 1.02 * figures["unquantised"]


@pytest.mark.exhaustive
def test_the_comparison_passes(folder):
    report = run_json("compare", folder, "--backend", "cpu", "--rtol", 0)
    assert [check["different"] for check in report["checks"]] == [[]] * 6


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [SMOL], indirect=True)
@pytest.mark.parametrize("options", [{"weights": "int4"}, {"kv_cache": "int8"}], ids=str)
def test_a_quantised_model_passes_whole_and_fails_each_fault_by_its_logits(folder, tmp_path, options):
    whole = quantise(shutil.copytree(folder, tmp_path / "whole"), **options)
    assert run_json("compare", whole, "--backend", "cpu")["passed"]
    for fault in (
        faults.zeroed_weights,
        partial(faults.zeroed_layer, layer=15),
        partial(faults.wrong_rope_theta, theta=1e5),
        partial(faults.added_window, size=128),
        faults.swapped_weight_scales if "weights" in options else partial(faults.swapped_cache_scales, layer=15),
    ):
        report = run_json("compare", faults.planted(fault, whole, tmp_path / "wrong"), "--backend", "cpu", status=1)
        assert [check["name"] for check in report["checks"][3:] if check["result"] == "failed"] == ["sequences"], fault


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [SMOL], indirect=True)
def test_tensorrt_rtx_builds_a_real_engine(folder, tmp_path):
    check_rtx_build(folder, tmp_path / "model.engine")

"""`--kv-cache` and `--weights`."""

import json
import shutil
import sys
from unittest.mock import ANY

import numpy as np
import pytest
import torch

import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.backends.registry import open_model
from kvplug.graph.toolkit import matmul_weight
from kvplug.model.folder import MODEL, REFERENCE_LOGITS, read_manifest
from kvplug.model.step import Segment, pack_step
from kvplug_cli.compare.steps import PERTURBED
from kvplug_cli.polygraphy.runners import ReferenceRunner
from kvplug_export import export
from kvplug_export.io.onnx_files import load_model
from kvplug_export.verify.perplexity import cut_into_passages, read_text
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.sequences import SAMPLE
from support.commands import run, run_json
from support.cuda_provider import cuda_provider
from support.models import DEEPSEEK, GROUPED, byte_tokenizer, contents, load_source, quantise, save_model, set_attribute

pytestmark = pytest.mark.filterwarnings("ignore:.* get 8 bits")

TOKENS = list(range(3, 43))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(read_text(SAMPLE)[:700], encoding="utf-8")
    return path


def logits(model):
    return model.runner(3).run(pack_step([Segment(TOKENS, 0, range(3), len(TOKENS))], 16))


def distance(folder, original):
    found, expected = logits(CpuModel(folder)), logits(CpuModel(original))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def with_tokenizer(folder, model_type, **settings):
    byte_tokenizer().save_pretrained(save_model(folder, model_type, **settings))
    return folder


@pytest.mark.parametrize(
    "options, stored, most",
    [
        ({"kv_cache": "float16"}, "float16", 0.002),
        ({"kv_cache": "bfloat16"}, "bfloat16", 0.02),
        ({"kv_cache": "int8"}, "int8", 0.05),
        ({"kv_cache": "fp8"}, "float8_e4m3fn", 0.15),
        ({"weights": "int8"}, "float32", 0.05),
        ({"weights": "int4", "kv_cache": "int8"}, "int8", 0.5),
    ],
    ids=str,
)
def test_the_model_stays_close_and_passes_its_comparison(llama, llama_copy, text, options, stored, most):
    manifest = read_manifest(quantise(llama_copy, text, **options))
    assert {cache.dtype for cache in manifest.caches} == {stored}
    assert list(manifest.perplexity) == ["unquantised", *options]
    assert most / 10 < distance(llama_copy, llama) < most
    assert run_json("compare", llama_copy, "--backend", "cpu")["passed"]
    assert set(json.loads((llama_copy / "kvplug.json").read_text())["files"]) < set(map(str, contents(llama_copy)))


def test_the_comparison_of_a_quantised_model_can_fail(llama_copy, text, tmp_path):
    wrong = shutil.copytree(quantise(llama_copy, text, "int8"), tmp_path / "wrong")
    set_attribute(wrong, "scale", 0.3)
    checks = run_json("compare", wrong / MODEL, "--reference", llama_copy, "--backend", "cpu", status=1)["checks"]
    assert all("logits" in check["different"] for check in checks if check["against"] == "lowered")


def test_perplexity_is_that_of_transformers_on_text_that_was_not_calibrated_on(llama_source, llama_copy, text):
    manifest = read_manifest(quantise(llama_copy, text, "int8"))
    passages, source = cut_into_passages(read_text(text), llama_copy, manifest), load_source(llama_source)
    assert not any(passage in passages.calibration for passage in passages.held_out)
    with torch.no_grad():
        losses = [source(tokens, labels=tokens).loss for tokens in (torch.tensor([p]) for p in passages.held_out)]
    expected = np.exp(np.average(losses, weights=[len(passage) - 1 for passage in passages.held_out]))
    assert manifest.perplexity["unquantised"] == pytest.approx(expected, rel=1e-5)


def test_the_reported_loss_is_the_kl_divergence_and_agreement_on_held_out_text(llama, llama_copy, text):
    manifest = read_manifest(quantise(llama_copy, text, weights="int4"))
    rows = []
    for folder in (llama, llama_copy):
        runner = CpuModel(folder).runner(13)
        held_out = cut_into_passages(read_text(text), folder, manifest).held_out
        steps = [pack_step([Segment(tokens[:-1], 0, range(13), len(tokens) - 1)], 16) for tokens in held_out]
        rows.append(torch.from_numpy(np.concatenate([*map(runner.run, steps)])).log_softmax(1))
    exact, quantised = rows
    assert manifest.quantisation_loss["weights"] == {
        "bits_per_weight": ANY,
        "kl_divergence": pytest.approx(float((exact.exp() * (exact - quantised)).sum(1).mean()), rel=0.01),
        "top_1_agreement": pytest.approx(float((exact.argmax(1) == quantised.argmax(1)).double().mean()), abs=0.01),
    }


def test_each_head_has_a_scale_of_its_own(llama_source, text, tmp_path):
    model = load_source(llama_source)
    model.model.layers[0].self_attn.v_proj.weight.data[:8] *= 100
    export(model, tmp_path / "out", kv_cache="int8", text=text)
    write, attend = read_manifest(tmp_path / "out").node_attributes[:2]
    assert (write["k_scales"], write["v_scales"]) == (attend["k_scales"], attend["v_scales"])
    assert 50 < write["v_scales"][0] / write["v_scales"][1] < 200
    runner = CpuModel(tmp_path / "out").runner(3)
    runner.run(pack_step([Segment(TOKENS, 0, range(3))], 16))
    assert all((np.abs(cache.astype(int)).max(axis=(0, 1, 3)) > 64).all() for cache in runner.caches.values())


@pytest.mark.parametrize(
    "model_type, settings, products",
    [
        ("gpt2", {}, 2 * 4 + 1),  # with biases, and a head that is tied to the embedding
        ("deepseek_v3", DEEPSEEK | {"num_hidden_layers": 1, "first_k_dense_replace": 0}, 3 + 2 + 3 + 1),
    ],
    ids=["gpt2", "deepseek"],
)
@pytest.mark.exhaustive
def test_other_architectures(tmp_path, text, monkeypatch, model_type, settings, products):
    export(with_tokenizer(tmp_path / "source", model_type, **settings), tmp_path / "plain")
    folder = quantise(shutil.copytree(tmp_path / "plain", tmp_path / "out"), text, "int8", "int8")
    weights = filter(None, map(matmul_weight, load_model(folder / MODEL).graph))
    assert sum(weight.scales is not None for weight in weights) == products
    assert 0 < distance(folder, tmp_path / "plain") < 0.1
    assert run_json("compare", folder, "--backend", "cpu")["passed"]
    assert len(kvplug.LLM(folder).generate([TOKENS], max_new_tokens=3, stop_tokens=[])[0].tokens) == 3

    # Only experts allow for a rerouted row, and such a row in the noise does not widen the bound on the others.
    has_experts = model_type != "gpt2"
    assert bool(len(Reference.read(folder / REFERENCE_LOGITS).rerouted.error)) == has_experts
    if has_experts:
        infer = ReferenceRunner.infer_impl

        def with_a_rerouted_token(runner, feed):
            outputs = infer(runner, feed)
            if runner.name == PERTURBED:
                outputs["logits"][0] += 100
            return outputs

        monkeypatch.setattr(ReferenceRunner, "infer_impl", with_a_rerouted_token)
        set_attribute(wrong := shutil.copytree(folder, tmp_path / "wrong"), "scale", 0.5, "MLADecode")
        checks = run_json("compare", wrong / MODEL, "--reference", folder, "--backend", "cpu", status=1)["checks"]
        assert checks[1]["different"] == ["logits"]


def test_the_command_reports_each_change_in_a_float16_model(llama_source, text, tmp_path):
    options = ("--dtype", "float16", "--kv-cache", "fp8", "--weights", "int8", "--text", text)
    printed = run("export", llama_source, "-o", tmp_path / "out", *options).output
    first, second, third = read_manifest(tmp_path / "out").perplexity.values()
    assert f"int8 weights change its perplexity from {first:.2f} to {second:.2f}" in printed
    assert f"The float8_e4m3fn cache changes its perplexity from {second:.2f} to {third:.2f}" in printed
    loss = read_manifest(tmp_path / "out").quantisation_loss["kv_cache"]
    assert f"KL divergence {loss['kl_divergence']:.3g} nats, top-1 agreement {loss['top_1_agreement']:.1%}" in printed
    assert run_json("compare", tmp_path / "out", "--backend", "cpu")["passed"]


def test_a_quantised_cache_runs_on_the_gpu_back_ends(llama_copy, text, tensorrt, monkeypatch):
    expected = logits(CpuModel(quantise(llama_copy, text, "int8")))
    assert run("build", llama_copy, "--max-context", 64, "--max-tokens", 64, "--max-batch", 2).exit_code == 0
    with cuda_provider(monkeypatch):
        for backend in ("trt", "cuda"):
            np.testing.assert_allclose(logits(open_model(llama_copy, backend)), expected, atol=0.05)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"kv_cache": "int4"}, "kv_cache is 'int4', but must be one of float16, bfloat16, int8, fp8"),
        ({"weights": "int2"}, "weights is 'int2', but must be one of int8, int4, fp8"),
        ({"kv_cache": "float16", "dtype": "bfloat16"}, "in a bfloat16 model it must be that, int8 or fp8"),
        ({"text": __file__}, "neither is given"),
        ({"kv_cache": "int8", "text": "nowhere.txt"}, "The text nowhere.txt cannot be read"),
        ({"kv_cache": "int8", "text": sys.executable}, "is not in UTF-8"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_bad_options_are_refused_before_the_model_is_looked_for(tmp_path, options, words):
    with pytest.raises(KvplugError, match=words):
        export(tmp_path / "no model", tmp_path / "out", **options)


def test_no_tokenizer_and_a_short_text_are_refused_before_the_weights_are_read(llama_copy, tmp_path, monkeypatch):
    source = save_model(tmp_path / "source", "llama", **GROUPED)
    monkeypatch.setattr("kvplug_export.hf.source.Source.load_weights", lambda _: pytest.fail("The weights were read."))
    with pytest.raises(KvplugError, match=r"judged on text, but the model has no tokenizer\.json"):
        export(source, tmp_path / "out", kv_cache="int8")
    (short := tmp_path / "short.txt").write_text("\ufeffToo short.\r\n", encoding="utf-8")
    byte_tokenizer().save_pretrained(source)
    with pytest.raises(KvplugError, match="The text has 11 tokens, but must have at least 128"):
        export(source, tmp_path / "out", kv_cache="int8", text=short)
    with pytest.raises(KvplugError, match="The text has 11 tokens"):
        quantise(llama_copy, short, "int8")

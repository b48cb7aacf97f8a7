"""A LoRA adapter is merged so that the model computes what peft's does, or it is refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvplug import LLM, KvplugError
from kvplug.model.export_cache import local_export
from kvplug_cli import models
from kvplug_export import export
from kvplug_export.hf.checkpoint import plain_model
from kvplug_export.hf.source import Source
from support.adapters import ALPHA, Tuned
from support.checkpoints import QUERY, Hub, early_refusal, edit_config, edit_json, model_of, tensors_of
from support.models import GROUPED, VOCAB_SIZE, all_logits, byte_tokenizer, greedy, load_source, save_model
from support.quantised import SIZES, Gptq, dequantised_copy, quantised_copy

DOWN = "model.layers.0.mlp.down_proj"
EMBEDDING = "model.embed_tokens"
TOKENS = [5, 9, 200, 3, 77, 31]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its LM head is tied, and its attention has biases."""
    return save_model(tmp_path_factory.mktemp("base"), "qwen2", **SIZES, num_hidden_layers=1, tie_word_embeddings=True)


@pytest.fixture
def tuned(base):
    return Tuned(base)


def assert_computes_as(model, expected):
    np.testing.assert_allclose(all_logits(model, TOKENS), all_logits(expected, TOKENS), atol=1e-4)


def merged(tuned, folder, **settings):
    model = model_of(tuned.save(folder, **settings))
    assert_computes_as(model, tuned.model)
    return model


# Merging


@pytest.mark.fast
def test_an_adapter_is_merged_into_the_base_that_it_names(tuned, base, tmp_path):
    model = merged(tuned.add_lora(QUERY).add_lora(DOWN), tmp_path)
    assert model.config.tie_word_embeddings
    assert np.abs(all_logits(model, TOKENS) - all_logits(load_source(base), TOKENS)).max() > 0.1


def test_an_adapter_is_merged_into_the_weights_beside_it(tuned, base, tmp_path):
    with pytest.warns(UserWarning, match="If they already include it"):
        merged(tuned.add_lora(QUERY), shutil.copytree(base, tmp_path / "both"), base_model_name_or_path="elsewhere")


def test_a_config_without_weights_is_not_taken_for_the_base(tuned, base, tmp_path):
    shutil.copy(base / "config.json", tmp_path)
    merged(tuned.add_lora(QUERY), tmp_path)


def test_a_pickled_adapter_is_merged(tuned, tmp_path):
    file = tuned.add_lora(QUERY).save(tmp_path) / "adapter_model.safetensors"
    torch.save(load_file(file), tmp_path / "adapter_model.bin")
    file.unlink()
    assert_computes_as(model_of(tmp_path), tuned.model)


def test_rank_stabilisation_and_patterns_set_the_scaling(tuned, tmp_path):
    tuned.add_lora(QUERY, scaling=5 / 2).add_lora(DOWN, rank=9, scaling=ALPHA / 3)
    merged(tuned, tmp_path, use_rslora=True, rank_pattern={"down_proj": 9}, alpha_pattern={"proj": 1, f"^{QUERY}": 5})


@pytest.mark.parametrize("dora", [False, True])
def test_each_kind_of_module_is_merged_whole_and_by_rows(tmp_path, dora):
    tuned = Tuned(save_model(tmp_path / "base", "gpt2", num_hidden_layers=1))
    for name in ("transformer.h.0.attn.c_attn", "transformer.h.0.attn.c_proj", "transformer.wte", "lm_head"):
        tuned.add_lora(name, dora=dora)
    # As GPT-2 is published.
    file = tmp_path / "base/model.safetensors"
    weights = {name.removeprefix("transformer."): weight.clone() for name, weight in load_file(file).items()}
    torch.save(weights, tmp_path / "base/pytorch_model.bin")
    file.rename(tmp_path / "unused")
    merged(tuned, tmp_path / "adapter", fan_in_fan_out=True)
    for tensor in tensors_of(tmp_path / "adapter").values():
        torch.testing.assert_close(tensor.read(slice(3, 20)), tensor.read()[3:20])


def test_an_adapter_has_the_names_of_the_model_and_not_of_its_files(tmp_path):
    tuned = Tuned(save_model(tmp_path / "base", "mixtral", **GROUPED, num_hidden_layers=1))
    assert any("block_sparse_moe.gate" in name for name in load_file(tmp_path / "base/model.safetensors"))
    merged(tuned.train_whole("model.layers.0.mlp.gate").add_lora(QUERY), tmp_path / "adapter")


@pytest.mark.parametrize("module", [EMBEDDING, "lm_head"])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_change_to_one_of_two_tied_weights_unties_them(tuned, tmp_path, module, is_whole):
    if is_whole:
        tuned.train_whole(module)
    else:
        tuned.add_lora(module).keep(f"{module}.weight", saved_as=f"{module}.base_layer.weight")
    assert not merged(tuned, tmp_path).config.tie_word_embeddings


def test_added_tokens_and_trained_biases_are_kept(tuned, tmp_path):
    tuned.model.resize_token_embeddings(VOCAB_SIZE + 5, mean_resizing=False)
    tuned.model.requires_grad_(False).get_submodule(QUERY).bias += 1
    tuned.add_lora(QUERY).keep(f"{EMBEDDING}.weight").keep(f"{QUERY}.bias", saved_as=f"{QUERY}.base_layer.bias")
    config = merged(tuned, tmp_path, bias="lora_only").config
    assert (config.vocab_size, config.tie_word_embeddings) == (VOCAB_SIZE + 5, True)


def test_only_the_adapted_matrices_of_a_quantised_base_are_widened(base, tmp_path):
    numbers = quantised_copy(base, tmp_path / "quantised", Gptq())
    tuned = Tuned(dequantised_copy(base, tmp_path / "plain", numbers)).add_lora(QUERY)
    with pytest.warns(UserWarning, match="changes 1 quantised matrices"):
        merged(tuned, tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "quantised"))
        tensors = tensors_of(tmp_path / "adapter")
    assert tensors[f"{QUERY}.weight"].layout is None
    assert tensors[f"{DOWN}.weight"].layout is not None


def test_an_adapter_and_its_base_may_be_on_the_hub(tuned, base, tmp_path, monkeypatch):
    folder = tuned.add_lora(QUERY).save(tmp_path / "adapter", base_model_name_or_path="some/base")
    hub = Hub({"some/adapter": folder, "some/base": base}, tmp_path / "hub", monkeypatch)
    source = Source("some/adapter")
    assert hub.weights_downloaded == ["adapter_model.safetensors"]
    source.load_weights()
    assert_computes_as(source.model, tuned.model)


# Refusals


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"lora_bias": True}, "the setting lora_bias"),
        ({"target_parameters": ["experts.down_proj"]}, "the setting target_parameters"),
        ({"use_something_new": True}, "the setting use_something_new"),
        ({"r": 8}, f"{QUERY}.lora_A has the shape [4, 64], but"),
        ({"r": 0}, f"{QUERY}.lora_A has the shape [4, 64], but"),
        ({"lora_alpha": "16"}, "lora_alpha='16', which must be a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern in its adapter_config.json has a faulty pattern"),
        ({"use_dora": True}, f"lacks {QUERY}.lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/absent/base"}, "is for /absent/base, where no model was found"),
        ({"base_model_name_or_path": "some/base", "revision": "v2"}, "for revision v2 of some/base"),
    ],
)
def test_settings_that_are_not_applied_are_refused(tuned, tmp_path, settings, words):
    assert words in early_refusal(tuned.add_lora(QUERY).save(tmp_path, **settings))


@pytest.mark.parametrize(
    "name, tensor, words",
    [
        (f"{QUERY}.lora_B.weight", None, f"lacks {QUERY}.lora_B"),
        (f"{QUERY}.lora_E", torch.ones(4), f"is for {QUERY}.lora_E, which the base's checkpoint does not have"),
        (f"{QUERY}.lora_magnitude_vector", torch.ones(64), "use_dora is not set"),
        ("model.layers.7.mlp.up_proj.lora_A.weight", torch.ones(4, 64), "is for model.layers.7.mlp.up_proj.weight"),
        ("score.weight", torch.ones(2, 64), "is for score.weight"),
        ("model.norm.weight", torch.ones(3), "model.norm.weight has the shape [3]"),
        (f"{QUERY}.lora_A.weight", torch.ones(4, 64, dtype=torch.int8), "is stored as int8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tuned, tmp_path, name, tensor, words):
    changed = tuned.add_lora(QUERY).tensors | {name: tensor}
    tuned.tensors = {name: tensor for name, tensor in changed.items() if tensor is not None}
    assert words in early_refusal(tuned.save(tmp_path))


def test_an_empty_or_truncated_adapter_is_refused(tuned, tmp_path):
    assert "has no tensors" in early_refusal(tuned.save(tmp_path))
    file = tuned.add_lora(QUERY).save(tmp_path) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    assert "adapter_model.safetensors is truncated" in early_refusal(tmp_path)


def test_an_adapter_for_a_bitsandbytes_base_is_told_to_name_the_plain_one(tuned, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    edit_config(folder, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    adapter = tuned.add_lora(QUERY).save(tmp_path / "adapter", base_model_name_or_path=str(folder))
    with pytest.raises(KvplugError, match=r"with bitsandbytes.*unquantised model.*set base_model_name_or_path"):
        Source(adapter)


def test_the_code_of_a_base_is_not_run_unless_it_is_trusted(tuned, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(KvplugError, match="--trust-remote-code"):
        Source(tuned.add_lora(QUERY).save(tmp_path / "adapter", base_model_name_or_path=str(folder)))
    assert not (tmp_path / "ran").exists()


# peft's own models and files


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True},
        {"target_modules": ["down_proj"], "modules_to_save": ["lm_head"], "bias": "all"},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_peft_model_is_merged_unchanged_and_so_are_its_files(peft, base, tmp_path, settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(load_source(base), peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for weight in model.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight) / 8
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    source = Source(model)
    source.load_weights()
    assert_computes_as(source.model, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config.tie_word_embeddings
    model.save_pretrained(tmp_path)
    assert_computes_as(model_of(tmp_path), model)


def test_a_peft_model_that_is_not_an_active_lora_is_refused(peft, base):
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(KvplugError, match="of the type PROMPT_TUNING"):
        plain_model(peft.get_peft_model(load_source(base), prompted))
    model = peft.get_peft_model(load_source(base), peft.LoraConfig(target_modules=["q_proj"]))
    with model.disable_adapter(), pytest.raises(KvplugError, match="is disabled"):
        plain_model(model)


# Exports


def test_an_adapter_exports_with_its_own_tokenizer_and_its_bases_stop_tokens(tuned, base, tmp_path):
    own_base = shutil.copytree(base, tmp_path / "base")
    edit_json(own_base / "generation_config.json", eos_token_id=7)
    folder = tuned.add_lora(QUERY).add_lora(EMBEDDING).save(tmp_path / "adapter", base_model_name_or_path=str(own_base))
    byte_tokenizer().save_pretrained(folder)
    export(folder, tmp_path / "out")
    (answer,) = LLM(tmp_path / "out").generate([TOKENS], max_new_tokens=8, stop_tokens=[])
    assert answer.tokens == greedy(tuned.model, TOKENS, 8)[0]
    assert 7 in json.loads((tmp_path / "out/kvplug.json").read_text())["stop_tokens"]
    assert (tmp_path / "out/tokenizer.json").is_file()


def test_the_export_cache_notices_a_changed_adapter_or_base(tuned, base, llama, tmp_path, monkeypatch):
    own_base = shutil.copytree(base, tmp_path / "base")
    folder = tuned.add_lora(QUERY).save(tmp_path / "adapter", base_model_name_or_path=str(own_base))
    monkeypatch.setattr(models, "export_quietly", lambda _, output: shutil.copytree(llama, output))
    places = [models.model_folder(str(folder))]
    assert local_export(folder) == places[0]
    for file in (folder / "adapter_model.safetensors", own_base / "model.safetensors"):
        file.write_text("retrained")
        places.append(local_export(folder))
    assert len(set(places)) == 3

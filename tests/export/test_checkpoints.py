"""What a checkpoint's files hold is applied, or refused by name."""

import errno
import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvplug import KvplugError
from kvplug_export.hf.source import Source
from support.checkpoints import QUERY, Hub, edit_config, edit_tensors
from support.models import DEEPSEEK, GROUPED, SMALL, load_source, save_model
from support.quantised import FORMATS, quantise_modules

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def folder(llama_source, tmp_path):
    return shutil.copytree(llama_source, tmp_path / "source", ignore=shutil.ignore_patterns("token*"))


def shard(folder, suffix):
    """Split the weights between two files of that kind, and return those."""
    tensors = load_file(folder / "model.safetensors")
    stem = {"safetensors": "model", "bin": "pytorch_model"}[suffix]
    files = [f"{stem}-0000{number}-of-00002.{suffix}" for number in (1, 2)]
    places = {name: files[at % 2] for at, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor.clone() for name, tensor in tensors.items() if places[name] == file}
        (torch.save if suffix == "bin" else save_file)(part, folder / file)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "model.safetensors").unlink()
    return [folder / file for file in files]


def refusal(model):
    """The message with which a model is refused before its weights are loaded."""
    with pytest.raises(KvplugError) as caught:
        Source(model)
    return str(caught.value)


def assert_loads_as(model, expected):
    source = Source(model)
    source.load_weights()
    weights = {name: weight + 0 for name, weight in source.model.state_dict().items()}
    torch.testing.assert_close(weights, expected.state_dict(), rtol=0, atol=0)


# Tensors


@pytest.mark.parametrize(
    "name",
    [
        f"{QUERY}.weight_scale",
        f"{QUERY}.bias",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.image_gate",
        "model.layers.2.mlp.up_proj.weight",
        "v_head.weight",
    ],
)
@pytest.mark.fast
def test_an_unused_tensor_is_refused(folder, name):
    edit_tensors(folder, {name: torch.ones(48)})
    assert f"would ignore 1 of its tensors, such as {name}." in refusal(folder)


def test_layers_that_the_config_leaves_out_are_refused(folder):
    edit_config(folder, num_hidden_layers=1)
    assert "would ignore 9 of its tensors, such as model.layers.1." in refusal(folder)


def test_an_unused_integer_is_not_taken_for_quantisation(folder):
    edit_tensors(folder, {"step": torch.tensor(7)})
    assert "would ignore 1 of its tensors, such as step." in refusal(folder)


def test_stale_buffers_and_other_towers_are_left_out(folder, llama_source):
    unneeded = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4),
        "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(9, 8),
        "model.layers.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "model.position_ids": torch.arange(9)[None],
        "vision_tower.encoder.layers.0.mlp.fc1.weight": torch.ones(2, 2),
        "model.multi_modal_projector.linear_1.weight": torch.ones(2, 2),
        "mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2),
    }
    edit_tensors(folder, unneeded)
    assert_loads_as(folder, load_source(llama_source))


def test_only_the_declared_layers_of_multi_token_prediction_are_left_out(tmp_path):
    folder = save_model(tmp_path, "deepseek_v3", **DEEPSEEK)
    whole = load_source(folder)
    edit_config(folder, num_nextn_predict_layers=1)
    edit_tensors(folder, {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    assert_loads_as(folder, whole)
    edit_tensors(folder, {"model.layers.3.eh_proj.weight": torch.ones(2, 2)})
    assert "would ignore 1 of its tensors, such as model.layers.3.eh_proj.weight." in refusal(folder)


def test_a_stored_head_must_equal_the_embedding_that_it_is_tied_to(folder):
    edit_config(folder, tie_word_embeddings=True)
    with pytest.raises(KvplugError, match=r"ties lm_head\.weight to model\.embed_tokens\.weight, but .* different"):
        Source(folder).load_weights()

    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    for head in (embedding, None):
        edit_tensors(folder, {"lm_head.weight": head})
        source = Source(folder)
        source.load_weights()
        assert torch.equal(source.model.lm_head.weight, embedding)


@pytest.mark.parametrize(
    "name, dtype, words",
    [
        (f"{QUERY}.weight", torch.float8_e4m3fn, "float8_e4m3fn"),
        (f"{QUERY}.weight", torch.int8, "int8"),
        (f"{QUERY}.qweight", torch.int32, "int32"),
    ],
)
def test_weights_in_a_quantised_type_are_refused_without_a_declaration(folder, name, dtype, words):
    edit_tensors(folder, {f"{QUERY}.weight": None} | {name: torch.ones(48, 48).to(dtype)})
    assert f"quantised: {name} is stored as {words}." in refusal(folder)


def test_a_wrong_shape_is_refused(folder):
    edit_config(folder, vocab_size=300)
    assert "lm_head.weight has the shape [259, 48], but config.json needs [300, 48]." in refusal(folder)


def test_a_missing_tensor_is_refused(folder):
    edit_tensors(folder, {f"{QUERY}.weight": None})
    assert f"lacks 1 of its weights, such as {QUERY}.weight." in refusal(folder)


@pytest.mark.parametrize(
    "matrix, words", [("w1", "gate_up_proj are incomplete"), ("w2", "down_proj has the shape [7, 48, 64]")]
)
def test_a_missing_matrix_of_one_expert_is_refused(tmp_path, matrix, words):
    folder = save_model(tmp_path, "mixtral", **GROUPED)
    edit_tensors(folder, {f"model.layers.0.block_sparse_moe.experts.3.{matrix}.weight": None})
    assert f"model.layers.0.mlp.experts.{words}" in refusal(folder)


# Files


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_damaged_or_missing_shard_is_named(folder, llama_source, suffix):
    file = shard(folder, suffix)[1]
    assert_loads_as(folder, load_source(llama_source))
    whole = file.read_bytes()
    for size in (len(whole) - 100, 20, 0):
        file.write_bytes(whole[:size])
        assert f"{file.name} is truncated or damaged" in refusal(folder)
    file.write_text(LFS_POINTER)
    assert f"{file.name} is a Git LFS pointer. Run `git lfs pull`" in refusal(folder)
    file.unlink()
    assert refusal(folder).endswith(f".index.json, such as {file.name}.")


@pytest.mark.parametrize(
    "text, words",
    [("{", "cannot be read"), ("[]", "not a JSON object"), ("{}", "no weight_map"), (LFS_POINTER, "LFS pointer")],
)
def test_a_damaged_index_is_named(folder, text, words):
    shard(folder, "safetensors")
    (folder / "model.safetensors.index.json").write_text(text)
    message = refusal(folder)
    assert "model.safetensors.index.json" in message
    assert words in message


def test_weights_in_another_format_are_named(folder):
    (folder / "model.safetensors").rename(folder / "model.gguf")
    assert "transformers does not read model.gguf" in refusal(folder)


# Declared quantisation


@pytest.mark.parametrize(
    "file, content, method",
    [
        ("quanto_qmap.json", {"lm_head": {"weights": "qint8"}}, " with Quanto"),
        ("quantization_config.json", {"quant_method": "auto-round"}, " with auto-round"),
        ("quantization_config.json", {"bits": 3}, ""),
    ],
)
@pytest.mark.fast
def test_an_unknown_scheme_in_a_side_file_is_refused(folder, file, content, method):
    (folder / file).write_text(json.dumps(content))
    assert f"it is quantised{method}, as {file} says, and kvplug reads gptq, " in refusal(folder)


def test_side_files_that_do_not_quantise_the_weights_are_passed_over(folder, llama_source):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": None, "group_size": 16}}))
    (folder / "quantize_config.json").write_text(json.dumps({"per_channel": True, "reduce_range": False}))
    assert_loads_as(folder, load_source(llama_source))


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq, as quantization_config"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX, as quantization"),
    ],
)
def test_an_unknown_scheme_in_the_config_is_refused(folder, fields, words):
    edit_config(folder, **fields)
    assert f"it is quantised with {words} in config.json says, and" in refusal(folder)


def test_an_unknown_scheme_of_the_language_model_alone_is_refused(tmp_path):
    text = SMALL | GROUPED | {"quantization_config": {"quant_method": "hqq"}}
    transformers.Gemma3Config(text_config=text).save_pretrained(tmp_path)
    assert "quantised with hqq, as text_config.quantization_config" in refusal(tmp_path)


def test_a_loaded_quantised_model_is_refused(llama_source):
    model = load_source(llama_source)
    model.config.quantization_config = transformers.FineGrainedFP8Config()
    assert "it is quantised with fp8," in refusal(model)


# Adapters


@pytest.mark.parametrize("file", ["adapter_model.bin", "adapters.safetensors"])
@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_without_its_settings_is_refused(folder, tmp_path, file, has_base):
    place = folder if has_base else tmp_path
    (place / file).write_text("{}")
    message = refusal(place)
    assert f"it has an adapter ({file})" in message
    assert ("To export the model without it" in message) == has_base


@pytest.mark.parametrize("file", ["lora.safetensors", "pytorch_lora_weights.safetensors", "100_adapters.safetensors"])
def test_an_adapter_under_another_name_is_refused(folder, file):
    (folder / file).touch()
    with pytest.raises(KvplugError, match=f"it has an adapter .{file}"):
        Source(folder)


def test_a_single_weight_file_beside_shards_is_refused(folder):
    shutil.copy(folder / "model.safetensors", folder / "shard.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "shard.safetensors"}}))
    with pytest.raises(KvplugError, match=r"both model\.safetensors and the shards"):
        Source(folder)


def test_a_byte_order_mark_on_the_config_is_named(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    with pytest.raises(KvplugError, match="has a byte order mark"):
        Source(folder)


def test_an_adapter_among_the_weights_is_refused(folder):
    edit_tensors(folder, {f"{QUERY}.lora_A.default.weight": torch.ones(2, 48)})
    assert f"a LoRA adapter among its weights ({QUERY}.lora_A.default.weight)" in refusal(folder)


def test_a_loaded_model_with_an_adapter_that_is_not_pefts_is_refused(llama_source):
    model = load_source(llama_source)
    model.get_submodule(QUERY).lora_A = torch.nn.Linear(48, 2, bias=False)
    assert f"a LoRA adapter among its weights ({QUERY}.lora_A.weight)" in refusal(model)


# The hub


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    return Hub({"some/model": folder}, tmp_path / "hub", monkeypatch)


@pytest.fixture
def unlisted(hub, monkeypatch):
    """The hub serves files, and nothing else."""
    for function in ("model_info", "parse_safetensors_file_metadata"):
        monkeypatch.setattr(huggingface_hub, function, unreachable)


def unreachable(*_, **__):
    raise ConnectionError


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_whole_hub_model_is_loaded(hub, folder, llama_source, suffix):
    files = shard(folder, suffix)
    assert Source("some/model").download_bytes == sum(file.stat().st_size for file in files)
    assert not hub.weights_downloaded
    assert_loads_as("some/model", load_source(llama_source))
    assert Source("some/model").download_bytes == 0


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_hub_models_tensors_and_shards_are_checked_before_the_download(hub, folder, suffix):
    edit_tensors(folder, {f"{QUERY}.bias": torch.ones(48), "lm_head.weight": None})
    file = shard(folder, suffix)[0]
    message = refusal("some/model")
    assert "lacks 1 of its weights, such as lm_head.weight." in message
    assert f"would ignore 1 of its tensors, such as {QUERY}.bias." in message
    file.unlink()
    assert "lacks 1 of the 2 shards in" in refusal("some/model")


def test_a_hub_models_types_and_side_files_are_checked_before_the_download(hub, folder):
    edit_tensors(folder, {f"{QUERY}.weight": torch.ones(48, 48, dtype=torch.int8)})
    assert "is stored as int8" in refusal("some/model")
    (folder / "quantize_config.json").write_text('{"bits": 5}')
    assert "number of bits is 5" in refusal("some/model")
    (folder / "adapter_model.safetensors").touch()
    assert "an adapter (adapter_model.safetensors)" in refusal("some/model")


def test_what_a_pickle_hides_is_refused_after_the_download(hub, folder):
    edit_tensors(folder, {f"{QUERY}.weight": torch.ones(48, 48, dtype=torch.int8)})
    shard(folder, "bin")
    source = Source("some/model")
    with pytest.raises(KvplugError, match=r"q_proj\.weight is stored as int8"):
        source.load_weights()


def test_a_truncated_file_on_the_hub_is_named_after_the_download(hub, folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    source = Source("some/model")
    with pytest.raises(KvplugError, match=r"model\.safetensors is truncated"):
        source.load_weights()


def test_without_the_hubs_list_of_files_the_tensors_are_checked_after_the_download(hub, folder, unlisted):
    edit_tensors(folder, {f"{QUERY}.bias": torch.ones(48)})
    source = Source("some/model")
    with pytest.raises(KvplugError, match=r"such as .*q_proj\.bias"):
        source.load_weights()


def test_the_cache_is_checked_offline(hub, folder, unlisted, llama_source, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    snapshot = shutil.copytree(folder, hub.snapshot("some/model"), dirs_exist_ok=True)
    assert_loads_as("some/model", load_source(llama_source))
    (snapshot / "quant_config.json").write_text('{"w_bit": 3}')
    assert "number of bits is 3" in refusal("some/model")


def test_a_quantised_hub_model_is_checked_before_the_download(hub, folder):
    quantise_modules(folder, FORMATS["modelopt"], ends="q_proj")
    hub.download("some/model", "config.json")
    assert Source("some/model").tensors[f"{QUERY}.weight"].shape == (48, 48)
    edit_tensors(folder, {f"{QUERY}.weight_scale": None})
    assert f"it lacks {QUERY}.weight_scale" in refusal("some/model")
    assert not hub.weights_downloaded


def test_a_full_disk_in_the_download_is_named(hub, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = Source("some/model")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fill)
    with pytest.raises(KvplugError, match=r"model\.safetensors of .* is full\. Free some space, or set HF_HOME"):
        source.load_weights()

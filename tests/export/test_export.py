import json
import shutil
from copy import deepcopy

import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvplug
from kvplug import KvplugError
from kvplug.ops.onnx_schema import tensor_spec
from kvplug_export import export
from kvplug_export.hf.discovery import discover_layers
from kvplug_export.hf.streaming.lazy_weight import LazyWeight
from support.models import GROUPED, contents, greedy, save_model


@pytest.mark.fast
def test_the_graph_has_the_documented_interface(llama):
    onnx.checker.check_model(llama / "model.onnx", full_check=True)
    model = onnx.load(llama / "model.onnx", load_external_data=False)
    specs = {value.name: tensor_spec(value.type) for value in (*model.graph.input, *model.graph.output)}
    caches = [f"{side}_cache.{layer}" for layer in (0, 1) for side in ("key", "value")]
    assert {name: (spec.dtype.name, *spec.shape) for name, spec in specs.items()} == {
        "input_ids": ("int64", "tokens"),
        "position_ids": ("int64", "tokens"),
        "slot_mapping": ("int32", "tokens"),
        "block_table": ("int32", "batch", "table_width"),
        "seq_lens": ("int32", "batch"),
        "cu_seqlens_q": ("int32", "bounds"),
        "logit_rows": ("int64", "rows"),
        "logits": ("float32", "rows", 259),
        **{name + end: ("float32", "num_blocks", "block_size", 2, 8) for name in caches for end in ("", ".out")},
    }
    for cache in caches:
        assert [node.op_type for node in model.graph.node if cache in node.input] == ["ReshapeAndCache"]
        assert [node.op_type for node in model.graph.node if f"{cache}.out" in node.input] == ["XQAAttention"]
    assert {node.domain for node in model.graph.node} == {"", "kvplug"}
    assert not model.functions


@pytest.mark.fast
def test_an_export_holds_no_local_path(llama, llama_source):
    for data in contents(llama).values():
        assert b"site-packages" not in data
        assert str(llama_source.parent).encode() not in data


def test_a_dropped_window_fails_the_self_check_and_leaves_the_old_export(tmp_path, llama_copy, monkeypatch):
    source = save_model(tmp_path / "source", "mistral", **GROUPED, sliding_window=600, max_position_embeddings=999)

    def without_window(model):
        found = discover_layers(model)
        for layer in found.layers:
            del layer.attributes["window"]
        return found

    monkeypatch.setattr("kvplug_export.hf.front_end.discover_layers", without_window)
    before = contents(tmp_path)
    with pytest.raises(KvplugError, match="logits differ from the source's: largest error"):
        export(source, llama_copy)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "config, words",
    [
        (transformers.BertConfig(), "an encoder"),
        (transformers.T5Config(), "not a decoder-only"),
        (transformers.ViTConfig(), "not a decoder-only"),
        (transformers.BloomConfig(), "AttentionInterface"),
        (transformers.MambaConfig(num_hidden_layers=1), "mixes tokens"),
        (transformers.LlamaConfig(quantization_config={"quant_method": "hqq"}), "quantised"),
        (transformers.Llama4TextConfig(), "row in the step"),
        (transformers.LlamaConfig(), "weights .* cannot be loaded"),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_an_unsupported_model_is_refused_without_its_weights(tmp_path, llama_copy, config, words):
    config.save_pretrained(tmp_path / "source")
    before = contents(tmp_path)
    with pytest.raises(KvplugError, match=words):
        export(tmp_path / "source", llama_copy)
    assert contents(tmp_path) == before


def test_a_loaded_model_is_exported_as_it_is_and_left_as_it_was(llama_source, tmp_path, request):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_source, dtype="bfloat16").train()
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()  # which no folder could say
    before = deepcopy(model)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    seen = set()
    model.lm_head.register_forward_pre_hook(lambda head, _: seen.add(type(head.weight)))
    export(model, tmp_path / "out")
    torch.set_default_dtype(torch.float32)

    assert LazyWeight in seen and torch.nn.Parameter not in seen  # no copy was made
    assert (tmp_path / "out/model.onnx.data").stat().st_size < 2 * model.num_parameters()
    assert (model.training, model.dtype, model.config._attn_implementation) == (True, torch.bfloat16, "sdpa")
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    (answer,) = kvplug.LLM(tmp_path / "out").generate([[5, 6, 7]], max_new_tokens=8, stop_tokens=[])
    assert answer.tokens == greedy(before.float().eval(), [5, 6, 7], 8)[0]
    assert (tmp_path / "out/tokenizer.json").exists()


def test_what_is_no_language_model_is_refused(llama_source, tmp_path):
    with pytest.raises(KvplugError, match="The model is a Linear, but must be an id, a folder or a PreTrainedModel"):
        export(torch.nn.Linear(1, 1), tmp_path / "out")
    with pytest.raises(KvplugError, match="not a decoder-only language model"):
        export(transformers.AutoModel.from_pretrained(llama_source), tmp_path / "out")


def test_a_wrong_tokenizer_and_a_model_that_cannot_be_copied_are_refused(llama_source, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_source)
    with pytest.raises(KvplugError, match="tokenizer is a str, but must be a tokenizer of transformers"):
        export(model, tmp_path / "out", tokenizer="gpt2")
    model.last_logits = model(torch.tensor([[5]])).logits
    with pytest.raises(KvplugError, match="The model cannot be copied"):
        export(model, tmp_path / "out")


def test_an_unknown_model_is_refused(tmp_path):
    source, output = tmp_path / "source", tmp_path / "out"
    with pytest.raises(KvplugError, match="is not a folder"):
        export(source, output)
    source.mkdir()
    with pytest.raises(KvplugError, match=r"no config\.json"):
        export(source, output)
    (source / "config.json").write_text(json.dumps({"model_type": "novel"}))
    with pytest.raises(KvplugError, match="novel"):
        export(source, output)
    assert not output.exists()


def test_missing_weights_are_not_made_up(llama_source, tmp_path):
    path = shutil.copytree(llama_source, tmp_path / "source") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items() if name != "lm_head.weight"}
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(KvplugError, match=r"lacks 1 of its weights, such as lm_head\.weight"):
        export(path.parent, tmp_path / "out")


def test_the_source_folder_is_never_the_output(llama_source):
    with pytest.raises(KvplugError, match="left alone"):
        export(llama_source, llama_source)

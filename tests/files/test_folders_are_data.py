"""Opening a model runs no code from it, unless the user asks."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import kvplug
from kvplug import KvplugError
from kvplug_export.hf.source import Source
from support.commands import run_json

CODE = """
import pathlib
import transformers

pathlib.Path({mark!r}).touch()


class Config(transformers.LlamaConfig):
    model_type = "homemade"


class Model(transformers.LlamaForCausalLM):
    config_class = Config


class Tokenizer(transformers.PreTrainedTokenizerFast):
    pass


def generate(model):
    pass
"""
AUTO_MAP = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Model"}


class Touches:
    """When it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "the code ran"


@pytest.fixture
def with_code(llama_source, tmp_path, mark, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(llama_source, tmp_path / "source")
    (folder / "custom_generate").mkdir()
    for name in ("homemade.py", "custom_generate/generate.py"):
        (folder / name).write_text(CODE.format(mark=str(mark)))
    edit(folder / "config.json", auto_map=AUTO_MAP)
    return folder


def test_a_models_own_code_needs_the_flag_and_its_export_does_not(with_code, mark, llama, tmp_path):
    edit(with_code / "config.json", model_type="homemade")
    for command in (["export", with_code, "-o", tmp_path / "out"], ["generate", with_code, "Hello"]):
        assert "--trust-remote-code" in run_json(*command, status=1)["error"]
    assert not mark.exists()

    run_json("export", with_code, "-o", tmp_path / "out", "--trust-remote-code")
    mark.unlink()
    ours, expected = (kvplug.LLM(folder).generate("Hello", max_new_tokens=8)[0] for folder in (tmp_path / "out", llama))
    assert ours.tokens == expected.tokens
    assert not mark.exists()
    assert not list((tmp_path / "out").rglob("*.py"))


def test_a_known_architecture_is_loaded_without_the_code_that_its_folder_names(with_code, mark):
    edit(with_code / "config.json", attn_implementation="nobody/kernel", _attn_implementation_internal="nobody/kernel")
    edit(with_code / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "homemade.Tokenizer"]})
    (source := Source(with_code)).load_weights()
    assert type(source.model) is transformers.LlamaForCausalLM
    assert source.model.config._attn_implementation == "eager"
    assert not mark.exists()


def test_pickled_weights_may_hold_only_tensors(llama_source, tmp_path, mark):
    folder = shutil.copytree(llama_source, tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(llama_source / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    Source(folder).load_weights()

    torch.save(weights | {"extra": Touches(mark)}, folder / "pytorch_model.bin")
    with pytest.raises(KvplugError, match="more than tensors"):
        Source(folder).load_weights()
    assert not mark.exists()


def test_the_stored_logits_are_never_unpickled(llama_copy, mark):
    np.savez(llama_copy / "reference_logits.npz", tokens=np.array([Touches(mark)]))
    assert (
        "reference_logits.npz cannot be read" in run_json("compare", llama_copy, "--backend", "cpu", status=1)["error"]
    )
    assert not mark.exists()


def test_a_chat_template_cannot_reach_python(llama_copy, mark):
    escape = f"{{{{ lipsum.__globals__.__builtins__.open({str(mark)!r}, 'w') }}}}"
    (llama_copy / "chat_template.jinja").write_text(escape)
    with pytest.raises(KvplugError, match="unsafe"):
        kvplug.LLM(llama_copy).generate("Hello")
    assert not mark.exists()

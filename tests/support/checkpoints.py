"""Editing a saved checkpoint, opening one as an export does, and serving one as the hub does."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvplug import KvplugError
from kvplug_export.hf import source
from kvplug_export.hf.checkpoint import Checkpoint

QUERY = "model.layers.0.self_attn.q_proj"


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_config(folder, **fields):
    edit_json(folder / "config.json", **fields)


def edit_tensors(folder, changes, file="model.safetensors"):
    """Add or replace tensors, and remove those that are None."""
    tensors = load_file(folder / file) | changes
    kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / file, {"format": "pt"})


def _skeleton(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def previewed(name):
    """Return the checkpoint and its model's skeleton, after the checks that need no weights."""
    checkpoint = Checkpoint(str(name))
    config = transformers.AutoConfig.from_pretrained(checkpoint.base)
    checkpoint.take_quantisation(config)
    skeleton = _skeleton(config)
    if checkpoint.adapt_config(config, skeleton):
        skeleton = _skeleton(config)
    checkpoint.preview(skeleton)
    return checkpoint, skeleton


def tensors_of(name):
    checkpoint, skeleton = previewed(name)
    return checkpoint.load(skeleton)


def model_of(name):
    """Return the transformers model that has the checkpoint's plain tensors."""
    checkpoint, skeleton = previewed(name)
    weights = {name: tensor.read().float().clone() for name, tensor in checkpoint.load(skeleton).items()}
    return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=weights, dtype=torch.float32)


def early_refusal(name):
    """Return the message with which a checkpoint is refused before its weights are read."""
    with pytest.raises(KvplugError) as caught:
        previewed(name)
    return str(caught.value)


def late_refusal(name):
    """Return the message with which it is refused once they are."""
    checkpoint, skeleton = previewed(name)
    with pytest.raises(KvplugError) as caught:
        checkpoint.load(skeleton)
    return str(caught.value)


class Hub:
    """Serves folders by their ids. The cache starts with each config.json, which transformers reads from it."""

    def __init__(self, folders, cache, monkeypatch):
        self._folders = folders
        self._cache = cache
        self.weights_downloaded = []
        for name, folder in folders.items():
            self.snapshot(name).mkdir(parents=True)
            (refs := self.snapshot(name).parents[1] / "refs").mkdir()
            (refs / "main").write_text(self.snapshot(name).name)
            if (folder / "config.json").is_file():
                self.download(name, "config.json")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub, "model_info", self._model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self.download)
        monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", self._header)
        monkeypatch.setattr(source, "read_text_files", lambda *_: None)

    def snapshot(self, name):
        return self._cache / f"models--{name.replace('/', '--')}" / "snapshots" / ("a" * 40)

    def download(self, name, file):
        if not file.endswith(".json"):
            self.weights_downloaded.append(file)
        return shutil.copy(self._folders[name] / file, self.snapshot(name))

    def _model_info(self, name, **_):
        paths = self._folders[name].iterdir()
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=at.name, size=at.stat().st_size) for at in paths])

    def _header(self, name, file):
        data = (self._folders[name] / file).read_bytes()
        entries = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        entries.pop("__metadata__", None)
        return SimpleNamespace(tensors={name: SimpleNamespace(**entry) for name, entry in entries.items()})

"""Editing a saved checkpoint, and opening one as an export does."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvplug import KvplugError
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

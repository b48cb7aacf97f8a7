"""LoRA adapters as peft saves them, and the logits of a model that runs one without merging it."""

import json

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from support.models import load_source

RANK = 4
ALPHA = 12


class Tuned:
    """A base model that is adapted step by step. `model` computes as peft's would, with the updates apart."""

    def __init__(self, base):
        torch.manual_seed(0)
        self.model = load_source(base).requires_grad_(False)
        self.tensors = {}
        self.settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": ALPHA}
        self.settings |= {"base_model_name_or_path": str(base), "lora_dropout": 0.1, "loftq_config": {}}

    def add_lora(self, name, rank=RANK, scaling=ALPHA / RANK, dora=False):
        module = self.model.get_submodule(name)
        is_embedding = isinstance(module, torch.nn.Embedding)
        weight = module.weight.T if is_embedding or isinstance(module, Conv1D) else module.weight
        down = torch.randn(rank, weight.shape[1]) / 8
        up = torch.randn(weight.shape[0], rank) / 8
        names = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        self.tensors |= {f"{name}.{names[0]}": down, f"{name}.{names[1]}": up}
        gain = 1
        if dora:
            magnitude = self.tensors[f"{name}.lora_magnitude_vector"] = torch.rand(len(up)) + 1
            gain = magnitude / (weight + scaling * up @ down).norm(dim=1)
            self.settings["use_dora"] = True

        def add(_, inputs, result):
            low = down.T[inputs[0]] if is_embedding else inputs[0] @ down.T
            bias = 0 if getattr(module, "bias", None) is None else module.bias
            return gain * (result - bias + scaling * low @ up.T) + bias

        module.register_forward_hook(add)
        return self

    def train_whole(self, name):
        """As modules_to_save does, on a copy."""
        module = self.model.get_submodule(name)
        module.weight = torch.nn.Parameter(module.weight + torch.randn_like(module.weight) / 8, requires_grad=False)
        self.settings.setdefault("modules_to_save", []).append(name.rpartition(".")[2])
        return self.keep(f"{name}.weight")

    def keep(self, name, saved_as=None):
        """Save one of the model's own tensors with the adapter."""
        self.tensors[saved_as or name] = self.model.get_parameter(name).clone()
        return self

    def save(self, folder, **settings):
        folder.mkdir(exist_ok=True)
        tensors = {f"base_model.model.{name}": tensor for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(self.settings | settings))
        return folder

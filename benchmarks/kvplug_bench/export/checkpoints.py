"""Random bfloat16 checkpoints of any size, written a layer at a time."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES: dict[str, dict[str, Any]] = {
    "1gb": {
        "vocab_size": 32000,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 10,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    "3b": {
        "vocab_size": 128256,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
    },
}


def write_checkpoint(folder: Path, **sizes: Any) -> int:
    """Write a Llama with these sizes, a tied LM head and a tokenizer of bytes. Return its number of parameters."""
    config = transformers.AutoConfig.for_model("llama", **sizes, tie_word_embeddings=True, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    generator = torch.Generator().manual_seed(0)
    shards: dict[str, str] = {}
    for number, (_, names) in enumerate(groupby(shapes, key=lambda name: name.split(".")[:3])):
        tensors = {name: _random(shapes[name], generator) for name in names}
        file = f"model-{number:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        shards |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    _byte_tokenizer().save_pretrained(folder)
    return sum(shape.numel() for shape in shapes.values())


def _random(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    return torch.empty(shape).normal_(std=0.02, generator=generator).bfloat16()


def _byte_tokenizer() -> Any:
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)

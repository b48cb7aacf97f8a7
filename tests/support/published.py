"""Checkpoints in the forms in which the recent families are published, with their older names for settings.

Each has the sizes of one model, and small ones to put in their place.
"""

import json
import math
from itertools import accumulate
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.families import random_model
from support.models import VOCAB_SIZE, byte_tokenizer


class Layout(NamedTuple):
    text: dict  # the language model's settings
    small: dict
    wrapper: dict | None = None  # the rest of config.json, if the model takes images too
    extra: tuple[str, ...] = ()  # tensors in the file that the language model does not read


SMALL = {"vocab_size": VOCAB_SIZE, "hidden_size": 48, "intermediate_size": 64, "initializer_range": 0.2}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
IMAGE_TOKEN = 7
QWEN = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
SMALL_QWEN = SMALL | {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
QWEN_WRAPPER = {
    "vision_config": TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 48},
    "image_token_id": IMAGE_TOKEN,
}
MTP = ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight")
GEMMA = {
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_attention_heads": 8,
    "head_dim": 256,
    "sliding_window": 512,
    "final_logit_softcapping": 30.0,
}
SMALL_GEMMA = SMALL | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "num_attention_heads": 2,
    "hidden_size_per_layer_input": 4,
    "initializer_range": 0.02,
}
FIVE_LAYERS = ["sliding_attention"] * 4 + ["full_attention"]
OF_SHARED_LAYER = tuple(
    f"model.language_model.layers.{{last}}.self_attn.{name}.weight" for name in ("k_proj", "v_proj")
)
MAMBA = {"mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "num_attention_heads": 8}

LAYOUTS = {
    "Qwen3.5": Layout(QWEN, SMALL_QWEN, QWEN_WRAPPER | {"model_type": "qwen3_5", "tie_word_embeddings": True}, MTP),
    "Qwen3.5-MoE": Layout(
        QWEN | {"model_type": "qwen3_5_moe_text", "tie_word_embeddings": False},
        SMALL_QWEN | {"num_experts": 16, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
        QWEN_WRAPPER | {"model_type": "qwen3_5_moe"},
        MTP,
    ),
    "Gemma 4": Layout(
        GEMMA
        | {
            "model_type": "gemma4_text",
            "vocab_size": 262144,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "layer_types": FIVE_LAYERS * 7,
            "num_kv_shared_layers": 20,
            "num_key_value_heads": 1,
            "global_head_dim": 512,
            "use_double_wide_mlp": True,
            "max_position_embeddings": 131072,
        },
        SMALL_GEMMA | {"vocab_size_per_layer_input": VOCAB_SIZE},
        {
            "model_type": "gemma4",
            "image_token_id": IMAGE_TOKEN,
            "vision_config": TOWER | {"num_hidden_layers": 1, "use_clipped_linears": True},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 1},
        },
        OF_SHARED_LAYER,
    ),
    "Gemma-3n": Layout(
        GEMMA
        | {
            "model_type": "gemma3n_text",
            "vocab_size": 262400,
            "hidden_size": 2048,
            "intermediate_size": [8192] * 30,
            "num_hidden_layers": 30,
            "layer_types": FIVE_LAYERS * 6,
            "num_kv_shared_layers": 10,
            "num_key_value_heads": 2,
            "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 20,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        SMALL_GEMMA
        | {
            "vocab_size_per_layer_input": VOCAB_SIZE - 9,
            "intermediate_size": [64, 64, 80, 80],
            "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
        },
        {"model_type": "gemma3n"},
        (*OF_SHARED_LAYER, "model.vision_tower.timm_model.conv_stem.conv.weight", "model.embed_audio.embedding.weight"),
    ),
    "LFM2": Layout(
        {
            "model_type": "lfm2",
            "vocab_size": 65536,
            "hidden_size": 1024,
            "block_ff_dim": 6656,
            "block_auto_adjust_ff_dim": True,
            "num_hidden_layers": 16,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14],
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "conv_L_cache": 3,
            "rope_theta": 1e6,
            "tie_embedding": True,
        },
        SMALL | {"hidden_size": 64, "block_ff_dim": 96, "num_hidden_layers": 3, "full_attn_idxs": [2]},
    ),
    "Nemotron-H": Layout(
        {
            "model_type": "nemotron_h",
            "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
            "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
            "mamba_num_heads": 128,
            "mamba_head_dim": 64,
            "ssm_state_size": 128,
            "n_groups": 8,
            "time_step_limit": [0.0, math.inf],
        },
        SMALL | {"hybrid_override_pattern": "M*-", "mamba_num_heads": 4, "n_groups": 2, "num_attention_heads": 8},
        extra=MTP,
    ),
    "Granite 4 hybrid": Layout(
        MAMBA
        | {
            "model_type": "granitemoehybrid",
            "vocab_size": 100352,
            "hidden_size": 768,
            "num_hidden_layers": 32,
            "layer_types": (["mamba"] * 7 + ["attention"]) * 4,
            "mamba_n_heads": 24,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "position_embedding_type": "nope",
            "embedding_multiplier": 12,
            "logits_scaling": 3,
            "tie_word_embeddings": True,
        },
        SMALL | {"hidden_size": 64, "mamba_n_heads": 2, "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    ),
    "Falcon-H1": Layout(
        MAMBA
        | {
            "model_type": "falcon_h1",
            "hidden_size": 1024,
            "num_hidden_layers": 36,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "mamba_d_ssm": 1536,
            "mamba_n_heads": 24,
            "mamba_chunk_size": 128,
            "mamba_rms_norm": False,
            "key_multiplier": 0.39,
            "ssm_in_multiplier": 1.25,
            "ssm_out_multiplier": 0.24,
            "mlp_multipliers": [0.88, 0.59],
            "rope_theta": 1e11,
        },
        SMALL | {"num_hidden_layers": 2, "mamba_d_ssm": 128, "mamba_n_heads": 2},
    ),
}


def write_config(folder, name, sizes):
    """Write config.json and a tokenizer. Return the configuration of the whole model, or of Gemma-3n's text."""
    text, _, wrapper, _ = LAYOUTS[name]
    text = text | sizes | {"dtype": "bfloat16"}
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text} if wrapper else text))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config.text_config if name == "Gemma-3n" else config  # its image tower needs timm


def auto_class(config):
    is_text = config.get_text_config() is config
    return transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText


def stored_name(name, key):
    if name == "Gemma-3n":
        return key.replace("model.", "model.language_model.", 1)
    return key.replace("model.", "backbone.", 1) if name == "Nemotron-H" else key


def extra_names(name, config):
    return [key.format(last=config.get_text_config().num_hidden_layers - 1) for key in LAYOUTS[name].extra]


def save_small(folder, name, **sizes):
    """Save a small random checkpoint in bfloat16, with its decays in float32. Return its model, in float32."""
    config = write_config(folder, name, LAYOUTS[name].small | sizes)
    published = (folder / "config.json").read_text()
    config.dtype = config.get_text_config().dtype = torch.float32
    config.auto_map = {}
    model = random_model(config, auto_class(config)).eval()
    for key, tensor in model.state_dict().items():
        if not key.endswith("A_log"):
            tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder)
    (folder / "config.json").write_text(published)
    tensors = {key: torch.ones(8, 8) for key in extra_names(name, config)}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors[stored_name(name, key)] = tensor if key.endswith("A_log") else tensor.bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.set_attn_implementation("eager")
    return model


def save_hollow(folder, name, **sizes):
    """Save a checkpoint at its full size, whose weights are a hole in their file. Return the model's shapes."""
    config = write_config(folder, name, sizes)
    config.auto_map = {}
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    shapes = {stored_name(name, key): tensor.shape for key, tensor in model.state_dict().items() if key not in tied}
    stored = shapes | dict.fromkeys(extra_names(name, config), torch.Size([2**14, 2**14]))
    offsets = list(accumulate((2 * shape.numel() for shape in stored.values()), initial=0))
    entries = {
        key: {"dtype": "BF16", "shape": shape, "data_offsets": offsets[index : index + 2]}
        for index, (key, shape) in enumerate(stored.items())
    }
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + offsets[-1])
    return shapes

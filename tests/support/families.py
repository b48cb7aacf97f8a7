"""A small random configuration of each model family that docs/models.md lists. Run this file to rewrite its tables."""

import fcntl
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from kvplug_export import export
from support.models import DEEPSEEK, GROUPED, LATENT, SMALL, VOCAB_SIZE, byte_tokenizer

PAGE = Path(__file__).parents[2] / "docs/models.md"


class Family(NamedTuple):
    model_type: str
    covered: str
    settings: dict


WINDOW, SWITCH = 9, 24
EXPERTS = {"num_experts_per_tok": 2}
NARROW_EXPERTS = EXPERTS | {"num_experts": 8, "moe_intermediate_size": 20}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
UNGROUPED = {"num_key_value_heads": 6}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1, 1.1, 1.2], "long_factor": [2, 3, 5]}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ATTENTION = {
    "Llama": Family(
        "llama",
        "Grouped heads, Llama 3's rotary scaling",
        {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 50}},
    ),
    "Mistral": Family(
        "mistral",
        "A window, dynamic RoPE",
        {"sliding_window": WINDOW, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "Ministral": Family(
        "ministral",
        "A window on some layers",
        MIXED | {"num_hidden_layers": 3, "layer_types": [*MIXED["layer_types"], "sliding_attention"], "head_dim": 8},
    ),
    "Ministral 3": Family(
        "ministral3",
        "YaRN, queries scaled by position",
        {
            "head_dim": 8,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 10.0,
                "original_max_position_embeddings": 20,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "Mixtral": Family("mixtral", "Experts, a window", EXPERTS | {"sliding_window": WINDOW}),
    "Qwen2": Family("qwen2", "Biases, a window on some layers", MIXED | {"use_sliding_window": True}),
    "Qwen3": Family("qwen3", "Norms on queries and keys", {"head_dim": 16}),
    "Qwen3-MoE": Family("qwen3_moe", "Experts", NARROW_EXPERTS),
    "Gemma-2": Family(
        "gemma2", "Softcaps, a window on some layers", MIXED | {"head_dim": 16, "attn_logit_softcapping": 0.5}
    ),
    "Gemma-3": Family("gemma3_text", "Two rotary embeddings, a window on some layers", MIXED | {"head_dim": 16}),
    "Phi": Family("phi", "Partial rotation, parallel residuals", {}),
    "Phi-3": Family(
        "phi3",
        "Packed QKV, partial rotation, LongRoPE, a window",
        {
            "sliding_window": 30,
            "original_max_position_embeddings": SWITCH,
            "partial_rotary_factor": 0.75,
            "rope_parameters": LONG_ROPE,
        },
    ),
    "GPT-2": Family(
        "gpt2",
        "Learned positions, a scale for each layer",
        UNGROUPED | {"scale_attn_by_inverse_layer_idx": True, "max_position_embeddings": 60},
    ),
    "GPT-NeoX": Family("gpt_neox", "Packed QKV, partial rotation, parallel residuals", UNGROUPED),
    "OPT": Family("opt", "Learned positions with an offset", UNGROUPED | {"ffn_dim": 64, "word_embed_proj_dim": 48}),
    "Falcon": Family("falcon", "One KV head, parallel residuals", {}),
    "StableLM": Family("stablelm", "Partial rotation", {}),
    "StarCoder2": Family("starcoder2", "Biases, a window", {"sliding_window": WINDOW}),
    "SmolLM3": Family("smollm3", "Layers without positions", {"no_rope_layers": [1, 0]}),
    "OLMo-2": Family("olmo2", "Norms over all heads", {}),
    "OLMo-3": Family("olmo3", "Norms over all heads, a window on some layers", MIXED),
    "Cohere2": Family("cohere2", "A window on some layers, and no positions on the others", MIXED),
    "EXAONE 4": Family("exaone4", "A window on some layers, and no positions on the others", MIXED),
    "Granite": Family(
        "granite",
        "Its own multipliers",
        {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "GLM-4 MoE": Family(
        "glm4_moe",
        "Routed and shared experts, partial rotation",
        {key: DEEPSEEK[key] for key in DEEPSEEK.keys() - LATENT.keys()} | {"head_dim": 16},
    ),
    "gpt-oss": Family(
        "gpt_oss",
        "Sinks, experts, YaRN, a window on some layers",
        MIXED | EXPERTS | {"num_local_experts": 8, "head_dim": 8},
    ),
    "DeepSeek-V2": Family("deepseek_v2", "Latent attention, routed and shared experts", DEEPSEEK),
    "DeepSeek-V3": Family("deepseek_v3", "Latent attention, experts in groups", DEEPSEEK),
}

GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 8,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 4,
    "pad_token_id": 0,
    "initializer_range": 0.05,
}
GEMMA_4 = GEMMA | {"global_head_dim": 16}
UNEQUAL = {
    "Gemma 4": Family(
        "gemma4_text",
        "Head sizes and KV heads that differ by layer, keys that serve as values",
        GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "Gemma 4 E2B and E4B": Family(
        "gemma4_text",
        "Shared caches, two head sizes, embeddings for each layer",
        GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    ),
    "Gemma 4 MoE": Family(
        "gemma4_text",
        "Experts beside a dense MLP, two head sizes",
        GEMMA_4 | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 20},
    ),
    "Gemma 4 Unified": Family(
        "gemma4_unified_text", "Shared caches, two head sizes", GEMMA_4 | {"num_kv_shared_layers": 2}
    ),
    "Gemma-3n": Family(
        "gemma3n_text",
        "Shared caches, AltUp, sparse activations",
        GEMMA | {"num_kv_shared_layers": 2, "laurel_rank": 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    ),
}

SHORT_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
ALTERNATING = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DELTA = ALTERNATING | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "head_dim": 16,
}
DELTA_EXPERTS = DELTA | NARROW_EXPERTS | {"shared_expert_intermediate_size": 28}
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
RECURRENT = {
    "LFM2": Family("lfm2", "Short convolutions with biases", SHORT_CONV | {"block_auto_adjust_ff_dim": False}),
    "LFM2-MoE": Family(
        "lfm2_moe", "Short convolutions, experts", SHORT_CONV | NARROW_EXPERTS | {"num_dense_layers": 1}
    ),
    "LFM3": Family(
        "lfm3",
        "Convolutions of 7 tokens, gated attention, a window on some layers",
        SHORT_CONV | MIXED | {"layer_types": ["conv", "sliding_attention", "full_attention"], "head_dim": 8},
    ),
    "Qwen3.5": Family("qwen3_5_text", "The gated delta rule with grouped heads, gated attention", DELTA),
    "Qwen3.5-MoE": Family("qwen3_5_moe_text", "The gated delta rule, routed and shared experts", DELTA_EXPERTS),
    "Qwen3-Next": Family("qwen3_next", "The gated delta rule with packed projections, experts", DELTA_EXPERTS),
    "OLMo-Hybrid": Family("olmo_hybrid", "The gated delta rule with negative eigenvalues", DELTA),
    "Lara Mini": Family(
        "lara_mini",
        "The gated delta rule, experts, a window on some layers",
        DELTA_EXPERTS | MIXED | {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
    ),
    "Nemotron-H": Family(
        "nemotron_h",
        "Layers of Mamba-2, attention, an MLP or experts alone",
        {
            "num_hidden_layers": 5,
            "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
            "head_dim": 8,
            "mamba_num_heads": 4,
            "mamba_head_dim": 24,
            "n_groups": 2,
            "ssm_state_size": 16,
            "chunk_size": 16,
            "moe_intermediate_size": 20,
            "moe_shared_expert_intermediate_size": 28,
        },
    ),
    "Granite 4 hybrid": Family(
        "granitemoehybrid",
        "Mamba-2, experts, no positions",
        ALTERNATING | MAMBA | {"shared_intermediate_size": 28, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    ),
    "Falcon-H1": Family(
        "falcon_h1",
        "Mamba-2 beside attention in each layer, its own multipliers",
        MAMBA | {"mamba_d_ssm": 96, "mamba_rms_norm": True, "ssm_multipliers": [0.5, 0.7, 0.9, 1.1, 1.3]},
    ),
    "Bamba": Family("bamba", "Mamba-2, partial rotation", MAMBA | {"num_hidden_layers": 3, "attn_layer_indices": [1]}),
    "Zamba2": Family(
        "zamba2",
        "Mamba-2, one attention block that several layers use",
        UNGROUPED
        | {
            "num_hidden_layers": 3,
            "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
            "n_mamba_heads": 4,
            "mamba_d_state": 16,
            "chunk_size": 16,
            "use_shared_attention_adapter": True,
            "adapter_rank": 4,
            "use_mem_rope": True,
            "initializer_range": 0.1,  # at the usual 0.2, transformers' own float32 is 3e-4 from its float64
        },
    ),
    "Mamba-2": Family(
        "mamba2",
        "No attention, and so no paged cache",
        {"num_heads": 4, "head_dim": 24, "n_groups": 2, "state_size": 16, "chunk_size": 16},
    ),
}

TABLES = {"Attention": ATTENTION, "Shared caches and unequal heads": UNEQUAL, "Recurrent layers": RECURRENT}
FAMILIES = ATTENTION | UNEQUAL | RECURRENT


def family_config(name, **settings):
    model_type, _, own = FAMILIES[name]
    config_class = transformers.CONFIG_MAPPING[model_type]
    # As in a published configuration, what the family does not have is left out.
    declared = {*dir(config_class), *config_class.attribute_map}
    common = {key: value for key, value in (SMALL | GROUPED).items() if key in declared}
    return config_class(**common | own | settings)


@torch.no_grad()
def random_model(config, auto_class=transformers.AutoModelForCausalLM):
    """transformers starts gains and biases as ones and zeros, and decays so that a state is forgotten in a few tokens.

    Either would hide their loss.
    """
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-4, 1, len(tensor)))
        elif name.endswith("dt_bias"):
            tensor.normal_(-1, 0.5)
        elif name.endswith(("conv.weight", "conv1d.weight")):
            tensor.normal_(0, 0.5)
        elif tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
        if config.model_type.startswith(("gemma4", "gemma3n")) and name.endswith("k_norm.weight"):
            # Their scores have no scale but this. Without it, attention is so sharp that it magnifies rounding.
            tensor /= len(tensor) ** 0.5
    return model


def save_family(folder, name, dtype=torch.float32, **settings):
    """Save a checkpoint of the family, with a tokenizer."""
    random_model(family_config(name, **settings)).to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def export_once(root, name):
    """Return the family's checkpoint and its float32 export. The recent ones are in bfloat16, as they are published."""
    source, folder = root / f"{name} source", root / f"{name} export"
    with (root / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            export(save_family(source, name, torch.float32 if name in ATTENTION else torch.bfloat16), folder)
    return source, folder


def current_page():
    """Return docs/models.md, with the table under each heading of TABLES made from its families."""
    page = PAGE.read_text(encoding="utf-8")
    for heading, families in TABLES.items():
        start = page.index("| Family |", page.index(f"## {heading}\n"))
        rows = [f"| {name} | `{family.model_type}` | {family.covered} |" for name, family in families.items()]
        table = "\n".join(["| Family | Model type | What the test's model has |", "| --- | --- | --- |", *rows])
        page = page[:start] + table + page[page.index("\n\n", start) :]
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")

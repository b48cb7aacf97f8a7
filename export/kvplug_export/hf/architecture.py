"""Finding what in a model's architecture cannot be exported, from its configuration alone."""

from collections import Counter
from typing import Any

import transformers

# By transformers' names for the kinds of layer.
UNSUPPORTED_LAYERS = {
    "linear_attention": "are recurrent (linear attention or Mamba), with a state that a KV cache cannot hold",
    "conv": "are convolutions, with a state that a KV cache cannot hold",
    "hybrid": "have a recurrent or convolution state beside attention, which a KV cache cannot hold",
    "hybrid_sliding": "have a recurrent or convolution state beside a window, which a KV cache cannot hold",
    "chunked_attention": "have chunked attention, a mask that the ops do not have",
    "compressed_sparse_attention": "attend to a choice of compressed keys, which the ops cannot do",
    "heavily_compressed_attention": "attend to compressed keys, which the ops cannot do",
}


def not_a_decoder(config: Any, architecture: Any) -> str | None:
    """Return the reason why this is no decoder-only language model. `architecture` is its class, if it has one."""
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model, not a decoder-only language model."
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return "it is an encoder, not a decoder-only language model."
    if architecture is None:
        return "it is not a decoder-only language model."
    return None


def layer_configs(config: Any) -> list[Any]:
    """Return the configurations of a text model's layers, or just its own if they are all alike."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


def config_obstacles(config: Any) -> list[str]:
    """Return the reasons against a text model that its configuration states."""
    kinds = Counter(getattr(config, "layer_types", None) or [])
    reasons = [
        f"{count} of its {kinds.total()} layers {UNSUPPORTED_LAYERS[kind]}."
        for kind, count in kinds.items()
        if kind in UNSUPPORTED_LAYERS
    ]
    for layer in layer_configs(config):
        if getattr(layer, "attn_temperature_tuning", False):
            reasons.append("it scales queries by their row in the step, which for packed tokens is not their position.")
        if getattr(layer, "alibi", False):
            reasons.append("it adds ALiBi biases to the attention scores, which the ops do not.")
        rope = getattr(layer, "rope_parameters", None) or {}
        if any(isinstance(item, dict) and item.get("rope_type") == "longrope" for item in rope.values()):
            reasons.append("it has LongRoPE for some kinds of layer alone.")
    return list(dict.fromkeys(reasons))

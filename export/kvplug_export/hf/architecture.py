"""Finding what in a model's architecture cannot be exported, from its configuration alone."""

from collections import Counter
from typing import Any

import transformers

# By transformers' names for the kinds of layer.
UNSUPPORTED_LAYERS = {
    "chunked_attention": "have chunked attention, a mask that the ops do not have",
    "window_attention": "attend within windows that do not overlap, a mask that the ops do not have",
    "reference_sliding_attention": "see the whole prompt and a window after it, a mask that the ops do not have",
    "indexed_attention": "attend to the keys that an indexer chooses, which the ops cannot do",
    "compressed_sparse_attention": "attend to a choice of compressed keys, which the ops cannot do",
    "heavily_compressed_attention": "attend to compressed keys, which the ops cannot do",
}
RECURRENT_LAYERS = {"linear_attention", "conv"}
HYBRID_LAYERS = {"hybrid", "hybrid_sliding"}  # these attend as well
UNBOUNDED_CONTEXT = 2**20  # for a model that has no positions at all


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


def is_recurrent(config: Any) -> bool:
    return not RECURRENT_LAYERS.union(HYBRID_LAYERS).isdisjoint(getattr(config, "layer_types", None) or [])


def context_length(config: Any) -> int:
    """Return the most tokens of a sequence, or 0 if the configuration should say and does not."""
    kinds = set(getattr(config, "layer_types", None) or [])
    default = UNBOUNDED_CONTEXT if kinds and kinds <= RECURRENT_LAYERS else 0
    return int(getattr(config, "max_position_embeddings", None) or default)


def config_obstacles(config: Any) -> list[str]:
    """Return the reasons against a text model that its configuration states."""
    kinds = Counter(getattr(config, "layer_types", None) or [])
    reasons = [
        f"{count} of its {kinds.total()} layers {UNSUPPORTED_LAYERS[kind]}."
        for kind, count in kinds.items()
        if kind in UNSUPPORTED_LAYERS
    ]
    if not hasattr(config, "num_hidden_layers"):
        reasons.append("its configuration does not describe one stack of layers.")
    for layer in layer_configs(config):
        if getattr(layer, "attn_temperature_tuning", False):
            reasons.append("it scales queries by their row in the step, which for packed tokens is not their position.")
        if getattr(layer, "alibi", False):
            reasons.append("it adds ALiBi biases to the attention scores, which the ops do not.")
        rope = getattr(layer, "rope_parameters", None) or {}
        if any(isinstance(item, dict) and item.get("rope_type") == "longrope" for item in rope.values()):
            reasons.append("it has LongRoPE for some kinds of layer alone.")
    return list(dict.fromkeys(reasons))

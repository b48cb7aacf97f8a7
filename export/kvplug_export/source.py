"""The transformers model that is being exported."""

import os
from typing import Any

import transformers

from kvplug.errors import KvplugError
from kvplug_export.hf.tokenizer import read_text_files
from kvplug_export.loading import copy_model, load_architecture, load_config, read_model
from kvplug_export.sizes import oversized_heads, oversized_weights


class Source:
    def __init__(self, model: Any, tokenizer: Any = None, trusted: bool = False) -> None:
        """Refuses what it can from the configuration alone, before any weights are downloaded."""
        if isinstance(model, str | os.PathLike):
            self.name, self._loaded = os.fspath(model), None
            whole = load_config(self.name, trusted)
            architecture = load_architecture(self.name, whole, trusted)
        elif isinstance(model, transformers.PreTrainedModel):
            self.name, self._loaded, whole = model.name_or_path or type(model).__name__, model, model.config
            architecture = type(model) if model.can_generate() else None
        else:
            raise KvplugError(
                f"The model is a {type(model).__name__}, but must be an id, a folder or a PreTrainedModel."
            )
        self._trusted = trusted
        # Of a model that also takes images, the language model is exported.
        self.config, self._is_mxfp4 = whole.get_text_config(), _quantised_as(whole) == "mxfp4"
        if reason := _obstacle(whole, architecture, is_loaded=self._loaded is not None):
            raise self.refusal(reason)
        self.text = read_text_files(self.name, self._loaded, tokenizer, trusted)

    def load_weights(self) -> None:
        self.model = self.in_type("float32")

    def in_type(self, dtype: str) -> Any:
        if self._loaded is not None:
            return copy_model(self._loaded, dtype)
        return read_model(self.name, dtype, self._is_mxfp4, self._trusted)

    def refusal(self, reason: str) -> KvplugError:
        return KvplugError(f"{self.name} (model type {self.config.model_type}) cannot be exported: {reason}")

    @property
    def max_context(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def window(self) -> int:
        """The longest reach of any local attention that takes effect within the context."""
        reaches = [getattr(self.config, name, None) or 0 for name in ("sliding_window", "attention_chunk_size")]
        return max((reach for reach in reaches if reach < self.max_context), default=0)


def _obstacle(config: Any, architecture: Any, is_loaded: bool) -> str | None:
    if config.is_encoder_decoder or architecture is None:
        return "it is not a decoder-only language model."
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return "it is an encoder, not a decoder-only language model."
    if not architecture.is_backend_compatible():
        return "its attention does not go through transformers' AttentionInterface, so it cannot be replaced."
    if _quantised_as(config) not in ((None,) if is_loaded else (None, "mxfp4")):
        return "its weights are quantised."
    whole, config = config, config.get_text_config()
    if not getattr(config, "max_position_embeddings", None):
        return "its configuration gives no context length."
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales queries by their row in the step, which for packed tokens is not their position."
    rope = getattr(config, "rope_parameters", None) or {}
    if any(isinstance(item, dict) and item.get("rope_type") == "longrope" for item in rope.values()):
        return "it has LongRoPE for some kinds of layer alone."
    is_mxfp4 = _quantised_as(whole) == "mxfp4"
    return oversized_heads(config) or (None if is_loaded else oversized_weights(whole, architecture, is_mxfp4))


def _quantised_as(config: Any) -> str | None:
    found = getattr(config, "quantization_config", None)
    return str(dict(found).get("quant_method")) if found else None

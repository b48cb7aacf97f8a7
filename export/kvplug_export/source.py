"""The transformers model that is being exported."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.folder import CHAT_TEMPLATE, TOKENIZER
from kvplug_export.loading import copy_model, has_a_source, load_architecture, load_config, load_tokenizer, read_model
from kvplug_export.probe import Probe, probe_sequences
from kvplug_export.rope import long_rope_after
from kvplug_export.sizes import oversized_heads, oversized_weights
from kvplug_export.source_runs import allowing_for_16_bits, allowing_for_ties, exact_probe

SAMPLE_TEXT = (
    "The tide turned at 6:45, and the boats came in.\n\nWhy is the sky blue? Air scatters short waves most.\n"
    "def mean(values):\n    return sum(values) / len(values)  # 1, 2, 3 -> 2.0\n"
)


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
        if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise KvplugError(f"tokenizer is a {type(tokenizer).__name__}, but must be a tokenizer of transformers.")
        if tokenizer is None and (self._loaded is None or has_a_source(self._loaded)):
            tokenizer = load_tokenizer(self.name, trusted)
        if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
            raise KvplugError(f"The tokenizer of {self.name} has no {TOKENIZER} form.")
        self.tokenizer = tokenizer

    def load_weights(self) -> None:
        self.model = self._in_type("float32")

    def _in_type(self, dtype: str) -> Any:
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

    @property
    def stop_tokens(self) -> list[int]:
        tokens = self.model.generation_config.eos_token_id
        if tokens is None and self.tokenizer is not None:
            tokens = self.tokenizer.eos_token_id
        return [] if tokens is None else np.atleast_1d(tokens).tolist()

    @property
    def special_tokens(self) -> dict[str, str]:
        tokens = {} if self.tokenizer is None else self.tokenizer.special_tokens_map
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    @property
    def sample_texts(self) -> list[Array]:
        """Models keep their largest activations for special tokens and delimiters, which random tokens seldom hit."""
        if self.tokenizer is None:
            return []
        tokens = self.tokenizer.encode(SAMPLE_TEXT)
        texts = (np.array(text, np.int64) for text in (tokens, self.tokenizer.all_special_ids + tokens))
        return [text[text < self.config.vocab_size][: self.max_context] for text in texts]

    def probe(self, dtype: str, has_experts: bool) -> Probe:
        """What an export in `dtype` is checked against."""
        reach = max(self.window, long_rope_after(self.config))
        probe = exact_probe(self.model, probe_sequences(self.config.vocab_size, self.max_context, reach))
        if dtype != "float32":
            return replace(allowing_for_16_bits(probe, self._in_type, dtype), may_reroute=has_experts)
        return allowing_for_ties(probe, self.model) if has_experts else probe

    def write_tokenizer(self, folder: Path) -> None:
        if self.tokenizer is None:
            return
        (folder / TOKENIZER).write_text(self.tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
        if self.tokenizer.chat_template:
            (folder / CHAT_TEMPLATE).write_text(self.tokenizer.get_chat_template(), encoding="utf-8")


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

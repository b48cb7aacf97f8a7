"""The transformers model that is being exported."""

import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.quantization_config import Mxfp4Config

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.folder import CHAT_TEMPLATE, TOKENIZER, is_model_folder
from kvplug_export.probe import CHUNK, TAIL
from kvplug_export.rope import long_rope_after

TOKENIZER_FILES = (TOKENIZER, "tokenizer_config.json", "tokenizer.model", "vocab.json")
PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.addmm, torch.bmm)
UNSTABLE = 5  # times the median row's error
SAMPLE_TEXT = (
    "The tide turned at 6:45, and the boats came in.\n\nWhy is the sky blue? Air scatters short waves most.\n"
    "def mean(values):\n    return sum(values) / len(values)  # 1, 2, 3 -> 2.0\n"
)


class Source:
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        """Refuses what it can from the configuration alone, before any weights are downloaded."""
        if isinstance(model, str | os.PathLike):
            self.name, self._loaded = os.fspath(model), None
            whole = _load_config(self.name)
        elif isinstance(model, transformers.PreTrainedModel):
            self.name, self._loaded, whole = model.name_or_path or type(model).__name__, model, model.config
        else:
            raise KvplugError(
                f"The model is a {type(model).__name__}, but must be an id, a folder or a PreTrainedModel."
            )
        # Of a model that also takes images, the language model is exported.
        self.config, self._is_mxfp4 = whole.get_text_config(), _quantised_as(whole) == "mxfp4"
        if reason := _obstacle(whole, self._loaded):
            raise self.refusal(reason)
        if tokenizer is None and (self._loaded is None or _has_a_source(self._loaded)):
            tokenizer = _load_tokenizer(self.name)
        if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
            raise KvplugError(f"The tokenizer of {self.name} has no {TOKENIZER} form.")
        self.tokenizer = tokenizer
        self.model = self._in_type("float32")

    def _in_type(self, dtype: str) -> Any:
        return (
            _load_model(self.name, dtype, self._is_mxfp4) if self._loaded is None else _copy_model(self._loaded, dtype)
        )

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

    def tail_logits(self, sequences: Sequence[Array]) -> Array:
        return _tail_logits(self.model, sequences)

    def plain_error(self, sequences: Sequence[Array], logits: Array, dtype: str) -> tuple[float, list[int]]:
        """How far transformers in `dtype` is from the float32 `logits`, and the unstable rows that this leaves out.

        At a few tokens any rounding can tip a model into other logits altogether. Such a row would fail a correct
        export, or widen the bound until it passed anything. The coarser type finds them for both.
        """
        if dtype == "float32":
            return 0.0, []
        errors = self._row_errors(sequences, logits, "bfloat16")
        unstable = np.flatnonzero(errors > UNSTABLE * np.median(errors)).tolist()
        if dtype == "float16":
            own = self._row_errors(sequences, logits, dtype)
            # Where it overflows: given the range, its three more bits would make it this much better than bfloat16.
            errors = own if np.isfinite(own).all() else errors / 2**3
        return float(np.delete(errors, unstable).max()), unstable

    def _row_errors(self, sequences: Sequence[Array], logits: Array, dtype: str) -> Array:
        model = self._in_type(dtype)
        with _Float32Sums():
            return np.asarray(np.abs(_tail_logits(model, sequences) - logits).max(axis=1))

    def write_tokenizer(self, folder: Path) -> None:
        if self.tokenizer is None:
            return
        (folder / TOKENIZER).write_text(self.tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
        if self.tokenizer.chat_template:
            (folder / CHAT_TEMPLATE).write_text(self.tokenizer.get_chat_template(), encoding="utf-8")


class _Float32Sums(TorchFunctionMode):
    """16-bit matrix products as a GPU does them: summed in float32, and rounded once. Most CPUs' own are very slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in PRODUCTS or not args:
            return func(*args, **kwargs or {})
        return func(*(arg.float() if torch.is_tensor(arg) else arg for arg in args), **kwargs or {}).to(args[0].dtype)


@torch.no_grad()
def _tail_logits(model: Any, sequences: Sequence[Array]) -> Array:
    """In chunks, since eager attention's memory grows with the square of its input."""
    tails = []
    for sequence in sequences:
        cache, parts = None, []
        # The first must show LongRoPE whether the sequence is long.
        cuts = list(range(max(CHUNK, long_rope_after(model.config) + 1), len(sequence), CHUNK))
        for chunk in torch.from_numpy(sequence)[None].tensor_split(cuts, dim=1):
            output = model(chunk, cache=cache, use_cache=True, logits_to_keep=TAIL)
            cache = output.cache
            parts.append(output.logits[0])
        tails.append(torch.cat(parts)[-TAIL:].float().numpy())
    return np.concatenate(tails)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _load_config(name: str) -> Any:
    if Path(name).is_file():
        raise KvplugError(f"{name} is a file, but a transformers model is a folder or a Hugging Face id.")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        if is_model_folder(Path(name)):
            raise KvplugError(f"{name} is already an export. If you meant the Hugging Face id, rename that folder.")
        raise KvplugError(f"{name} is not a transformers model: it has no config.json.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        found = Path(name).is_dir() or not isinstance(error, OSError)
        what = "cannot be loaded" if found else "is not a folder, and cannot be had from the Hugging Face hub"
        raise KvplugError(f"{name} {what}: {first_line(error)}") from error


def _obstacle(config: Any, loaded: Any) -> str | None:
    is_decoder = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING if loaded is None else loaded.can_generate()
    if config.is_encoder_decoder or not is_decoder:
        return "it is not a decoder-only language model."
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return "it is an encoder, not a decoder-only language model."
    architecture: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] if loaded is None else loaded
    if not architecture.is_backend_compatible():
        return "its attention does not go through transformers' AttentionInterface, so it cannot be replaced."
    if _quantised_as(config) not in ((None, "mxfp4") if loaded is None else (None,)):
        return "its weights are quantised."
    config = config.get_text_config()
    if not getattr(config, "max_position_embeddings", None):
        return "its configuration gives no context length."
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales queries by their row in the step, which for packed tokens is not their position."
    rope = getattr(config, "rope_parameters", None) or {}
    if any(isinstance(item, dict) and item.get("rope_type") == "longrope" for item in rope.values()):
        return "it has LongRoPE for some kinds of layer alone."
    return None


def _quantised_as(config: Any) -> str | None:
    found = getattr(config, "quantization_config", None)
    return str(dict(found).get("quant_method")) if found else None


def _load_tokenizer(name: str) -> Any:
    if Path(name).is_dir() and not any(Path(name, file).exists() for file in TOKENIZER_FILES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise KvplugError(f"The tokenizer of {name} cannot be loaded: {first_line(error)}") from error
    return tokenizer


def _has_a_source(model: Any) -> bool:
    """Whether it came from a folder that is still there, or from the hub."""
    name = model.name_or_path
    if not name or Path(name).is_dir():
        return bool(name)
    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    except ValueError:  # neither a folder nor an id
        return False


def _copy_model(loaded: Any, dtype: str) -> Any:
    """The user's own model stays as it is: on its device, in its type and in its mode."""
    if any(weight.is_meta for weight in loaded.parameters()):
        raise KvplugError("Some of the model's weights are offloaded or were never loaded. Export its folder.")
    # Given the converted weights beforehand, the copy makes no others on the way.
    converted = {
        id(weight): torch.nn.Parameter(weight.detach().to("cpu", getattr(torch, dtype), copy=True), requires_grad=False)
        for weight in loaded.parameters()
        if weight.is_floating_point()
    }
    model = deepcopy(loaded, converted).cpu().eval()
    for buffer in (buffer for buffer in model.buffers() if buffer.is_floating_point()):
        buffer.data = buffer.float()
    model.config._attn_implementation = model.config._experts_implementation = "eager"
    return model


def _load_model(name: str, dtype: str, is_mxfp4: bool) -> Any:
    # gpt-oss is published in no other form.
    widened = {"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    try:
        # Eager attention is the definition: the faster ones leave out what they cannot do, such as a softcap.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
            **widened,
        )
    except Exception as error:
        raise KvplugError(f"The weights of {name} cannot be loaded: {first_line(error)}") from error
    model, report = loaded
    if missing := report["missing_keys"]:
        raise KvplugError(f"{name} lacks {len(missing)} of its weights, such as {min(missing)}.")
    return model.eval()

"""The tokenizer, chat template and stop tokens of a transformers model."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from huggingface_hub import try_to_load_from_cache

from kvplug.errors import KvplugError, first_line
from kvplug.folder import CHAT_TEMPLATE, TOKENIZER
from kvplug_export.io.sidecars import TextFiles
from kvplug_export.loading import NEEDS_TRUST, load_config, wants_trust

TOKENIZER_FILES = (TOKENIZER, "tokenizer_config.json", "tokenizer.model", "vocab.json")


def read_text_files(name: str, loaded: Any, tokenizer: Any, trusted: bool) -> TextFiles:
    """Read them for the folder or hub id `name`, or for the `loaded` model. `tokenizer` replaces the model's own."""
    if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise KvplugError(f"tokenizer is a {type(tokenizer).__name__}, but must be a tokenizer of transformers.")
    if tokenizer is None and (loaded is None or _has_a_source(loaded)):
        tokenizer = _load_tokenizer(name, trusted)
    if tokenizer is not None and not hasattr(tokenizer, "backend_tokenizer"):
        raise KvplugError(f"The tokenizer of {name} has no {TOKENIZER} form.")
    stops = (_generation_config(name, trusted) if loaded is None else loaded.generation_config).eos_token_id
    if stops is None and tokenizer is not None:
        stops = tokenizer.eos_token_id
    stop_tokens = [] if stops is None else np.atleast_1d(stops).tolist()
    if tokenizer is None:
        return TextFiles({}, stop_tokens, {})
    files = {TOKENIZER: tokenizer.backend_tokenizer.to_str()}
    if tokenizer.chat_template:
        files[CHAT_TEMPLATE] = tokenizer.get_chat_template()
    special_tokens = {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return TextFiles(files, stop_tokens, special_tokens)


def _generation_config(name: str, trusted: bool) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name)
    except OSError:
        return transformers.GenerationConfig.from_model_config(load_config(name, trusted))


def _load_tokenizer(name: str, trusted: bool) -> Any:
    if Path(name).is_dir() and not any(Path(name, file).exists() for file in TOKENIZER_FILES):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trusted)
    except Exception as error:
        what = NEEDS_TRUST if wants_trust(error) else f"cannot be loaded: {first_line(error)}"
        raise KvplugError(f"The tokenizer of {name} {what}") from error


def _has_a_source(model: Any) -> bool:
    """Whether it came from a folder that is still there, or from the hub."""
    name = model.name_or_path
    if not name or Path(name).is_dir():
        return bool(name)
    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    except ValueError:  # neither a folder nor an id
        return False

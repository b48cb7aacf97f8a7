"""The tokenizer, chat template and stop tokens of a transformers model.

The checkpoint's files go to the same reader as those beside an ONNX model. transformers' tokenizer classes rebuild a
tokenizer.json and lose parts of it, so they are used only where there is no such file, or the caller gives one.
"""

import json
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import is_offline_mode, snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from huggingface_hub.utils import disable_progress_bars

from kvplug.errors import KvplugError, first_line
from kvplug.model.folder import TOKENIZER
from kvplug_export.hf.files import local_folder
from kvplug_export.hf.loading import NEEDS_TRUST, wants_trust
from kvplug_export.io.added_tokens import ADDED_TOKENS, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG
from kvplug_export.io.chat_templates import NAMED_TEMPLATES, TEMPLATE_CONFIGS, TEMPLATE_FILES, default_template
from kvplug_export.io.checkpoint_files import CheckpointFiles
from kvplug_export.io.generation_config import read_generation_fields, with_sampling_of
from kvplug_export.io.sidecars import CONFIG_FILES, TextFiles, read_configs, text_files
from kvplug_export.io.tokenizer import TokenizerSpec, end_token_ids, parse_tokenizer, read_tokenizer

TEMPLATES = (*TEMPLATE_FILES, NAMED_TEMPLATES, *TEMPLATE_CONFIGS)
TEXT_FILES = (*CONFIG_FILES, TOKENIZER, ADDED_TOKENS, SPECIAL_TOKENS_MAP, *TEMPLATES)
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model")
VOCABULARY_FILES = (*SENTENCEPIECE_FILES, "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model")
PIPELINE_PARTS = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")


def read_text_files(name: str, loaded: Any, tokenizer: Any, trusted: bool, adapter: str | None = None) -> TextFiles:
    """Read the text files of the folder or hub id `name`, or of the `loaded` model. `tokenizer` replaces its own.

    The files of an `adapter` come before its base's.
    """
    if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise KvplugError(f"tokenizer is a {type(tokenizer).__name__}, but must be a tokenizer of transformers.")
    has_files = loaded is None or local_folder(loaded.name_or_path, "config.json") is not None
    files = _fetch(name, TEXT_FILES) if has_files else CheckpointFiles()
    configs = read_configs(files)
    generation = read_generation_fields(files)
    if adapter is not None:
        own = _fetch(adapter, TEXT_FILES)
        configs = read_configs(own) + configs
        generation = read_generation_fields(own) or generation
        if own.find(TOKENIZER) or own.find(TOKENIZER_CONFIG):
            name = adapter
            files = own
        elif any(own.matching(pattern) for pattern in (*TEMPLATE_FILES, NAMED_TEMPLATES)):
            raise KvplugError(f"{adapter} has a chat template but no tokenizer. Save its tokenizer there too.")
    if loaded is not None:
        configs.insert(0, loaded.generation_config.to_dict())
        generation = with_sampling_of(configs[0], generation)
    if not has_files:
        configs += [loaded.config.to_dict(), loaded.config.get_text_config().to_dict()]

    if tokenizer is not None:
        return text_files(configs, generation, _given(tokenizer))
    converted = _convert(name, trusted) if has_files and not files.find(TOKENIZER) else None
    return text_files(configs, generation, read_tokenizer(files, converted))


def _fetch(name: str, wanted: Sequence[str]) -> CheckpointFiles:
    """Return a folder's files, or download those of `wanted` that the hub has. Offline, the cache answers."""
    if Path(name).is_dir():
        return CheckpointFiles(Path(name))
    try:
        with disable_progress_bars():
            return CheckpointFiles(Path(snapshot_download(name, allow_patterns=list(wanted))))
    except IncompleteSnapshotError as error:
        warnings.warn(f"Some files of {name} are not read. {first_line(error)}", stacklevel=1)
        return CheckpointFiles(Path(error.snapshot_path))
    except Exception as error:  # of the hub, the network or the disk
        raise KvplugError(f"The tokenizer of {name} cannot be downloaded: {first_line(error)}") from error


def _convert(name: str, trusted: bool) -> TokenizerSpec | None:
    """Convert the vocabulary of a checkpoint that has no tokenizer.json. Return None if it has no tokenizer at all."""
    files = _fetch(name, VOCABULARY_FILES)
    found = [file for file in VOCABULARY_FILES if files.find(file)]
    if not found and not files.json(TOKENIZER_CONFIG).get("auto_map"):
        is_cached = not Path(name).is_dir() and is_offline_mode()
        where = f"The offline cache of {name}" if is_cached else name
        if files.find(TOKENIZER_CONFIG):
            raise KvplugError(
                f"{where} has a {TOKENIZER_CONFIG} but no vocabulary, such as a {TOKENIZER}. "
                f"Add the model's {TOKENIZER}, or remove {TOKENIZER_CONFIG} for a model that takes token ids only."
            )
        if is_cached:
            warnings.warn(f"{where} has no tokenizer, so the model will take token ids only.", stacklevel=1)
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trusted)
    except Exception as error:
        if wants_trust(error):
            raise KvplugError(f"The tokenizer of {name} {NEEDS_TRUST}") from error
        if found and found[0] in SENTENCEPIECE_FILES and find_spec("sentencepiece") is None:
            raise KvplugError(
                f"{name} has no {TOKENIZER}, and converting its {found[0]} needs sentencepiece. "
                "Run: pip install sentencepiece"
            ) from error
        raise KvplugError(
            f"{name} has no {TOKENIZER}, and its tokenizer cannot be converted: {first_line(error)}"
        ) from error
    return _spec(tokenizer, _backend_json(tokenizer))


def _given(tokenizer: Any) -> TokenizerSpec:
    template = default_template(tokenizer.chat_template, "the tokenizer") if tokenizer.chat_template else ""
    return _spec(tokenizer, _restored(tokenizer), template)


def _spec(tokenizer: Any, text: str, template: str = "") -> TokenizerSpec:
    backend = parse_tokenizer(text, f"The tokenizer {tokenizer.name_or_path}".rstrip())
    named = {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return TokenizerSpec(backend, text, template, named, end_token_ids(backend, named))


def _backend_json(tokenizer: Any) -> str:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise KvplugError(f"The tokenizer, a {type(tokenizer).__name__}, has no {TOKENIZER} form.")
    return str(tokenizer.backend_tokenizer.to_str())


def _restored(tokenizer: Any) -> str:
    """Return the object's tokenizer.json, with the parts that its class replaced restored from its checkpoint.

    A part that differs from a fresh load of the checkpoint is the caller's own change, and stays.
    """
    text = _backend_json(tokenizer)
    folder = local_folder(tokenizer.name_or_path, TOKENIZER)
    if folder is None or not (folder / TOKENIZER).is_file():
        return text
    try:
        own = CheckpointFiles(folder).json(TOKENIZER)
        fresh = json.loads(_backend_json(type(tokenizer).from_pretrained(folder)))
    except Exception as error:  # the object may have been given because these files are damaged
        warnings.warn(f"The tokenizer is not compared with its files: {first_line(error)}", stacklevel=1)
        return text
    given = json.loads(text)
    if given["model"]["vocab"] != fresh["model"]["vocab"]:  # it came from a subfolder or another revision
        return text
    return json.dumps(given | {part: own.get(part) for part in PIPELINE_PARTS if given[part] == fresh[part]})

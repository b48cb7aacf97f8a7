"""The exports that the commands make on first use, under `$KVPLUG_CACHE/models`."""

import fcntl
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import IO

from kvplug.errors import KvplugError
from kvplug.files import cache_folder, staging
from kvplug.model.folder import (
    CHAT_TEMPLATE,
    MANIFEST,
    TOKENIZER,
    changed_files,
    is_model_folder,
    read_manifest,
    written_files,
)

ADAPTER_CONFIG = "adapter_config.json"
# The files of a transformers folder that an export depends on. A training run's logs and state are not among them.
MODEL_FILES = (
    *("*.safetensors", "*.index.json", "*model*.bin"),
    *("config.json", "generation_config.json", ADAPTER_CONFIG, "*processor_config.json", "*quant*.json"),
    *("*tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "tekken.json", "*.model", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*"),
)

# For each model, the manifest of the export that this process uses, with a shared lock on it.
_in_use: dict[str, IO[bytes]] = {}


def hub_export(hub_id: str) -> Path:
    """Return the place for the export of a hub model."""
    return cache_folder() / "models" / hub_id.replace("/", "--")


def local_export(source: Path) -> Path:
    """Return the place for the export of a transformers folder: `local-<its path>-<the state of its files>`."""
    source = source.resolve()
    found = {path for folder in (source, *_local_base(source)) for name in MODEL_FILES for path in folder.glob(name)}
    files = sorted(path for path in found if path.is_file())
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return cache_folder() / "models" / f"local-{_digest(str(source))}-{_digest(state)}"


def is_usable(export: Path) -> bool:
    """Whether a cached export can be used as it is. One from before checksums may have a changed tokenizer."""
    return is_model_folder(export) and bool(read_manifest(export).checksums)


def supersede_older(export: Path) -> None:
    """Mark a local export as in use by this process, and remove the model's other exports that nobody needs."""
    model = export.name.rpartition("-")[0]
    manifest = (export / MANIFEST).open("rb")
    with suppress(OSError):  # on a file system without locks, no other run can lock and remove it either
        fcntl.flock(manifest, fcntl.LOCK_SH)
    if model in _in_use:
        _in_use[model].close()
    _in_use[model] = manifest
    for older in set(export.parent.glob(f"{model}-*")) - {export}:
        _remove_unless_in_use(older)


def _local_base(source: Path) -> list[Path]:
    """Return the folder that an adapter in `source` names as its base, if there is one."""
    with suppress(OSError, ValueError, TypeError, KeyError):  # no adapter, or one that its export will refuse
        base = Path(json.loads((source / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
        if base.is_dir():
            return [base.resolve()]
    return []


def _remove_unless_in_use(export: Path) -> None:
    with suppress(OSError, KvplugError), (export / MANIFEST).open("r+b") as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _has_users_work(export):
            return
        # In one step, so that a kill cannot leave half of it.
        with staging(export) as discarded:
            export.rename(discarded)


def _has_users_work(export: Path) -> bool:
    """Whether a file was edited or added. An engine can be built again."""
    added = [path for path in export.iterdir() if path.name not in written_files(export) and path.suffix != ".engine"]
    return bool(added or changed_files(export, read_manifest(export), (CHAT_TEMPLATE, TOKENIZER, MANIFEST)))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]

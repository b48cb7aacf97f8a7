"""Exporting for the commands, and finding the model folder that a command's argument stands for."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug.files import cache_folder
from kvplug.folder import MODEL, is_model_folder
from kvplug_cli.output import showing_progress
from kvplug_cli.text import printable

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def export_quietly(model: str, output: Path, **options: Any) -> float:
    """With our progress line in place of the libraries' own bars and notices."""
    from kvplug_export import export

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with showing_progress() as progress:
        return export(model, output, progress=progress, **options)


def model_folder(model: str) -> Path:
    """A model folder as it is. A transformers model is exported into the cache on first use."""
    path = Path(model)
    if is_model_folder(path):
        return path
    if path.name == MODEL and is_model_folder(path.parent):
        return path.parent
    if (path / "config.json").is_file():
        name = _fingerprint(path)
    elif path.exists():
        raise KvplugError(f"{model} is not a model folder: it has no kvplug.json, and no transformers config.json.")
    elif HUB_ID.fullmatch(model) and not model.endswith(".onnx"):
        name = model.replace("/", "--")
    else:
        raise KvplugError(f"{model} does not exist.")
    folder = cache_folder() / "models" / name
    if not is_model_folder(folder):
        export_quietly(model, folder)
        print(printable(f"Exported {model} to {folder}"), file=sys.stderr)
    return folder


def _fingerprint(folder: Path) -> str:
    """It changes with the folder's files, so that a model that was trained further is exported again."""
    files = sorted((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _files(folder.resolve()))
    return "local-" + hashlib.sha256(ascii(files).encode()).hexdigest()[:16]


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_file()]

"""Exporting for the commands, and finding the model folder that a command's argument stands for."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug.model import export_cache
from kvplug.model.folder import MODEL, is_model_folder
from kvplug_cli.output import showing_progress
from kvplug_cli.text import printable

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def export_quietly(model: str, output: Path, **options: Any) -> float:
    """Export with our progress line in place of the libraries' own bars and notices."""
    from kvplug_export import export

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with showing_progress() as progress:
        return export(model, output, progress=progress, **options)


def model_folder(model: str) -> Path:
    """Return the model folder that an argument stands for. A transformers model is exported on first use."""
    path = Path(model)
    if is_model_folder(path):
        return path
    if path.name == MODEL and is_model_folder(path.parent):
        return path.parent
    if (path / "config.json").is_file() or (path / export_cache.ADAPTER_CONFIG).is_file():
        folder = _exported(model, export_cache.local_export(path))
        export_cache.supersede_older(folder)
        return folder
    if path.exists():
        raise KvplugError(f"{model} is not a model folder: it has no kvplug.json, and no transformers config.json.")
    if HUB_ID.fullmatch(model) and not model.endswith(".onnx"):
        return _exported(model, export_cache.hub_export(model))
    raise KvplugError(f"{model} does not exist.")


def _exported(model: str, folder: Path) -> Path:
    if not export_cache.is_usable(folder):
        export_quietly(model, folder)
        print(printable(f"Exported {model} to {folder}"), file=sys.stderr)
    return folder

"""The last steps of an export and of a rewrite: writing the model folder, and running it."""

import warnings
from pathlib import Path

import onnx_ir as ir

import kvplug
from kvplug.folder import MAX_CONTEXT_KEY, SOURCE_LOGITS, Manifest
from kvplug.ort.model import OrtModel
from kvplug.ort.session import UpcastWarning
from kvplug_export.onnx_files import save_in_folder
from kvplug_export.probe import Probe


def write_folder(folder: Path, model: ir.Model, manifest: Manifest, probe: Probe | None) -> None:
    """The tokenizer's files must be there already."""
    model.producer_name, model.producer_version = "kvplug", kvplug.__version__
    model.metadata_props[MAX_CONTEXT_KEY] = str(manifest.max_context)
    save_in_folder(model, folder)
    if probe is not None:
        probe.write(folder / SOURCE_LOGITS)
    manifest.write(folder)


def open_folder(folder: Path) -> OrtModel:
    """Without the warning of an upcast, which is for those who go on to use the model."""
    with warnings.catch_warnings(action="ignore", category=UpcastWarning):
        return OrtModel(folder)


def largest_error(probe: Probe, folder: Path) -> float:
    return probe.largest_error(open_folder(folder))

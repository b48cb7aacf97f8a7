"""Lowering a stored model."""

import os
import shutil
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.files import staged_file
from kvplug.graph.metadata import LOWERED_KEY
from kvplug.model.folder import COMPANIONS, MODEL, WEIGHTS, is_model_folder, read_manifest
from kvplug_export.io.atomic import staged_folder
from kvplug_export.io.external_data import locate_weights
from kvplug_export.io.onnx_files import load_model, model_file, save_in_folder, save_single_file, weight_files
from kvplug_export.lowering.graph import lower_model


def _holds_lowered_model(folder: Path) -> bool:
    return (folder / MODEL).is_file() and LOWERED_KEY in load_model(folder / MODEL).metadata_props


def lower(model: str | os.PathLike[str], output: str | os.PathLike[str]) -> int:
    """Convert a model folder or an ONNX file to standard ONNX ops, and return how many nodes were replaced.

    An `output` that ends in `.onnx` is written as one file, weights included. Any other is written as a folder.
    """
    source = model_file(Path(model))
    target = Path(output)
    lowered = load_model(source)
    is_file = target.suffix.lower() == ".onnx"
    written = {target.resolve()} if is_file else {target.resolve() / MODEL, target.resolve() / WEIGHTS}
    if written & {source.resolve(), source.parent.resolve() / source.name, *weight_files(lowered)}:
        raise KvplugError(f"Writing {target} would overwrite the model that is being lowered. Choose another output.")

    locate_weights(lowered, source.parent)
    with staged_file(target) if is_file else staged_folder(target, "a lowered model", _holds_lowered_model) as staged:
        replaced = lower_model(lowered)
        lowered.metadata_props[LOWERED_KEY] = "1"
        if is_file:
            save_single_file(lowered, staged)
        else:
            save_in_folder(lowered, staged)
            if source.name == MODEL and is_model_folder(source.parent):
                _copy_sidecar_files(source.parent, staged)
    return replaced


def _copy_sidecar_files(source: Path, target: Path) -> None:
    for name in COMPANIONS:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)
    read_manifest(source).with_checksums(target).write(target)

"""Lowering a stored model."""

import os
import shutil
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.folder import MODEL, OWN_FILES, WEIGHTS, is_model_folder
from kvplug_export.atomic import staged_file, staged_folder
from kvplug_export.lowering.graph import lower_model
from kvplug_export.onnx_files import load_model, model_file, save_in_folder, save_single_file, weight_files


def lower(model: str | os.PathLike[str], output: str | os.PathLike[str]) -> int:
    """Write a model folder or an ONNX file again in standard ONNX ops, and return how many nodes were replaced.

    An `output` that ends in `.onnx` is one file, weights included. Any other is a folder.
    """
    source, target = model_file(Path(model)), Path(output)
    lowered = load_model(source)
    is_file = target.suffix.lower() == ".onnx"
    written = {target.resolve()} if is_file else {target.resolve() / name for name in OWN_FILES}
    if written & {source.resolve(), source.parent.resolve() / source.name, *weight_files(lowered)}:
        raise KvplugError(f"Writing {target} would overwrite the model that is being lowered. Choose another output.")

    with (staged_file if is_file else staged_folder)(target) as staged:
        replaced = lower_model(lowered)
        if is_file:
            save_single_file(lowered, staged)
        else:
            save_in_folder(lowered, staged)
            if source.name == MODEL and is_model_folder(source.parent):
                _copy_companions(source.parent, staged)
    return replaced


def _copy_companions(source: Path, target: Path) -> None:
    for name in set(OWN_FILES) - {MODEL, WEIGHTS}:
        if (source / name).is_file():
            shutil.copyfile(source / name, target / name)

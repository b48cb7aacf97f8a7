"""The ONNX file that is being rewritten. Its external weights are checked, but stay on disk."""

from pathlib import Path

import onnx_ir as ir

from kvplug.errors import KvplugError
from kvplug.graph.metadata import LOWERED_KEY
from kvplug.model.folder import MODEL
from kvplug_export.io.external_data import check_not_pointer, locate_weights
from kvplug_export.io.onnx_files import load_model, model_file, our_nodes

DECODE = "decode.onnx"  # transformers' exporter writes it beside a prefill.onnx, which takes no cache


def source_file(path: Path) -> Path:
    """Return the ONNX file that a folder or a file stands for."""
    has_decode_only = (path / DECODE).is_file() and not (path / MODEL).exists()
    return model_file(path / DECODE if has_decode_only else path)


def check_output(file: Path, output: Path) -> None:
    if output.resolve() in {file.resolve(), *file.resolve().parents, file.parent.resolve()}:
        raise KvplugError(f"Writing {output} would overwrite the model that is being rewritten. Choose another output.")


def load_source(file: Path) -> ir.Model:
    check_not_pointer(file)
    model = load_model(file)
    if our_nodes(model) or LOWERED_KEY in model.metadata_props:
        raise KvplugError(f"{file} is already a kvplug model, so there is nothing to rewrite.")
    locate_weights(model, file.parent)
    return model

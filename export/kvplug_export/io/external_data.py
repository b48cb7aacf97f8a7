"""Where a model's external weights really are, and whether they may be read from there."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from kvplug.errors import KvplugError, incomplete_weights
from kvplug_export.io.onnx_files import all_nodes

LFS_HEADER = b"version https://git-lfs."
LARGEST_LOADED = 1024


def locate_weights(model: ir.Model, folder: Path) -> None:
    """Check where a user's model keeps its weights, before any are read. The large ones stay on disk."""
    for value in _initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = _located(value.const_value, folder)
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, _located(attribute.value, folder))


def check_not_pointer(file: Path) -> None:
    """Refuse a file that cannot be read, or that Git LFS has not fetched."""
    try:
        with file.open("rb") as content:
            start = content.read(len(LFS_HEADER))
    except OSError as error:
        raise KvplugError(f"{file} cannot be read: {error.strerror}.") from error
    if start == LFS_HEADER:
        raise KvplugError(f"{file} is a Git LFS pointer. Run `git lfs pull` in its folder.")


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in (*model.graphs(), *(graph for body in model.functions.values() for graph in body.subgraphs())):
        yield from graph.initializers.values()


def _located(tensor: ir.ExternalTensor, folder: Path) -> ir.TensorProtocol:
    """Return the tensor under its file's real path. A model must not be able to name any file and have it copied."""
    location = Path(os.fsdecode(tensor.location))
    folder = folder.resolve()
    file = (folder / location).resolve()
    home = next((home for home in _homes(folder) if file.is_relative_to(home)), None)
    if home is None or location.is_absolute() or ".." in location.parts:
        raise KvplugError(
            f"The model names the external data {location}, which leads outside its folder {folder}. "
            "Put that file beside the model."
        )
    if not file.is_file():
        raise incomplete_weights(folder / location)
    check_not_pointer(file)
    status = file.stat()
    if tensor.length not in (None, tensor.nbytes) or (tensor.offset or 0) < 0:
        raise KvplugError(f"The model is damaged: the place of '{tensor.name}' in {location} does not fit its shape.")
    if status.st_size < (tensor.offset or 0) + tensor.nbytes:
        raise incomplete_weights(folder / location)
    if status.st_nlink > 1:
        raise KvplugError(f"{folder / location} is a hard link, which ONNX does not read weights from. Copy it.")
    place = file.relative_to(home), tensor.offset, tensor.length
    located = ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=home)
    if tensor.nbytes > LARGEST_LOADED:
        return located
    # Sizes and attributes can be external too. Mapped, each of thousands would hold a file open.
    loaded = ir.Tensor(located.numpy().copy(), tensor.dtype, name=tensor.name)
    located.release()
    return loaded


def _homes(folder: Path) -> list[Path]:
    """Return the folders that may hold the weights. The Hugging Face cache links `snapshots/<commit>` to `blobs`."""
    repositories = [path.parent for path in folder.parents if path.name == "snapshots"]
    return [folder, *(path / "blobs" for path in repositories if path.name.startswith("models--"))]

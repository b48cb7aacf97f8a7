"""Reading and writing ONNX files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from kvplug.errors import KvplugError, incomplete_weights
from kvplug.graph.metadata import EXPERTS_KEY
from kvplug.model.folder import MODEL, WEIGHTS, onnx_file
from kvplug.ops import DOMAIN
from kvplug.ops.checks import TENSORRT_ATTRIBUTES

# Protobuf's limit is 2 GiB, and the graph needs some room beside the weights.
MAX_SINGLE_FILE_WEIGHTS = 2**31 - 2**26


def model_file(path: Path) -> Path:
    """Return the ONNX file that a folder or a file stands for."""
    return onnx_file(path / MODEL if path.is_dir() else path)


def load_model(path: Path) -> ir.Model:
    """Load an ONNX file. External weights stay on disk until they are used."""
    try:
        model = ir.load(path, format="protobuf")
    except (OSError, DecodeError, ir.serde.SerdeError) as error:
        raise KvplugError(f"{path} is not a readable ONNX file: {error}") from error
    if not model.graph.outputs:
        raise KvplugError(f"{path} is not an ONNX model: it has no outputs.")
    return model


def weight_files(model: ir.Model) -> set[Path]:
    """Return the files that hold the model's external weights, and refuse one that is missing or short."""
    files = set()
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            file = Path(tensor.path)
            if not file.is_file() or file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise incomplete_weights(file)
            files.add(file.resolve())
    return files


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes of the graph, its subgraphs and the model's functions."""
    bodies: tuple[ir.Graph | ir.Function, ...] = (model.graph, *model.functions.values())
    return [node for body in bodies for node in body.all_nodes()]


def our_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in all_nodes(model) if node.domain == DOMAIN]


def node_attributes(model: ir.Model) -> list[dict[str, Any]]:
    """Return the attributes of each node of ours, as the file stores them and as JSON gives them back."""

    def stored(attribute: ir.Attr) -> Any:
        is_float = attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
        return np.array(attribute.value, np.float32 if is_float else None).tolist()

    return [
        {name: stored(attribute) for name, attribute in node.attributes.items() if name not in TENSORRT_ATTRIBUTES}
        for node in our_nodes(model)
    ]


def clear_metadata(model: ir.Model) -> None:
    """Remove metadata, which holds stack traces with local paths. The marks of experts stay."""
    marks = {node: node.metadata_props[EXPERTS_KEY] for node in model.graph if EXPERTS_KEY in node.metadata_props}
    ClearMetadataAndDocStringPass()(model)
    for node, mark in marks.items():
        node.metadata_props[EXPERTS_KEY] = mark


class _CheckedTensor(ir.LazyTensor):
    """A tensor that is written by Python's `write`. NumPy's `tofile` loses the cause of a failure, or the failure."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        super().__init__(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)

    def tofile(self, file: BinaryIO) -> None:
        file.write(self.tobytes())


def save_in_folder(model: ir.Model, folder: Path, progress: Callable[[str], object] = lambda count: None) -> None:
    """Write the model and its weight file. A write that fails raises the system's own OSError."""

    def report(_: ir.TensorProtocol, info: ir.external_data.CallbackInfo) -> None:
        progress(f"tensor {info.index + 1} of {info.total}")

    in_memory = {
        value: value.const_value
        for graph in model.graphs()
        for value in graph.initializers.values()
        # A subclass of LazyTensor streams itself, and must not be made whole.
        if isinstance(value.const_value, ir.Tensor | ir.PackedTensor) or type(value.const_value) is ir.LazyTensor
    }
    try:
        for value, tensor in in_memory.items():
            value.const_value = _CheckedTensor(tensor)
        ir.save(model, folder / MODEL, external_data=WEIGHTS, size_threshold_bytes=1024, callback=report)
    finally:
        for value, tensor in in_memory.items():
            value.const_value = tensor


def save_single_file(model: ir.Model, path: Path) -> None:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if size > MAX_SINGLE_FILE_WEIGHTS:
        raise KvplugError(f"The weights take {size / 2**30:.1f} GiB, too much for one ONNX file. Write to a folder.")
    ir.save(ir.external_data.load_to_model(model), path, format="protobuf")

"""Tracing a model without its lazy weights, and giving them to the graph afterwards."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import onnx_ir as ir
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kvplug.dtypes import Array
from kvplug.graph.toolkit import attribute, kind
from kvplug_export.hf.streaming.lazy_weight import LazyWeight
from kvplug_export.hf.streaming.mosaic import Mosaic
from kvplug_export.io.chunks import CHUNK_SIZE, ChunkedTensor

ONNX_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
}
# Each chunk of a transposed weight takes a pass over all of its rows, so there should be few.
WRITTEN_CHUNK_SIZE = 4 * CHUNK_SIZE


class MosaicTensor(ChunkedTensor):
    """An initializer that is read from the checkpoint as the file is written."""

    def __init__(self, mosaic: Mosaic, dtype: torch.dtype) -> None:
        def chunks() -> Iterator[Array]:
            for _, chunk in mosaic.chunks(0, WRITTEN_CHUNK_SIZE):
                data = chunk.read(dtype).contiguous().view(-1).view(torch.uint8)  # NumPy has no bfloat16
                yield np.asarray(data).view(ONNX_TYPES[dtype].numpy()).reshape(chunk.shape)

        super().__init__(chunks, ONNX_TYPES[dtype], mosaic.shape)
        self.mosaic = mosaic


@contextmanager
def placeholders(model: torch.nn.Module) -> Iterator[dict[str, LazyWeight]]:
    """In this block, fake tensors stand for the model's lazy weights. Yield those by the names that a trace gives."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    weights = {name: tensor for name, tensor in tensors if isinstance(tensor, LazyWeight)}
    with FakeTensorMode():
        fakes = {id(weight): _fake(weight) for weight in weights.values()}
    with ExitStack() as undo:
        for name, weight in weights.items():
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            undo.callback(setattr, module, leaf, weight)
            setattr(module, leaf, fakes[id(weight)])
        yield weights


def _fake(weight: LazyWeight) -> torch.Tensor:
    fake = torch.empty(weight.shape, dtype=weight.dtype)
    return torch.nn.Parameter(fake, requires_grad=False) if isinstance(weight, torch.nn.Parameter) else fake


@contextmanager
def attaching_weights(graph: ir.Graph, weights: Mapping[str, LazyWeight]) -> Iterator[None]:
    """Give a traced graph its weights when this block ends. Until then they have no value that could be folded."""
    values: dict[int, tuple[ir.Value, LazyWeight]] = {}
    for name in [name for name in graph.initializers if name in weights]:
        value = graph.initializers[name]
        value.const_value = None
        first, _ = values.setdefault(id(weights[name]), (value, weights[name]))
        if first is not value:  # they are tied
            value.replace_all_uses_with(first)
    yield
    for value, weight in values.values():
        if value.is_initializer():
            value.const_value = MosaicTensor(_fold_transposes(graph, value, weight.mosaic), weight.dtype)
            value.const_value.name = value.name


def _fold_transposes(graph: ir.Graph, value: ir.Value, mosaic: Mosaic) -> Mosaic:
    """Store a weight as it is used, if only a Transpose reads it. Return what it then holds."""
    while len(readers := value.consumers()) == 1 and kind(readers[0]) == "Transpose":
        mosaic = mosaic.permute(attribute(readers[0], "perm", range(len(mosaic.shape))[::-1]))
        value.shape = ir.Shape(mosaic.shape)
        readers[0].outputs[0].replace_all_uses_with(value)
        graph.remove(readers[0], safe=True)
    return mosaic

"""What a model's inputs mean to our ops."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from kvplug.model.spec import STEP_INPUTS
from kvplug.ops import DOMAIN, OPS
from kvplug.ops.schema import Dim, Tensor

# For an input that no op of ours reads, as in a lowered model. Of ops that share an input's name, the first counts.
OP_INPUTS = {tensor.name: tensor.dims for op in reversed(OPS.values()) for tensor in op.inputs}
BY_NAME = {name: spec.dims for name, spec in STEP_INPUTS.items()} | OP_INPUTS


class ModelInputs:
    """The types, shapes and roles of any graph's inputs."""

    def __init__(self, graph: ir.Graph, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Read the graph's inputs. `shapes` replace those that it declares."""
        inputs = {value.name: value for value in graph.inputs if value.name and not value.is_initializer()}
        self.types = {name: (value.dtype or ir.DataType.FLOAT).numpy() for name, value in inputs.items()}
        self._declared = {name: tensor for name, value in inputs.items() if (tensor := _declaration(value))}
        # What the ops call each input, or else its own name without the layer.
        self.roles = {name: name.partition(".")[0] for name in inputs}
        self.roles |= {name: tensor.name for name, tensor in self._declared.items()}
        self.shapes = {name: _dims(value.shape or ()) for name, value in inputs.items()}
        self.shapes |= {name: list(shape) for name, shape in (shapes or {}).items() if name in inputs}

    def named_sizes(self) -> Iterator[tuple[Dim, int | str]]:
        """Yield the inputs' sizes, each with the schema's name for it."""
        for name, shape in self.shapes.items():
            dims = self._declared[name].dims if name in self._declared else BY_NAME.get(self.roles[name], ())
            # A packed buffer shares only its first dimension with the tensor inside it.
            yield from zip(dims if len(dims) == len(shape) else dims[:1], shape, strict=False)


def _declaration(value: ir.Value) -> Tensor | None:
    """Return this input as it is declared by an op of ours that reads it, if one does."""
    tensors = [
        OPS[node.op_type].inputs[index]
        for node, index in value.uses()
        if node.domain == DOMAIN and node.op_type in OPS and index < len(OPS[node.op_type].inputs)
    ]
    # Where a step's tokens are their own keys, one tensor has the bounds of both.
    return max(tensors, key=lambda tensor: tensor.name == "cu_seqlens_q", default=None)


def _dims(shape: Iterable[int | ir.SymbolicDim]) -> list[int | str]:
    return [dim if isinstance(dim, int) else dim.value or f"unnamed {uuid.uuid4()}" for dim in shape]

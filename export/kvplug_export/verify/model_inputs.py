"""What a model's inputs mean to our ops."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from kvplug.model.spec import STEP_INPUTS
from kvplug.ops import DOMAIN, OPS
from kvplug.ops.schema import Dim

OP_INPUTS = {tensor.name: tensor.dims for op in OPS.values() for tensor in op.inputs}
BY_NAME = {name: spec.dims for name, spec in STEP_INPUTS.items()} | OP_INPUTS


class ModelInputs:
    """The types, shapes and roles of any graph's inputs."""

    def __init__(self, graph: ir.Graph, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Read the graph's inputs. `shapes` replace those that it declares."""
        inputs = {value.name: value for value in graph.inputs if value.name and not value.is_initializer()}
        self.types = {name: (value.dtype or ir.DataType.FLOAT).numpy() for name, value in inputs.items()}
        self.roles = {name: _role(value) for name, value in inputs.items()}
        self.shapes = {name: _dims(value.shape or ()) for name, value in inputs.items()}
        self.shapes |= {name: list(shape) for name, shape in (shapes or {}).items() if name in inputs}

    def named_sizes(self) -> Iterator[tuple[Dim, int | str]]:
        """Yield the inputs' sizes, each with the schema's name for it."""
        for name, shape in self.shapes.items():
            dims = BY_NAME.get(self.roles[name], ())
            # A packed buffer shares only its first dimension with the tensor inside it.
            yield from zip(dims if len(dims) == len(shape) else dims[:1], shape, strict=False)


def _role(value: ir.Value) -> str:
    """Return what the ops call this input, or else its own name without the layer."""
    own = (value.name or "").partition(".")[0]
    roles = [
        OPS[node.op_type].inputs[index].name
        for node, index in value.uses()
        if node.domain == DOMAIN and node.op_type in OPS and index < len(OPS[node.op_type].inputs)
    ]
    # Where a step's tokens are their own keys, one tensor has the bounds of both.
    return "cu_seqlens_q" if "cu_seqlens_q" in roles else next(iter(roles), own)


def _dims(shape: Iterable[int | ir.SymbolicDim]) -> list[int | str]:
    return [dim if isinstance(dim, int) else dim.value or f"unnamed {uuid.uuid4()}" for dim in shape]

"""TensorRT's questions about an op's types and shapes, answered from its schema."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvplug.cuda.plans import STEP_SIZES
from kvplug.dtypes import DType
from kvplug.errors import KvplugError
from kvplug.model.spec import Shape
from kvplug.ops.checks import Extent, bind_types, check_call, match_dims, naming
from kvplug.ops.schema import Call, Dim, Op, Tensor, TensorSpec


def output_types(op: Op, attributes: Mapping[str, Any], types: Sequence[DType]) -> list[DType]:
    call = check_call(op, [TensorSpec(dtype, None) for dtype in types], attributes)
    return [output.dtype for output in call.outputs]


def types_fit(tensors: Sequence[Tensor], types: Sequence[DType]) -> bool:
    try:
        bind_types(
            tensors, {tensor.name: TensorSpec(dtype, None) for tensor, dtype in zip(tensors, types, strict=True)}
        )
    except KvplugError:
        return False
    return True


def output_shapes(
    op: Op,
    attributes: Mapping[str, Any],
    shapes: Sequence[Sequence[Extent]],
    constant: Callable[[int], Extent],
    add: Callable[[Extent, Extent], Extent],
) -> list[list[Extent]]:
    """Return the outputs' shapes in terms of the inputs' extents, which may be TensorRT's expressions."""
    # Reversed, so that the first input that has a dimension gives its extent.
    extents = {dim.name: extent for dim, extent in reversed([*_input_dims(op, attributes, shapes)]) if not dim.plus}

    def extent(dim: Dim) -> Extent:
        size = extents[dim.name] if attributes.get(dim.name) is None else constant(attributes[dim.name])
        return add(size, constant(dim.plus)) if dim.plus else size

    return [[extent(dim) for dim in tensor.dims] for tensor in op.outputs_with(attributes)]


def largest_call(
    op: Op, attributes: Mapping[str, Any], types: Sequence[DType], ranges: Sequence[tuple[Shape, Shape]]
) -> Call:
    """Check the sizes that a profile fixes, and return its largest call. `ranges` has each input's min and max."""
    pairs = [list(zip(low, high, strict=True)) for low, high in ranges]
    fixed = [tuple(low if low == high else None for low, high in pair) for pair in pairs]
    call = check_call(op, [*map(TensorSpec, types, fixed)], attributes)
    largest: dict[str, int] = {}
    with naming(op):
        for dim, (low, high) in _input_dims(op, attributes, pairs):
            if dim.name not in call.known_sizes and dim.name not in STEP_SIZES:
                raise KvplugError(f"{dim.name} ranges from {low} to {high}, but a profile must fix it.")
            largest[dim.name] = min(high - dim.plus, largest.get(dim.name, high))
    return replace(call, sizes=largest | call.known_sizes)


def _input_dims(
    op: Op, attributes: Mapping[str, Any], shapes: Sequence[Sequence[Extent]]
) -> Iterator[tuple[Dim, Extent]]:
    for tensor, shape in zip(op.inputs, shapes, strict=False):
        wrong_rank = f"{op.name}: {tensor.name} has {len(shape)} dimensions, but must be {tensor.layout}."
        yield from match_dims(tensor, shape, attributes, wrong_rank)

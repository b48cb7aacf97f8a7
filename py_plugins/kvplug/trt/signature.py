"""TensorRT's questions about an op's types and shapes, answered from its schema."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from kvplug.cuda.plans import STEP_SIZES
from kvplug.dtypes import DType
from kvplug.errors import KvplugError
from kvplug.model.spec import Shape
from kvplug.ops.checks import bind_types, check_call, naming
from kvplug.ops.schema import Call, Dim, Op, Tensor, TensorSpec

Extent = TypeVar("Extent")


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
    op: Op, attributes: Mapping[str, Any], shapes: Sequence[Sequence[Extent]], constant: Callable[[int], Extent]
) -> list[list[Extent]]:
    """Over any kind of extent, such as TensorRT's expressions."""
    extents = {dim.name: extent for dim, extent in reversed([*_named(op, attributes, shapes)]) if not dim.plus}

    def extent(dim: Dim) -> Extent:
        return extents[dim.name] if attributes.get(dim.name) is None else constant(attributes[dim.name])

    return [[extent(dim) for dim in tensor.dims] for tensor in op.outputs_with(attributes)]


def largest_call(
    op: Op, attributes: Mapping[str, Any], types: Sequence[DType], ranges: Sequence[tuple[Shape, Shape]]
) -> Call:
    """Checks what a profile fixes. A size that it leaves free becomes the largest that all the inputs allow."""
    pairs = [list(zip(least, most, strict=True)) for least, most in ranges]
    fixed = [tuple(least if least == most else None for least, most in pair) for pair in pairs]
    call = check_call(op, [*map(TensorSpec, types, fixed)], attributes)
    largest: dict[str, int] = {}
    with naming(op):
        for dim, (least, most) in _named(op, attributes, pairs):
            if dim.name not in call.known_sizes and dim.name not in STEP_SIZES:
                raise KvplugError(f"{dim.name} ranges from {least} to {most}, but a profile must fix it.")
            largest[dim.name] = min(most - dim.plus, largest.get(dim.name, most))
    return replace(call, sizes=largest | call.known_sizes)


def _named(op: Op, attributes: Mapping[str, Any], shapes: Sequence[Sequence[Extent]]) -> Iterator[tuple[Dim, Extent]]:
    for tensor, shape in zip(op.inputs, shapes, strict=False):
        if tensor.is_strided(attributes) and len(shape):
            yield tensor.dims[0], shape[0]
        elif len(shape) == len(tensor.dims):
            yield from zip(tensor.dims, shape, strict=True)
        else:
            raise KvplugError(f"{op.name}: {tensor.name} has {len(shape)} dimensions, but must be {tensor.layout}.")

"""Checks of types, shapes and attributes against a schema, and the shape rule that follows from it.

plugins/ort/call.cpp applies the same rules where there is no Python.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from kvplug.dtypes import QUANTISED_RANGE, Array, DType, can_cache
from kvplug.errors import KvplugError
from kvplug.ops.schema import ACTIVATION, CACHE, Attribute, Call, Dim, Op, Size, Tensor, TensorSpec

TENSORRT_ATTRIBUTES = ("plugin_namespace", "plugin_version")

Extent = TypeVar("Extent")  # a size, a range of sizes, or one of TensorRT's expressions


@contextmanager
def naming(op: Op) -> Iterator[None]:
    """Prefix the op's name to any KvplugError that the block raises."""
    try:
        yield
    except KvplugError as error:
        raise KvplugError(f"{op.name}: {error}") from None


def check_call(op: Op, specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> Call:
    """Check a use of `op`, and infer its outputs. Sizes that are symbolic or unknown pass."""
    with naming(op):
        attributes = read_attributes(op, given)
        inputs = _name_inputs(op, specs, attributes)
        tensors = [tensor for tensor in op.inputs if tensor.name in inputs]
        types = bind_types(tensors, inputs)
        sizes = _bind_sizes(tensors, inputs, attributes)
        sizes |= {dim.name: attributes[dim.name] for dim in op.outputs[0].dims if attributes.get(dim.name)}
        for attribute in op.attributes:
            _check_list(attribute, attributes[attribute.name], inputs, sizes)
        for tensor in tensors:
            if tensor.strided_by:
                _check_placement(tensor, inputs[tensor.name], attributes, sizes)
        outputs = [
            TensorSpec(output_type(out, types), tuple(_output_size(dim, sizes) for dim in out.dims))
            for out in op.outputs_with(attributes)
        ]
        call = Call(inputs, attributes, sizes, outputs)
        if op.extra_check:
            op.extra_check(call)
        return call


def _output_size(dim: Dim, sizes: Mapping[str, Size]) -> Size:
    size = sizes.get(dim.name)
    if isinstance(size, int):
        return size + dim.plus
    return None if dim.plus else size


def check_arrays(op: Op, arrays: Iterable[Array], given: Mapping[str, Any]) -> Call:
    return check_call(op, [TensorSpec(array.dtype, array.shape) for array in arrays], given)


def check_attribute_names(op: Op, given: Iterable[str]) -> None:
    names = [attribute.name for attribute in op.attributes]
    if unknown := set(given) - {*names, *TENSORRT_ATTRIBUTES}:
        raise KvplugError(f"there is no attribute {min(unknown)}. The op takes: {', '.join(names) or 'none'}.")


def read_attributes(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the given attributes, and return all of the op's, with defaults filled in and lists as tuples."""
    check_attribute_names(op, given)
    return {attribute.name: _read_attribute(attribute, given.get(attribute.name)) for attribute in op.attributes}


def _read_attribute(attribute: Attribute, value: Any) -> Any:
    if value is None:
        if attribute.required:
            raise KvplugError(f"attribute {attribute.name} is missing, but the op needs it.")
        return (attribute.default,) if attribute.lengths and attribute.default is not None else attribute.default
    is_list = isinstance(value, list | tuple | np.ndarray)
    items = list(value) if is_list else [value]
    number = Integral if attribute.kind is int else Real
    if is_list != bool(attribute.lengths) or not all(isinstance(item, number) for item in items):
        raise KvplugError(f"attribute {attribute.name} is {value!r}, but must be of type {attribute.kind_name}.")
    check_range(attribute, items)
    return tuple(map(attribute.kind, items)) if is_list else attribute.kind(value)


def check_range(attribute: Attribute, values: Iterable[float]) -> None:
    low, high = attribute.range
    for value in values:
        if not low <= value <= high:
            raise KvplugError(f"attribute {attribute.name} holds {value}, but must be from {low:.10g} to {high:.10g}.")


def _name_inputs(op: Op, specs: Sequence[TensorSpec], attributes: Mapping[str, Any]) -> dict[str, TensorSpec]:
    if len(specs) > len(op.inputs):
        raise KvplugError(f"there are {len(specs)} inputs, but the op takes at most {len(op.inputs)}.")
    for index, tensor in enumerate(op.inputs):
        present = index < len(specs)
        if tensor.present_if and present != tensor.is_present(attributes):
            state = "given" if present else "missing"
            raise KvplugError(f"{tensor.name} is {state}, but {tensor.present_if} is {attributes[tensor.present_if]}.")
        if tensor.required and not present:
            raise KvplugError(f"{tensor.name} is missing.")
    return {tensor.name: spec for tensor, spec in zip(op.inputs, specs, strict=False)}


def bind_types(tensors: Sequence[Tensor], inputs: Mapping[str, TensorSpec]) -> dict[str, DType]:
    """Check the inputs' types, and return the type of each type group."""
    first: dict[str, str] = {}
    for tensor in tensors:
        dtype = inputs[tensor.name].dtype
        if dtype not in tensor.group.dtypes:
            allowed = " or ".join(map(str, tensor.group.dtypes))
            raise KvplugError(f"{tensor.name} is {dtype}, but must be {allowed}.")
        other = first.setdefault(tensor.group.name, tensor.name)
        if dtype != inputs[other].dtype:
            raise KvplugError(f"{tensor.name} is {dtype}, but must have the type of {other}, {inputs[other].dtype}.")
    types = {group: inputs[name].dtype for group, name in first.items()}
    if (cache := types.get(CACHE.name)) is not None and not can_cache(activation := types[ACTIVATION.name], cache):
        own = "" if activation in QUANTISED_RANGE else f"{activation}, "
        raise KvplugError(
            f"{first[CACHE.name]} is {cache}, but under a {activation} {first[ACTIVATION.name]} "
            f"it must be {own}int8 or float8_e4m3fn."
        )
    return types


def output_type(output: Tensor, types: Mapping[str, DType]) -> DType:
    """Return an output's type, from the groups' types that `bind_types` returned."""
    dtype = types.get(output.group.name, types.get(ACTIVATION.name))
    return dtype if dtype is not None and dtype in output.group.dtypes else output.group.dtypes[0]


def _bind_sizes(
    tensors: Sequence[Tensor], inputs: Mapping[str, TensorSpec], attributes: Mapping[str, Any]
) -> dict[str, Size]:
    """Check the inputs' shapes against each other, and return the size of each named dimension."""
    sizes: dict[str, Size] = {}
    sources: dict[str, str] = {}  # the input that fixed a size, where no attribute did
    for tensor in tensors:
        sizes |= {dim.name: attributes[dim.name] for dim in tensor.dims if attributes.get(dim.name) is not None}
        if (shape := inputs[tensor.name].shape) is None:
            continue
        wrong = f"{tensor.name} has shape {list(shape)}, but must be {tensor.layout}"
        for dim, extent in match_dims(tensor, shape, attributes, f"{wrong}."):
            if not isinstance(extent, int):
                if not dim.plus and sizes.get(dim.name) is None:
                    sizes[dim.name] = extent
                continue
            size = extent - dim.plus
            if not dim.minimum <= size <= dim.maximum:
                bounds = "" if dim.is_fixed else f" with {dim.name} from {dim.minimum} to {dim.maximum}"
                raise KvplugError(f"{wrong}{bounds}.")
            if not isinstance(sizes.get(dim.name), int):
                sizes[dim.name] = size
                sources[dim.name] = tensor.name
            elif sizes[dim.name] != size:
                source = sources.get(dim.name, f"attribute {dim.name}")
                raise KvplugError(f"{wrong} with {dim.name} = {sizes[dim.name]}, as in {source}.")
    return sizes


def match_dims(
    tensor: Tensor, shape: Sequence[Extent], attributes: Mapping[str, Any], wrong_rank: str
) -> list[tuple[Dim, Extent]]:
    """Pair each of an input's declared dimensions with its extent. A strided input shows only its first."""
    if tensor.is_strided(attributes) and len(shape):
        return [(tensor.dims[0], shape[0])]
    if len(shape) != len(tensor.dims):
        raise KvplugError(wrong_rank)
    return list(zip(tensor.dims, shape, strict=True))


def _check_list(attribute: Attribute, values: Any, inputs: Mapping[str, TensorSpec], sizes: Mapping[str, Size]) -> None:
    """Check the length of a list attribute, and the values of a quantisation scale."""
    if values is None:
        return
    lengths = [sizes.get(length.name) if isinstance(length, Dim) else length for length in attribute.lengths]
    if lengths and all(isinstance(length, int) for length in lengths) and len(values) not in lengths:
        needed = " or ".join(
            f"{size} ({length})" if isinstance(length, Dim) else str(size)
            for length, size in zip(attribute.lengths, lengths, strict=True)
        )
        raise KvplugError(f"attribute {attribute.name} has {len(values)} values, but needs {needed}.")
    if attribute.scales in inputs:
        dtype = inputs[attribute.scales].dtype
        for scale in np.atleast_1d(np.asarray(values, np.float32)):
            if scale <= 0:
                raise KvplugError(f"attribute {attribute.name} holds {scale:g}, but must be positive.")
            if scale != 1 and dtype not in QUANTISED_RANGE:
                raise KvplugError(
                    f"attribute {attribute.name} holds {scale:g}, but must be 1: {attribute.scales} is {dtype}."
                )


def _check_placement(
    tensor: Tensor, spec: TensorSpec, attributes: Mapping[str, Any], sizes: Mapping[str, Size]
) -> None:
    """Check that a strided input's strides and offset stay inside its buffer."""
    strides_name, offset_name = f"{tensor.strided_by}_strides", f"{tensor.strided_by}_offset"
    offset = attributes[offset_name]
    if (strides := attributes[strides_name]) is None:
        if offset:
            raise KvplugError(f"attribute {offset_name} needs {strides_name}.")
        return
    if strides[2] != 1:
        raise KvplugError(f"attribute {strides_name} ends in {strides[2]}, but must end in 1.")
    for dim in tensor.dims:
        if dim.name in attributes and attributes[dim.name] is None:
            raise KvplugError(f"attribute {strides_name} needs {dim.name}.")
    extents = [sizes.get(dim.name) for dim in tensor.dims] + list(spec.shape or [None])
    known = [extent for extent in extents if isinstance(extent, int)]
    if len(known) == len(extents):
        tokens, heads, size, *buffer = known
        reach = offset + (tokens - 1) * strides[0] + (heads - 1) * strides[1] + size
        if tokens and reach > math.prod(buffer):
            raise KvplugError(
                f"{tensor.name} has {math.prod(buffer)} elements, but {strides_name} and {offset_name} reach {reach}."
            )

"""Running a session on NumPy arrays through I/O binding, which is what lets a cache be updated in place."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto, helper

from kvplug.dtypes import Array, DType
from kvplug.errors import KvplugError
from kvplug.model.spec import cache_output
from kvplug.ort.library import cache_copies

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, IOBinding, OrtValue


def numpy_type(type_name: str) -> DType:
    """Return the NumPy type for ONNX Runtime's name of one, such as `tensor(float)`."""
    code = TensorProto.DataType.Value(type_name.removeprefix("tensor(").removesuffix(")").upper())
    return helper.tensor_dtype_to_np_dtype(code)


def bind(binding: IOBinding, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
    """Bind the arrays' own memory, whatever their type. The caller keeps them alive."""
    for bind_one, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            if not array.flags.c_contiguous:
                raise KvplugError(f"{name} has strides {array.strides}, but must be dense and row-major.")
            bind_one(name, "cpu", 0, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.ctypes.data)


def run_bound(session: InferenceSession, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
    """Run the session and return all its outputs. Those in `outputs` are written there; the rest are new arrays."""
    names = [output.name for output in session.get_outputs()]
    allocated = [name for name in names if name not in outputs]
    binding = session.io_binding()
    for name in allocated:
        binding.bind_output(name)
    bind(binding, inputs, outputs)
    session.run_with_iobinding(binding)
    results = {**outputs, **dict(zip(allocated, map(copy_to_array, binding.get_outputs()), strict=False))}
    return {name: results[name] for name in names}


def run_in_place(session: InferenceSession, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Run the session and return all its outputs. One named `X.out` is written into the input `X`."""
    names = {output.name for output in session.get_outputs()}
    caches = {cache_output(name): array for name, array in inputs.items() if cache_output(name) in names}
    return run_bound(session, inputs, caches)


@contextmanager
def caches_in_place() -> Iterator[None]:
    """Raise an error if a run in this block, on this thread, copied a cache."""
    before = cache_copies()
    yield
    if cache_copies() != before:
        raise KvplugError(
            "The model copies a whole cache on every step. Each cache must go from the graph's input straight "
            "to ReshapeAndCache, and from there straight to the graph's output."
        )


def copy_to_array(value: OrtValue) -> Array:
    """Copy a value to a NumPy array. `OrtValue.numpy()` does not support bfloat16 or float8."""
    array = np.empty(value.shape(), numpy_type(value.data_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array

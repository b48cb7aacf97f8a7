"""A use of an op on torch tensors, checked against its schema."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32
from kvplug.errors import KvplugError
from kvplug.ops.checks import check_call, naming
from kvplug.ops.schema import Op, TensorSpec
from kvplug.ops.schema import Tensor as Declared

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in (FLOAT32, FLOAT16, BFLOAT16, FLOAT8, INT8, INT32)}
NUMPY_TYPES = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()}


class TorchCall:
    """A checked use of an op, with its outputs' types and shapes. While a model is traced, sizes may be symbols."""

    def __init__(self, op: Op, tensors: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> None:
        count = max((index + 1 for index, tensor in enumerate(tensors) if tensor is not None), default=0)
        with naming(op):
            self.inputs = {
                tensor.name: _tensor(tensor.name, given)
                for tensor, given in zip(op.inputs[:count], tensors, strict=False)
            }
        symbols: dict[str, Any] = {str(size): size for tensor in self.inputs.values() for size in tensor.shape}
        call = check_call(op, [*map(_spec, self.inputs.values())], attributes)

        self.op = op
        # In the schema's types, so that `scale=1` is stored as a float and `return_lse=True` as an integer.
        self.attributes = {name: call.attributes[name] for name, value in attributes.items() if value is not None}
        self.outputs: dict[Declared, tuple[torch.dtype, list[Any]]] = {
            tensor: (TORCH_TYPES[dtype], [symbols.get(str(size), size) for size in shape or ()])
            for tensor, (dtype, shape) in zip(op.outputs, call.outputs, strict=False)
        }
        self.written = {tensor.updates: self.inputs[tensor.updates] for tensor in self.outputs if tensor.updates}
        if len({*map(storage_location, self.written.values())}) < len(self.written):
            raise KvplugError(f"{op.name}: {' and '.join(self.written)} are the same memory, but must be two caches.")


def storage_location(tensor: Tensor) -> tuple[torch.UntypedStorage, str]:
    """Return a tensor's storage and offset. A traced tensor has no address, and its offset may be a symbol."""
    return tensor.untyped_storage(), str(tensor.storage_offset())


def _tensor(name: str, given: object) -> Tensor:
    if not isinstance(given, Tensor):
        raise KvplugError(f"{name} is " + ("missing." if given is None else f"a {type(given).__name__}, not a tensor."))
    if given.dtype not in NUMPY_TYPES:
        raise KvplugError(f"{name} is {given.dtype}, which no op takes. Indices are int32.")
    return given


def _spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec(
        NUMPY_TYPES[tensor.dtype], tuple(size if isinstance(size, int) else str(size) for size in tensor.shape)
    )

"""The shapes and types that the source graph declares for its inputs."""

import onnx_ir as ir

from kvplug.errors import KvplugError


def dims(value: ir.Value) -> list[int | None]:
    """Return an input's declared sizes, with None for a dynamic one."""
    if value.shape is None:
        raise KvplugError(f"its input '{value.name}' declares no shape.")
    # torch.export writes a size that it found to be fixed as a symbol, such as "2".
    return [int(str(dim)) if str(dim).isdecimal() else None for dim in value.shape]


def dtype_of(value: ir.Value) -> ir.DataType:
    if not isinstance(value.type, ir.TensorType):
        raise KvplugError(f"its input '{value.name}' is not a tensor.")
    return value.type.dtype

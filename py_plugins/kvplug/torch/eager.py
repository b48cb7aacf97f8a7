"""Eager mode: run a call on the CUDA kernels for tensors on a GPU, and otherwise through ONNX Runtime."""

import torch
from torch import Tensor

from kvplug.cuda.run import run_op
from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ops.checks import naming
from kvplug.ops.schema import CACHE, STATE, TensorSpec
from kvplug.ort.binding import run_bound
from kvplug.ort.one_op import one_op_session
from kvplug.ort.session import translate_errors
from kvplug.torch.calls import NUMPY_TYPES, TorchCall


def run(call: TorchCall) -> list[Tensor]:
    with naming(call.op):
        device = _device(call)
        inputs = _dense_inputs(call)
    outputs = {
        tensor.name: call.inputs[tensor.updates] if tensor.updates else torch.empty(shape, dtype=dtype, device=device)
        for tensor, (dtype, shape) in call.outputs.items()
    }
    if device.type == "cuda":
        with torch.cuda.device(device):
            written = [tensor.detach() for tensor in outputs.values()]
            run_op(call.op, [*inputs.values()], written, call.attributes, stream=torch.cuda.current_stream())
    else:
        specs = tuple((name, TensorSpec(NUMPY_TYPES[x.dtype], (None,) * x.ndim)) for name, x in inputs.items())
        session = one_op_session(call.op.name, specs, tuple(call.attributes.items()), torch.get_num_threads())
        with translate_errors("The call failed"):
            run_bound(session, _arrays(inputs), _arrays(outputs))
    return list(outputs.values())


def _device(call: TorchCall) -> torch.device:
    names = {tensor.device: name for name, tensor in call.inputs.items()}
    if len(names) > 1 or next(iter(names)).type not in ("cpu", "cuda"):
        places = " and ".join(f"{name} is on {device}" for device, name in names.items())
        raise KvplugError(f"{places}, but all tensors must be on the CPU or on one CUDA device.")
    return next(iter(names))


def _dense_inputs(call: TorchCall) -> dict[str, Tensor]:
    for declared, tensor in zip(call.op.inputs, call.inputs.values(), strict=False):
        if declared.group in (CACHE, STATE) and not tensor.is_contiguous():
            raise KvplugError(
                f"{declared.name} has strides {tensor.stride()}, but a {declared.group.name} must be contiguous."
            )
    return {name: tensor.detach().contiguous() for name, tensor in call.inputs.items()}


def _arrays(tensors: dict[str, Tensor]) -> dict[str, Array]:
    """View tensors as NumPy arrays. torch cannot convert bfloat16 or fp8, so the views go through integers."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    return {
        name: tensor.detach().view(integers[tensor.itemsize]).numpy().view(NUMPY_TYPES[tensor.dtype])
        for name, tensor in tensors.items()
    }

"""Writing a call into the graph that torch is tracing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN, OPSET
from kvplug.torch.calls import TorchCall

STALE = "_kvplug_stale"


def emit(call: TorchCall) -> Sequence[Tensor]:
    for name, tensor in call.inputs.items():
        # In eager mode the two are one tensor, so only the exported model would be wrong.
        if getattr(tensor, STALE, False):
            raise KvplugError(f"{call.op.name}: {name} is from before a write. Pass what reshape_and_cache returned.")
    for output in call.outputs:
        if output.updates:
            setattr(call.inputs[output.updates], STALE, True)
    dtypes, shapes = zip(*call.outputs.values(), strict=True)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{call.op.name}",
        list(call.inputs.values()),
        {name: list(value) if isinstance(value, tuple) else value for name, value in call.attributes.items()},
        dtypes=dtypes,
        shapes=shapes,
        version=OPSET,
    )

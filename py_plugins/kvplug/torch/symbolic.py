"""Writing a call into the graph that torch is tracing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN, OPSET
from kvplug.torch.calls import TorchCall, place

# On a storage: the offsets of the caches in it that have been written. Each `caches[layer]` is a new tensor.
WRITTEN = "_kvplug_written"


def emit(call: TorchCall) -> Sequence[Tensor]:
    for name, tensor in call.inputs.items():
        storage, offset = place(tensor)
        # In eager mode the two are one tensor, so only the exported model would be wrong.
        if offset in getattr(storage, WRITTEN, ()):
            raise KvplugError(f"{call.op.name}: {name} is from before a write. Pass what reshape_and_cache returned.")
    for name, cache in call.written.items():
        # The tracer has its own type for all that is not a constant.
        if type(cache) is Tensor:
            raise KvplugError(
                f"{call.op.name}: {name} would be exported as a constant. Make it an input of the module."
            )
        storage, offset = place(cache)
        setattr(storage, WRITTEN, {offset, *getattr(storage, WRITTEN, ())})
    dtypes, shapes = zip(*call.outputs.values(), strict=True)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{call.op.name}",
        list(call.inputs.values()),
        {name: list(value) if isinstance(value, tuple) else value for name, value in call.attributes.items()},
        dtypes=dtypes,
        shapes=shapes,
        version=OPSET,
    )

"""Writing a call into the graph that torch is tracing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.ops import DOMAIN, OPSET
from kvplug.torch.calls import TorchCall, storage_location

# An attribute that we set on a storage: the offsets of the caches in it that have been written. It cannot go on the
# tensor, because each `caches[layer]` is a new one.
WRITTEN = "_kvplug_written"


def emit(call: TorchCall) -> Sequence[Tensor]:
    for name, tensor in call.inputs.items():
        storage, offset = storage_location(tensor)
        # In eager mode a write returns its own input, so this mistake would show only in the exported model.
        if offset in getattr(storage, WRITTEN, ()):
            writer = "the call that wrote it" if name == "state" else "reshape_and_cache"
            raise KvplugError(f"{call.op.name}: {name} is from before a write. Pass what {writer} returned.")
    for name, cache in call.written.items():
        # The tracer wraps every tensor that is not a constant in a subclass.
        if type(cache) is Tensor:
            raise KvplugError(
                f"{call.op.name}: {name} would be exported as a constant. Make it an input of the module."
            )
        storage, offset = storage_location(cache)
        setattr(storage, WRITTEN, {offset, *getattr(storage, WRITTEN, ())})
    attributes = {name: list(value) if isinstance(value, tuple) else value for name, value in call.attributes.items()}
    dtypes, shapes = zip(*call.outputs.values(), strict=True)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{call.op.name}",
        list(call.inputs.values()),
        attributes | call.op.version_attributes,
        dtypes=dtypes,
        shapes=shapes,
        version=OPSET,
    )

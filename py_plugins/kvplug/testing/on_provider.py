"""Running one op on ONNX Runtime's CUDA provider."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView
from kvplug.ops.schema import Op
from kvplug.ort.binding import caches_in_place
from kvplug.ort.cuda_session import bind_views, create_cuda_session
from kvplug.ort.session import quiet_options, translate_errors
from kvplug.testing.backends import one_node_model


def run_on_provider(
    op: Op, inputs: Sequence[DeviceView], outputs: Sequence[DeviceView], attributes: Mapping[str, Any]
) -> None:
    read = {tensor.name: view for tensor, view in zip(op.inputs, inputs, strict=False)}
    written = {tensor.name: view for tensor, view in zip(op.outputs, outputs, strict=False)}
    model = one_node_model(op.name, read, **attributes)
    ordinal = driver.default_device()
    session = create_cuda_session(model.SerializeToString(), quiet_options(1), ordinal)
    binding = session.io_binding()
    with caches_in_place(), translate_errors("The run failed"):
        bind_views(binding, ordinal, read, written)
        session.run_with_iobinding(binding)

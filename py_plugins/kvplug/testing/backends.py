"""Ways to run one op on NumPy arrays. `backend(op, inputs, **attributes)` returns the outputs, and updates caches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx

from kvplug import ops, ort
from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty
from kvplug.cuda.run import run_op
from kvplug.dtypes import Array
from kvplug.ops import DOMAIN, find_plugin
from kvplug.ops.checks import check_arrays
from kvplug.ops.schema import Op, TensorSpec
from kvplug.ort.binding import run_bound
from kvplug.ort.one_op import one_op_model
from kvplug.ort.session import quiet_options, stock_session, translate_errors
from kvplug.testing.inputs import Inputs

Backend = Callable[..., list[Array]]
BoundCases = dict[str, Callable[[], None]]
Execute = Callable[[Op, Sequence[DeviceView], Sequence[DeviceView], Mapping[str, Any]], None]

HUGE_BYTES = 2**30
END_BYTES = 2**24


def bind_cases(cases: Mapping[str, Callable[[Any], None]], backend: Backend) -> BoundCases:
    return {name: partial(case, backend) for name, case in cases.items()}


def reference(op: str, inputs: Inputs, **attributes: Any) -> list[Array]:
    return ops.reference(op, *inputs.values(), **attributes)


def one_node_model(op: str, inputs: Mapping[str, Array | DeviceView], **attributes: Any) -> onnx.ModelProto:
    schema = find_plugin(op)
    model = one_op_model(schema, {name: TensorSpec(x.dtype, x.shape) for name, x in inputs.items()}, attributes)
    if schema.domain != DOMAIN:
        model.graph.node[0].domain = schema.domain
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("plugin_namespace", DOMAIN))
        model.opset_import.append(onnx.helper.make_opsetid(schema.domain, 1))
    return model


def run_model(model: onnx.ModelProto, inputs: Inputs, options: Any) -> list[Array]:
    session = stock_session(model.SerializeToString(), options)
    names = {output.name for output in model.graph.output}
    caches = {f"{name}_out": array for name, array in inputs.items() if f"{name}_out" in names}
    with translate_errors("The run failed"):
        return list(run_bound(session, inputs, caches).values())


@dataclass(frozen=True)
class OnCpu:
    threads: int = 2

    def __call__(self, op: str, inputs: Inputs, **attributes: Any) -> list[Array]:
        options = quiet_options(self.threads)
        ort.register(options)
        return run_model(one_node_model(op, inputs, **attributes), inputs, options)


@dataclass(frozen=True)
class OnGpu:
    ordinal: int = 0
    execute: Execute = run_op

    def __call__(self, op: str, inputs: Inputs, **attributes: Any) -> list[Array]:
        schema = find_plugin(op)
        call = check_arrays(schema, inputs.values(), attributes)
        # Junk, so that a result left in the same memory by an earlier case cannot pass for this one's.
        outputs = [
            inputs[tensor.updates] if tensor.updates else np.full(call.shape(tensor), 77, spec.dtype)
            for tensor, spec in zip(schema.outputs, call.outputs, strict=False)
        ]
        with driver.on_device(self.ordinal):
            arrays = {id(array): array for array in (*inputs.values(), *outputs)}
            views = {key: empty(array.shape, array.dtype) for key, array in arrays.items()}
            for key, array in arrays.items():
                for on_host, on_device in _pieces(array, views[key]):
                    on_device.upload(on_host)
            read = [views[id(array)] for array in inputs.values()]
            written = [views[id(array)] for array in outputs]
            self.execute(schema, read, written, attributes)
            for array in outputs:
                for on_host, on_device in _pieces(array, views[id(array)]):
                    on_host[...] = on_device.download()
        return outputs


def _pieces(array: Array, view: DeviceView) -> Iterator[tuple[Array, DeviceView]]:
    """Yield the parts of an array to copy. A huge one only tests offsets, so its two ends are enough."""
    if array.nbytes <= HUGE_BYTES:
        yield array, view
        return
    count = END_BYTES // array.itemsize
    for start in (0, array.size - count):
        yield array.reshape(-1)[start : start + count], view.part(start, (count,))

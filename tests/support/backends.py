"""Every way to run one op, behind one call: `backend(op, inputs, **attributes)` gives the outputs."""

import numpy as np
import onnx_ir as ir
from onnx import helper

import kvplug
from kvplug.ops import DOMAIN, OPS, OPSET
from kvplug.ort.binding import run_bound
from kvplug.ort.session import plain_errors, quiet_options, stock_session
from kvplug_export.lowering.graph import lower_model


def described(name, array, shape=...):
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, dtype, array.shape if shape is ... else shape)


def make_model(nodes, inputs, outputs):
    """Outputs that are given by name alone get no type, so that it must be inferred."""
    results = [helper.make_empty_tensor_value_info(item) if isinstance(item, str) else item for item in outputs]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, OPSET)]
    return helper.make_model(helper.make_graph(nodes, "test", inputs, results), opset_imports=opsets, ir_version=10)


def one_node_model(op, inputs, **attributes):
    settings = {attribute.name: attribute.default for attribute in OPS[op].attributes} | attributes
    outputs = [tensor.name for tensor in OPS[op].outputs if not tensor.present_if or settings[tensor.present_if]]
    node = helper.make_node(op, list(inputs), outputs, domain=DOMAIN, **attributes)
    return make_model([node], [described(*item) for item in inputs.items()], outputs)


def run_model(model, inputs, options):
    """Caches are written in place."""
    session = stock_session(model.SerializeToString(), options)
    names = {output.name for output in model.graph.output}
    caches = {f"{name}_out": array for name, array in inputs.items() if f"{name}_out" in names}
    with plain_errors("The run failed"):
        return list(run_bound(session, inputs, caches).values())


def native(library=None, threads=2):
    def run(op, inputs, **attributes):
        options = quiet_options(threads)
        options.register_custom_ops_library(str(library or kvplug.ort.library_path()))
        return run_model(one_node_model(op, inputs, **attributes), inputs, options)

    return run


def lowered(op, inputs, **attributes):
    model = ir.from_proto(one_node_model(op, inputs, **attributes))
    lower_model(model)
    return run_model(ir.to_proto(model), inputs, quiet_options(1))


def reference(op, inputs, **attributes):
    return kvplug.ops.reference(op, *inputs.values(), **attributes)


def bits(array):
    return array.view(f"u{array.itemsize}")


def assert_close(outputs, expected):
    """Within float32 noise, plus one rounding to the output's type."""
    for got, want in zip(outputs, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        step = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}[got.dtype.name]
        got, want = got.astype(np.float64), want.astype(np.float64)
        noise = 2e-5 * max(1, np.abs(want[np.isfinite(want)]).max(initial=0))
        np.testing.assert_allclose(got, want, rtol=step, atol=noise, equal_nan=False)

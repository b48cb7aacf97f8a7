"""What tests need beyond the self-test's back ends."""

from onnx import helper

from kvplug.ops import DOMAIN, OPSET
from kvplug.ort.one_op import value_info
from kvplug.ort.session import quiet_options
from kvplug.testing.backends import one_node_model, run_model


def described(name, array, shape=...):
    return value_info(name, array.dtype, array.shape if shape is ... else shape)


def make_model(nodes, inputs, outputs):
    """Outputs that are given by name alone get no type, so that it must be inferred."""
    results = [helper.make_empty_tensor_value_info(item) if isinstance(item, str) else item for item in outputs]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, OPSET)]
    return helper.make_model(helper.make_graph(nodes, "test", inputs, results), opset_imports=opsets, ir_version=10)


def lowered(op, inputs, **attributes):
    import onnx_ir as ir

    from kvplug_export.lowering.graph import lower_model

    model = ir.from_proto(one_node_model(op, inputs, **attributes))
    lower_model(model)
    return run_model(ir.to_proto(model), inputs, quiet_options(1))


def bits(array):
    return array.view(f"u{array.itemsize}")

"""Teach the onnx package an op, so that its checker and shape inference know it."""

from functools import partial

import onnx
from onnx import helper
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceContext, InferenceError

from kvplug.dtypes import DType
from kvplug.errors import KvplugError
from kvplug.ops.checks import TENSORRT_ATTRIBUTES, check_call
from kvplug.ops.schema import DOMAIN, Op, Tensor, TensorSpec


def register_with_onnx(op: Op) -> None:
    key = (op.name, op.since_version, DOMAIN)
    if onnx.defs.has(*key) and onnx.defs.get_schema(*key).since_version == op.since_version:
        return
    groups = {tensor.group for tensor in op.inputs + op.outputs}
    attributes = [(item.name, item.kind_name.upper(), item.doc, item.required) for item in op.attributes]
    attributes += [(name, "STRING", "Selects the plugin.", False) for name in TENSORRT_ATTRIBUTES]
    schema = OpSchema(
        op.name,
        DOMAIN,
        op.since_version,
        op.doc,
        inputs=[_parameter(tensor) for tensor in op.inputs],
        outputs=[_parameter(tensor) for tensor in op.outputs],
        type_constraints=[(group.name, [_type_name(dtype) for dtype in group.dtypes], "") for group in groups],
        attributes=[
            OpSchema.Attribute(name, getattr(OpSchema.AttrType, kind), doc, required=required)
            for name, kind, doc, required in attributes
        ],
    )
    schema.set_type_and_shape_inference_function(partial(_infer, op))
    onnx.defs.register_schema(schema)


def _parameter(tensor: Tensor) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    option = options.Single if tensor.required else options.Optional
    return OpSchema.FormalParameter(tensor.name, tensor.group.name, tensor.doc, param_option=option)


def _type_name(dtype: DType) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def _infer(op: Op, context: InferenceContext) -> None:
    types = [context.get_input_type(index) for index in range(context.get_num_inputs()) if context.has_input(index)]
    specs = [tensor_spec(found) for found in types if found is not None and found.tensor_type.elem_type]
    if len(specs) < len(types):
        return
    found = {item.name: context.get_attribute(item.name) for item in op.attributes}
    given = {name: helper.get_attribute_value(value) for name, value in found.items() if value is not None}
    try:
        outputs = check_call(op, specs, given).outputs
    except KvplugError as error:
        raise InferenceError(str(error)) from None
    for index, (dtype, shape) in enumerate(outputs[: context.get_num_outputs()]):
        context.set_output_type(index, helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape))


def tensor_spec(proto: onnx.TypeProto) -> TensorSpec:
    tensor = proto.tensor_type
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim)
    return TensorSpec(helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims if tensor.HasField("shape") else None)

"""What a 16-bit model is judged by: its float32 upcast, and a plain run at its own precision."""

from collections.abc import Mapping

import onnx_ir as ir

from kvplug.dtypes import FLOAT32, DType
from kvplug.graph.passes.upcast import FLOAT, MOVES, NARROW, append, caches, infer_types, take_over, upcast, values
from kvplug_export.lowering.attention import PLAIN_TYPE_KEY
from kvplug_export.lowering.graph import lower_model


def precision_of(model: ir.Model) -> DType:
    """The coarsest of bfloat16, float16 and float32 among the activations. Weights and our ops' caches are none."""
    infer_types(model)
    paged = caches(model)
    found = {value.dtype for value in values(model) if value not in paged and not value.is_initializer()}
    return next((dtype.numpy() for dtype in NARROW if dtype in found), FLOAT32)


def to_float32(model: ir.Model) -> None:
    """Make every 16-bit float tensor float32, in place: inputs, outputs and caches too. Our ops stay."""
    infer_types(model)
    upcast(model)


def to_plain_run(model: ir.Model) -> None:
    """Lower and upcast the model in place, and round whatever was 16-bit to that type after each op.

    Stock ONNX Runtime runs the result on the CPU. Its inputs and outputs are float32, as after `to_float32`.
    """
    lower_model(model)
    infer_types(model)
    marked = {value: value.metadata_props.get(PLAIN_TYPE_KEY) for value in values(model)}
    round_results(upcast(model) | {value: ir.DataType[name] for value, name in marked.items() if name})


def round_results(types: Mapping[ir.Value, ir.DataType]) -> None:
    """Round each of these float32 tensors to its 16-bit type, wherever it is computed and not only moved."""
    for value, dtype in types.items():
        producer = value.producer()
        if isinstance(value.type, ir.TensorType) and (producer is None or producer.op_type not in MOVES):
            _round(value, dtype)


def _round(value: ir.Value, dtype: ir.DataType) -> None:
    uses = value.uses()
    narrow = append(value, "Cast", dtype, to=dtype)
    # ONNX Runtime drops a Cast that the next one undoes, but does not see through this Reshape.
    rounded = append(
        append(narrow, "Reshape", dtype, append(narrow, "Shape", ir.DataType.INT64)), "Cast", FLOAT, to=FLOAT
    )
    if value.producer() is not None:
        take_over(value, rounded, uses)
    else:
        for node, index in uses:
            node.replace_input_with(index, rounded)

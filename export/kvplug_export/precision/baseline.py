"""The two baselines that a 16-bit model is judged against: its float32 upcast, and a low-precision baseline."""

from collections.abc import Mapping

import onnx_ir as ir

from kvplug.dtypes import FLOAT32, DType
from kvplug.graph.metadata import BASELINE_TYPE_KEY
from kvplug.graph.passes.upcast import upcast
from kvplug.graph.toolkit import (
    DATA_MOVEMENT,
    FLOAT,
    HALF_TYPES,
    Builder,
    all_values,
    caches,
    infer_types,
    kind,
    redirect,
    take_over,
)
from kvplug_export.lowering.graph import lower_model


def precision_of(model: ir.Model) -> DType:
    """Return the least precise of bfloat16, float16 and float32 among the activations, ignoring weights and caches."""
    infer_types(model)
    paged = caches(model)
    found = {value.dtype for value in all_values(model) if value not in paged and not value.is_initializer()}
    return next((dtype.numpy() for dtype in HALF_TYPES if dtype in found), FLOAT32)


def to_float32(model: ir.Model) -> None:
    """Make every 16-bit float tensor float32, in place, including inputs, outputs and caches. kvplug's ops stay."""
    infer_types(model)
    upcast(model)


def to_plain_run(model: ir.Model) -> None:
    """Turn a 16-bit model into its low-precision baseline, in place.

    The model is lowered and upcast, and whatever was 16-bit is rounded to that type after each op. Stock ONNX Runtime
    runs the result on the CPU. Its inputs and outputs are float32, as after `to_float32`.
    """
    lower_model(model)
    infer_types(model)
    attention_weights = {
        value: ir.DataType[name] for value in all_values(model) if (name := value.metadata_props.get(BASELINE_TYPE_KEY))
    }
    round_results(model, upcast(model) | attention_weights)


def round_results(model: ir.Model, types: Mapping[ir.Value, ir.DataType]) -> None:
    """Round each of these float32 tensors to its 16-bit type, unless it is only a copy of other tensors' elements."""
    op = Builder(model.graph)
    for value, dtype in types.items():
        if not isinstance(value.type, ir.TensorType) or kind(value.producer()) in DATA_MOVEMENT:
            continue
        uses = value.uses()
        with op.after(value):
            half = op.cast(value, dtype)
            # ONNX Runtime drops a Cast that the next one undoes, but does not see through this Reshape.
            rounded = op.cast(op("Reshape", half, op("Shape", half)), FLOAT)
        if value.producer() is None:
            redirect(uses, rounded)
        else:
            take_over(value, rounded, uses)

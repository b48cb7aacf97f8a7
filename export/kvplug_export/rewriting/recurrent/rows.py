"""Moving between the source's layouts and our ops', which have one row for each token."""

from collections.abc import Sequence

import onnx_ir as ir

from kvplug.graph.toolkit import Builder, Refusal, producer_of
from kvplug_export.rewriting.analysis import Steps, token_axis


def to_rows(op: Builder, value: ir.Value, row_shape: Sequence[int], dtype: ir.DataType, steps: Steps) -> ir.Value:
    """Return the value as `[tokens, *row_shape]`, in this type."""
    own = steps.first.spec(value).dtype
    order, _ = _tokens_first(value, steps)
    if order != sorted(order):
        value = op("Transpose", value, perm=order)
    return op.cast(op("Reshape", value, [-1, *row_shape]), dtype, own)


def from_rows(op: Builder, rows: ir.Value, dtype: ir.DataType, like: ir.Value, steps: Steps) -> ir.Value:
    """Give rows of this type the layout and type of `like`."""
    spec = steps.first.spec(like)
    order, axis = _tokens_first(like, steps)
    value = op("Reshape", rows, [-1 if each == axis else spec.shape[each] for each in order])
    if order != sorted(order):
        value = op("Transpose", value, perm=[order.index(each) for each in range(len(order))])
    return op.cast(value, spec.dtype, dtype)


def _tokens_first(value: ir.Value, steps: Steps) -> tuple[list[int], int]:
    """Return an order of the value's axes with only sizes of 1 before the tokens, and the axis of the tokens."""
    node = producer_of(value)
    shape = steps.first.shape(value)
    if (axis := token_axis(node, value, steps)) is None:
        raise Refusal(node, "gives a recurrent layer something that does not have a row for each token.")
    order = [each for each in range(len(shape)) if each != axis]
    order.insert(next(each for each, size in enumerate(shape) if size > 1), axis)
    return order, axis

"""Calls with extreme attributes or sizes."""

import numpy as np

from kvplug.dtypes import FLOAT32, INT8, INT32
from kvplug.ops import OPS
from kvplug.ops.gated_linear_attention import GATE
from kvplug.ops.schema import INDEX, LSE, STATE, TensorSpec
from kvplug.testing.inputs import attention_inputs, mla_decode_inputs, mla_prefill_inputs, write_inputs
from kvplug.testing.recurrent_cases import conv_inputs, linear_inputs
from support.drawn_calls import DrawnCall

# Their caches are quantised, so that a scale need not be 1.
GOOD_CALLS = {
    op: DrawnCall(op, inputs, attributes)
    for op, inputs, attributes in [
        ("ReshapeAndCache", write_inputs(cache=INT8), {}),
        ("XQAAttention", attention_inputs([20, 5], [1, 5], cache=INT8), {"return_lse": 1}),
        ("MLAPrefill", mla_prefill_inputs([20, 5], [1, 5], cache=INT8), {"return_lse": 1}),
        ("MLADecode", mla_decode_inputs([20, 5], cache=INT8), {"latent_size": 32, "scale": 0.2, "return_lse": 1}),
        ("CausalConv1d", conv_inputs(counts=[1, 5]), {}),
        ("GatedLinearAttention", linear_inputs(counts=[1, 5]), {"l2_norm": 1}),
    ]
}
OUT_OF_RANGE = {int: [-(2**63), -1, 2**31, 2**32 + 1, 2**63 - 1], float: [np.nan, np.inf, -np.inf]}


def holding(call, attribute, value, at=0):
    """Strides get the value at one place, and other lists at all."""
    if attribute.name.endswith("_strides"):
        value = np.where(np.arange(3) == at, value, call.attributes.get(attribute.name, 1)).tolist()
    elif attribute.lengths:
        value = [value] * len(call.attributes.get(attribute.name, [0]))
    return call.having(**{attribute.name: value})


def out_of_range(op):
    """Each refusal's words, and its call."""
    for attribute in OPS[op].attributes:
        for value in OUT_OF_RANGE[attribute.kind]:
            yield f"attribute {attribute.name} holds .*, but must be from", holding(GOOD_CALLS[op], attribute, value)


def specs_of(op, dtype, **sizes):
    """The types and shapes of all the op's inputs. Head sizes are usual ones, and other sizes 1."""
    sizes = {"key_size": 64, "value_size": 64, "nope_size": 32, "row_size": 2048, "kernel_size": 2} | sizes
    return {
        tensor.name: TensorSpec(
            {INDEX: INT32, LSE: FLOAT32, STATE: FLOAT32, GATE: FLOAT32}.get(tensor.group, dtype),
            tuple(sizes.get(dim.name, 1) + dim.plus for dim in tensor.dims),
        )
        for tensor in OPS[op].inputs
    }

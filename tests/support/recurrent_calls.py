"""Calls of the recurrent ops, as shapes alone."""

from kvplug.dtypes import FLOAT32, INT32
from kvplug.ops.causal_conv1d import CAUSAL_CONV1D
from kvplug.ops.checks import check_call
from kvplug.ops.gated_linear_attention import GATED_LINEAR_ATTENTION
from kvplug.ops.schema import TensorSpec


def _pool_and_indices(tokens, batch, *slot_shape):
    return [
        TensorSpec(FLOAT32, (77, *slot_shape)),
        *(TensorSpec(INT32, (size,)) for size in (batch, tokens, batch + 1)),
    ]


def conv_call(tokens, batch, dtype, channels=6144, taps=4, dilation=1):
    specs = [TensorSpec(dtype, (tokens, channels)), TensorSpec(dtype, (channels, taps))]
    specs += _pool_and_indices(tokens, batch, (taps - 1) * dilation, channels)
    return CAUSAL_CONV1D, check_call(CAUSAL_CONV1D, specs, {"silu": 1, "dilation": dilation})


def linear_call(tokens, batch, dtype, heads=(16, 32), sizes=(128, 128), delta_rule=True):
    key = TensorSpec(dtype, (tokens, heads[0], sizes[0]))
    gate = TensorSpec(FLOAT32, (tokens, heads[1]))
    specs = [key, key, TensorSpec(dtype, (tokens, heads[1], sizes[1])), gate]
    specs += _pool_and_indices(tokens, batch, heads[1], *sizes)
    if delta_rule:
        specs.append(gate)
    return GATED_LINEAR_ATTENTION, check_call(GATED_LINEAR_ATTENTION, specs, {"l2_norm": int(delta_rule)})


def recurrent_calls(tokens, batch, dtype):
    return [
        conv_call(tokens, batch, dtype),
        conv_call(tokens, batch, dtype, channels=1024, dilation=5),
        linear_call(tokens, batch, dtype),
        linear_call(tokens, batch, dtype, sizes=(256, 128)),
        linear_call(tokens, batch, dtype, heads=(8, 128), sizes=(128, 64), delta_rule=False),
        linear_call(tokens, batch, dtype, heads=(1, 24), sizes=(256, 64), delta_rule=False),
        linear_call(tokens, batch, dtype, sizes=(1024, 7)),
    ]

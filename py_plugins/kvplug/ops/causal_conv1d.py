"""CausalConv1d: a depthwise convolution along each sequence, which carries its last inputs from step to step."""

import numpy as np

from kvplug.dtypes import Array, real_values
from kvplug.errors import KvplugError
from kvplug.ops.attention import CU_SEQLENS_Q
from kvplug.ops.recurrent import INITIAL_STATE_SLOTS, STATE_SLOT_MAPPING, check_indices, exact_recurrence
from kvplug.ops.schema import ACTIVATION, NUM_SLOTS, STATE, TOKENS, Attribute, Call, Dim, Op, Tensor, flag

CHANNELS = Dim("channels", minimum=1)
POOL = (NUM_SLOTS, Dim("history", minimum=1, maximum=4096), CHANNELS)


def extra_check(call: Call) -> None:
    sizes = call.known_sizes
    if "history" not in sizes or "kernel_size" not in sizes:
        return
    dilation = call.attributes["dilation"]
    needed = (sizes["kernel_size"] - 1) * dilation
    if sizes["history"] != needed:
        raise KvplugError(
            f"state holds {sizes['history']} inputs in a slot, but a kernel of {sizes['kernel_size']} "
            f"with a dilation of {dilation} needs {needed}."
        )


def reference(
    call: Call,
    inputs: Array,
    weight: Array,
    state: Array,
    initial_state_slots: Array,
    state_slot_mapping: Array,
    cu_seqlens_q: Array,
    bias: Array | None = None,
) -> list[Array]:
    taps = real_values(weight).T
    offset = 0 if bias is None else real_values(bias)

    def advance(token: int, history: Array) -> tuple[Array, Array]:
        window = np.vstack([history, real_values(inputs[token])])
        output = (window[:: call.attributes["dilation"]] * taps).sum(axis=0) + offset
        if call.attributes["silu"]:
            output *= np.exp(-np.logaddexp(0, -output))
        return output, window[1:]

    return exact_recurrence(call, advance, state, initial_state_slots, state_slot_mapping, cu_seqlens_q)


CAUSAL_CONV1D = Op(
    "CausalConv1d",
    doc=(
        "A depthwise causal convolution along each sequence. `weight[:, kernel_size - 1]` multiplies the current "
        "token, and each column before it the token `dilation` further back. A state holds the last "
        "`history = (kernel_size - 1) * dilation` inputs, oldest first."
    ),
    inputs=(
        Tensor("input", ACTIVATION, (TOKENS, CHANNELS), "The step's tokens."),
        Tensor("weight", ACTIVATION, (CHANNELS, Dim("kernel_size", minimum=2)), "Each channel's kernel."),
        Tensor("state", STATE, POOL, "The pool of states."),
        INITIAL_STATE_SLOTS,
        STATE_SLOT_MAPPING,
        CU_SEQLENS_Q,
        Tensor("bias", ACTIVATION, (CHANNELS,), "Added before `silu`.", optional=True),
    ),
    outputs=(
        Tensor("output", ACTIVATION, (TOKENS, CHANNELS), "0 for a padding row."),
        Tensor("state_out", STATE, POOL, "`state`, written.", updates="state"),
    ),
    attributes=(
        flag("silu", 0, "1: an output `x` becomes `x * sigmoid(x)`."),
        Attribute("dilation", int, "The distance between the tokens that the kernel meets.", default=1, minimum=1),
    ),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_indices,
)

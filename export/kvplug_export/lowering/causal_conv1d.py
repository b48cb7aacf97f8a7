"""CausalConv1d as gathers from the step's inputs and the pool's."""

import onnx_ir as ir

from kvplug.graph.toolkit import FLOAT, Builder
from kvplug.ops.schema import Call
from kvplug_export.lowering.state_slots import StateSlots


def lower_causal_conv1d(
    op: Builder,
    call: Call,
    inputs: ir.Value,
    weight: ir.Value,
    state: ir.Value,
    initial_state_slots: ir.Value,
    state_slot_mapping: ir.Value,
    cu_seqlens_q: ir.Value,
    bias: ir.Value | None = None,
) -> list[ir.Value]:
    slots = StateSlots(op, state, initial_state_slots, state_slot_mapping, cu_seqlens_q)
    history = op.size(state, 1)
    rows = op("Concat", op.cast(inputs, FLOAT), op("Flatten", slots.readable, axis=2), axis=0)

    def inputs_near(tokens: ir.Value, offsets: ir.Value) -> ir.Value:
        """Return `[tokens, offsets, channels]`. An input from before a sequence's first token is in its state."""
        starts, initial = (op("Unsqueeze", value, [1]) for value in slots.origins(tokens))
        wanted = op("Add", op("Unsqueeze", tokens, [1]), offsets)
        state_end = op("Add", op.size(inputs, 0), op("Mul", op("Add", initial, 1), history))
        in_state = op("Add", state_end, op("Sub", wanted, starts))
        return op("Gather", rows, op("Where", op("Less", wanted, starts), in_state, wanted))

    tap_offsets = op("Sub", op("Mul", op.arange(op.size(weight, 1)), call.attributes["dilation"]), history)
    products = op("Mul", inputs_near(slots.tokens, tap_offsets), op("Transpose", op.cast(weight, FLOAT), perm=[1, 0]))
    output = op("ReduceSum", products, [1], keepdims=0)
    if bias is not None:
        output = op("Add", output, op.cast(bias, FLOAT))
    if call.attributes["silu"]:
        output = op("Mul", output, op("Sigmoid", output))

    states = inputs_near(slots.writers, op("Sub", op("Add", op.arange(history), 1), history))
    return slots.results(output, states, 2, ir.DataType.from_numpy(call.outputs[0].dtype))

"""GatedLinearAttention as a Loop over the tokens.

The loop carries one state. Writing the pool there would copy it for every token, so the states to be kept are formed
afterwards, from the updates `u` that the loop found.
"""

from typing import NamedTuple

import onnx_ir as ir

from kvplug.graph.toolkit import FLOAT, INT64, Builder
from kvplug.ops.gated_linear_attention import L2_EPSILON
from kvplug.ops.schema import Call
from kvplug_export.lowering.state_slots import StateSlots


class Terms(NamedTuple):
    """The op's inputs in float32, with `[tokens, value_heads]` as their first dimensions."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    log_decay: ir.Value
    beta: ir.Value | None


def lower_gated_linear_attention(
    op: Builder,
    call: Call,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    log_decay: ir.Value,
    state: ir.Value,
    initial_state_slots: ir.Value,
    state_slot_mapping: ir.Value,
    cu_seqlens_q: ir.Value,
    beta: ir.Value | None = None,
) -> list[ir.Value]:
    slots = StateSlots(op, state, initial_state_slots, state_slot_mapping, cu_seqlens_q)
    value_heads = op.size(value, 1)
    key_heads = op("Div", op.arange(value_heads), op("Div", value_heads, op.size(key, 1)))

    def for_value_heads(rows: ir.Value) -> ir.Value:
        rows = op.cast(rows, FLOAT)
        if call.attributes["l2_norm"]:
            rows = op("Div", rows, op("Sqrt", op("Add", op("ReduceSumSquare", rows, [2]), L2_EPSILON)))
        return op("Gather", rows, key_heads, axis=1)

    terms = Terms(for_value_heads(query), for_value_heads(key), op.cast(value, FLOAT), log_decay, beta)
    output, updates = _loop(op, slots, terms)
    if (scale := call.attributes["scale"]) is None:
        scale = op("Pow", op.cast(op.size(key, 2), FLOAT), -0.5)
    states = _written_states(op, slots, terms, updates)
    return slots.results(op("Mul", output, scale), states, 3, ir.DataType.from_numpy(call.outputs[0].dtype))


def _loop(op: Builder, slots: StateSlots, terms: Terms) -> list[ir.Value]:
    """Return each token's `S^T q` and `u`."""
    starts, initial = slots.origins(slots.tokens)
    is_first = op("Equal", starts, slots.tokens)
    decays = op("Exp", terms.log_decay)
    zeros = op("Gather", slots.readable, 0)
    token = ir.val(f"{zeros.name}.token", INT64, [])
    goes_on = ir.val(f"{zeros.name}.goes_on", ir.DataType.BOOL, [])
    carried = ir.val(f"{zeros.name}.state", FLOAT, [None] * 3)
    body = ir.Graph([token, goes_on, carried], [], nodes=[], name=f"{zeros.name}.body")

    def own(values: ir.Value, *new_axes: int) -> ir.Value:
        picked = op("Gather", values, token)
        return op("Unsqueeze", picked, [*new_axes]) if new_axes else picked

    with op.inside(body):
        state = op("Where", own(is_first), op("Gather", slots.readable, own(initial)), carried)
        state = op("Mul", state, own(decays, 1, 2))
        update = own(terms.value, 1)
        if terms.beta is not None:
            update = op("Mul", op("Sub", update, op("MatMul", own(terms.key, 1), state)), own(terms.beta, 1, 2))
        state = op("Add", state, op("Mul", own(terms.key, 2), update))
        results = [state, op("MatMul", own(terms.query, 1), state), update]
        still_goes_on = op("Identity", goes_on)
    still_goes_on.type = goes_on.type
    still_goes_on.shape = ir.Shape([])
    for result in results:
        result.type = ir.TensorType(FLOAT)
        result.shape = ir.Shape([None] * 3)
    body.outputs.extend([still_goes_on, *results])

    _, *stacked = op.many("Loop", 3, op("Squeeze", op.size(terms.value, 0)), True, zeros, body=body)
    return [op("Reshape", rows, op("Shape", terms.value), allowzero=1) for rows in stacked]


def _written_states(op: Builder, slots: StateSlots, terms: Terms, updates: ir.Value) -> ir.Value:
    """Return the state after each slot's writer: its initial state and each `k u^T` since, all decayed until then."""
    starts, initial = slots.origins(slots.writers)
    from_start = op("GreaterOrEqual", slots.tokens, op("Unsqueeze", starts, [1, 2]))
    until_writer = op("LessOrEqual", slots.tokens, op("Unsqueeze", slots.writers, [1, 2]))
    is_used = op("Unsqueeze", op("And", from_start, until_writer), [3])

    def used(rows: ir.Value) -> ir.Value:
        """Return `[slots, heads, tokens, size]`. Other tokens become 0, since a zero factor would not stop a NaN."""
        return op("Where", is_used, op("Transpose", rows, perm=[1, 0, 2]), 0.0)

    log_decays = used(op("Unsqueeze", terms.log_decay, [2]))
    decays = op("Exp", op("CumSum", log_decays, 2, exclusive=1, reverse=1))
    added = op("MatMul", op("Transpose", used(terms.key), perm=[0, 1, 3, 2]), op("Mul", used(updates), decays))
    kept = op("Mul", op("Gather", slots.readable, initial), op("Exp", op("ReduceSum", log_decays, [2])))
    return op("Add", kept, added)

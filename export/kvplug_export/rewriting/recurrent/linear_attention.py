"""The fused forms of linear attention: ONNX's and ONNX Runtime's `LinearAttention`, and `GatedDeltaNet`."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from kvplug.graph.toolkit import (
    FLOAT,
    Builder,
    Refusal,
    attribute,
    check_supported,
    name_of,
    operand,
    optional,
    present,
)
from kvplug_export.rewriting.analysis import Origin, State, Steps
from kvplug_export.rewriting.recurrent.layer import LINEAR, Recurrence, RecurrenceReport
from kvplug_export.rewriting.recurrent.options import check_bounds, check_defaults, choice
from kvplug_export.rewriting.recurrent.rows import to_rows

# Whether each rule has a decay, and whether it has a beta.
RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}
SHARED_ATTRIBUTES = {"update_rule", "scale", "chunk_size"}
GATES = {"none": "none", "softplus": "softplus", "qwen": "softplus", "sigmoid": "sigmoid", "kda": "sigmoid"}
# The indices of inputs. Both ops have the decay and beta at the same ones.
BOUNDS, DECAY, BETA = range(3, 6)
A_LOG, DT_BIAS = range(7, 9)


def read_linear_attention(state: State, steps: Steps) -> Recurrence:
    node = state.updater
    check_supported(node, {*SHARED_ATTRIBUTES, "q_num_heads", "kv_num_heads", "v_num_heads", "state_window"}, range(6))
    check_defaults(node, {"state_window": 0})
    state_heads, key_size, value_size = state.shape
    sources = [operand(node, index) for index in range(3)]
    sizes = key_size, key_size, value_size
    counts = [steps.first.shape(value)[-1] // size for value, size in zip(sources, sizes, strict=True)]
    # The op has a state for each output head, so query heads that share a state each get a copy.
    heads = max(counts[0], state_heads)
    key_heads = max(counts[:2])
    if any(heads % count for count in counts) or key_heads % min(counts[:2]):
        raise Refusal(node, f"has {counts} heads of queries, keys and values, which do not divide each other.")
    decay, beta = _gates(node, state_heads, steps)
    dtype = steps.first.spec(sources[0]).dtype

    def heads_of(op: Builder, value: ir.Value, size: Sequence[int], wanted: int, to: ir.DataType) -> ir.Value:
        count = steps.first.shape(value)[-1] // (size[0] if size else 1)
        rows = to_rows(op, value, [count, *size], to, steps)
        return rows if count == wanted else op("Gather", rows, np.arange(wanted) // (wanted // count), axis=1)

    def operands(op: Builder) -> Mapping[str, ir.Value]:
        value = heads_of(op, sources[2], [value_size], heads, dtype)
        given = {
            "query": heads_of(op, sources[0], [key_size], key_heads, dtype),
            "key": heads_of(op, sources[1], [key_size], key_heads, dtype),
            "value": value,
            "log_decay": _no_decay(op, value) if decay is None else heads_of(op, decay, [], heads, FLOAT),
        }
        return given if beta is None else given | {"beta": heads_of(op, beta, [], heads, FLOAT)}

    report = _report(node, (heads, key_size, value_size), l2_norm=0)
    return Recurrence(report, [*sources, *present([decay, beta])], operands, node.outputs[0], dtype)


def read_gated_delta_net(state: State, steps: Steps) -> Recurrence:
    node = state.updater
    options = {"gate_activation", "gate_lower_bound", "beta_activation", "qk_l2_norm", "state_update_capacity"}
    check_supported(node, SHARED_ATTRIBUTES | options, range(DT_BIAS + 1))
    check_defaults(node, {"state_update_capacity": 0})
    if (bounds := optional(node, BOUNDS)) is not None:
        check_bounds(node, bounds, steps)
    heads, value_size, key_size = state.shape
    sources = present(optional(node, index) for index in range(3))
    shape = steps.first.shape(sources[0])
    is_packed = len(sources) == 1
    key_heads = (shape[-1] - heads * value_size) // (2 * key_size) if is_packed else shape[-2]
    row_shapes = {"query": [key_heads, key_size], "key": [key_heads, key_size], "value": [heads, value_size]}
    decay, beta = _gates(node, heads, steps)
    gate = choice(node, "gate_activation", GATES, "none")
    squashes_beta = choice(node, "beta_activation", {"none": False, "sigmoid": True}, "none")
    if any(steps.origin(value) != Origin.CONSTANT for value in present(node.inputs[A_LOG:])):
        raise Refusal(node, "has an a_log or a dt_bias that is not constant.")
    dtype = steps.first.spec(sources[0]).dtype

    def log_decay(op: Builder, rows: ir.Value) -> ir.Value:
        if gate == "none":
            return rows
        rate = np.exp(steps.first.array(operand(node, A_LOG)))
        rows = op("Add", rows, steps.first.array(operand(node, DT_BIAS)))
        if gate == "softplus":
            return op("Mul", op("Softplus", rows), -rate)
        return op("Mul", op("Sigmoid", op("Mul", rows, rate)), attribute(node, "gate_lower_bound", -5.0))

    def operands(op: Builder) -> Mapping[str, ir.Value]:
        if is_packed:
            widths = [count * size for count, size in row_shapes.values()]
            parts = op.many("Split", 3, to_rows(op, sources[0], shape[-1:], dtype, steps), widths, axis=1)
            rows = [op("Reshape", part, [-1, *row]) for part, row in zip(parts, row_shapes.values(), strict=True)]
        else:
            rows = [
                to_rows(op, part, row, dtype, steps) for part, row in zip(sources, row_shapes.values(), strict=True)
            ]
        given = dict(zip(row_shapes, rows, strict=True))
        if decay is None:
            given["log_decay"] = _no_decay(op, given["value"])
        else:
            given["log_decay"] = log_decay(op, to_rows(op, decay, [heads], FLOAT, steps))
        if beta is not None:
            rates = to_rows(op, beta, [heads], FLOAT, steps)
            given["beta"] = op("Sigmoid", rates) if squashes_beta else rates
        return given

    report = _report(node, (heads, key_size, value_size), attribute(node, "qk_l2_norm", 0))
    return Recurrence(report, [*sources, *present([decay, beta])], operands, node.outputs[0], dtype)


def _gates(node: ir.Node, heads: int, steps: Steps) -> tuple[ir.Value | None, ir.Value | None]:
    """Return the decay and the beta, or None for one that the node's rule does not have."""
    has_decay, has_beta = choice(node, "update_rule", RULES, "gated_delta")
    decay = operand(node, DECAY) if has_decay else None
    if decay is not None and steps.first.spec(decay).size != steps.first.tokens * heads:
        raise Refusal(node, "has a decay for each channel, but the op has one for each head.")
    return decay, operand(node, BETA) if has_beta else None


def _no_decay(op: Builder, value: ir.Value) -> ir.Value:
    return op("Expand", 0.0, op("Shape", value, end=2))


def _report(node: ir.Node, slot_shape: tuple[int, int, int], l2_norm: int) -> RecurrenceReport:
    found = f"{node.op_type}, {attribute(node, 'update_rule', 'gated_delta')}"
    attributes = {"scale": attribute(node, "scale") or slot_shape[1] ** -0.5, "l2_norm": l2_norm}
    return RecurrenceReport(name_of(node), found, LINEAR, slot_shape, attributes)

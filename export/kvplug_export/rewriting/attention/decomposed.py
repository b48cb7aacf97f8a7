"""Attention in plain ops: `Softmax(q @ Concat(past, k)) @ Concat(past, v)`, with any scaling and masking between."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from kvplug.graph.toolkit import RESHAPES, Builder, Refusal, attribute, kind, name_of, operand
from kvplug_export.rewriting.analysis import Steps
from kvplug_export.rewriting.attention.chains import cached_operand, chain, factor
from kvplug_export.rewriting.attention.layer import Layer, LayerReport
from kvplug_export.rewriting.attention.scores import read_scores
from kvplug_export.rewriting.subgraphs import by_token


def read(node: ir.Node, steps: Steps) -> Layer | None:
    """Read the attention that ends in this MatMul, or return None if it is not the second matmul of one."""
    if len(steps.token_inputs(node)) != 2 or (values := cached_operand(operand(node, 1), steps)) is None:
        return None
    after = [link[0] for link in chain(operand(node, 0), steps)]
    if (softmax := next((item for item in after if kind(item) == "Softmax"), None)) is None:
        return None
    before = list(chain(operand(softmax, 0), steps))
    matmul = (before[-1][1] if before else operand(softmax, 0)).producer()
    if matmul is None or kind(matmul) != "MatMul":
        raise Refusal(softmax, "has an arbitrary mask or bias, which depends on the tokens.")
    if (keys := cached_operand(operand(matmul, 1), steps)) is None:
        raise Refusal(matmul, "does not take its keys straight from Concat(past, new).")

    # A scale that is applied to the queries becomes part of attention's own.
    query = operand(matmul, 0)
    gain = 1.0
    for item, source in chain(query, steps):
        if (number := factor(item, steps)) is None:
            break
        query = source
        gain *= number
    shape = steps.first.shape(query)
    heads = math.prod(shape[:-1]) // steps.first.tokens
    rank = len(steps.first.shape(softmax.outputs[0]))
    if attribute(softmax, "axis", -1) % rank != rank - 1 or keys.kv_heads != values.kv_heads:
        raise Refusal(softmax, "is not over the keys of each head.")
    if any(trace.shape(query)[-2:] != (trace.tokens, keys.size) for trace in steps.all):
        raise Refusal(matmul, f"has queries of shape {list(shape)}, which do not end in [tokens, head size].")

    gain *= keys.gain(steps, _broadcast(matmul, steps), "hsp")
    if values.gain(steps, _broadcast(node, steps), "hps") != 1:
        raise Refusal(node, "takes values that are scaled after their cache.")
    scale, window, softcap, sinks = read_scores(softmax, before[::-1], heads, steps)
    _check_probabilities(after[: after.index(softmax)], bool(sinks), steps)

    def operands(op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        heads_first = not steps.interface.by_batch
        return by_token(op, query, heads, keys.size, heads_first), keys.by_token(op), values.by_token(op)

    sizes = heads, keys.kv_heads, keys.size, values.size
    report = LayerReport(name_of(softmax), "MatMul, Softmax, MatMul", *sizes, gain * scale, window, softcap, sinks)
    return Layer(
        report, keys.cache, values.cache, [query, keys.new, values.new], operands, node.outputs[0], heads_first=True
    )


def _broadcast(matmul: ir.Node, steps: Steps) -> tuple[int, ...]:
    """Return the shape that a MatMul broadcasts its second input to, which can give each query head its KV head."""
    return *steps.first.shape(matmul.outputs[0])[:-2], *steps.first.shape(operand(matmul, 1))[-2:]


def _check_probabilities(nodes: Sequence[ir.Node], has_sinks: bool, steps: Steps) -> None:
    for node in nodes:
        is_guard = kind(node) == "Where" and kind(operand(node, 0).producer()) == "IsNaN"
        drops_sink = has_sinks and kind(node) == "Slice" and not steps.first.array(operand(node, 1)).any()
        if not (is_guard or drops_sink or kind(node) in {*RESHAPES, "Cast"} or factor(node, steps) == 1):
            raise Refusal(node, "changes attention's probabilities after the softmax.")

"""Attention in plain ops: `Softmax(q @ Concat(past, k)) @ Concat(past, v)`, with any scaling and masking between."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from kvplug.graph.nodes import Builder, Refusal, attribute, kind, name_of, operand
from kvplug_export.rewriting.analysis.interface import Cache
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.attention.chains import cached, chain, factor
from kvplug_export.rewriting.attention.layer import Layer, LayerReport, by_token
from kvplug_export.rewriting.attention.scores import read_scores
from kvplug_export.rewriting.op_kinds import RESHAPES


def read(node: ir.Node, caches: Mapping[ir.Value, Cache], steps: Steps) -> Layer | None:
    """`node` is a MatMul, and so perhaps the second of the two."""
    if len(steps.carriers(node)) != 2 or (values := cached(operand(node, 1), caches, steps)) is None:
        return None
    after = [link[0] for link in chain(operand(node, 0), steps)]
    if (softmax := next((item for item in after if kind(item) == "Softmax"), None)) is None:
        return None
    before = list(chain(operand(softmax, 0), steps))
    product = (before[-1][1] if before else operand(softmax, 0)).producer()
    if product is None or kind(product) != "MatMul":
        raise Refusal(softmax, "has an arbitrary mask or bias, which depends on the tokens.")
    if (keys := cached(operand(product, 1), caches, steps)) is None:
        raise Refusal(product, "does not take its keys straight from Concat(past, new).")

    query, gain = operand(product, 0), 1.0
    for item, carrier in chain(query, steps):
        if (number := factor(item, steps)) is None:
            break
        query, gain = carrier, gain * number
    shape = steps.first.shape(query)
    heads = math.prod(shape[:-1]) // steps.first.tokens
    rank = len(steps.first.shape(softmax.outputs[0]))
    if attribute(softmax, "axis", -1) % rank != rank - 1 or keys.kv_heads != values.kv_heads:
        raise Refusal(softmax, "is not over the keys of each head.")
    if any(trace.shape(query)[-2:] != (trace.tokens, keys.size) for trace in steps.all):
        raise Refusal(product, f"has queries of shape {list(shape)}, which do not end in [tokens, head size].")

    gain *= keys.gain(steps, _broadcast(product, steps), "hsp")
    if values.gain(steps, _broadcast(node, steps), "hps") != 1:
        raise Refusal(node, "takes values that are scaled after their cache.")
    scores = read_scores(softmax, before[::-1], heads, steps)
    _check_probabilities(after[: after.index(softmax)], bool(scores.sinks), steps)

    ranks = [len(steps.first.shape(item.new)) for item in (keys, values)]

    def operands(op: Builder, positions: ir.Value) -> Sequence[ir.Value]:
        queries = by_token(op, query, heads, keys.size, heads_first=True)
        return queries, keys.by_token(op, ranks[0]), values.by_token(op, ranks[1])

    sizes = heads, keys.kv_heads, keys.size, values.size
    report = LayerReport(name_of(softmax), "MatMul, Softmax, MatMul", *sizes, gain * scores.scale, *scores[1:])
    return Layer(report, keys.cache, values.cache, [query, keys.new, values.new], operands, node.outputs[0], True)


def _broadcast(product: ir.Node, steps: Steps) -> tuple[int, ...]:
    """The shape of its second input. Without a repeat, this is what gives each query head its KV head."""
    return *steps.first.shape(product.outputs[0])[:-2], *steps.first.shape(operand(product, 1))[-2:]


def _check_probabilities(nodes: Sequence[ir.Node], has_sinks: bool, steps: Steps) -> None:
    trace = steps.first
    for node in nodes:
        is_guard = kind(node) == "Where" and kind(operand(node, 0).producer()) == "IsNaN"
        drops_sink = has_sinks and kind(node) == "Slice" and not trace.array(operand(node, 1)).any()
        if not (is_guard or drops_sink or kind(node) in {*RESHAPES, "Cast"} or factor(node, steps) == 1):
            raise Refusal(node, "changes attention's probabilities after the softmax.")

"""What happens to `q·k` on its way to a softmax, found by passing numbers through those nodes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.nodes import Refusal, attribute, kind, operand
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import Origin, Trace
from kvplug_export.rewriting.attention.masks import HIDDEN, mask_array, read_window, unbiased
from kvplug_export.rewriting.op_kinds import RESHAPES

# In NumPy and not through the graph's own types: one float64 stands for all the scores, and nothing is rounded.
LINEAR: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Where": np.where,
}
FUNCTIONS: dict[str, Callable[..., Any]] = LINEAR | {
    "Tanh": np.tanh,
    "Max": lambda *arrays: reduce(np.maximum, arrays),
    "Min": lambda *arrays: reduce(np.minimum, arrays),
    "Clip": lambda scores, low=None, high=None: np.clip(scores, low, high),
}
SMALL, LARGE = 2.0**-30, 2.0**30
LOGITS = (-400.0, 1.0, 400.0)  # as wide as a mask of HIDDEN still hides


class Scores(NamedTuple):
    scale: float
    window: int
    softcap: float
    sinks: list[float]


def read_scores(softmax: ir.Node, links: Sequence[tuple[ir.Node, ir.Value]], heads: int, steps: Steps) -> Scores:
    """`links` are the nodes from the product to the softmax, each with its input that holds the scores."""
    nodes, sinks, is_shifted = [], list[float](), False
    for node, scores in links:
        if kind(node) in {*RESHAPES, "Cast"}:
            continue
        if _is_shift(node, steps):
            is_shifted = True
        elif kind(node) == "Concat" and not sinks and not is_shifted:
            sinks = _sinks(node, scores, heads, steps)
        elif kind(node) in (LINEAR if is_shifted else FUNCTIONS) and not sinks:
            nodes.append((node, scores))
        else:
            raise Refusal(node, "changes attention's scores in a way that is no scale, softcap, mask or sink.")

    def through(trace: Trace, score: float) -> Array:
        result = np.array(score)
        with np.errstate(all="ignore"):
            for node, scores in nodes:
                arrays = [
                    result if value is scores else None if value is None else _wide(mask_array(node, trace, value))
                    for value in node.inputs
                ]
                result = np.asarray(FUNCTIONS[kind(node)](*arrays))
        return result

    visible = {trace: unbiased(softmax, through(trace, 0)) for trace in steps.meant}
    window = read_window(softmax, steps, visible.__getitem__)

    first = steps.meant[0]
    scale = float(through(first, SMALL)[visible[first]].max()) / SMALL
    is_capped = any(kind(node) == "Tanh" for node, _ in nodes)
    softcap = float(through(first, LARGE)[visible[first]].max()) if is_capped else 0.0
    if not scale > 0:
        raise Refusal(softmax, f"scales its scores by {scale:.3g}, and only a positive scale can be expressed.")
    for trace in steps.meant:
        for logit in LOGITS:
            found = through(trace, logit / scale)
            expected = softcap * np.tanh(logit / softcap) if softcap else logit
            if not np.where(visible[trace], np.abs(found - expected) < 1e-5, found <= HIDDEN / 2).all():
                raise Refusal(softmax, "has scores that no one scale and softcap give at every head and position.")
    return Scores(scale, window, softcap, sinks)


def _wide(array: Array) -> Array:
    return array if array.dtype == bool else array.astype(np.float64)


def _is_shift(node: ir.Node, steps: Steps) -> bool:
    """`x - max(x)`, with one maximum for all the keys, which changes no softmax."""
    if kind(node) != "Sub" or len(steps.carriers(node)) != 2:
        return False
    largest = operand(node, 1)
    return kind(largest.producer()) == "ReduceMax" and steps.first.shape(largest)[-1:] in ((), (1,))


def _sinks(node: ir.Node, scores: ir.Value, heads: int, steps: Steps) -> list[float]:
    """One more column of scores, with a constant for each head."""
    column, rank = operand(node, len(node.inputs) - 1), len(steps.first.shape(scores))
    if len(node.inputs) == 2 and attribute(node, "axis") % rank == rank - 1 and steps.origin(column) < Origin.TOKENS:
        rows = np.concatenate([trace.array(column).reshape(heads, -1) for trace in steps.all], axis=1)
        if rows.shape[1] == sum(trace.tokens for trace in steps.all) and (rows == rows[:, :1]).all():
            return [float(sink) for sink in rows[:, 0]]
    raise Refusal(node, "adds scores that are not one constant sink for each head.")

"""Reading the scale, mask, softcap and sinks between `q·k` and its softmax, by passing numbers through the nodes."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import RESHAPES, Refusal, attribute, kind, operand
from kvplug_export.rewriting.analysis import Origin, Steps, Trace
from kvplug_export.rewriting.attention.masks import MASKED, mask_array, read_window, unbiased

# The nodes are run in NumPy and not in the graph's types: one float64 stands for all scores, and nothing is rounded.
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
# A score this small shows the scale, since a softcap is linear there. Its reciprocal shows the softcap.
TINY = 2.0**-30
# The scaled scores at which the result is checked: as far apart as adding MASKED still masks.
LOGITS = (-400.0, 1.0, 400.0)


def read_scores(
    softmax: ir.Node, links: Sequence[tuple[ir.Node, ir.Value]], heads: int, steps: Steps
) -> tuple[float, int, float, list[float]]:
    """Return the scale, window, softcap and sinks that are applied to the scores.

    `links` are the nodes from the matmul to the softmax, each with its input that holds the scores.
    """
    nodes = []
    sinks: list[float] = []
    is_shifted = False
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
                arrays = [result if value is scores else _input_array(node, trace, value) for value in node.inputs]
                result = np.asarray(FUNCTIONS[kind(node)](*arrays))
        return result

    visible = {trace: unbiased(softmax, through(trace, 0)) for trace in steps.supported}
    window = read_window(softmax, steps, visible.__getitem__)

    first = steps.supported[0]
    scale = float(through(first, TINY)[visible[first]].max()) / TINY
    is_capped = any(kind(node) == "Tanh" for node, _ in nodes)
    softcap = float(through(first, 1 / TINY)[visible[first]].max()) if is_capped else 0.0
    if not scale > 0:
        raise Refusal(softmax, f"scales its scores by {scale:.3g}, and only a positive scale can be expressed.")
    for trace in steps.supported:
        for logit in LOGITS:
            found = through(trace, logit / scale)
            expected = softcap * np.tanh(logit / softcap) if softcap else logit
            if not np.where(visible[trace], np.abs(found - expected) < 1e-5, found <= MASKED / 2).all():
                raise Refusal(softmax, "has scores that no one scale and softcap give at every head and position.")
    return scale, window, softcap, sinks


def _input_array(node: ir.Node, trace: Trace, value: ir.Value | None) -> Array | None:
    """Return the content of an input other than the scores, as booleans or float64, or None if it is absent."""
    if value is None:
        return None
    array = mask_array(node, trace, value)
    return array if array.dtype == bool else array.astype(np.float64)


def _is_shift(node: ir.Node, steps: Steps) -> bool:
    """Return whether the node is `x - max(x)` with one maximum for all the keys, which changes no softmax."""
    if kind(node) != "Sub" or len(steps.token_inputs(node)) != 2:
        return False
    largest = operand(node, 1)
    return kind(largest.producer()) == "ReduceMax" and steps.first.shape(largest)[-1:] in ((), (1,))


def _sinks(node: ir.Node, scores: ir.Value, heads: int, steps: Steps) -> list[float]:
    """Read the sinks from a Concat that adds one column of scores, with a constant for each head."""
    column = operand(node, len(node.inputs) - 1)
    rank = len(steps.first.shape(scores))
    if len(node.inputs) == 2 and attribute(node, "axis") % rank == rank - 1 and steps.origin(column) < Origin.TOKENS:
        rows = np.concatenate([trace.array(column).reshape(heads, -1) for trace in steps.all], axis=1)
        if rows.shape[1] == sum(trace.tokens for trace in steps.all) and (rows == rows[:, :1]).all():
            return [float(sink) for sink in rows[:, 0]]
    raise Refusal(node, "adds scores that are not one constant sink for each head.")

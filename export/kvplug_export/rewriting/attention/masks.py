"""Reading a mask by its numbers: it must be causal, with or without a window."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.nodes import Refusal, attribute, kind, operand, optional
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.analysis.trace import Origin, Trace

HIDDEN = -1e3  # a score with this added is as good as gone. Old models add -10,000.


def read_window(node: ir.Node, steps: Steps, visible: Callable[[Trace], Array]) -> int:
    """0 for none. `visible` gives the keys that each query of a step sees, to broadcast to `[..., tokens, total]`."""
    masks = {trace: visible(trace) for trace in steps.meant}
    far = steps.far
    seen = int(np.broadcast_to(masks[far], _full_shape(node, masks[far], far))[..., -1, :].sum(axis=-1).max())
    window = seen if seen < far.total else 0
    for trace, mask in masks.items():
        expected = band(trace, window)
        if wrong := np.argwhere(np.broadcast_to(mask, _full_shape(node, mask, trace)) != expected)[:1].tolist():
            *_, row, key = wrong[0]
            raise Refusal(
                node,
                f"has an arbitrary mask, which is neither causal nor a sliding window: position {trace.past + row} "
                f"{'does not see' if expected[row, key] else 'sees'} position {key}.",
            )
    return window


def check_diagonals(nodes: Sequence[ir.Node], steps: Steps) -> None:
    """A low diagonal that is counted from a step's first row cuts only steps longer than those that are read."""
    longest = max(trace.tokens for trace in steps.near)
    for node in nodes:
        if kind(node) != "Trilu" or (given := optional(node, 1)) is None or (diagonal := steps.constant(given)) is None:
            continue
        window = attribute(node, "upper", 1) - diagonal.item()
        is_by_row = all(trace.shape(operand(node, 0))[-2] == trace.tokens for trace in steps.all)
        if is_by_row and longest <= window < steps.far.total:
            raise Refusal(
                node,
                f"makes a window of {window} that holds within a prompt, but not for the tokens after it. "
                f"With --max-context {window} it has no effect.",
            )


def band(trace: Trace, window: int = 0) -> Array:
    """`[tokens, total]`: causal attention."""
    distance = trace.positions[:, None] - np.arange(trace.total)
    return np.asarray((distance >= 0) & (distance < (window or trace.total)))


def unbiased(node: ir.Node, bias: Array) -> Array:
    """Where a bias leaves the scores alone. Anywhere else it must hide them."""
    visible = np.asarray(bias == 0)
    if not (visible | (bias <= HIDDEN)).all():
        raise Refusal(node, "has a bias added to its scores, such as ALiBi. Only a causal mask can be expressed.")
    return visible


def mask_array(node: ir.Node, trace: Trace, mask: ir.Value) -> Array:
    """With one head, where the heads agree."""
    if trace.spec(mask).origin == Origin.TOKENS:
        raise Refusal(node, "has an arbitrary mask or bias, which depends on the tokens.")
    array = trace.array(mask)
    first = array[(slice(1),) * (array.ndim - 2)]
    return np.asarray(first if (array == first).all() else array)


def visible_in(node: ir.Node, trace: Trace, mask: ir.Value | None) -> Array:
    """What a fused attention's mask shows: it is either boolean or added to the scores."""
    if mask is None:
        return np.ones((1, 1), bool)
    array = mask_array(node, trace, mask)
    visible = array if array.dtype == bool else unbiased(node, array)
    return np.broadcast_to(visible, _full_shape(node, visible, trace))


def _full_shape(node: ir.Node, mask: Array, trace: Trace) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(mask.shape, (trace.tokens, trace.total))
    except ValueError:
        reason = f"has a mask of shape {list(mask.shape)} for {trace.tokens} queries and {trace.total} keys."
        raise Refusal(node, reason) from None

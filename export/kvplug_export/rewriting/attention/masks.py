"""Reading an attention mask from its values. It must be causal, with or without a sliding window."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.toolkit import Refusal, attribute, kind, operand, optional
from kvplug_export.rewriting.analysis import Origin, Steps, Trace

MASKED = -1e3  # adding this or less masks a score. Old models add -10,000.


def read_window(node: ir.Node, steps: Steps, visible: Callable[[Trace], Array]) -> int:
    """Return the mask's sliding window, or 0 for none. Refuse any other mask.

    `visible` returns the keys that each query of a step sees, in a shape that broadcasts to `[..., tokens, total]`.
    """
    masks = {trace: _broadcast(node, visible(trace), trace) for trace in steps.supported}
    seen_by_last = int(masks[steps.far][..., -1, :].sum(axis=-1).max())
    window = seen_by_last if seen_by_last < steps.far.total else 0
    for trace, mask in masks.items():
        expected = causal_mask(trace, window)
        if wrong := np.argwhere(mask != expected)[:1].tolist():
            *_, row, key = wrong[0]
            raise Refusal(
                node,
                f"has an arbitrary mask, which is neither causal nor a sliding window: position {trace.past + row} "
                f"{'does not see' if expected[row, key] else 'sees'} position {key}.",
            )
    return window


def check_diagonals(nodes: Sequence[ir.Node], steps: Steps) -> None:
    """Refuse a Trilu that makes a window only within a step. The traced steps are too short to show it."""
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


def causal_mask(trace: Trace, window: int = 0) -> Array:
    """Return the `[tokens, total]` mask of causal attention."""
    distance = trace.positions[:, None] - np.arange(trace.total)
    return np.asarray((distance >= 0) & (distance < (window or trace.total)))


def unbiased(node: ir.Node, bias: Array) -> Array:
    """Return where an additive mask leaves the scores alone. Anywhere else it must mask them."""
    visible = np.asarray(bias == 0)
    if not (visible | (bias <= MASKED)).all():
        raise Refusal(node, "has a bias added to its scores, such as ALiBi. Only a causal mask can be expressed.")
    return visible


def mask_array(node: ir.Node, trace: Trace, mask: ir.Value) -> Array:
    """Return a mask's content in one step, reduced to one head if the heads agree."""
    if trace.spec(mask).origin == Origin.TOKENS:
        raise Refusal(node, "has an arbitrary mask or bias, which depends on the tokens.")
    array = trace.array(mask)
    first = array[(slice(1),) * (array.ndim - 2)]
    return np.asarray(first if (array == first).all() else array)


def visible_in(node: ir.Node, trace: Trace, mask: ir.Value | None) -> Array:
    """Return the keys that a fused attention's mask shows, whether it is boolean or additive."""
    if mask is None:
        return np.ones((1, 1), bool)
    array = mask_array(node, trace, mask)
    return _broadcast(node, array if array.dtype == bool else unbiased(node, array), trace)


def _broadcast(node: ir.Node, mask: Array, trace: Trace) -> Array:
    try:
        return np.broadcast_to(mask, np.broadcast_shapes(mask.shape, (trace.tokens, trace.total)))
    except ValueError:
        reason = f"has a mask of shape {list(mask.shape)} for {trace.tokens} queries and {trace.total} keys."
        raise Refusal(node, reason) from None

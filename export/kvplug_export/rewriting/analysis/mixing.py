"""Outside attention, each token must keep to itself: in a packed step its neighbours belong to other sequences."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from kvplug.graph.nodes import MICROSOFT, Refusal, attribute, kind, operand, optional, present
from kvplug_export.rewriting.analysis.steps import Steps
from kvplug_export.rewriting.op_kinds import EXPERTS, PRODUCTS, REDUCTIONS, RESHAPES

ELEMENTWISE = """
    Abs Add And BitShift BitwiseAnd BitwiseOr Cast Ceil Celu Clip Cos DequantizeLinear Div Elu Equal Erf Exp
    Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean
    Min Mish Mod Mul Neg Not Or Pow PRelu QuantizeLinear Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign
    Sqrt Sub Sum Swish Tanh Where Xor
""".split()  # noqa: SIM905
# These mix tokens only if their result has no axis of tokens, or has two.
PLAIN = {*ELEMENTWISE, *PRODUCTS, *REDUCTIONS, *RESHAPES, *EXPERTS, MICROSOFT + "GatherBlockQuantized"}
PLAIN |= {"Transpose", "Expand", "Tile", "ConstantOfShape", "OneHot", "ArgMax", "ArgMin", "RotaryEmbedding"}
# These work along the `axis` of their first input, whose default is given.
ALONG = dict.fromkeys(("Concat", "Split", "Gather", "GatherElements", "ScatterElements"), 0)
ALONG |= dict.fromkeys(("Softmax", "LogSoftmax", "TopK", "LpNormalization"), -1)
NORMS = {"LayerNormalization", "RMSNormalization"}

MIXES = (
    "mixes the tokens of a step outside attention, so one sequence's logits would depend on its neighbours. "
    "If that is LongRoPE, --max-context can keep the model below the length at which it changes."
)


def token_axis(node: ir.Node, value: ir.Value, steps: Steps) -> int | None:
    """The one axis of `value` that grows with the step. `node` is blamed if its shape varies in any other way."""
    sizes = list(zip(*(trace.shape(value) for trace in steps.all), strict=False))
    axes = [axis for axis, found in enumerate(sizes) if len(set(found)) > 1]
    if not axes:
        return None
    if len(axes) > 1 or len({size / trace.tokens for size, trace in zip(sizes[axes[0]], steps.all, strict=True)}) > 1:
        raise Refusal(node, MIXES)
    return axes[0]


def check_keeps_tokens_apart(node: ir.Node, inputs: Sequence[ir.Value], steps: Steps) -> None:
    """`inputs` are those of its own that stay, and are data."""
    outputs = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    axes = {value: token_axis(node, value, steps) for value in (*inputs, *outputs)}
    if all(axis is None for axis in axes.values()):
        return
    first = axes.get(operand(node, 0))
    worked = _worked_axes(node, steps)
    # Its scale and zero point get an axis of tokens later.
    results = outputs[:1] if kind(node) == "DynamicQuantizeLinear" else outputs
    if first in worked or any(axes[value] is None for value in results):
        raise Refusal(node, MIXES)
    _rounds(node, inputs, steps)
    if kind(node) == "Einsum" and len(_token_letters(node, steps)) > 1:
        raise Refusal(node, MIXES)


def _rounds(node: ir.Node, inputs: Sequence[ir.Value], steps: Steps) -> set[int]:
    """How many times its output's axis of tokens runs through them, if it is tiled or merged with others.

    The set is empty if the node only spreads a constant along that axis.
    """
    trace, found = steps.first, set[int]()
    for value in inputs:
        if (axis := token_axis(node, value, steps)) is None:
            continue
        if (maker := value.producer()) is None or trace.shape(value)[axis] == trace.tokens:
            found.add(1)
        else:
            found |= _rounds(maker, present(maker.inputs), steps)
    if len(found) > 1:
        raise Refusal(node, MIXES)
    if found and kind(node) == "Tile":
        return {found.pop() * int(trace.array(operand(node, 1))[token_axis(node, node.outputs[0], steps)])}
    if found and kind(node) in RESHAPES:
        old, new = operand(node, 0), node.outputs[0]
        before, after = (math.prod(trace.shape(value)[: token_axis(node, value, steps)]) for value in (old, new))
        rounds, rest = divmod(found.pop() * before, after)
        if rest or trace.shape(new)[token_axis(node, new, steps) or 0] % (rounds * trace.tokens):
            raise Refusal(node, MIXES)
        return {rounds}
    return found


def _token_letters(einsum: ir.Node, steps: Steps) -> set[str]:
    terms = attribute(einsum, "equation").replace(" ", "").partition("->")[0].split(",")
    return {
        term.replace("...", "." * (len(steps.first.shape(value)) - len(term) + 3))[axis]
        for term, value in zip(terms, present(einsum.inputs), strict=True)
        if (axis := token_axis(einsum, value, steps)) is not None
    }


def _worked_axes(node: ir.Node, steps: Steps) -> Sequence[int]:
    """The axes of its first input along which it moves or combines elements."""
    trace, data = steps.first, operand(node, 0)
    rank = len(trace.shape(data))
    if kind(node) in PLAIN:
        return ()
    if kind(node) in ALONG:
        return [attribute(node, "axis", ALONG[kind(node)]) % rank]
    if kind(node) in NORMS:
        return range(attribute(node, "axis", -1) % rank, rank)
    if kind(node) == "DynamicQuantizeLinear":
        return [rank - 1]
    if kind(node) == "GatherND":
        start = attribute(node, "batch_dims", 0)
        return range(start, start + trace.shape(operand(node, 1))[-1])
    if kind(node) == "CumSum":
        return [trace.array(operand(node, 1)).item() % rank]
    if kind(node) == "Slice":
        # Whatever follows the step's length must be taken whole, and in order.
        axis, strides = token_axis(node, node.outputs[0], steps), optional(node, 4)
        if axis is not None and any(item.shape(data)[axis] != item.shape(node.outputs[0])[axis] for item in steps.all):
            raise Refusal(node, "picks rows by their place in the step, which for packed tokens is not their position.")
        if strides is None:
            return ()
        named = range(rank) if (given := optional(node, 3)) is None else trace.array(given)
        return [axis % rank for axis, stride in zip(named, trace.array(strides), strict=False) if stride != 1]
    raise Refusal(node, "is not known to keep the tokens of a step apart, and only attention may mix them.")

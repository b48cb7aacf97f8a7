"""An RMS norm's seven nodes become one, which also takes the sum with the residual before it."""

from kvplug.graph.nodes import MICROSOFT, Builder, maker_of
from kvplug.graph.passes.fusion.patterns import Op, each, stand_in


def fuse_norms(op: Builder) -> None:
    for node, result in each(op.graph, "Mul"):
        scaled, gain = result.inputs
        if not (gain.is_constant and gain.is_float and len(gain.shape) == 1 and (found := _normed(scaled))):
            continue
        rows, epsilon = found
        if rows.shape[-1:] != gain.shape:
            continue
        if _is_residual_sum(rows):
            # Where the sum was, so that it still comes before all its readers.
            with op.before(maker_of(rows.value)):
                terms = (term.value for term in rows.inputs)
                normed, mean, deviation, total = op.many(
                    MICROSOFT + "SkipSimplifiedLayerNormalization", 4, *terms, gain.value, epsilon=epsilon
                )
            mean.name = deviation.name = ""
            stand_in(rows, total)
        else:
            with op.before(node):
                normed = op("SimplifiedLayerNormalization", rows.value, gain.value, epsilon=epsilon, axis=-1)
        stand_in(result, normed)


def _normed(scaled: Op) -> tuple[Op, float] | None:
    """The rows and the epsilon."""
    match scaled:
        case Op("Mul", [rows, Op("Reciprocal", [Op("Sqrt", [square])]) | Op("Pow", [square, Op(content=-0.5)])]) | Op(
            "Div", [rows, Op("Sqrt", [square])]
        ):
            match square:
                case Op("Add", [Op("ReduceMean", [power, Op(content=[-1])]) as mean, Op(content=float(epsilon))]):
                    is_square = power.kind == "Pow" and power.inputs[0] == rows and power.inputs[1].content == 2
                    return (rows, epsilon) if is_square and mean.attribute("keepdims", 1) else None
    return None


def _is_residual_sum(rows: Op) -> bool:
    is_known = len(rows.shape) == 3 and None not in rows.shape
    return rows.kind == "Add" and is_known and all(term.shape == rows.shape for term in rows.inputs)

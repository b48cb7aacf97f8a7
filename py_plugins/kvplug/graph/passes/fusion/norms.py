"""Fusing an RMS norm's seven nodes into one, which also takes the residual sum before it."""

from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.toolkit import MICROSOFT, Builder


def fuse_rms_norms(op: Builder) -> None:
    for result in find(op.graph, "Mul"):
        scaled, weight = result.inputs
        if not (weight.is_constant and weight.is_float and len(weight.shape) == 1 and (found := match_norm(scaled))):
            continue
        rows, epsilon = found
        if rows.shape[-1:] != weight.shape:
            continue
        if _is_residual_sum(rows):
            # The node goes where the sum was, so that it still comes before all the sum's readers.
            with op.before(rows.node):
                terms = (term.value for term in rows.inputs)
                normed, mean, deviation, total = op.many(
                    MICROSOFT + "SkipSimplifiedLayerNormalization", 4, *terms, weight.value, epsilon=epsilon
                )
            mean.name = deviation.name = ""
            rows.replace_with(total)
        else:
            with op.before(result.node):
                normed = op("SimplifiedLayerNormalization", rows.value, weight.value, epsilon=epsilon, axis=-1)
        result.replace_with(normed)


def match_norm(scaled: Expr) -> tuple[Expr, float] | None:
    """Match `rows / sqrt(mean(rows ** 2) + epsilon)`, and return the rows and the epsilon."""
    match scaled:
        case (
            Expr("Mul", [rows, Expr("Reciprocal", [Expr("Sqrt", [variance])])])
            | Expr("Mul", [rows, Expr("Pow", [variance, Expr(content=-0.5)])])
            | Expr("Div", [rows, Expr("Sqrt", [variance])])
        ):
            match variance:
                case Expr(
                    "Add",
                    [
                        Expr("ReduceMean", [Expr("Pow", [base, Expr(content=2)]), Expr(content=[-1])]) as mean,
                        Expr(content=float(epsilon)),
                    ],
                ) if base == rows and mean.attribute("keepdims", 1):
                    return rows, epsilon
    return None


def _is_residual_sum(rows: Expr) -> bool:
    has_shape = len(rows.shape) == 3 and None not in rows.shape
    return rows.kind == "Add" and has_shape and all(term.shape == rows.shape for term in rows.inputs)

"""Finding a product with a constant matrix, and what surrounds it: its norm, its bias and its residual."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from kvplug.graph.passes.fusion.norms import Norm, match_rms_norm
from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.passes.matmuls.matrices import Matrix, matrices_of, nbits_matrix
from kvplug.graph.toolkit import FLOAT_MATMULS, MATMUL_NBITS, kind, matmul_weight, optional

PRODUCTS = (*FLOAT_MATMULS, MATMUL_NBITS)


@dataclass(frozen=True)
class Product:
    """`result` is `rows @ matrix + bias`."""

    result: Expr
    rows: Expr
    matrix: Matrix
    bias: ir.Value | None  # a vector

    @property
    def norm(self) -> Norm | None:
        """The RMS norm whose result the rows are."""
        norm = match_rms_norm(self.rows.before_reshapes)
        return norm if norm and norm.weight.shape == [self.matrix.inputs] else None

    @property
    def activations(self) -> object:
        """What is equal for products that can share their prepared rows."""
        return self.rows, self.matrix.inputs, self.matrix.may_round_activations


def product_of(result: Expr) -> Product | None:
    """Match a product, or the sum of one and its bias."""
    match result:
        case Expr("Add", [source, bias]) if bias.is_constant:
            product = product_of(source)
            if product is None or product.bias is not None or bias.shape != [product.matrix.outputs]:
                return None
            return replace(product, result=result, bias=bias.value)
    if result.kind not in PRODUCTS or (rows := optional(result.node, 0)) is None:
        return None
    if result.kind == MATMUL_NBITS:
        matrix = nbits_matrix(result.node)
    else:
        matrix = next(iter(matrices_of(matmul_weight(result.node), rank=2)), None)
    addend = optional(result.node, 5 if result.kind == MATMUL_NBITS else 2)
    if matrix is None or (addend is not None and not _is_bias(Expr(addend), matrix)):
        return None
    width = Expr(rows).shape[-1:]
    is_wrong = width and isinstance(width[0], int) and width[0] != matrix.inputs  # ONNX Runtime will say so
    return None if is_wrong else Product(result, Expr(rows), matrix, addend)


def _is_bias(addend: Expr, matrix: Matrix) -> bool:
    return addend.is_constant and addend.shape == [matrix.outputs]


def only_reader(result: Expr, op_type: str) -> Expr | None:
    """Return the result of the one node that reads a value, if that is of this type."""
    if result.value.is_graph_output() or len(result.value.uses()) != 1:
        return None
    (reader,) = result.value.consumers()
    return Expr(reader.outputs[0]) if kind(reader) == op_type and reader.graph is result.value.graph else None


def with_bias(product: Product) -> Product:
    total = only_reader(product.result, "Add")
    return (total and product_of(total)) or product


def with_residual(result: Expr) -> tuple[Expr, Expr | None]:
    """Return the sum of a result and a tensor of the same shape, and that tensor. Without one, return the result."""
    total = only_reader(result, "Add")
    if total is None or not result.shape or None in result.shape:
        return result, None
    (other,) = (term for term in total.inputs if term != result)
    return (total, other) if other.shape == result.shape else (result, None)

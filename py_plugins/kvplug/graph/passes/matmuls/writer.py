"""Adding the nodes of kvplug/ops/cpu. They take and give two axes, so reshapes connect them to the rest."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.passes.matmuls.matrices import Matrix
from kvplug.graph.toolkit import FLOAT, Builder
from kvplug.ops.cpu import CPU_DOMAIN


class Writer:
    def __init__(self, graph: ir.Graph, threads: int) -> None:
        self.graph = graph
        self.op = Builder(graph)
        self.threads = threads
        self.matrices: dict[Matrix, bool] = {}  # each with whether it is multiplied, and not only looked up
        self._numbers: dict[Matrix, int] = {}
        self._flattened: list[tuple[ir.Value, int]] = []
        self._widths: dict[ir.Value, int] = {}

    def add(self, op_type: str, matrices: Sequence[Matrix], outputs: int, *inputs: ir.Value, **more: Any) -> ir.Value:
        """Add a node whose result has rows of `outputs` values."""
        for matrix in matrices:
            self.matrices[matrix] = self.matrices.get(matrix, False) or op_type != "Embedding"
        numbers = [self._numbers.setdefault(matrix, len(self._numbers)) for matrix in matrices]
        attributes = {"matrices": numbers, "outputs": outputs, "threads": self.threads, **more}
        result = self.op(f"{CPU_DOMAIN}.{op_type}", *inputs, **attributes)
        result.type = ir.TensorType(FLOAT)
        self._widths[result] = outputs
        return result

    def flat(self, value: ir.Value, width: int) -> ir.Value:
        """Return the value as `[rows, width]`."""
        result = self.op("Reshape", value, [-1, width])
        self._flattened.append((result, width))
        return result

    def replace(self, old: Expr, new: ir.Value, like: Expr) -> None:
        """Give `new` the shape and the readers of `old`, whose axes before the last are those of `like`."""
        shape = [size if isinstance(size, int) else -1 for size in old.shape]
        if shape and shape.count(-1) <= 1 and all(shape):
            old.replace_with(self.op("Reshape", new, shape))
        else:
            old.replace_with(self.op.reshape(new, self.op("Shape", like.value, end=-1), self.op.size(new, 1)))

    def drop_reshapes(self) -> None:
        """Let each node read the first value that has its rows: another of these nodes' results, or one reshape."""
        for result, width in self._flattened:
            if result.uses():
                source = Expr(result).before_reshapes
                if self._widths.get(source.value) == width or source.shape[1:] == [width]:
                    result.replace_all_uses_with(source.value)
                else:
                    Expr(result).node.replace_input_with(0, source.value)
        # A reshape that ends the graph would copy the logits.
        for output in map(Expr, list(self.graph.outputs)):
            rows = output.before_reshapes.value
            if rows in self._widths and output.shape[1:] == [self._widths[rows]] and not rows.is_graph_output():
                output.replace_with(rows)

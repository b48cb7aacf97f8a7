"""The node builder that every graph pass, the rewriter and the lowering use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.graph.toolkit.nodes import Refusal, replace_value


class Builder:
    """Adds nodes to a graph: `op("Add", x, 1.0)` adds one and returns its output.

    Nodes go at the end of the graph, except inside `before` and `after`. Numbers, lists and arrays become initializers:
    a Python float is float32, and anything else has the type that NumPy gives it.

    onnxscript's GraphBuilder is not used because it can only append, and because loading a model would import it.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        # The graph may hold an earlier builder's names.
        names = [name for node in graph.all_nodes() for name in (node.name, *(value.name for value in node.outputs))]
        taken = {str(name).partition(".")[0] for name in (*graph.initializers, *names)}
        self._prefix = next(prefix for n in count() if (prefix := f"kvplug{n or ''}") not in taken)
        self._numbers = count()
        self._constants: dict[object, ir.Value] = {}
        self._destination: ir.Graph | list[ir.Node] = graph

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.many(op, 1, *inputs, **attributes)[0]

    def many(self, op: str, outputs: int, /, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        """Add a node with this many outputs. `op` may start with a domain and a dot."""
        domain, _, op_type = op.rpartition(".")
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=self._name(op_type))
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}.{index}"
        self._destination.append(node)
        return node.outputs

    def constant(self, content: Any) -> ir.Value:
        """Return an initializer with this content. Equal constants share one."""
        array = np.asarray(content, np.float32 if type(content) is float else None)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self.initializer(ir.tensor(array.copy()))
        return self._constants[key]

    def initializer(self, tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
        tensor.name = name or self._name("constant")
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, to: ir.DataType, current: ir.DataType | None = None) -> ir.Value:
        """Cast a value unless it has that type. Pass its `current` type where the graph does not record it."""
        if (current or value.dtype) == to:
            return value
        result = self("Cast", value, to=to)
        result.type = ir.TensorType(to)
        return result

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """Return the size of one axis, as a tensor of one element."""
        return self("Shape", value, start=axis, end=axis + 1)

    def arange(self, size: ir.Value) -> ir.Value:
        """Return 0, 1, ... up to a `size` of one element."""
        return self("Range", 0, self("Squeeze", size), 1)

    def reshape(self, value: ir.Value, *sizes: ir.Value | int) -> ir.Value:
        """Reshape to sizes that are numbers or computed, and may be zero."""
        shape = self("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)
        return self("Reshape", value, shape, allowzero=1)

    def before(self, node: ir.Node) -> AbstractContextManager[list[ir.Node]]:
        """Put the nodes that are added in this block before `node`."""
        return self._placed_by(partial(self.graph.insert_before, node))

    def after(self, value: ir.Value) -> AbstractContextManager[list[ir.Node]]:
        """Put the nodes that are added in this block as early as `value` exists, which may be in a subgraph."""
        graph = value.graph
        assert isinstance(graph, ir.Graph)
        if (producer := value.producer()) is None:
            return self._placed_by(partial(graph.insert_before, graph[0]))
        return self._placed_by(partial(graph.insert_after, producer))

    def inside(self, body: ir.Graph) -> AbstractContextManager[list[ir.Node]]:
        """Put the nodes that are added in this block at the end of a subgraph. Constants stay in the outer graph."""
        return self._placed_by(body.extend)

    def substitute(self, node: ir.Node, build: Callable[[], Sequence[ir.Value | None]]) -> list[ir.Node]:
        """Replace a node's outputs with the values that `build` returns, remove it, and return the added nodes."""
        with self.before(node) as added:
            outputs = build()
        for index, old in enumerate(node.outputs):
            if index < len(outputs) and (new := outputs[index]) is not None:
                replace_value(old, new)
            elif old.uses() or old.is_graph_output():
                raise Refusal(node, f"has its output {index} in use, which kvplug does not reproduce.")
        self.graph.remove(node, safe=True)
        return added

    @contextmanager
    def _placed_by(self, insert: Callable[[list[ir.Node]], None]) -> Iterator[list[ir.Node]]:
        self._destination = added = list[ir.Node]()
        try:
            yield added
        finally:
            self._destination = self.graph
            insert(added)

    def _name(self, what: str) -> str:
        return f"{self._prefix}.{what}_{next(self._numbers)}"

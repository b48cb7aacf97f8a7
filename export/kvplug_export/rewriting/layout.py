"""Converting the source graph's tensors to the layout that kvplug's ops take."""

import onnx_ir as ir

from kvplug.graph.builder import Builder


def by_token(op: Builder, value: ir.Value, heads: int, size: int, heads_first: bool = False) -> ir.Value:
    """Return one sequence's queries, keys or values as `[tokens, heads, size]`."""
    if heads_first:
        return op("Transpose", op("Reshape", value, [heads, -1, size]), perm=[1, 0, 2])
    return op("Reshape", value, [-1, heads, size])

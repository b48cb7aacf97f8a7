"""Putting kvplug's own matrix product in place of MatMul, Gemm and MatMulNBits, for the CPU provider.

The weights leave the graph. Each node names its matrices by their place in the list that `use_packed_matmuls` returns,
and kvplug/ort/matrices.py packs those for the session. As in fusion, a rule only moves a value's readers, and what it
matched is removed once nothing reads it.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.graph.passes.matmuls.decoder_layers import fuse_decoder_layers
from kvplug.graph.passes.matmuls.experts import use_routed_products
from kvplug.graph.passes.matmuls.layers import fuse_gated_mlps, fuse_qkv_projections, use_embeddings, use_linears
from kvplug.graph.passes.matmuls.matrices import Matrix, Part
from kvplug.graph.passes.matmuls.writer import Writer
from kvplug.ops.cpu import CPU_DOMAIN

__all__ = ["Matrix", "Part", "use_packed_matmuls"]


def use_packed_matmuls(model: ir.Model, threads: int) -> dict[Matrix, bool]:
    """Change a model that computes in float32, in place. Return its matrices, each with whether it is multiplied."""
    writer = Writer(model.graph, threads)
    for rule in (use_routed_products, use_embeddings, fuse_gated_mlps, fuse_qkv_projections):
        rule(writer)
    RemoveUnusedNodesPass()(model)
    use_linears(writer)
    writer.drop_reshapes()
    RemoveUnusedNodesPass()(model)
    fuse_decoder_layers(writer)
    RemoveUnusedNodesPass()(model)
    model.opset_imports[CPU_DOMAIN] = 1
    return writer.matrices

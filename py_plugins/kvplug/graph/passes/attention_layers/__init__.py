"""Fusing each attention layer into one node of ops/fused, for the GPU back ends.

Whatever is not matched stays as it is: a norm or a rotation in front of the fused node, or a whole layer in its stored
ops. Matched nodes are only removed once nothing reads them.
"""

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, RemoveUnusedNodesPass

from kvplug.graph.passes.attention_layers.fuser import Fuser
from kvplug.graph.passes.attention_layers.key_value import fuse_key_value_layer, fuse_shared_cache_layer
from kvplug.graph.passes.attention_layers.latent import fuse_latent_layer
from kvplug.graph.passes.fusion import is_damaged
from kvplug.graph.toolkit import kind, operand
from kvplug.ops.schema import DOMAIN, FUSED_DOMAIN


def fuse_attention_layers(model: ir.Model) -> None:
    """Fuse the layers, in place. External weights stay in their file.

    It must come before other fusions, since it reads norms and rotations from standard ops.
    """
    if not _writes(model) or is_damaged(model):
        return
    # A rewritten graph looks its angles up anew for the queries and the keys of every layer.
    CommonSubexpressionEliminationPass()(model)
    writes = _writes(model)
    fuser = Fuser(model, writes)
    for write in writes:
        if not (written := fuser.call_of(write)):
            continue
        if not written.attributes["has_value"]:
            fuse_latent_layer(fuser, write, written)
            continue
        further_readers = fuser.readers(write)[1:]
        fuse_key_value_layer(fuser, write, written)
        for reader in further_readers:
            fuse_shared_cache_layer(fuser, reader, operand(write, 2), written)
    RemoveUnusedNodesPass()(model)
    # A schedule or a table is made before the first layer to be fused, and a layer that shares it may come earlier.
    model.graph.sort()
    model.opset_imports.setdefault(FUSED_DOMAIN, 1)


def _writes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if kind(node) == f"{DOMAIN}.ReshapeAndCache"]

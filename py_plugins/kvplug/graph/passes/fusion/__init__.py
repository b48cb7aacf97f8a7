"""Op fusion for the CPU provider, into ops that ONNX Runtime 1.20 already has.

A rule adds nodes and moves a value's readers over to them. The nodes that it matched are only removed once nothing
reads them, so a tensor that someone has made an output keeps its value.
"""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.graph.passes.fusion.logit_rows import gather_logit_rows_early
from kvplug.graph.passes.fusion.moves import cancel_transposes, drop_identity_casts, merge_reshapes
from kvplug.graph.passes.fusion.norms import fuse_rms_norms
from kvplug.graph.passes.fusion.projections import pack_qkv_projections
from kvplug.graph.passes.fusion.rotary import fuse_rotary_embeddings
from kvplug.graph.toolkit import CONTRIB_DOMAIN, Builder, present

RULES = (
    drop_identity_casts,
    gather_logit_rows_early,
    fuse_rms_norms,
    fuse_rotary_embeddings,
    cancel_transposes,
    pack_qkv_projections,
    merge_reshapes,
)


def fuse(model: ir.Model) -> None:
    """Apply the rules in order, in place. External weights stay in their file."""
    if any(map(_is_damaged, model.graph)):
        return  # ONNX Runtime will name the node
    op = Builder(model.graph)
    for rule in RULES:
        rule(op)
    RemoveUnusedNodesPass()(model)
    model.opset_imports.setdefault(CONTRIB_DOMAIN, 1)


def _is_damaged(node: ir.Node) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return not node.outputs
    schema = onnx.defs.get_schema(node.op_type, node.domain)
    return not (node.outputs and schema.min_input <= len(present(node.inputs)) <= schema.max_input)

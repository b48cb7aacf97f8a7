"""Making an exported model cheaper for the CPU provider, with ops that ONNX Runtime 1.20 already has.

A rule adds nodes and moves a value's readers over to them. What it matched is only removed once nothing reads it, so
a tensor that someone has made an output keeps its value. What no rule knows stays as it is.
"""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.graph.nodes import MICROSOFT, Builder, present
from kvplug.graph.passes.fusion.moves import cancel_transposes, drop_idle_casts, join_reshapes
from kvplug.graph.passes.fusion.norms import fuse_norms
from kvplug.graph.passes.fusion.projections import pack_projections
from kvplug.graph.passes.fusion.rotary import fuse_rotations
from kvplug.graph.passes.fusion.rows import pick_rows_early


def fuse(model: ir.Model) -> None:
    """Change `model` in place. External weights stay in their file."""
    if any(map(_is_damaged, model.graph)):
        return  # ONNX Runtime will name the node
    op = Builder(model.graph)
    for rule in (
        drop_idle_casts,
        pick_rows_early,
        fuse_norms,
        fuse_rotations,
        cancel_transposes,
        pack_projections,
        join_reshapes,
    ):
        rule(op)
    RemoveUnusedNodesPass()(model)
    model.opset_imports.setdefault(MICROSOFT.removesuffix("."), 1)


def _is_damaged(node: ir.Node) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return not node.outputs
    schema = onnx.defs.get_schema(node.op_type, node.domain)
    return not (node.outputs and schema.min_input <= len(present(node.inputs)) <= schema.max_input)

"""Op fusion into ONNX Runtime's own ops, for its CPU and CUDA providers.

A rule adds nodes and moves a value's readers over to them. The nodes that it matched are only removed once nothing
reads them, so a tensor that someone has made an output keeps its value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from kvplug.graph.passes.fusion.activations import fuse_gated_mlps, fuse_tanh_gelus
from kvplug.graph.passes.fusion.half_norms import drop_casts_around_norms
from kvplug.graph.passes.fusion.logit_rows import gather_logit_rows_early
from kvplug.graph.passes.fusion.moves import cancel_transposes, drop_identity_casts, expand_shared_rows, merge_reshapes
from kvplug.graph.passes.fusion.norms import fuse_residual_sums, fuse_rms_norms
from kvplug.graph.passes.fusion.rotary import fuse_rotary_embeddings
from kvplug.graph.toolkit import CONTRIB_DOMAIN, Builder, present

Rule = Callable[[Builder], None]


def fuse_before_matmuls(model: ir.Model) -> None:
    """Do the fusions for the CPU that graph/passes/matmuls builds on. The model must compute in float32."""
    _apply(model, (drop_identity_casts, gather_logit_rows_early, fuse_rotary_embeddings, cancel_transposes))


def fuse_after_matmuls(model: ir.Model) -> None:
    """Fuse what graph/passes/matmuls has left. Both steps make only ops that ONNX Runtime 1.20 already has."""
    _apply(model, (fuse_rms_norms, merge_reshapes))


def fuse_for_cuda(model: ir.Model, weights_folder: Path | None, has_swiglu: bool) -> None:
    """Fuse a model of any type, in place. No value is computed in fewer bits than the file has for it."""
    _apply(model, (drop_identity_casts, gather_logit_rows_early, fuse_rms_norms, fuse_tanh_gelus, cancel_transposes))
    # These ask who else reads a value, so the nodes that were replaced above must be gone.
    rules: list[Rule] = [partial(drop_casts_around_norms, weights_folder=weights_folder), fuse_residual_sums]
    if has_swiglu:
        rules.append(fuse_gated_mlps)
    _apply(model, (*rules, merge_reshapes, expand_shared_rows))


def is_damaged(model: ir.Model) -> bool:
    """Return whether a node lacks inputs or outputs. No pass should touch such a model: ONNX Runtime names the node."""
    return any(map(_is_damaged, model.graph))


def _apply(model: ir.Model, rules: Sequence[Rule]) -> None:
    if is_damaged(model):
        return
    op = Builder(model.graph)
    for rule in rules:
        rule(op)
    RemoveUnusedNodesPass()(model)
    model.opset_imports.setdefault(CONTRIB_DOMAIN, 1)


def _is_damaged(node: ir.Node) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return not node.outputs
    schema = onnx.defs.get_schema(node.op_type, node.domain)
    return not (node.outputs and schema.min_input <= len(present(node.inputs)) <= schema.max_input)

"""Choosing the graph passes to apply when the CUDA provider loads a model."""

from collections.abc import Callable
from pathlib import Path

import onnx

from kvplug.ort.passes import has_experts, is_fusable, load_checked


def for_cuda(
    source: Path | bytes,
    fused: bool,
    has_swiglu: bool = False,
    first_pass: Callable[[onnx.ModelProto], None] | None = None,
) -> bytes | None:
    """Group the model's experts. With `fused`, fuse its attention and its small ops, and read its weights as stored.

    `has_swiglu` says whether the provider has that op. `first_pass` changes the graph in place before all that.
    """
    proto = load_checked(source)
    if first_pass:
        first_pass(proto)
    fused = fused and is_fusable(proto)
    if not fused and not has_experts(proto) and not first_pass:
        return None
    import onnx_ir as ir

    from kvplug.graph.passes import attention_layers, fusion, upcast, weight_ops
    from kvplug.graph.passes.fusion.logit_rows import gather_logit_rows_early
    from kvplug.graph.toolkit import Builder

    model = ir.from_proto(proto)
    if fusion.is_damaged(model):
        return None
    if fused:
        attention_layers.fuse_attention_layers(model)
    weight_ops.group_experts(model)
    upcast.upcast_clips(model)
    if fused and has_swiglu:
        # The gather moves past standard ops alone.
        gather_logit_rows_early(Builder(model.graph))
        weight_ops.pair_gates(model)
    if fused:
        fusion.fuse_for_cuda(model, source.parent if isinstance(source, Path) else None, has_swiglu)
        weight_ops.read_stored_weights(model)
    return bytes(ir.to_proto(model).SerializeToString())

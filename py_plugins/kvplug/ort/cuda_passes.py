"""Choosing the graph passes to apply when the CUDA provider loads a model."""

from pathlib import Path

from kvplug.ort.passes import has_experts, is_fusable, load_checked


def for_cuda(source: Path | bytes, fused: bool, has_swiglu: bool = False) -> bytes | None:
    """Route the model's experts, and with `fused` fuse its attention layers and its small ops.

    `has_swiglu` says whether the provider has that op.
    """
    proto = load_checked(source)
    fused = fused and is_fusable(proto)
    if not fused and not has_experts(proto):
        return None
    import onnx_ir as ir

    from kvplug.graph.passes import attention_layers, experts, fusion, upcast

    model = ir.from_proto(proto)
    if fusion.is_damaged(model):
        return None
    if fused:
        attention_layers.fuse_attention_layers(model)
    if has_experts(proto):
        experts.route_experts(model)
    upcast.upcast_clips(model)
    if fused:
        fusion.fuse_for_cuda(model, source.parent if isinstance(source, Path) else None, has_swiglu)
    return bytes(ir.to_proto(model).SerializeToString())

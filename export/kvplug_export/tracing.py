"""Tracing a transformers model into ONNX, with our ops in place of its attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor
from transformers import AttentionInterface

from kvplug.errors import KvplugError
from kvplug.folder import CacheInfo, cache_output
from kvplug.ops import DOMAIN, OPSET
from kvplug.step import Segment, Step, pack_step

ONNX_OPSET = 21
IMPLEMENTATION = "kvplug"
STEP_DIMS = {
    "input_ids": {0: "tokens"},
    "position_ids": {0: "tokens"},
    "slot_mapping": {0: "tokens"},
    "block_table": {0: "batch", 1: "table_width"},
    "seq_lens": {0: "batch"},
    "cu_seqlens_q": {0: "bounds"},
    "logit_rows": {0: "rows"},
}


@dataclass(frozen=True)
class Layer:
    """What one layer asks of attention."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    attributes: dict[str, Any]


@dataclass
class Survey:
    """Notes each layer's attention, and computes none."""

    layers: list[Layer] = field(default_factory=list)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if not options.get("is_causal", getattr(module, "is_causal", True)):
            raise KvplugError("its attention is not causal.")
        sinks = options.get("s_aux")
        attributes = {
            "scale": None if options.get("scaling") is None else float(options["scaling"]),
            "window": options.get("sliding_window") or None,
            "softcap": float(options.get("softcap") or 0) or None,
            "sinks": None if sinks is None else sinks.tolist(),
        }
        given = {name: setting for name, setting in attributes.items() if setting is not None}
        self.layers.append(Layer(query.shape[1], key.shape[1], key.shape[3], value.shape[3], given))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


@dataclass
class Emitter:
    """Emits our ops for each layer in turn."""

    layers: Sequence[Layer]
    step: Step
    caches: Sequence[Tensor]
    written: list[Tensor] = field(default_factory=list)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        at, step = len(self.written), self.step
        layer, caches = self.layers[at // 2], self.caches[at : at + 2]
        query, key, value = (tensor.transpose(1, 2).squeeze(0) for tensor in (query, key, value))
        self.written += _emit("ReshapeAndCache", [key, caches[0], step.slot_mapping, value, caches[1]], {}, caches)
        inputs = [query, *self.written[at:], step.block_table, step.seq_lens, step.cu_seqlens_q]
        like = query.new_empty(query.shape[0], layer.heads, layer.value_size)
        return _emit("XQAAttention", inputs, layer.attributes, [like])[0].unsqueeze(0)


def _emit(op: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op}",
        inputs,
        attributes,
        dtypes=[output.dtype for output in outputs],
        shapes=[output.shape for output in outputs],
        version=OPSET,
    )


@contextmanager
def _attention_by(model: Any, handler: Survey | Emitter) -> Iterator[None]:
    """Not every model hands its keyword arguments down to attention, so the handler cannot travel as one."""

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        if mask is not None:
            raise KvplugError("it adds a mask or a bias of its own to the attention scores.")
        return handler.attend(module, query, key, value, options), None

    # One name for each model, so that exports in other threads do not meet.
    name, before = f"{IMPLEMENTATION}_{id(model)}", model.config._attn_implementation
    AttentionInterface.register(name, attention)
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before
        del AttentionInterface._global_mapping[name]


class PagedModel(torch.nn.Module):
    """The exported model's interface. Its packed tokens pass through the source model as a batch of one."""

    def __init__(self, model: Any, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.model, self.layers = model, layers

    def forward(self, inputs: list[Any], caches: list[Tensor]) -> tuple[Tensor, ...]:
        emitter = Emitter(self.layers, Step(*inputs), caches)
        with _attention_by(self.model, emitter):
            logits = self.model(
                input_ids=emitter.step.input_ids[None],
                position_ids=emitter.step.position_ids[None],
                logits_to_keep=emitter.step.logit_rows,
                use_cache=False,
            ).logits
        return logits.squeeze(0), *emitter.written


@torch.no_grad()
def survey_layers(model: Any) -> list[Layer]:
    survey = Survey()
    with _attention_by(model, survey):
        model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
    if len(survey.layers) != model.config.num_hidden_layers:
        raise KvplugError(f"its {model.config.num_hidden_layers} layers call attention {len(survey.layers)} times.")
    return survey.layers


def cache_infos(layers: Sequence[Layer], dtype: str = "float32") -> list[CacheInfo]:
    return [
        CacheInfo(f"{side}_cache.{index}", dtype, layer.kv_heads, size)
        for index, layer in enumerate(layers)
        for side, size in (("key", layer.key_size), ("value", layer.value_size))
    ]


def trace(model: Any, layers: Sequence[Layer]) -> ir.Model:
    for module in model.modules():
        # Dynamic RoPE only departs from the default past the context, where kvplug does not go.
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"

    # Every size differs from the others and from 1, or the tracer would take them for equal or fixed.
    example = pack_step([Segment([0] * 3, 0, range(5), 2), Segment([0] * 4, 0, range(5), 2)], block_size=11)
    caches = cache_infos(layers)
    program = torch.onnx.export(
        PagedModel(model, layers).eval(),
        ([*map(torch.from_numpy, example)], [torch.zeros(6, 11, cache.kv_heads, cache.head_size) for cache in caches]),
        input_names=[*Step._fields, *(cache.name for cache in caches)],
        output_names=["logits", *(cache_output(cache.name) for cache in caches)],
        dynamic_shapes=([STEP_DIMS[name] for name in Step._fields], [{0: "num_blocks", 1: "block_size"}] * len(caches)),
        opset_version=ONNX_OPSET,
        verbose=False,
    )
    assert program is not None
    # The metadata holds stack traces, with local paths.
    ClearMetadataAndDocStringPass()(program.model)
    return program.model

"""ReshapeAndCache and XQAAttention, with the norms and the rotation before them, as one AttentionLayer.

Another XQAAttention over the same caches becomes a SharedCacheLayer.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from kvplug.graph.passes.attention_layers.fuser import Fuser, activation_type
from kvplug.graph.passes.attention_layers.operands import Operand, Source, match_operand, match_source, packed
from kvplug.graph.passes.attention_layers.origins import Origins, Unmatched, require
from kvplug.graph.passes.attention_layers.rotation import Rotation, match_rotation
from kvplug.graph.toolkit import FLOAT, present
from kvplug.ops.fused.attention_layer import ATTENTION_ATTRIBUTES
from kvplug.ops.fused.attention_schedule import Work, schedule_attributes
from kvplug.ops.schema import Call

NO_ANGLES = np.zeros((1, 1), np.float32)
NO_WEIGHT = np.zeros(1, np.float32)


def fuse_key_value_layer(fuser: Fuser, write: ir.Node, written: Call) -> None:
    attention = next(iter(fuser.readers(write)), None)
    if attention is None or attention.op_type != "XQAAttention" or not (call := fuser.call_of(attention)):
        return
    if attention.inputs[1:3] != tuple(write.outputs) or not _agree(written, call):
        return
    if not fuser.can_merge([write, attention]):
        return

    key, key_cache, slot_mapping, value, value_cache = present(write.inputs)
    query, _, _, block_table, seq_lens, cu_seqlens_q, *tree_mask = present(attention.inputs)
    stored = {**written.attributes, **call.attributes}
    step = fuser.step_inputs(slot_mapping, seq_lens, cu_seqlens_q)
    with fuser.op.before(attention):
        qkv, factors, settings = _inputs(fuser, call, {"q": query, "k": key, "v": value}, stored)
        inputs = [*qkv, key_cache, value_cache, *factors, *step, block_table, _schedule(fuser, call, step), *tree_mask]
        outputs = fuser.node("AttentionLayer", inputs, settings)
    fuser.replace([*attention.outputs, *write.outputs], outputs)


def fuse_shared_cache_layer(fuser: Fuser, attention: ir.Node, slot_mapping: ir.Value, written: Call) -> None:
    """Fuse a further reader of the caches that a layer wrote with `slot_mapping`."""
    if attention.op_type != "XQAAttention" or not (call := fuser.call_of(attention)) or not _agree(written, call):
        return
    query, key_cache, value_cache, block_table, seq_lens, cu_seqlens_q, *tree_mask = present(attention.inputs)
    step = fuser.step_inputs(slot_mapping, seq_lens, cu_seqlens_q)
    with fuser.op.before(attention):
        queries, factors, settings = _inputs(fuser, call, {"q": query}, call.attributes)
        schedule = _schedule(fuser, call, step)
        inputs = [*queries, key_cache, value_cache, *factors, *step[1:], block_table, schedule, *tree_mask]
        outputs = fuser.node("SharedCacheLayer", inputs, settings)
    fuser.replace(attention.outputs, outputs)


def _schedule(fuser: Fuser, call: Call, step: tuple[ir.Value, ...]) -> ir.Value:
    configuration = schedule_attributes(
        Work.KEY_VALUE,
        call.inputs["query"].dtype,
        call.inputs["key_cache"].dtype,
        window=call.attributes["window"],
        **{name: call.known_sizes[name] for name in ("num_heads", "kv_heads", "key_size", "value_size")},
    )
    return fuser.schedule(*step, **configuration)


def _agree(written: Call, call: Call) -> bool:
    """Return whether the attention is causal, and is of the tokens, the type and the scales that were written."""
    return (
        call.attributes["causal"]
        and not call.attributes["return_lse"]
        and all(written.attributes[name] == call.attributes[name] for name in ("k_scales", "v_scales"))
        and written.sizes["tokens"] == call.sizes["tokens"]
        and written.inputs["key"].dtype == call.inputs["query"].dtype
    )


def _inputs(
    fuser: Fuser, call: Call, values: dict[str, ir.Value], stored: Mapping[str, Any]
) -> tuple[list[ir.Value], list[Any], dict[str, Any]]:
    """Return the node's inputs for `values`, its tables and norm weights, and its attributes."""
    op = fuser.op
    origins = fuser.origins(call)
    activation = activation_type(call)
    dense = {side: value for side, value in values.items() if not stored[f"{side}_strides"]}
    rotated = [side for side in values if side != "v"]
    rotation, operands = _match(origins, dense, rotated, activation)
    sources = {side: operand.source for side, operand in operands.items()}
    if len(sources) == len(values) > 1:
        sources = dict(zip(sources, packed(op, [*sources.values()]), strict=True))

    attributes = {name: stored[name] for name in ATTENTION_ATTRIBUTES} | {"num_heads": call.sizes["num_heads"]}
    attributes |= {f"{side}_{name}": stored[f"{side}_{name}"] for side in values for name in ("strides", "offset")}
    buffers: dict[ir.Value, ir.Value] = {}
    for side, source in sources.items():
        if source.value not in buffers:
            buffers[source.value] = op.cast(op("Reshape", source.value, [-1, source.width]), activation, source.dtype)
        attributes |= _placement(side, source)
    qkv = [buffers[sources[side].value] if side in sources else value for side, value in values.items()]

    factors: list[Any] = [NO_ANGLES, NO_ANGLES]
    if rotation:
        factors = [fuser.table(rotation.cos), fuser.table(rotation.sin)]
        attributes |= {"rotary_size": rotation.size, "interleaved": rotation.interleaved}
    for side in rotated:
        if side in operands and (norm := operands[side].norm):
            factors.append(op.cast(norm.weight, FLOAT, norm.dtype))
            attributes[f"{side}_epsilon"] = norm.epsilon
        else:
            factors.append(NO_WEIGHT)
    return qkv, factors, attributes


def _placement(side: str, source: Source) -> dict[str, Any]:
    return {f"{side}_strides": [source.width, source.head_stride, 1], f"{side}_offset": source.offset}


def _match(
    origins: Origins, values: dict[str, ir.Value], rotated: list[str], activation: ir.DataType
) -> tuple[Rotation | None, dict[str, Operand]]:
    """Return the rotation, if the `rotated` sides have the same, and the operands that were followed to a source."""
    rotation = None
    operands = {}
    with suppress(Unmatched):
        require({*rotated} <= values.keys())
        matches = {side: match_rotation(origins, origins.of(values[side])) for side in rotated}
        require(all(found == matches["q"][0] for found, _ in matches.values()))
        unrotated = {side: match_operand(origins, rows, activation) for side, (_, rows) in matches.items()}
        # A float32 norm that stays outside must not be rounded before its rotation.
        require(all(operand.source.dtype == activation for operand in unrotated.values()))
        operands = unrotated
        rotation = matches["q"][0]
    for side, value in values.items():
        with suppress(Unmatched):
            if side == "v":
                operands[side] = Operand(match_source(origins, origins.of(value)))
            elif not rotation:
                operands[side] = match_operand(origins, origins.of(value), activation)
    return rotation, operands

"""An MLA layer's cache write and attention as one node. Its norm, rotation and projections stay outside."""

from contextlib import suppress

import onnx_ir as ir

from kvplug.graph.passes.attention_layers.fuser import Fuser
from kvplug.graph.passes.attention_layers.origins import Origins, Unmatched, require
from kvplug.graph.passes.fusion.patterns import Expr
from kvplug.graph.toolkit import kind, present
from kvplug.ops import DOMAIN
from kvplug.ops.fused.attention_schedule import Work, schedule_attributes
from kvplug.ops.schema import INT32_MAX, Call

SWAP = [1, 0, 2]  # tokens and heads


def fuse_latent_layer(fuser: Fuser, write: ir.Node, written: Call) -> None:
    readers = fuser.readers(write)
    by_op = {node.op_type: node for node in readers}
    with suppress(Unmatched):
        require(not written.attributes["k_strides"] and fuser.can_merge([write, *readers]))
        match [node.op_type for node in readers]:
            case ["MLADecode"]:
                _fuse_absorbed(fuser, write, written, by_op["MLADecode"])
            case ["MLAPrefill", "MLADecode"]:
                _fuse_hybrid(fuser, write, written, by_op["MLAPrefill"], by_op["MLADecode"])


def _fuse_absorbed(fuser: Fuser, write: ir.Node, written: Call, decode: ir.Node) -> None:
    call = _reading_call(fuser, decode, written, causal=1, return_lse=0)
    row, cache, slot_mapping = present(write.inputs)
    q, _, block_table, seq_lens, cu_seqlens_q, *tree_mask = present(decode.inputs)
    step = fuser.step_inputs(slot_mapping, seq_lens, cu_seqlens_q)
    attributes = {name: call.attributes[name] for name in ("latent_size", "scale", "cache_scale", "window")}
    with fuser.op.before(decode):
        schedule = fuser.schedule(*step, **_latent_schedule(Work.LATENT, call))
        outputs = fuser.node("LatentLayer", [q, cache, row, *step, block_table, schedule, *tree_mask], attributes)
    fuser.replace([*decode.outputs, *write.outputs], outputs)


def _fuse_hybrid(fuser: Fuser, write: ir.Node, written: Call, prefill: ir.Node, decode: ir.Node) -> None:
    """Fuse the exporter's form: MLAPrefill over the step's tokens, merged with MLADecode over those before them."""
    call = _reading_call(fuser, decode, written, causal=0, return_lse=1)
    own = _reading_call(fuser, prefill, written, causal=1, return_lse=1, window=0, scale=call.attributes["scale"])
    row, cache, slot_mapping = present(write.inputs)
    q, _, block_table, prefix_lens, cu_seqlens_q = present(decode.inputs)
    own_q, k_nope, v, _, *indices = present(prefill.inputs)
    require(indices == [block_table, cu_seqlens_q, cu_seqlens_q, prefix_lens])
    sizes = own.known_sizes
    rotary_size = sizes["key_size"] - sizes["nope_size"]
    require(sizes["num_heads"] == sizes["kv_heads"] == call.sizes["num_heads"])
    require(rotary_size == sizes["row_size"] - call.attributes["latent_size"])
    merge, value_up = _match_merge(prefill, decode)
    _require_same_projections(fuser.origins(call), row, q, k_nope, v, value_up)

    step = fuser.step_inputs(slot_mapping, _whole_lengths(prefix_lens, cu_seqlens_q), cu_seqlens_q)
    own_configuration = schedule_attributes(
        Work.OWN_TOKENS,
        own.inputs["q"].dtype,
        own.inputs["latent_cache"].dtype,
        num_heads=sizes["num_heads"],
        kv_heads=sizes["kv_heads"],
        key_size=sizes["nope_size"],
        value_size=sizes["value_size"],
        rotary_size=rotary_size,
        rotary_pitch=sizes["row_size"],
    )
    configuration = _latent_schedule(Work.PREFIX, call)
    attributes = {name: call.attributes[name] for name in ("latent_size", "scale", "cache_scale")}
    with fuser.op.before(decode):
        schedules = [fuser.schedule(*step, prefix_lens, **each) for each in (configuration, own_configuration)]
        inputs = [q, cache, row, *step, block_table, *schedules, prefix_lens, own_q, k_nope, v]
        outputs = fuser.node("HybridLatentLayer", inputs, attributes)
    fuser.replace([decode.outputs[0], write.outputs[0], prefill.outputs[0]], outputs)
    with fuser.op.before(merge):
        fuser.replace(merge.outputs[:1], [fuser.op("Add", merge.inputs[0], merge.inputs[2])])


def _reading_call(fuser: Fuser, node: ir.Node, written: Call, **attributes: float) -> Call:
    """Check that a node has these attributes, and the tokens, the type and the scale that were written."""
    if not (call := fuser.call_of(node)):
        raise Unmatched
    require(all(call.attributes[name] == value for name, value in attributes.items()))
    require((call.attributes["cache_scale"],) == written.attributes["k_scales"])
    require(call.sizes["tokens"] == written.sizes["tokens"] and call.inputs["q"].dtype == written.inputs["key"].dtype)
    return call


def _latent_schedule(work: Work, call: Call) -> dict[str, int]:
    return schedule_attributes(
        work,
        call.inputs["q"].dtype,
        call.inputs["latent_cache"].dtype,
        kv_heads=1,
        value_size=call.attributes["latent_size"],
        window=call.attributes["window"],
        **{name: call.known_sizes[name] for name in ("num_heads", "key_size")},
    )


def _whole_lengths(prefix_lens: ir.Value, cu_seqlens_q: ir.Value) -> ir.Value:
    """Match `seq_lens - (cu_seqlens_q[1:] - cu_seqlens_q[:-1])`, and return `seq_lens`."""
    match Expr(prefix_lens):
        case Expr("Sub", [seq_lens, Expr("Sub", [Expr("Slice", [ends, *after]), Expr("Slice", [starts, *before])])]):
            require(ends.value is starts.value is cu_seqlens_q)
            match [each.content for each in after], [each.content for each in before]:
                case [[1], [int(end)], [0], [1]], [[0], [-1], [0], [1]] if end >= INT32_MAX:
                    return seq_lens.value
    raise Unmatched


def _match_merge(prefill: ir.Node, decode: ir.Node) -> tuple[ir.Node, ir.Value]:
    """Return the MergeAttention that alone uses both results, and the weight by which MLADecode's is up-projected."""
    merge = _only_reader(prefill.outputs[0])
    require(kind(merge) == f"{DOMAIN}.MergeAttention" and len(merge.inputs) == 4 and len(merge.outputs) == 2)
    require(merge.inputs[:2] == tuple(prefill.outputs) and merge.inputs[3] is decode.outputs[1])
    require(_only_reader(prefill.outputs[1]) is _only_reader(decode.outputs[1]) is merge)
    require(not (merge.outputs[1].uses() or merge.outputs[1].is_graph_output()))
    match Expr(present(merge.inputs)[2]):
        case Expr("Transpose", [Expr("MatMul", [Expr("Transpose", [latent]) as before, weight]) as matmul]) as after:
            require(latent.value is decode.outputs[0] and before.attribute("perm") == after.attribute("perm") == SWAP)
            for between in (latent, before, matmul, after):
                _only_reader(between.value)
            return merge, weight.value
    raise Unmatched


def _only_reader(value: ir.Value) -> ir.Node:
    require(len(value.uses()) == 1 and not value.is_graph_output())
    return value.consumers()[0]


def _require_same_projections(
    origins: Origins, row: ir.Value, q: ir.Value, k_nope: ir.Value, v: ir.Value, value_up: ir.Value
) -> None:
    """Require that both forms use the same weights and latents. A decode step then needs only the absorbed one."""
    absorbed = [Expr(leaf) for leaf in origins.leaves(origins.of(q))]
    match Expr(origins.leaf(origins.of(k_nope))), Expr(origins.leaf(origins.of(v))):
        case Expr("MatMul", [key_up, transposed]), Expr("MatMul", [latents, weight]) if weight.value is value_up:
            require(any(leaf.kind == "MatMul" and leaf.inputs[1] == key_up for leaf in absorbed))
            codes = origins.of(latents.value)
            require(codes.tolist() == origins.of(transposed.value).T.tolist())
            require(codes.tolist() == origins.of(row)[:, 0, : codes.shape[-1]].tolist())
        case _:
            raise Unmatched

"""Each form of attention, and of what surrounds it, gives the source's logits in a batch of unequal lengths."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper

from kvplug.backends.cpu import CpuModel
from kvplug.backends.precompile import variants_of_model
from kvplug.cuda.plans.variant import Variant
from kvplug.dtypes import FLOAT16, FLOAT32
from kvplug.model.step import Segment, pack_step
from kvplug_export import rewrite
from support.commands import run_json
from support.decoders import (
    CONTEXT,
    FLOAT,
    HEADS,
    HIDDEN,
    INT32,
    MS,
    PROMPTS,
    SEQUENCES,
    SIZE,
    Decoder,
    batched_logits,
    decomposed,
    rewritten,
    save,
    source_logits,
    unchanged,
    windowed,
)

SINKS = [0.5, -1.0, 2.0, 0.0]


def op_types(folder):
    return {node.op_type for node in onnx.load(folder / "out/model.onnx").graph.node}


def capped(g, scores):
    return g("Mul", g("Tanh", g("Div", scores, g.number(1.5))), g.number(1.5))


def with_sinks(g, scores):
    column = g("Expand", g.number(np.reshape(SINKS, (1, HEADS, 1, 1))), g("Shape", g("ReduceMax", scores, [-1])))
    wider = g("Concat", scores, column, axis=-1)
    return g("Slice", g("Softmax", g("Sub", wider, g("ReduceMax", wider, [-1])), axis=-1), [0], [-1], [-1])


def grouped(g, hidden):
    """No repeat: the products broadcast."""
    query = g("Reshape", g.heads_of(hidden, HEADS), [1, 2, 2, -1, SIZE])
    keys, values = (g("Unsqueeze", g.cached(hidden), [2]) for _ in "kv")
    scores = g("Add", g(MS + "FusedMatMul", query, keys, transB=1, alpha=0.2), g.bias())
    return g.joined(g("Reshape", g("MatMul", g("Softmax", scores), values), [1, HEADS, -1, SIZE]))


def standard(g, hidden, **attributes):
    operands = [g.heads_of(hidden, heads) for heads in (HEADS, 2, 2)]
    return g.joined(g.fused("Attention", *operands, "" if attributes else g.mask(), **attributes))


def standard_flat(g, hidden):
    operands = [g.project(hidden, heads) for heads in (HEADS, 2, 2)]
    return g.fused("Attention", *operands, g.bias(), q_num_heads=HEADS, kv_num_heads=2, scale=0.2)


def standard_after_concat(g, hidden):
    return g.joined(g("Attention", g.heads_of(hidden, HEADS), g.cached(hidden), g.cached(hidden), g.mask()))


def multi_head(g, hidden):
    operands = [*(g.project(hidden, HEADS) for _ in "qkv"), g.weight(3 * HIDDEN, spread=0.5)]
    padding = g("Cast", "attention_mask", to=INT32)
    return g.fused(MS + "MultiHeadAttention", *operands, padding, "", num_heads=HEADS, unidirectional=1)


def multi_head_after_concat(g, hidden):
    operands = g.project(hidden, HEADS), *(g.joined(g.repeated(g.cached(hidden))) for _ in "kv")
    return g(MS + "MultiHeadAttention", *operands, num_heads=HEADS, unidirectional=1)


def multi_head_rotary(g, hidden):
    query, key, value = (g.project(hidden, HEADS) for _ in "qkv")
    tables = rotary_tables(g, 4)
    options = {"num_heads": HEADS, "rotary_embedding_dim": 8, "interleaved": 1}
    query, key = (g(MS + "RotaryEmbedding", rows, g.positions, *tables, **options) for rows in (query, key))
    return g.fused(MS + "MultiHeadAttention", query, key, value, "", "", g.bias(), num_heads=HEADS, scale=0.2)


def rotary_tables(g, half):
    angles = np.arange(CONTEXT)[:, None] * 0.5 ** np.arange(half)
    return g.number(np.cos(angles)), g.number(np.sin(angles))


def group_query(g, hidden, packed=False, sinks=False, norms=None, **attributes):
    operands = [g.project(hidden, HEADS + 4), "", ""] if packed else [g.project(hidden, n) for n in (HEADS, 2, 2)]
    lengths = [g("Cast", value, to=INT32) for value in (g("Reshape", g("Sub", g.total, 1), [1]), g.total)]
    tables = rotary_tables(g, SIZE // 2) if attributes.get("do_rotary") else ["", ""]
    after = [*lengths, *tables, *(["", "", g.number(SINKS)] if sinks else [])]
    gains = [g.weight(SIZE, spread=1) for _ in "qk"] if norms else []
    if norms == "inside":
        after += [""] * 5 + gains
    for index, gain in enumerate(gains if norms == "before" else []):
        heads = g("Reshape", operands[index], [1, -1, SIZE])
        normed = g("SimplifiedLayerNormalization", heads, gain, epsilon=1e-6)
        operands[index] = g("Reshape", normed, [1, -1, SIZE * (HEADS, 2)[index]])
    return g.fused(MS + "GroupQueryAttention", *operands, after=after, num_heads=HEADS, kv_num_heads=2, **attributes)


def cumulative_window(g, queries, keys):
    """Positions that come from a Range's first element, and not from the past's length."""
    rows = g("Add", g("Range", 0, g.tokens, 1), g("Gather", g.rows, 0))
    return windowed(16)(g, g("Reshape", rows, [1, 1, -1, 1]), keys)


FORMS = {
    "plain": ({}, {"scale": 0.2}),
    "one KV head": ({"kv_heads": 1}, {"scale": 0.2, "kv_heads": 1}),
    "window": ({"visible": windowed(5)}, {"scale": 0.2, "window": 5}),
    "window of one": ({"visible": windowed(1)}, {"scale": 0.2, "window": 1}),
    "window from a range": ({"visible": cumulative_window}, {"scale": 0.2, "window": 16}),
    "softcap": ({"attention": partial(decomposed, scores=capped)}, {"scale": 0.2, "softcap": 1.5}),
    "sinks": ({"attention": partial(decomposed, softmax=with_sinks)}, {"scale": 0.2, "sinks": SINKS}),
    "broadcast groups": ({"attention": grouped}, {"scale": 0.2}),
    "Attention, causal": ({"attention": partial(standard, is_causal=1, softcap=2.0), "opset": 23}, {"softcap": 2}),
    "Attention, mask": ({"attention": standard, "opset": 23, "visible": windowed(7)}, {"window": 7}),
    "Attention, flat": ({"attention": standard_flat, "opset": 23}, {"scale": 0.2}),
    "Attention, Concat": ({"attention": standard_after_concat, "opset": 23}, {}),
    "MultiHeadAttention": ({"attention": multi_head, "kv_heads": 4}, {"kv_heads": 4}),
    "MultiHeadAttention, Concat": ({"attention": multi_head_after_concat}, {}),
    "MultiHeadAttention, rotary": (
        {"attention": multi_head_rotary, "kv_heads": 4, "visible": windowed(6)},
        {"kv_heads": 4, "scale": 0.2, "window": 6},
    ),
    "GroupQueryAttention": ({"attention": partial(group_query, local_window_size=4)}, {"window": 4}),
    "GroupQueryAttention, packed": (
        {"attention": partial(group_query, packed=True, do_rotary=1, sinks=True, softcap=2.0, scale=0.2)},
        {"sinks": SINKS, "softcap": 2, "scale": 0.2},
    ),
    "GroupQueryAttention, interleaved": (
        {"attention": partial(group_query, do_rotary=1, rotary_interleaved=1, smooth_softmax=1)},
        {"sinks": [0] * HEADS},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.fast
def test_attention_is_read_from_the_graph(form, tmp_path):
    options, differences = FORMS[form]
    expected = {"heads": HEADS, "kv_heads": 2, "scale": 0.25, "window": 0, "softcap": 0, "sinks": []} | differences
    layers = rewritten(Decoder(**options), tmp_path).layers
    assert len(layers) == 2
    for name, value in expected.items():
        assert getattr(layers[1], name) == pytest.approx(value), name
    assert not op_types(tmp_path) & {"Softmax", "Where", "Range", "Shape", "Expand", "RotaryEmbedding"}


@pytest.mark.parametrize("form", ["window", "GroupQueryAttention, packed"])
def test_a_speculative_rewrite_gives_each_draft_the_logits_of_its_own_branch(form, tmp_path):
    file, prompt = save(Decoder(**FORMS[form][0]).model(), tmp_path), SEQUENCES[1]
    assert run_json("rewrite", file, "-o", tmp_path / "out", "--speculative")["checked"]
    runner = CpuModel(tmp_path / "out").runner(1)
    runner.run(pack_step([Segment(prompt, 0, [0])], 16))
    found = runner.run(pack_step([Segment([1, 2, 3, 4], len(prompt), [0], 4, parents=[-1, 0, 0, 2])], 16))
    expected = [source_logits(file, prompt + branch)[-1] for branch in ([1], [1, 2], [1, 3], [1, 3, 4])]
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=0)


def packed_multi_head(g, hidden, packed):
    rows = g("Reshape", g.project(hidden, 3 * HEADS), [1, -1, HEADS, 3, SIZE])
    parts = [rows, "", ""] if packed else [g("Reshape", g("Gather", rows, n, axis=3), [0, 0, -1]) for n in range(3)]
    return g.fused(MS + "MultiHeadAttention", *parts, "", "", "", num_heads=HEADS, unidirectional=1)


@pytest.mark.parametrize(
    ("fused", "plain", "kv_heads"),
    [
        (partial(packed_multi_head, packed=True), partial(packed_multi_head, packed=False), HEADS),
        (partial(group_query, norms="inside", do_rotary=1), partial(group_query, norms="before", do_rotary=1), 2),
    ],
)
def test_forms_that_only_a_gpu_runs_equal_their_plain_ones(fused, plain, kv_heads, tmp_path):
    source = save(Decoder(attention=plain, kv_heads=kv_heads).model(), tmp_path / "plain")
    rewritten(Decoder(attention=fused, kv_heads=kv_heads), tmp_path, source=source, check=False)


def sliced_table(g, hidden):
    bounds = (g("Reshape", end, [1]) for end in (g.past, g.total))
    return g("Add", hidden, g("Slice", g.weight(CONTEXT, HIDDEN), *bounds))


def growing_table(g, hidden):
    table = g("Slice", g.weight(CONTEXT, HIDDEN), [0], g("Reshape", g.total, [1]))
    return g("Add", hidden, g("Gather", table, g.positions))


def counted_from_mask(g, hidden):
    counts = g("Slice", g("CumSum", "attention_mask", 1), g("Reshape", g.past, [1]), [2**62], [1])
    return g("Add", hidden, g("Gather", g.weight(CONTEXT + 1, HIDDEN), counts))


@pytest.mark.parametrize("embed", [Decoder.embed, sliced_table, growing_table, counted_from_mask])
def test_positions_that_came_from_the_past_come_from_position_ids(embed, tmp_path):
    rewritten(Decoder(embed=embed, position_input=False), tmp_path)
    assert rewrite(tmp_path / "source", tmp_path / "again", check=False).max_context == CONTEXT


def test_tokens_may_share_an_axis_with_heads_or_their_own_copies(tmp_path):
    def between(g, hidden):
        heads = g("Transpose", g("Reshape", hidden, [-1, HEADS, SIZE]), perm=[1, 0, 2])
        flat = g("Einsum", g("Reshape", heads, [-1, SIZE]), g.weight(SIZE, SIZE), equation="...i,ij->...j")
        twice = g("Reshape", g("Tile", flat, [2, 1]), [2, HEADS, -1, SIZE])
        return g.joined(g("ReduceMean", twice, [0]))

    rewritten(Decoder(between=between, layers=1), tmp_path)


def contrib_ops(g, hidden):
    gain, bias = (g.weight(HIDDEN, spread=1) for _ in range(2))
    for name in ("Gelu", "FastGelu", "QuickGelu"):
        hidden = g("Add", hidden, g(MS + name, hidden))
    hidden = g(MS + "SkipLayerNormalization", hidden, g(MS + "BiasGelu", hidden, bias), gain, bias, bias)
    normed, _, _, total = g(MS + "SkipSimplifiedLayerNormalization", hidden, hidden, gain, bias, outputs=4)
    return g("SimplifiedLayerNormalization", g("Add", normed, total), gain, epsilon=0.1)


def contrib_embedding(g, hidden):
    ids, positions = (g("Cast", name, to=INT32) for name in ("input_ids", "position_ids"))
    weights = g.weight(50, HIDDEN), g.weight(CONTEXT, HIDDEN), "", g.weight(HIDDEN), g.weight(HIDDEN)
    normed, _, total = g(MS + "EmbedLayerNormalization", ids, "", *weights, "", positions, outputs=3)
    return g("Add", normed, total)


def test_onnx_runtimes_own_ops_become_standard_ones(tmp_path):
    rewritten(Decoder(embed=contrib_embedding, between=contrib_ops), tmp_path, atol=1e-4)
    model = onnx.load(tmp_path / "out/model.onnx")
    assert {opset.domain for opset in model.opset_import} == {"", "kvplug"}
    onnx.checker.check_model(model)


def dequantised(g, rows, width, columns):
    levels = g.random.integers(-127, 128, (width, columns), np.int8)
    return g("MatMul", rows, g("DequantizeLinear", levels, g.number(np.full(columns, 0.002)), axis=1))


def four_bit(g, rows, width, columns):
    levels, scales = g.random.integers(256, size=(columns, width // 32, 16), dtype=np.uint8), [0.03] * (2 * columns)
    return g(MS + "MatMulNBits", rows, levels, g.number(scales), K=width, N=columns, bits=4, block_size=32)


@pytest.mark.parametrize(("linear", "op"), [(dequantised, "DequantizeLinear"), (four_bit, "MatMulNBits")])
def test_quantised_weights_pass_through(linear, op, tmp_path):
    rewritten(Decoder(linear=linear), tmp_path, atol=0.1 if linear is dequantised else 5e-5)
    assert op in op_types(tmp_path)


def test_the_head_keeps_its_quantisation_next_to_its_product(tmp_path):
    def final(g, hidden):
        return g("DequantizeLinear", g("QuantizeLinear", hidden, g.number(0.05)), g.number(0.05))

    rewrite(save(Decoder(linear=dequantised, final=final, layers=1).model(), tmp_path), tmp_path / "out")
    nodes = onnx.load(tmp_path / "out/model.onnx").graph.node
    (pick,) = (node for node in nodes if "logit_rows" in node.input)
    assert [node.op_type for node in nodes if pick.output[0] in node.input] == ["QuantizeLinear"]


def test_fused_experts_pass_through(tmp_path):
    def experts(g, hidden):
        routes = g("Reshape", g("MatMul", hidden, g.weight(HIDDEN, 4)), [-1, 4])
        up, down = (g.weight(4, HIDDEN, HIDDEN, spread=0.1) for _ in range(2))
        return g("Add", hidden, g(MS + "MoE", hidden, routes, up, "", down, k=2, activation_type="silu"))

    rewritten(Decoder(between=experts), tmp_path)
    assert "MoE" in op_types(tmp_path)


def dynamic(g, rows, width, columns):
    weights, (levels, scale, zero) = integers(g, width, columns), g("DynamicQuantizeLinear", rows, outputs=3)
    sums = g("Cast", g("MatMulInteger", levels, weights, zero, np.int8(3)), to=FLOAT)
    return g("Mul", sums, g("Mul", scale, g.number(0.004)))


def dynamic_fused(g, rows, width, columns):
    return g(MS + "DynamicQuantizeMatMul", rows, integers(g, width, columns), g.number(0.004), np.int8(3))


def integers(g, *shape):
    return g.random.integers(-60, 60, shape, np.int8)


@pytest.mark.parametrize("linear", [dynamic, dynamic_fused])
def test_dynamic_quantisation_gives_each_token_its_own_range(linear, tmp_path):
    file = save(Decoder(linear=linear, layers=1).model(), tmp_path)
    rewrite(file, tmp_path / "out")
    batch = batched_logits(tmp_path / "out", SEQUENCES, PROMPTS)[0]
    np.testing.assert_allclose(batch, batched_logits(tmp_path / "out", SEQUENCES[:1], PROMPTS)[0], atol=1e-6)
    # A rounding can still flip, in a row here and there.
    by_token, by_prompt = (np.abs(batch - source_logits(file, SEQUENCES[0], n)).max(axis=1) for n in (1, CONTEXT))
    assert np.median(by_token) < 1e-5 < 1e-2 < np.median(by_prompt)


def test_a_float16_graph_has_float16_caches_and_float32_logits(tmp_path):
    rewritten(Decoder(dtype=np.float16, visible=windowed(8)), tmp_path, atol=0.02)
    logits, *caches = onnx.load(tmp_path / "out/model.onnx").graph.output
    assert logits.type.tensor_type.elem_type == FLOAT
    assert {cache.type.tensor_type.elem_type for cache in caches} == {onnx.TensorProto.FLOAT16}


def test_float32_attention_over_a_float16_cache_is_what_gets_precompiled(tmp_path):
    def wide(g, hidden):
        narrow = g.heads_of(hidden, HEADS), *(g.repeated(g.cached(hidden)) for _ in "kv"), g.bias()
        query, keys, values, bias = (g("Cast", value, to=FLOAT) for value in narrow)
        weights = g("Softmax", g("Add", g("MatMul", query, g("Transpose", keys, perm=[0, 1, 3, 2])), bias))
        return g.joined(g("Cast", g("MatMul", weights, values), to=onnx.TensorProto.FLOAT16))

    rewrite(save(Decoder(wide, dtype=np.float16, layers=1).model(), tmp_path), tmp_path / "out", check=False)
    assert variants_of_model(tmp_path / "out") == {Variant("XQAAttention", FLOAT32, FLOAT16, SIZE, SIZE)}


def test_float16_angles_count_as_the_graphs_own_noise(tmp_path):
    def embed(g, hidden):
        positions = g("Cast", g("Unsqueeze", g.positions, [1]), to=onnx.TensorProto.FLOAT16)
        angles = g("Transpose", g("MatMul", g.weight(1, HIDDEN // 2, 1), positions), perm=[0, 2, 1])
        return g("Add", hidden, g("Cos", g("Concat", angles, angles, axis=-1)))

    files = [
        save(Decoder(dtype=np.float16, embed=one).model(), tmp_path / one.__name__, True) for one in (embed, unchanged)
    ]
    coarse, plain = (rewrite(file, tmp_path / "out", max_context=600).tolerance for file in files)
    assert coarse > 10 * plain


def test_an_old_opset_is_raised_to_one_that_can_be_lowered(tmp_path):
    def between(g, hidden):
        left, right = g("Split", g("Div", hidden, g("ReduceL2", hidden, axes=[-1])), axis=2, outputs=2)
        return g("Squeeze", g("Unsqueeze", g("Concat", right, left, axis=2), axes=[0]), axes=[0])

    rewritten(Decoder(opset=12, between=between), tmp_path)
    assert helper.make_opsetid("", 18) in onnx.load(tmp_path / "out/model.onnx").opset_import


def test_local_functions_are_inlined(tmp_path):
    model = Decoder(visible=windowed(5)).model()
    graph = model.graph
    inputs, outputs = [item.name for item in (*graph.input, *graph.initializer)], [item.name for item in graph.output]
    model.functions.append(helper.make_function("own", "Body", inputs, outputs, graph.node, model.opset_import))
    del graph.node[:]
    graph.node.append(helper.make_node("Body", inputs, outputs, domain="own"))
    model.opset_import.append(helper.make_opsetid("own", 1))
    assert rewritten(model, tmp_path).layers[0].window == 5


def test_a_merged_decoder_whose_second_branch_takes_one_token_and_so_has_no_causal_mask(tmp_path):
    prefill, decode = Decoder(), Decoder(visible=lambda g, queries, keys: g("GreaterOrEqual", keys, 0))
    plain, model = save(prefill.model(), tmp_path / "plain"), prefill.model()
    branches = {}
    for side, decoder in (("then_branch", decode), ("else_branch", prefill)):
        graph = onnx.compose.add_prefix_graph(decoder.model().graph, side)
        outer = {own.name: shared.name for own, shared in zip(graph.input, model.graph.input, strict=True)}
        for node in graph.node:
            node.input[:] = [outer.get(name, name) for name in node.input]
        del graph.input[:]
        branches[side] = graph
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.input.append(helper.make_tensor_value_info("later", onnx.TensorProto.BOOL, [1]))
    model.graph.node.append(helper.make_node("If", ["later"], [item.name for item in model.graph.output], **branches))
    rewritten(model, tmp_path, source=plain)


def test_a_mask_for_a_whole_prompt_or_one_token_and_nothing_between(tmp_path):
    def square(g, queries, keys):
        own = g("Range", 0, g.tokens, 1)
        return g("LessOrEqual", own, g("Reshape", own, [-1, 1]))

    rewritten(Decoder(visible=square), tmp_path)


@pytest.mark.parametrize("last_only", [False, True])
def test_the_head_runs_on_the_wanted_rows_alone(last_only, tmp_path):
    options = {"final": lambda g, hidden: g("Slice", hidden, [-1], [2**62], [1])} if last_only else {}
    rewritten(Decoder(**options), tmp_path, chunk=1)
    graph = onnx.load(tmp_path / "out/model.onnx").graph
    (pick,) = (node for node in graph.node if "logit_rows" in node.input)
    assert [node.op_type for node in graph.node if pick.output[0] in node.input] == ["MatMul"]
    used = {name for node in graph.node for name in node.input}
    assert all(weight.name in used for weight in graph.initializer)

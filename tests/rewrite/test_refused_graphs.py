"""What cannot be expressed is refused by its node, from the graph alone, and nothing is written."""

from functools import partial

import numpy as np
import pytest
from onnx import helper

from kvplug import KvplugError
from kvplug_export import rewrite
from support.decoders import (
    CONTEXT,
    FLOAT,
    HEADS,
    HIDDEN,
    MS,
    SIZE,
    VOCAB,
    Decoder,
    causal,
    decomposed,
    linear,
    save,
    source_logits,
    windowed,
)

named_softmax = partial(decomposed, softmax=lambda g, scores: g("Softmax", scores, name="here"))


def alibi(g, scores):
    slopes = g.number(0.5 ** np.arange(1, HEADS + 1).reshape(HEADS, 1, 1))
    return g("Add", scores, g("Mul", slopes, g("Cast", g("Range", 0, g.total, 1), to=FLOAT)))


def scaled_by_length(g, scores):
    return g("Mul", scores, g("Log", g("Cast", g.total, to=FLOAT)))


def in_chunks(g, queries, keys):
    return g("And", causal(g, queries, keys), g("Equal", g("Div", keys, 16), g("Div", queries, 16)))


def window_and_first(g, queries, keys):
    return g("Or", windowed(20)(g, queries, keys), g("Equal", keys, 0))


def attend(g, query, keys, values):
    scores = g("MatMul", query, g("Transpose", keys, perm=[0, 1, 3, 2]))
    return g.joined(g("MatMul", g("Softmax", scores, name="here"), values))


def encoder(g, hidden):
    return attend(g, *(g.heads_of(hidden, HEADS) for _ in "qkv"))


def cross(g, hidden):
    states = g.input("b", "frames", HIDDEN)
    return attend(g, g.heads_of(hidden, HEADS), g.heads_of(states, HEADS), g.heads_of(states, HEADS))


def top_left(g, hidden):
    """One query over five keys sees the first alone."""
    operands = g.heads_of(hidden, HEADS), g.cached(hidden), g.cached(hidden)
    return g.joined(g("Attention", *operands, is_causal=1, name="here"))


def tiled_heads(g, hidden):
    keys, values = (g("Tile", g.cached(hidden), [1, 2, 1, 1]) for _ in "kv")
    return attend(g, g.heads_of(hidden, HEADS), keys, values)


def broadcast_across_groups(g, hidden):
    keys, values = (g("Unsqueeze", g.cached(hidden), [1]) for _ in "kv")
    query = g("Reshape", g.heads_of(hidden, HEADS), [1, 2, 2, -1, SIZE])
    scores = g("Add", g("MatMul", query, g("Transpose", keys, perm=[0, 1, 2, 4, 3])), g.bias())
    return g.joined(g("Reshape", g("MatMul", g("Softmax", scores), values), [1, HEADS, -1, SIZE]))


def window_within_a_step(g, scores):
    hidden = g("Trilu", g("Expand", True, g("Shape", scores)), -20, upper=0, name="here")
    return g("Where", hidden, g.number(-1e9), scores)


def shifted(g, scores, axis=-1):
    return g("Sub", scores, g("ReduceMax", scores, [axis]))


def scored(scores):
    return {"attention": partial(named_softmax, scores=scores)}


def window_by_forgetting(g, hidden):
    caches = [g("Concat", g.past_input(), g.heads_of(hidden, 2), axis=2) for _ in "kv"]
    for cache in caches:
        g.present(g("Slice", cache, [-30], [2**62], [2]))
    return g.joined(g("Attention", g.heads_of(hidden, HEADS), *caches, g.mask(), name="here"))


def rounded(g, scores):
    levels = g("QuantizeLinear", scores, g.number(0.1), name="here")
    return g("DequantizeLinear", levels, g.number(0.1))


def long_rope(g, hidden, length=lambda g: g("ReduceMax", g.positions, keepdims=0, name="here")):
    factors = g("Where", g("Greater", length(g), 40), g.weight(HIDDEN), g.weight(HIDDEN))
    return g(
        "Add", hidden, g("Sin", g("Mul", g("Unsqueeze", g("Cast", g.positions, to=FLOAT), [2]), factors)), name="x"
    )


def long_rope_branch(g, hidden):
    branches = {
        side: helper.make_graph(
            [helper.make_node("Identity", [g.weight(CONTEXT, HIDDEN)], [name := next(g.names)])],
            side,
            [],
            [helper.make_tensor_value_info(name, FLOAT, None)],
        )
        for side in ("then_branch", "else_branch")
    }
    return g("Add", hidden, g("Gather", g("If", g("Greater", g.total, 41), name="here", **branches), g.positions))


def by_row(g, hidden):
    return g("Add", hidden, g("Gather", g.weight(CONTEXT, HIDDEN), g("Range", 0, g.tokens, 1)), name="here")


def first_rows(g, hidden):
    return g("Add", hidden, g("Slice", g.weight(CONTEXT, HIDDEN), [0], g("Reshape", g.tokens, [1]), name="here"))


def scrambled(g, hidden):
    return g("Reshape", g("Transpose", hidden, perm=[0, 2, 1]), [1, -1, HIDDEN], name="here")


def scrambled_while_flat(g, hidden):
    return g("Reshape", g("Reshape", g("Transpose", hidden, perm=[0, 2, 1]), [-1]), [1, -1, HIDDEN], name="here")


def added_out_of_order(g, hidden):
    flat = (g("Reshape", value, [-1]) for value in (hidden, g("Transpose", hidden, perm=[0, 2, 1])))
    return g("Reshape", g("Add", *flat), [1, -1, HIDDEN])


def tiled_tokens(g, hidden):
    return g("ReduceMean", g("Reshape", g("Tile", hidden, [1, 2, 1]), [1, -1, 2, HIDDEN]), [2], keepdims=0)


def over_two_axes(g, hidden):
    return g("Reshape", g("Softmax", g("Reshape", hidden, [0, 0, HEADS, SIZE]), axis=2, name="here"), [0, 0, HIDDEN])


def head_by_position(g, rows, width, columns):
    product, positions = linear(g, rows, width, columns), g("Cast", g("Unsqueeze", g.positions, [2]), to=FLOAT)
    return g("Mul", product, positions, name="here") if columns == VOCAB else product


def picks_tokens(g, hidden):
    chosen = g("NonZero", g("Greater", hidden, g.number(0)), name="here")
    return g("Add", hidden, g("ReduceSum", g("Cast", chosen, to=FLOAT)))


def unknown_option(g, hidden):
    operands = [g.project(hidden, heads) for heads in (HEADS, 2, 2)]
    return g.fused(MS + "GroupQueryAttention", *operands, num_heads=HEADS, kv_num_heads=2, novelty=1, name="here")


def given_mask(g, scores):
    return g("Add", scores, g.input("b", 1, "tokens", "total"))


def mixed(op, *inputs, **attributes):
    return {"between": lambda g, hidden: g("Add", hidden, g(op, hidden, *inputs, name="here", **attributes))}


REFUSED = {
    "ALiBi": (scored(alibi), "Softmax 'here' .* ALiBi"),
    "scale by length": (scored(scaled_by_length), "'here' .* no one scale"),
    "chunks": ({"attention": named_softmax, "visible": in_chunks}, "'here' has an arbitrary mask"),
    "kept first token": ({"attention": named_softmax, "visible": window_and_first}, "'here' has an arbitrary mask"),
    "sees ahead": (
        {"attention": named_softmax, "visible": lambda g, queries, keys: g("GreaterOrEqual", keys, 0)},
        "'here' has an arbitrary mask.* position 2 sees position 3",
    ),
    "mask as input": (
        {"attention": partial(named_softmax, scores=given_mask), "layers": 1},
        "'here' .* arbitrary mask",
    ),
    "encoder": ({"attention": encoder, "layers": 1}, "Softmax 'here' .* encoder"),
    "cross-attention": ({"between": cross, "layers": 1}, "Softmax 'here' is cross-attention"),
    "top left": ({"attention": top_left, "opset": 23}, "Attention 'here' has an arbitrary mask"),
    "tiled heads": ({"attention": tiled_heads}, "Concat .* each KV head"),
    "broadcast across groups": ({"attention": broadcast_across_groups}, "Concat .* each KV head"),
    "window within a step": (scored(window_within_a_step), "Trilu 'here' makes a window of 20 that holds within"),
    "shift over heads": (scored(partial(shifted, axis=1)), "depends on the tokens"),
    "shift before a cap": (scored(lambda g, scores: g("Tanh", shifted(g, scores))), "Tanh .* changes .* scores"),
    "clipped scores": (scored(lambda g, scores: g("Min", scores, g.number(100))), "'here' .* no one scale"),
    "forgetting": ({"attention": window_by_forgetting, "opset": 23}, "'here' keeps only 30 positions"),
    "rounded scores": ({"attention": partial(decomposed, scores=rounded)}, "QuantizeLinear 'here' changes .* scores"),
    "unknown option": ({"attention": unknown_option}, "'here' has the attribute novelty"),
    "LongRoPE": ({"embed": long_rope}, "ReduceMax 'here' mixes the tokens .* LongRoPE"),
    "LongRoPE by the step": ({"embed": partial(long_rope, length=lambda g: g.tokens)}, "'x' depends on the length"),
    "LongRoPE in an If": ({"embed": long_rope_branch}, "If 'here' .* LongRoPE"),
    "row as position": ({"embed": by_row}, "Add 'here' depends on the length .* Range"),
    "first rows": ({"embed": first_rows}, "Slice 'here' picks rows"),
    "mean": (mixed("ReduceMean", [1]), "ReduceMean 'here' mixes the tokens"),
    "running sum": (mixed("CumSum", 1), "CumSum 'here' mixes the tokens"),
    "softmax": (mixed("Softmax", axis=1), "Softmax 'here' mixes the tokens"),
    "norm": (mixed("LayerNormalization", np.ones(1, np.float32), axis=1), "'here' mixes the tokens"),
    "reversal": (mixed("Slice", [-1], [-(2**62)], [1], [-1]), "Slice 'here' mixes the tokens"),
    "scrambled": ({"between": scrambled}, "Reshape 'here' mixes the tokens"),
    "scrambled while flat": ({"between": scrambled_while_flat}, "Reshape 'here' mixes the tokens"),
    "added out of order": ({"between": added_out_of_order}, "Add .* mixes the tokens"),
    "tiled tokens": ({"between": tiled_tokens}, "Reshape .* mixes the tokens"),
    "summed in an Einsum": (
        {"between": lambda g, hidden: g("Einsum", hidden, hidden, equation="...th,...sh->...th")},
        "Einsum .* mixes the tokens",
    ),
    "old softmax": ({"between": over_two_axes, "opset": 12, "layers": 1}, "Softmax 'here' works over several axes"),
    "head by position": ({"linear": head_by_position}, "Mul 'here' brings the tokens' positions into the head"),
    "triangle": (mixed("Trilu"), "Trilu 'here' is not known to keep the tokens"),
    "unknown op": (mixed("someone.Scan"), "Scan 'here' is an op that kvplug does not know"),
    "shape by values": ({"between": picks_tokens}, "NonZero 'here' has a shape that depends on the tokens"),
}


@pytest.mark.parametrize("case", REFUSED)
@pytest.mark.fast
def test_it_is_refused_with_the_node_and_the_reason(case, tmp_path):
    options, message = REFUSED[case]
    file = save(Decoder(**options).model(), tmp_path)
    with pytest.raises(KvplugError, match=f"cannot be rewritten: .*{message}"):
        rewrite(file, tmp_path / "out", max_context=CONTEXT, check=False)
    assert list(tmp_path.iterdir()) == [file]


def test_one_query_that_sees_only_the_first_of_five_keys_is_not_taken_for_causal(tmp_path):
    """With one token a step, no other row gives the top-left mask away."""
    model = Decoder(top_left, opset=23, layers=1).model()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    file = save(model, tmp_path)
    fifth, same = (source_logits(file, tokens, chunk=1)[4] for tokens in ([1, 2, 3, 4, 5], [1, 7, 8, 9, 5]))
    np.testing.assert_array_equal(fifth, same)
    with pytest.raises(KvplugError, match=r"Attention 'here' has an arbitrary mask.* sees position 0"):
        rewrite(file, tmp_path / "out", max_context=CONTEXT, check=False)


def test_a_window_within_a_step_has_no_effect_in_a_context_of_its_length(tmp_path):
    file = save(Decoder(partial(decomposed, scores=window_within_a_step), layers=1).model(), tmp_path)
    assert rewrite(file, tmp_path / "out", max_context=20).largest_logit_error < 2e-5


@pytest.mark.parametrize("embed", [long_rope, long_rope_branch])
def test_long_rope_is_exact_in_a_context_below_its_switch(embed, tmp_path):
    report = rewrite(save(Decoder(embed=embed).model(), tmp_path), tmp_path / "out", max_context=41)
    assert report.largest_logit_error < 2e-5

"""Each form of a recurrent layer gives the source's logits in a batch of unequal lengths, or is refused by name."""

from functools import partial

import pytest
from onnx import helper

from kvplug import KvplugError
from kvplug.model.folder import read_manifest
from kvplug_export import rewrite
from support.commands import run, run_json
from support.decoders import CONTEXT, HEADS, HIDDEN, INT32, INT64, MS, SIZE, Decoder, rewritten, save

TAPS = 4
STANDARD_OPSET = 27


def swapped(g, value):
    return g("Transpose", value, perm=[0, 2, 1])


def bounds(g):
    return g("Cast", g("Mul", [0, 1], g.tokens), to=INT32)


def stateful(g, op, *inputs, **attributes):
    output, state = g(op, *inputs, outputs=2, **attributes)
    g.present(state)
    return output


def fused_conv(g, hidden, op=MS + "CausalConvWithState", **attributes):
    state = g.input("b", HIDDEN, (TAPS - 1) * attributes.get("dilation", 1))
    weights = g.weight(HIDDEN, 1, TAPS, spread=0.5), g.weight(HIDDEN)
    return swapped(g, stateful(g, op, swapped(g, hidden), *weights, state, **attributes))


def channels_last_conv(g, hidden):
    weight, state = g.weight(HIDDEN, 1, TAPS, spread=0.5), g.input("b", TAPS - 1, HIDDEN)
    return stateful(g, MS + "CausalConvWithState", hidden, weight, "", state, channels_last=1)


def varlen_conv(g, hidden):
    rows, weight = g("Reshape", hidden, [-1, HIDDEN]), g.weight(HIDDEN, 1, TAPS, spread=0.5)
    inputs = rows, weight, bounds(g), g.weight(HIDDEN), g.input("b", HIDDEN, TAPS - 1)
    return g("Unsqueeze", stateful(g, MS + "VarlenCausalConvWithState", *inputs, activation="silu"), [0])


def plain_conv(g, hidden, kept=-(TAPS - 1), end=2**30, ahead=0):
    joined = g("Concat", g.input("b", HIDDEN, TAPS - 1), swapped(g, hidden), axis=2)
    g.present(g("Slice", joined, [kept], [end], [2]))
    result = g("Conv", joined, g.weight(HIDDEN, 1, TAPS, spread=0.5), group=HIDDEN, pads=[0, ahead])
    return swapped(g, g("Slice", result, [ahead], [2**30], [2]) if ahead else result)


def gates(g, hidden, width):
    decay, beta = (g.linear(g, hidden, HIDDEN, count) for count in width)
    return g("Neg", g("Softplus", decay)), g("Sigmoid", beta)


def small(g, value):
    return g("Mul", g("Tanh", value), g.number(0.25))


def linear_attention(g, hidden, op=MS + "LinearAttention", rule="gated_delta", heads=HEADS, decays=1, betas=None):
    query, key, value = (small(g, g.project(hidden, count)) for count in (HEADS, heads, heads))
    decay, beta = gates(g, hidden, (heads * decays, betas or heads))
    rates = decay if "gated" in rule else "", beta if "delta" in rule else ""
    sizes = {"q_num_heads": HEADS, "kv_num_heads": heads}
    return stateful(g, op, query, key, value, g.input("b", heads, SIZE, SIZE), *rates, update_rule=rule, **sizes)


def gated_delta_net(g, hidden, **attributes):
    parts = ((2, 8), (2, 8), (HEADS, SIZE))
    rows = [
        g("Reshape", small(g, g.linear(g, hidden, HIDDEN, count * size)), [-1, count, size]) for count, size in parts
    ]
    rates = [g("Reshape", rate, [-1, HEADS]) for rate in gates(g, hidden, (HEADS, HEADS))]
    constants = [g.weight(HEADS), g.weight(HEADS)] if "gate_activation" in attributes else []
    inputs = *rows, bounds(g), *rates, g.input("b", HEADS, SIZE, 8), *constants
    return g("Reshape", stateful(g, MS + "GatedDeltaNet", *inputs, **attributes), [1, -1, HIDDEN])


def hybrid(mixer, **settings):
    return Decoder(between=lambda g, hidden: g("Add", hidden, mixer(g, hidden)), **settings)


CONVOLUTIONS = {
    "contrib": fused_conv,
    "contrib, dilated, with SiLU": partial(fused_conv, dilation=2, activation="silu"),
    "channels last": channels_last_conv,
    "packed": varlen_conv,
    "Concat and Conv": plain_conv,
}
LINEAR_ATTENTIONS = {
    **{rule: partial(linear_attention, rule=rule) for rule in ("linear", "gated", "delta", "gated_delta")},
    "grouped queries": partial(linear_attention, heads=2),
    "one beta for all heads": partial(linear_attention, betas=1),
    "GatedDeltaNet": partial(gated_delta_net, scale=0.7),
    "GatedDeltaNet with Qwen's gates": partial(
        gated_delta_net, qk_l2_norm=1, gate_activation="softplus", beta_activation="sigmoid"
    ),
}


def ops_of(report):
    return [layer.op for layer in report.recurrent_layers]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name, tmp_path):
    assert ops_of(rewritten(hybrid(CONVOLUTIONS[name]), tmp_path)) == ["CausalConv1d"] * 2


@pytest.mark.parametrize("name", LINEAR_ATTENTIONS)
def test_a_linear_attention(name, tmp_path):
    assert ops_of(rewritten(hybrid(LINEAR_ATTENTIONS[name]), tmp_path)) == ["GatedLinearAttention"] * 2


def test_the_standard_ops(tmp_path):
    def mixer(g, hidden):
        return linear_attention(g, fused_conv(g, hidden, "CausalConvWithState", activation="silu"), "LinearAttention")

    report = rewritten(hybrid(mixer, opset=STANDARD_OPSET), tmp_path)
    assert ops_of(report) == ["CausalConv1d", "GatedLinearAttention"] * 2
    assert run_json("compare", tmp_path / "out", "--backend", "cpu")["passed"]


def test_a_model_without_attention_has_no_paged_cache(tmp_path):
    rewritten(Decoder(attention=linear_attention), tmp_path)
    manifest = read_manifest(tmp_path / "out")
    assert (len(manifest.spec.states), len(manifest.spec.pools)) == (0, 2)


def test_the_command_lists_the_recurrent_layers(tmp_path):
    result = run("rewrite", save(hybrid(plain_conv).model(), tmp_path), "-o", tmp_path / "out", "--max-context", 64)
    assert f"CausalConv1d with states of [{TAPS - 1}, {HIDDEN}]" in result.stdout


def test_num_logits_to_keep_gives_way_to_logit_rows(tmp_path):
    def last_rows(g, hidden):
        g.inputs.append(helper.make_tensor_value_info("num_logits_to_keep", INT64, []))
        return g("Slice", hidden, g("Reshape", g("Neg", "num_logits_to_keep"), [1]), [2**30], [1])

    assert len(rewritten(Decoder(final=last_rows), tmp_path).layers) == 2


REFUSED = {
    "has a decay for each channel": partial(linear_attention, decays=SIZE),
    "has a state_window of 2": partial(fused_conv, state_window=2),
    "has the activation 'relu'": partial(fused_conv, activation="relu"),
    "is not causal": partial(plain_conv, ahead=1),
    "does not keep the last 3 inputs": partial(plain_conv, kept=-TAPS, end=-1),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_the_ops_do_not_compute_is_refused(reason, tmp_path):
    file = save(hybrid(REFUSED[reason]).model(), tmp_path / "source")
    with pytest.raises(KvplugError, match=reason):
        rewrite(file, tmp_path / "out", max_context=CONTEXT, check=False)
    assert not (tmp_path / "out").exists()


def test_trees_of_drafts_are_refused(tmp_path):
    with pytest.raises(KvplugError, match="verifies a chain of drafts"):
        rewrite(save(hybrid(plain_conv).model(), tmp_path / "source"), tmp_path / "out", speculative=True)

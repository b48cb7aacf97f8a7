"""Experts that a tracer left as a loop, with shapes that depend on the tokens, take the form of an export's."""

from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from kvplug import KvplugError
from kvplug.ort.cuda_passes import for_cuda
from kvplug_export import rewrite
from support.decoders import HIDDEN, MS, Decoder, linear, rewritten, save, unchanged

EXPERTS, EACH, INNER = 5, 2, 24


def gated(g, rows, index, product=linear):
    gate = g(MS + "QuickGelu", g("Add", product(g, rows, HIDDEN, INNER), g.weight(INNER)))
    return product(g, g("Mul", g("Mul", gate, g.number(0.25)), product(g, rows, HIDDEN, INNER)), INNER, HIDDEN)


def looped(g, hidden, expert=gated, traced=range(EXPERTS), own_slot=unchanged, taken=unchanged, reduces=False):
    rows = g("Reshape", hidden, [-1, HIDDEN])
    shares, chosen = g("TopK", g("Softmax", linear(g, rows, HIDDEN, EXPERTS)), [EACH], outputs=2)
    hot = g("Transpose", g("OneHot", chosen, EXPERTS, [0, 1]), perm=[2, 1, 0])
    total = zeros = g("Expand", g.number(0), g("Shape", rows))
    for index in traced:
        pairs = taken(g, g("NonZero", g("Gather", hot, index)))
        slots, tokens = own_slot(g, g("Gather", pairs, 0)), g("Gather", pairs, 1)
        share = g("Gather", g("Reshape", shares, [-1, 1]), g("Add", g("Mul", tokens, EACH), slots))
        result = g("Mul", expert(g, g("Gather", rows, tokens), index), share)
        places = g("Expand", g("Unsqueeze", tokens, [1]), g("Shape", result))
        if reduces:
            total = g("ScatterElements", total, places, result, reduction="add")
        else:
            total = g("Add", total, g("ScatterElements", zeros, places, result))
    return g("Add", hidden, g("Reshape", total, g("Shape", hidden)))


@pytest.mark.parametrize("reduces", [False, True])
def test_they_give_the_sources_logits_with_fixed_shapes_and_are_routed_as_they_load(reduces, tmp_path):
    rewritten(Decoder(between=partial(looped, reduces=reduces)), tmp_path, atol=5e-5)
    file = tmp_path / "out/model.onnx"
    assert not {node.op_type for node in onnx.load(file).graph.node} & {"NonZero", "ScatterElements", "GatherND"}
    routed = for_cuda(file, fused=False)
    assert sum(node.op_type == "ExpertMatMul" for node in onnx.load_from_string(routed).graph.node) == 6


def test_their_weights_are_stacked_from_file_to_file(tmp_path, monkeypatch):
    file = save(Decoder(between=looped, layers=1).model(), tmp_path / "source", external=True)
    load = ir.ExternalTensor._load

    def only_others(tensor):
        assert INNER not in tensor.shape
        load(tensor)

    with monkeypatch.context() as patch:
        patch.setattr(ir.ExternalTensor, "_load", only_others)
        rewrite(file, tmp_path / "out", check=False)
    rewritten(Decoder(between=looped, layers=1), tmp_path / "inline", check=False)
    streamed, loaded = (folder / "out/model.onnx.data" for folder in (tmp_path, tmp_path / "inline"))
    assert streamed.read_bytes() == loaded.read_bytes()


def four_bit(g, rows, width, columns):
    levels = np.zeros((columns, -(-width // 32), 16), np.uint8)
    return g(MS + "MatMulNBits", rows, levels, g.number(levels[..., 0]), K=width, N=columns, bits=4, block_size=32)


REFUSED = {
    "only those that were hit": ({"traced": [0, 1, 3]}, "OneHot .* chooses among 5 experts, .* place for 3. A tracer"),
    "another's share": ({"own_slot": lambda g, slots: g("Mul", slots, 0)}, "NonZero .* not the sum of each token's"),
    "a capacity": ({"taken": lambda g, pairs: g("Slice", pairs, [0], [900], [1])}, "NonZero .* not the sum"),
    "unlike": ({"expert": lambda g, rows, index: g("Relu" if index else "Tanh", gated(g, rows, index))}, "differs"),
    "across tokens": ({"expert": lambda g, *rest: g("Softmax", gated(g, *rest), axis=0)}, "Softmax .* in an expert"),
    "quantised": ({"expert": partial(gated, product=four_bit)}, "MatMulNBits .* rewrite the float model"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_any_other_loop_is_refused(case, tmp_path):
    options, message = REFUSED[case]
    with pytest.raises(KvplugError, match=message):
        rewrite(save(Decoder(between=partial(looped, **options), layers=1).model(), tmp_path), tmp_path / "out")

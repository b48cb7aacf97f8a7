"""A layer's experts: the stored form, and what a session makes of it."""

import shutil
from functools import partial
from itertools import pairwise

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.graph.metadata import EXPERTS_KEY
from kvplug.model.folder import MODEL, REFERENCE_LOGITS, WEIGHTS
from kvplug.ort import create_session
from kvplug.ort.cuda_passes import for_cuda
from kvplug_export import export
from kvplug_export.hf import tracing
from kvplug_export.hf.experts import AllExperts
from kvplug_export.io.onnx_files import load_model, save_in_folder, save_single_file
from kvplug_export.verify.checks import check_logits
from kvplug_export.verify.reference import Reference
from support.models import GROUPED, all_logits, load_source, save_model, set_attribute
from support.work import work_of

EXPERTS, OWN, HIDDEN, INNER = 16, 2, 24, 40
SIZES = {"num_local_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 2}
# The second is stored transposed, and has biases, interleaved gates and a clamp.
KINDS = {"mixtral": (MixtralExperts, transformers.MixtralConfig), "gpt-oss": (GptOssExperts, transformers.GptOssConfig)}


@pytest.fixture(scope="module", params=[pytest.param("mixtral", marks=pytest.mark.exhaustive), "gpt-oss"])
def layer(request, tmp_path_factory):
    torch.manual_seed(0)
    kind, config = KINDS[request.param]
    source, folder = kind(config(**SIZES, experts_implementation="eager")), tmp_path_factory.mktemp("experts")
    for weights in source.requires_grad_(False).parameters():
        weights.normal_(std=0.4)
    program = torch.onnx.export(
        AllExperts(source).eval(),
        tuple(map(torch.from_numpy, feed_of(5).values())),
        dynamic_shapes=[{0: "tokens"}] * 3,
        opset_version=21,
        verbose=False,
    )
    save_in_folder(program.model, folder)
    return source, folder / MODEL


def feed_of(tokens, among=EXPERTS):
    random = np.random.default_rng(tokens)
    return {
        "hidden": random.standard_normal((tokens, HIDDEN), np.float32),
        "chosen": random.random((tokens, among)).argsort()[:, :OWN].copy(),
        "shares": random.random((tokens, OWN), np.float32),
    }


def test_both_forms_equal_transformers_however_the_tokens_are_spread(layer, tmp_path):
    source, path = layer
    save_single_file(load_model(path), inline := tmp_path / "inline.onnx")
    sessions = [onnxruntime.InferenceSession(path), create_session(path), create_session(inline.read_bytes())]
    # The same shapes come again with other routes, which a plan of memory made for the first must survive.
    for feed in (feed_of(1), feed_of(50, among=OWN), feed_of(50), feed_of(50, among=5), feed_of(3)):
        expected = source(*map(torch.from_numpy, feed.values())).numpy()
        for session in sessions:
            np.testing.assert_allclose(session.run(None, feed)[0], expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("tokens", [1, 100])
def test_a_token_costs_its_own_experts_and_copies_no_weights(layer, tmp_path, tokens):
    work = work_of(partial(create_session, layer[1]), feed_of(tokens), tmp_path)
    assert work.products == tokens * OWN * 3 * HIDDEN * INNER
    assert work.largest <= tokens * OWN * 2 * INNER


def test_a_session_reads_each_weight_once_from_the_stored_file(layer):
    routed = for_cuda(layer[1], fused=False)
    tensors = [value.const_value for value in ir.from_proto(onnx.load_from_string(routed)).graph.initializers.values()]
    spans = sorted((each.offset, each.offset + each.length) for each in tensors if isinstance(each, ir.ExternalTensor))
    assert all(first[1] <= second[0] for first, second in pairwise(spans))
    assert sum(end - start for start, end in spans) == sum(4 * each.numel() for each in layer[0].parameters())


def test_options_can_be_used_again_for_a_model_with_other_weights(layer, tmp_path):
    other, options = shutil.copytree(layer[1].parent, tmp_path / "other"), onnxruntime.SessionOptions()
    (other / WEIGHTS).write_bytes(bytes((other / WEIGHTS).stat().st_size))
    assert create_session(layer[1], options).run(None, feed_of(3))[0].any()
    assert not onnxruntime.InferenceSession(other / MODEL, options).run(None, feed_of(3))[0].any()
    assert not create_session(other / MODEL, options).run(None, feed_of(3))[0].any()


def test_only_a_near_tie_lets_a_float32_export_choose_another_expert(tmp_path, monkeypatch):
    model = load_source(save_model(tmp_path / "source", "mixtral", **GROUPED, num_hidden_layers=1))
    export(model, folder := tmp_path / "out")
    untied = Reference.read(folder / REFERENCE_LOGITS)
    assert not untied.noise

    router, inputs = model.model.layers[0].mlp.gate.requires_grad_(False), []
    with router.register_forward_pre_hook(lambda module, given: inputs.append(given[0][-1])):
        all_logits(model, untied.passages[1].tokens.tolist())
    scores, experts = (router.weight @ inputs[0]).topk(3)
    raise_by_one, trace = inputs[0] / inputs[0].square().sum(), tracing.trace
    router.weight[experts[2]] += (scores[1] - scores[2] - 5e-6) * raise_by_one

    def tipped(copy, *others):
        gate = copy.model.layers[0].mlp.gate
        gate.weight = torch.nn.Parameter(gate.weight.read(), requires_grad=False)
        gate.weight[experts[2]] += 1e-5 * raise_by_one
        return trace(copy, *others)

    monkeypatch.setattr(tracing, "trace", tipped)
    export(model, folder)
    check = check_logits(folder / MODEL, "cpu", CpuModel(folder))
    assert (check.result, check.largest_error > 0.1) == ("passed", True)
    set_attribute(folder, "scale", 8**-0.5 * 1.01)
    assert check_logits(folder / MODEL, "cpu", CpuModel(folder)).result == "failed"


def test_experts_that_were_edited_are_refused(layer, tmp_path):
    model = load_model(layer[1])
    del next(node for node in model.graph if EXPERTS_KEY in node.metadata_props).metadata_props[EXPERTS_KEY]
    save_in_folder(model, tmp_path)
    with pytest.raises(KvplugError, match="not as they were exported"):
        create_session(tmp_path / MODEL)

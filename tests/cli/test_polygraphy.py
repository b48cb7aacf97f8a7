import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest
from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs
from polygraphy.comparator import RunResults
from polygraphy.constants import MARK_ALL

from kvplug.dtypes import BFLOAT16, FLOAT8, INT8
from kvplug.model.folder import read_manifest
from kvplug.model.spec import CacheSize, Step
from kvplug.model.step import checked_step
from kvplug.testing.backends import one_node_model
from kvplug.testing.inputs import (
    attention_inputs,
    merge_inputs,
    mla_decode_inputs,
    mla_prefill_inputs,
    write_inputs,
)
from kvplug_cli.compare.backends import open_backends
from kvplug_cli.compare.steps import compare_with_lowered
from kvplug_cli.polygraphy import KvplugCudaRunner, KvplugLoweredRunner, KvplugOrtRunner, KvplugTrtRunner, StepLoader
from kvplug_export import lower
from support.backends import described, make_model
from support.cuda_provider import emulated_cuda_provider
from support.models import set_attribute

TOLERANCE = ["--atol", "1e-3"]


def polygraphy(*arguments):
    command = [Path(sys.executable).with_name("polygraphy"), "run", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("options", [[], ["--input-shapes", "input_ids:[90]", "--seed", "4"]], ids=["plain", "shapes"])
def test_our_kernels_match_the_lowered_model(llama, options):
    result = polygraphy(llama / "model.onnx", "--kvplug-ort", "--kvplug-lowered", *TOLERANCE, *options)
    assert result.returncode == 0, result.stdout
    assert "Passed: 3/3 iterations" in result.stdout


def test_saved_steps_replay_on_polygraphys_own_runner_and_expose_a_wrong_attribute(llama_copy, tmp_path):
    inputs, outputs = tmp_path / "inputs.json", tmp_path / "outputs.json"
    saved = polygraphy(llama_copy / "model.onnx", "--kvplug-ort", "--save-inputs", inputs, "--save-outputs", outputs)
    assert saved.returncode == 0, saved.stdout
    replay = ["--load-inputs", inputs, "--load-outputs", outputs, *TOLERANCE]
    lower(llama_copy, tmp_path / "plain.onnx")
    assert "Passed: 3/3" in polygraphy(tmp_path / "plain.onnx", "--onnxrt", *replay).stdout

    set_attribute(llama_copy, "scale", 0.3)
    wrong = polygraphy(llama_copy / "model.onnx", "--kvplug-ort", *replay)
    assert wrong.returncode == 1
    assert "Passed: 0/3" in wrong.stdout


@pytest.mark.exhaustive
def test_a_generated_script_runs(llama, tmp_path):
    script = tmp_path / "compare.py"
    polygraphy(
        llama / "model.onnx", "--kvplug-ort", "--kvplug-lowered", "--iterations", "4", *TOLERANCE, "--gen", script
    )
    assert "Passed: 4/4" in subprocess.check_output([sys.executable, script], text=True)


@pytest.mark.exhaustive
def test_marking_all_outputs_shows_our_nodes_and_keeps_the_logits(llama, tmp_path):
    file, saved = llama / "model.onnx", tmp_path / "outputs.json"
    result = polygraphy(file, "--kvplug-ort", "--onnx-outputs", "mark", "all", "--save-outputs", saved)
    assert result.returncode == 0, result.stdout
    marked = RunResults.load(str(saved))[0][1][0]
    nodes = onnx.load(file).graph.node
    assert {name for node in nodes if node.domain == "kvplug" for name in node.output} <= set(marked.keys())
    with KvplugOrtRunner(llama) as runner:
        np.testing.assert_allclose(marked["logits"], runner.infer(next(iter(StepLoader(llama))))["logits"], atol=1e-4)


@pytest.fixture(params=[KvplugOrtRunner, KvplugLoweredRunner, KvplugCudaRunner, KvplugTrtRunner])
def any_runner(request, monkeypatch):
    if request.param in (KvplugCudaRunner, KvplugTrtRunner):
        request.getfixturevalue("emulated")
    with emulated_cuda_provider(monkeypatch) if request.param is KvplugCudaRunner else nullcontext():
        yield request.param


def test_every_runner_shows_our_nodes_among_all_outputs_and_keeps_the_logits(llama, any_runner):
    model, feed = onnx.load(llama / "model.onnx"), next(iter(StepLoader(llama)))
    ours = {name for node in model.graph.node if node.domain == "kvplug" for name in node.output}
    with any_runner(BytesFromOnnx(ModifyOutputs(model, MARK_ALL))) as marking, KvplugOrtRunner(llama) as plain:
        marked = marking.infer(feed)
        np.testing.assert_allclose(marked["logits"], plain.infer(feed)["logits"], atol=1e-4)
    assert ours <= marked.keys()


def test_an_error_has_no_traceback(tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    result = polygraphy(tmp_path / "text.onnx", "--kvplug-ort")
    assert result.returncode == 1
    assert "not a readable ONNX file" in result.stdout
    assert "Traceback" not in result.stdout


@pytest.mark.fast
def test_the_loader_makes_a_valid_prefill_decode_and_mixed_step(llama):
    kinds = []
    for feed in StepLoader(llama):
        step = Step(**{name: feed[name] for name in Step._fields if name in feed})
        num_blocks, block_size = feed["key_cache.0"].shape[:2]
        checked_step(step, read_manifest(llama).spec, CacheSize(num_blocks, 1, 1), block_size)
        counts = np.diff(step.cu_seqlens_q)
        kinds.append((bool((counts > 1).any()), bool((step.seq_lens > counts).any())))
    assert kinds == [(True, False), (False, True), (True, True)]


def test_the_loader_follows_its_seed_and_a_runner_leaves_the_feed_alone(llama):
    first, again, other = (next(iter(StepLoader(llama, seed=seed))) for seed in (1, 1, 2))
    with KvplugOrtRunner(llama) as runner:
        assert not np.array_equal(runner.infer(first)["key_cache.0.out"], again["key_cache.0"])
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["input_ids"], other["input_ids"])


def symbolic_model():
    """With names of its own for every input and size."""
    inputs = dict(zip("qkvtnc", attention_inputs([9]).values(), strict=True))
    shapes = [["T", "H", "D"], ["N", "S", "G", "D"], ["N", "S", "G", "E"], [None, None], [None], [None]]
    node = onnx.helper.make_node("XQAAttention", list(inputs), ["o"], domain="kvplug", window=5)
    return make_model(
        [node], [described(*item, shape) for item, shape in zip(inputs.items(), shapes, strict=True)], "o"
    )


@pytest.mark.parametrize(
    "model",
    [
        symbolic_model(),
        one_node_model("XQAAttention", attention_inputs([9, 40], [3, 40], cache=FLOAT8), return_lse=1),
        one_node_model("XQAAttention", attention_inputs([9]) | {"tree_mask": np.zeros((1, 2), np.int32)}),
        one_node_model("ReshapeAndCache", write_inputs(dtype=BFLOAT16, cache=INT8), k_scales=[0.1]),
        one_node_model("MergeAttention", merge_inputs()),
        one_node_model("MLAPrefill", mla_prefill_inputs([9, 40], [3, 40])),
        one_node_model("MLADecode", mla_decode_inputs([9, 40]), latent_size=16, scale=0.2),
    ],
    ids=["symbolic", "fp8", "tree", "write", "merge", "latent prefill", "latent decode"],
)
def test_any_graph_with_our_ops_can_be_compared(model, tmp_path):
    onnx.save(model, file := tmp_path / "node.onnx")
    checks = compare_with_lowered(file, file, open_backends(file, ["cpu"])[0], atol=1e-4, rtol=0, seed=0)
    assert [check.different for check in checks] == [[]] * 3
    with KvplugOrtRunner(file) as runner:
        for feed in StepLoader(file):
            assert next(iter(runner.infer(feed).values())).any()

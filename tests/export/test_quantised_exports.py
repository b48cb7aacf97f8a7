"""The export of a quantised checkpoint holds its very numbers, and computes what the dequantised model does."""

import shutil

import numpy as np
import pytest

from kvplug.backends.cpu import CpuModel
from kvplug.graph.toolkit import kind, matmul_weight
from kvplug.model.folder import MODEL
from kvplug_export import export
from kvplug_export.io.onnx_files import load_model
from kvplug_export.quantisation.matrix import QuantisedMatrix
from kvplug_export.verify.replay import replay
from kvplug_export.verify.sequences import Passage
from support.checkpoints import QUERY, edit_config, edit_tensors
from support.commands import run, run_json
from support.models import all_logits, contents, load_source, save_model
from support.quantised import (
    FORMATS,
    GPT_OSS,
    SIZES,
    dequantised_copy,
    holds,
    mxfp4_experts,
    quantised_copy,
)

TOKENS = [5, 9, 200, 3, 77, 31]
ALWAYS = ("gptq-ordered", "awq", "modelopt")
EXPERTS = (".w1", ".w2", ".w3")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("plain"), "llama", **SIZES, num_hidden_layers=1)


def quantised_matrices(folder):
    """Return the quantised matrices and stacks that an export multiplies by."""
    matrices = []
    for node in load_model(folder / MODEL).graph:
        if (weight := matmul_weight(node)) is None or weight.scales is None:
            continue
        values, *others = (part.const_value.numpy() for part in weight.parts)
        scales, *zero_points = map(np.atleast_2d, others)
        before = node.inputs[0].producer()
        is_ordered = kind(before) == "Gather" and before.inputs[1].is_initializer()
        order = before.inputs[1].const_value.numpy() if is_ordered else None
        matrices.append(QuantisedMatrix(values, scales, weight.block_size or len(values), *zero_points, order=order))
    return matrices


def assert_runs_as(folder, dequantised):
    expected = all_logits(load_source(dequantised), TOKENS)
    rows = list(replay(CpuModel(folder, exact=True), [Passage(np.array(TOKENS), 0)]))
    np.testing.assert_allclose([row.logits for row in rows], expected, atol=1e-3)
    report = run_json("compare", folder, "--backend", "cpu")
    assert report["passed"] and report["source_checked"]


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=() if form in ALWAYS else pytest.mark.exhaustive) for form in FORMATS]
)
def test_a_format_is_exported_without_rounding(plain, tmp_path, form):
    numbers = quantised_copy(plain, tmp_path / "source", FORMATS[form])
    export(tmp_path / "source", tmp_path / "out")
    matrices = quantised_matrices(tmp_path / "out")
    for name, expected in numbers.items():
        assert any(holds(matrix, expected) for matrix in matrices), name
    assert_runs_as(tmp_path / "out", dequantised_copy(plain, tmp_path / "dequantised", numbers))


@pytest.mark.parametrize("form, dtype", [("gptq", "float16"), ("awq", "float16"), ("int-channel", "bfloat16")])
@pytest.mark.exhaustive
def test_an_export_in_the_type_of_the_scales_keeps_them(plain, tmp_path, form, dtype):
    numbers = quantised_copy(plain, tmp_path / "source", FORMATS[form])
    export(tmp_path / "source", tmp_path / "out", dtype=dtype)
    matrices = quantised_matrices(tmp_path / "out")
    assert all(any(holds(matrix, expected) for matrix in matrices) for expected in numbers.values())
    assert run_json("compare", tmp_path / "out", "--backend", "cpu")["passed"]


def test_stacks_of_mxfp4_experts_are_exported_as_int8(tmp_path):
    plain = save_model(tmp_path / "plain", "gpt_oss", **GPT_OSS)
    weights = mxfp4_experts(shutil.copytree(plain, tmp_path / "source"))
    export(tmp_path / "source", tmp_path / "out")
    stacks = quantised_matrices(tmp_path / "out")
    assert {(stack.values.dtype.name, stack.block_size) for stack in stacks} == {("int8", 32)}
    assert all(any(np.array_equal(stack.dequantise(), weight) for stack in stacks) for weight in weights.values())
    edit_tensors(plain, weights)
    assert_runs_as(tmp_path / "out", plain)


@pytest.mark.parametrize("form", ["awq", "fp8-tensor"])
@pytest.mark.exhaustive
def test_experts_that_are_quantised_one_by_one_are_stacked(tmp_path, form):
    plain = save_model(tmp_path / "plain", "mixtral", **SIZES, num_hidden_layers=1, num_local_experts=4)
    numbers = quantised_copy(plain, tmp_path / "source", FORMATS[form], ends=EXPERTS)
    export(tmp_path / "source", tmp_path / "out")
    assert [stack.values.shape for stack in quantised_matrices(tmp_path / "out")] == [(4, 64, 192), (4, 96, 64)]
    assert_runs_as(tmp_path / "out", dequantised_copy(plain, tmp_path / "dequantised", numbers))


@pytest.mark.exhaustive
def test_experts_with_an_order_each_are_widened_with_a_warning(tmp_path):
    plain = save_model(tmp_path / "plain", "mixtral", **SIZES, num_hidden_layers=1, num_local_experts=4)
    numbers = quantised_copy(plain, tmp_path / "source", FORMATS["gptq-ordered"], ends=EXPERTS)
    with pytest.warns(UserWarning, match="stored as floats"):
        export(tmp_path / "source", tmp_path / "out")
    assert_runs_as(tmp_path / "out", dequantised_copy(plain, tmp_path / "dequantised", numbers))


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    "damage, words",
    [
        (truncate, "model.safetensors is truncated or damaged"),
        (lambda folder: edit_tensors(folder, {f"{QUERY}.scales": None}), f"it lacks {QUERY}.scales"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "novel"}), "quantised with novel"),
    ],
    ids=["truncated", "no scales", "unknown scheme"],
)
def test_a_bad_checkpoint_is_one_plain_line_and_leaves_the_earlier_export(plain, llama_copy, tmp_path, damage, words):
    quantised_copy(plain, tmp_path / "bad", FORMATS["gptq"], ends="q_proj")
    damage(tmp_path / "bad")
    before = contents(llama_copy.parent)
    result = run("export", tmp_path / "bad", "-o", llama_copy)
    assert result.exit_code == 1
    assert words in result.stderr.splitlines()[-1]
    assert contents(llama_copy.parent) == before

"""Graphs as real producers wrote them, with their expected logits. `.ci/run` names their folder, if it has one."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.model.folder import read_manifest
from kvplug_export import rewrite
from support.commands import run_json
from support.decoders import batched_logits

if not (folder := os.environ.get("KVPLUG_GRAPHS")):
    pytest.skip("KVPLUG_GRAPHS is not set", allow_module_level=True)
GRAPHS = {entry["name"]: entry for entry in json.loads(Path(folder, "index.json").read_text())}


@pytest.mark.parametrize("name", [name for name, entry in GRAPHS.items() if entry["rewritable"]])
def test_a_batch_of_unequal_lengths_has_the_expected_logits(name, tmp_path):
    rewrite(Path(folder, name, "model.onnx"), tmp_path / "out", max_context=128)
    with np.load(Path(folder, name, "expected.npz")) as arrays:
        tokens, expected = arrays["input_ids"].tolist(), arrays["logits"]
    for found in batched_logits(tmp_path / "out", [tokens[:11], tokens, tokens[:19]], [3, 16, 19]):
        np.testing.assert_allclose(found, expected[: len(found)], atol=GRAPHS[name]["atol"], rtol=0)


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 20), marks=pytest.mark.exhaustive)], ids=str)
def test_a_graph_that_quantises_its_activations_keeps_its_own_logits_and_passes_at_twenty_seeds(tmp_path, seeds):
    rewrite(Path(folder, "optimum-llama-int8", "model.onnx"), tmp_path / "out")
    assert read_manifest(tmp_path / "out").reference == "own"
    for seed in seeds:
        assert run_json("compare", tmp_path / "out", "--backend", "cpu", "--seed", seed)["passed"]


@pytest.mark.parametrize("name", [name for name, entry in GRAPHS.items() if not entry["rewritable"]])
def test_the_others_are_refused_for_their_reason(name, tmp_path):
    reason = re.search("ALiBi|cross-attention|encoder", GRAPHS[name]["reason"])[0]
    with pytest.raises(KvplugError, match=f"Softmax '.+' .*{reason}"):
        rewrite(Path(folder, name, "model.onnx"), tmp_path / "out")
    assert not any(tmp_path.iterdir())

"""What users stored opens in every later release. Never export the folders in stored/ again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import kvplug
from kvplug.model.folder import SOURCE_LOGITS, WEIGHTS
from support.commands import run, run_json

STORED = Path(__file__).parent / "stored"
FORMAT_1 = STORED / "format1"  # a small random Llama
QUANTISED_1 = STORED / "format1-int8"  # one with int8 weights and an int8 cache, and no logits of its own
FORMAT_2 = STORED / "format2"  # a small random DeepSeek-V3, with experts
FORMAT_3 = STORED / "format3"  # a small random Mixtral with an int8 cache, and so with its own logits
FORMAT_4 = STORED / "format4"  # a small random Qwen3.5 with int4 weights, and a generation config


def checks_of(folder, *options, status=0):
    report = run_json("compare", folder, "--backend", "cpu", *options, status=status)
    return {check["name"]: check for check in report["checks"]}


def tokens_of(folder):
    return kvplug.LLM(folder).generate([[5, 6, 7]], max_new_tokens=4, stop_tokens=[])[0].tokens


def with_zero_weights(folder, copy):
    weights = shutil.copytree(folder, copy) / WEIGHTS
    weights.write_bytes(bytes(weights.stat().st_size))
    return copy


@pytest.mark.fast
def test_format_1_gives_its_sources_logits_and_tokens():
    assert checks_of(FORMAT_1)["sequences"]["largest_error"] < 1e-5
    (answer,) = kvplug.LLM(FORMAT_1).generate("Hello", max_new_tokens=8)
    assert answer.tokens == [38, 170, 63, 38, 27, 38, 206, 27]


@pytest.mark.fast
def test_format_2_gives_its_sources_logits_and_tokens():
    assert checks_of(FORMAT_2)["sequences"]["largest_error"] < 1e-5
    assert tokens_of(FORMAT_2) == [34, 34, 217, 217]


@pytest.mark.fast
def test_format_3_passes_by_its_own_logits_and_checksums():
    checks = checks_of(FORMAT_3)
    assert (checks["sequences"]["against"], checks["experts"]["result"]) == ("stored", "passed")
    assert checks["files"]["compared"] == 6
    assert tokens_of(FORMAT_3) == [103, 228, 252, 228]


@pytest.mark.fast
def test_format_4_passes_by_its_own_logits_and_checksums():
    checks = checks_of(FORMAT_4)
    assert (checks["sequences"]["against"], checks["files"]["compared"]) == ("stored", 6)
    assert tokens_of(FORMAT_4) == [137, 93, 160, 212]


def test_format_2_is_not_checked_if_its_reference_leaves_an_expert_unused(tmp_path):
    path = shutil.copytree(FORMAT_2, tmp_path / "copy") / SOURCE_LOGITS
    arrays = dict(np.load(path))
    # The first two tokens of its shortest sequence.
    start = arrays["lengths"][:-1].sum()
    logits = arrays["logits"][-arrays["lengths"][-1] :]
    np.savez(path, **arrays | {"tokens": arrays["tokens"][start:][:2], "lengths": [2], "logits": logits[:2]})
    check = checks_of(path.parent, status=1)["sequences"]
    assert (check["result"], "of its experts" in check["note"]) == ("not checked", True)


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4], ids=lambda folder: folder.name)
def test_damage_fails_by_the_logits(folder, tmp_path):
    assert checks_of(with_zero_weights(folder, tmp_path / "copy"), status=1)["sequences"]["result"] == "failed"


def test_a_quantised_folder_in_format_1_runs_is_not_checked_and_has_its_perplexity_measured_again():
    assert tokens_of(QUANTISED_1) == [241, 231, 247, 90]
    checks = checks_of(QUANTISED_1, status=1)
    assert (checks["sequences"]["result"], checks["perplexity"]["result"]) == ("not checked", "passed")
    result = run("compare", QUANTISED_1, "--backend", "cpu")
    assert "NOT CHECKED on cpu" in result.stdout
    assert "Export or rewrite the model again" in result.stderr


def test_the_quantised_folders_perplexity_fails_with_zero_weights_or_another_text(tmp_path):
    assert checks_of(with_zero_weights(QUANTISED_1, tmp_path / "copy"), status=1)["perplexity"]["result"] == "failed"
    (text := tmp_path / "text").write_text("ab" * 200)
    assert checks_of(QUANTISED_1, "--text", text, status=1)["perplexity"]["result"] == "failed"
    assert "--text applies only" in run_json("compare", FORMAT_1, "--text", text, status=1)["error"]


@pytest.mark.parametrize(
    "stored, result",
    [
        ({}, "failed"),
        ({"unstable_rows": [30]}, "passed"),
        ({"unstable_rows": [31]}, "failed"),
        ({"may_reroute": True}, "not checked"),
        ({"plain_error": 20.0}, "not checked"),
    ],
    ids=str,
)
def test_what_format_1_stored_of_its_noise_is_read(tmp_path, stored, result):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy") / SOURCE_LOGITS
    arrays = dict(np.load(path))
    arrays["logits"][30] += 9
    np.savez(path, **arrays | stored)
    assert checks_of(path.parent, status=int(result != "passed"))["sequences"]["result"] == result

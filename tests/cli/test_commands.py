import shutil
import sys
from pathlib import Path
from unittest.mock import ANY

import onnx
import pytest
from ml_dtypes import finfo

import kvplug
from kvplug.dtypes import BFLOAT16, FLOAT16
from kvplug.model.export_cache import hub_export
from kvplug.model.folder import read_manifest
from kvplug.testing.backends import one_node_model
from kvplug.testing.inputs import attention_inputs
from kvplug_cli import models
from kvplug_cli.text import printable
from support.commands import run, run_json
from support.faults import reseal
from support.models import set_attribute


def test_export_lower_and_compare(llama_source, tmp_path):
    assert run_json("export", llama_source, "-o", tmp_path / "out")["largest_logit_error"] < 1e-4
    assert run_json("lower", tmp_path / "out", "-o", tmp_path / "plain.onnx")["nodes_lowered"] == 4
    report = run_json("compare", tmp_path / "out", "--reference", tmp_path / "plain.onnx")
    assert report["passed"]
    assert [(check["name"], check["against"], check["compared"]) for check in report["checks"]] == [
        ("prefill", "lowered", 5),
        ("decode", "lowered", 5),
        ("mixed", "lowered", 5),
        ("sequences", "source", 380),
        ("attributes", "source", 4),
        ("files", "checksums", 6),
    ]


@pytest.mark.parametrize("name, value", [("scale", 0.35), ("window", 50), ("softcap", 30.0), ("causal", 0)])
@pytest.mark.fast
def test_a_wrong_attribute_fails_the_comparison(llama, llama_copy, name, value):
    set_attribute(llama_copy, name, value)
    result = run("compare", reseal(llama_copy))
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1] == "kvplug: logits differs on cpu from the source model's."
    assert "FAILED" in result.stdout

    (llama_copy / "kvplug.json").unlink()
    llama_copy /= "model.onnx"
    result = run("compare", llama_copy)
    assert (result.exit_code, "NOT CHECKED on cpu" in result.stdout) == (1, True)
    assert "attributes and weights were not checked" in result.stderr
    report = run_json("compare", llama_copy, "--reference", llama, status=1)
    assert report["checks"][0]["different"] == ["logits"]


def test_a_window_too_long_to_show_in_the_logits_fails_under_any_file_name(llama_copy):
    whole = (llama_copy / "model.onnx").read_bytes()
    set_attribute(llama_copy, "window", 4096)
    edited = (llama_copy / "model.onnx").rename(llama_copy / "edited.onnx")
    (llama_copy / "model.onnx").write_bytes(whole)
    result = run("compare", edited)
    assert result.exit_code == 1
    assert "attribute window of kvplug node 3 differs" in result.stderr


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_16_bit_model_may_be_off_by_twice_a_plain_runs_error_and_no_more(tmp_path, dtype):
    inputs, step = attention_inputs([40], [20], dtype=dtype), float(finfo(dtype).eps)
    for name, scale in (("right", 0.25), ("wrong", 0.25 * (1 + 16 * step))):
        onnx.save(one_node_model("XQAAttention", inputs, scale=scale), tmp_path / f"{name}.onnx")
    options = ["--reference", tmp_path / "right.onnx", "--atol", 0, "--rtol", 0, "--backend", "cpu"]
    check = run_json("compare", tmp_path / "right.onnx", *options)["checks"][0]
    assert (check["against"], check["largest_error"] > 0) == ("upcast", True)
    assert not run_json("compare", tmp_path / "wrong.onnx", *options, status=1)["passed"]


def test_a_lowered_model_is_not_compared_with_itself(llama, tmp_path):
    run_json("lower", llama, "-o", tmp_path / "plain")
    assert "none of kvplug's ops" in run_json("compare", tmp_path / "plain", status=1)["error"]


@pytest.mark.fast
def test_generate_prints_the_answers_in_order(llama):
    prompts = ["[bold]one[/bold]", "two"]
    first, second = kvplug.LLM(llama).generate(prompts, max_new_tokens=9, temperature=1.0, seed=5)
    options = ["-n", 9, "--temperature", 1, "--seed", 5]
    expected = f"> {prompts[0]}\n{first.text}\n\n> two\n{second.text}\n"
    assert run("generate", llama, *prompts, *options).stdout == expected
    assert run("generate", llama / "model.onnx", "two", *options).stdout == second.text + "\n"
    fields = {"text": second.text, "tokens": second.tokens, "finish_reason": second.finish_reason, "stats": ANY}
    assert run_json("generate", llama, "two", *options) == [{"prompt": "two", **fields}]


def test_escape_codes_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\tb\n") == "a\\x1b[2J\tb\n"


def test_a_source_is_exported_on_first_use_and_again_when_it_changes(llama, llama_source, tmp_path, monkeypatch):
    source, exports = shutil.copytree(llama_source, tmp_path / "source"), []
    monkeypatch.setattr(models, "export_quietly", lambda model, output: exports.append(shutil.copytree(llama, output)))
    for name in (source, source, "someone/model", "someone/model"):
        run_json("generate", name, "Hi", "-n", 1)
    assert len(exports) == 2
    (source / "model.safetensors").write_text("retrained")
    run_json("generate", source, "Hi", "-n", 1)
    assert len(exports) == 3


def test_a_cached_export_from_before_checksums_is_made_again(llama, monkeypatch):
    cached = shutil.copytree(Path(__file__).parents[1] / "stored/format1", hub_export("someone/model"))
    monkeypatch.setattr(models, "export_quietly", lambda _, output: shutil.copytree(llama, output, dirs_exist_ok=True))
    run_json("generate", "someone/model", "Hi", "-n", 1)
    assert read_manifest(cached) == read_manifest(llama)


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["generate", "{llama}", "x" * 300], "prompt 0 has 303 tokens, but the model's context is 200"),
        (["generate", "{llama}", "x", "--threads", "0"], "threads is 0"),
        (["generate", "{tmp}/absent", "x"], "absent does not exist"),
        (["generate", "{tmp}", "x"], "is not a model folder"),
        (["compare", "{llama}/kvplug.json"], "not a readable ONNX file"),
        (["compare", "{llama}", "--reference", "{tmp}/absent"], "no ONNX file at"),
        (["lower", "{tmp}", "-o", "{tmp}/out"], "no ONNX file at"),
        (["export", "{tmp}/absent", "-o", "{tmp}/out"], "is not a folder"),
        (["bench", "--shape", "9/2/64"], "HEADS must be a multiple"),
        (["bench", "--shape", "big"], "HEADS/KV_HEADS/SIZE"),
    ],
)
@pytest.mark.fast
def test_a_failure_is_one_plain_line(llama, tmp_path, arguments, words):
    arguments = [argument.format(llama=llama, tmp=tmp_path) for argument in arguments]
    result = run(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("kvplug: ")) == (1, "", 1)
    assert result.stderr.splitlines()[-1].startswith("kvplug: ")
    assert words in result.stderr.splitlines()[-1]
    assert words in run_json(*arguments, status=1)["error"]


def test_doctor_says_what_runs_and_why_not(monkeypatch):
    checks = run_json("doctor")["checks"]
    assert {name for name, check in checks.items() if not check["ok"]} <= {"cuda", "onnxruntime-gpu", "tensorrt"}
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = run("doctor")
    assert result.exit_code == 1
    assert "pip install onnxruntime" in result.stdout

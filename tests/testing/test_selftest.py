"""`kvplug selftest`, and the same from a checkout."""

import json

import pytest

from kvplug.testing import selftest
from kvplug.testing.judge import Mismatch
from kvplug.testing.report import INTERRUPTED
from support import commands
from support.device import ROOT, finished, python


def run(*arguments, status=0):
    result = commands.run(*arguments)
    assert result.exit_code == status, result.output
    return result.output


def test_selftest_uses_the_gpu_and_writes_its_report(cuda, tmp_path):
    printed = run("selftest", "--only", "size 21", "-o", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["selftest"] == {"cases": 3, "passed": 3, "failures": {}}
    assert report["device"] == "cuda"
    assert report["card"] in printed
    assert "3 of 3 cases pass" in printed


def test_without_a_gpu_selftest_says_so():
    code = "from kvplug_cli.main import main; main()"
    printed, _ = finished(python(code, "selftest", "--only", "size 21", driver=False, CUDA_VISIBLE_DEVICES=""))
    assert "device: cpu" in printed
    assert "Not tested: cuda" in printed


@pytest.mark.fast
def test_the_cpu_passes_its_cases():
    report = commands.run_json("selftest", "--device", "cpu", "--only", "size 21")
    assert report["selftest"] == {"cases": 3, "passed": 3, "failures": {}}


@pytest.mark.fast
def test_failures_are_named_and_too_many_end_the_run(monkeypatch):
    def fail(backend):
        raise Mismatch("wrong")

    monkeypatch.setattr(selftest, "CASES", {"good": lambda _: None} | {f"bad {index}": fail for index in range(12)})
    printed = run("selftest", "--device", "cpu", status=1)
    assert "FAILED bad 9: wrong" in printed
    assert "1 of 13 cases pass; 2 not run" in printed


@pytest.mark.fast
def test_the_report_is_saved_before_each_case_and_any_error_is_a_failure(monkeypatch, tmp_path):
    saved = []
    cases = {
        "good": lambda _: None,
        "broken": lambda _: 1 / 0,
        "reading": lambda _: saved.append(json.loads((tmp_path / "report.json").read_text())),
    }
    monkeypatch.setattr(selftest, "CASES", cases)
    assert "2 of 3 cases pass" in run("selftest", "--device", "cpu", "-o", tmp_path / "report.json", status=1)
    failures = {"broken": "ZeroDivisionError: division by zero", "reading": INTERRUPTED}
    assert (saved[0]["finished"], saved[0]["selftest"]) == (False, {"cases": 3, "passed": 1, "failures": failures})


@pytest.mark.fast
def test_doctor_fails_if_the_ops_differ_from_the_reference(monkeypatch):
    monkeypatch.setattr("kvplug.testing.judge.reference", lambda *_, **__: [])
    report = commands.run_json("doctor", status=1)
    assert "differs from the reference" in report["checks"]["ops"]["detail"]


@pytest.mark.fast
@pytest.mark.parametrize(
    "arguments, words",
    [("--device cpu --only nothing", "No case has 'nothing' in its name"), ("-o .", "is a folder")],
)
def test_bad_options_are_named(arguments, words):
    assert words in run("selftest", *arguments.split(), status=1)


def test_a_bare_host_runs_them_from_the_source_tree(cuda, tmp_path):
    absent = ("typer", "rich", "polygraphy", "onnxruntime", "onnx_ir", "onnxscript", "tokenizers", "jinja2", "torch")
    code = "import runpy; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = (ROOT / "tools/on_gpu.py", "selftest", "--only", "size 21", "-o", tmp_path / "report.json")
    assert "3 of 3 cases pass" in finished(python(code, *arguments, without=absent))[0]
    assert json.loads((tmp_path / "report.json").read_text())["driver"].startswith("CUDA 1")

"""Installed as users install it, kvplug generates outside the checkout and without torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import kvplug
from kvplug.cuda.compiler import sources

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


def built_wheel(folder):
    # The wheel is built from the sdist, so this shows that both are whole.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl")).as_uri()


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return "git+" + ROOT.as_uri().replace("file://", "file://localhost")  # older pips insist on a host


@pytest.mark.parametrize("source", [built_wheel, pytest.param(git_url, marks=pytest.mark.exhaustive)])
def test_an_installed_kvplug_generates(source, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # unoptimised, which compiles far sooner
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "KVPLUG_PORTABLE_ONLY=ON")  # the other builds have the same sources
    url, programs = source(tmp_path / "dist"), tmp_path / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", programs.parent], check=True)
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", f"kvplug[cpu] @ {url}"], check=True)

    def run(*arguments):
        return json.loads(
            subprocess.run([programs / "kvplug", *arguments, "--json"], cwd=tmp_path, stdout=subprocess.PIPE).stdout
        )

    (expected,) = kvplug.LLM(llama).generate("Hello", max_new_tokens=8)
    assert run("generate", llama, "Hello", "-n", "8")[0]["tokens"] == expected.tokens
    assert run("compare", llama)["passed"]
    assert str(tmp_path) in run("doctor")["checks"]["library"]["detail"]
    assert "'export' extra" in run("export", "gpt2", "-o", "out")["error"]
    assert "'cuda' extra" in run("precompile", llama, "--arch", "sm_90")["error"]
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/kvplug/cuda/kernels")
    assert {path.relative_to(installed).as_posix() for path in installed.rglob("*.cu*")} == set(sources())

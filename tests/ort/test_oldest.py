"""The oldest ONNX Runtime that the package claims."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.packages import install_aside

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 14), reason="it has no wheel for this Python"),
]
SAMPLE = ["tests/ops/test_cases.py", "tests/ort/test_session.py", "tests/test_stored_models.py"]
WHOLE = ["tests/ops", "tests/ort/test_model.py", "tests/ort/test_fusion.py", "tests/runtime"]


@pytest.fixture(scope="module")
def python_with_the_oldest(tmp_path_factory):
    (claim,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cpu"]
    version, folder = re.fullmatch(r"onnxruntime>=(\d+\.\d+)", claim)[1] + ".0", tmp_path_factory.mktemp("oldest")

    def python(*arguments):
        command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(folder)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout.strip()

    install_aside(f"onnxruntime=={version}", folder)
    assert python("-c", "import onnxruntime; print(onnxruntime.__version__)") == version
    return python


@pytest.mark.parametrize("tests", [SAMPLE, pytest.param(WHOLE, marks=pytest.mark.exhaustive)], ids=["sample", "whole"])
def test_the_cpu_tests_pass_on_it(python_with_the_oldest, tests):
    # It has no 8-bit MatMulNBits, which the quantised stored folder needs.
    others = "emulator or gpu or stand-in or tensorrt or portable or avx512 or lowered or quantised_folder"
    python_with_the_oldest("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "-k", f"not ({others})")

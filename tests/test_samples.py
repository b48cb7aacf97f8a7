import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

import kvplug
from kvplug.trt.engine import Engine

SAMPLES = Path(__file__).parent.parent / "samples"


def run(sample, *arguments):
    return subprocess.check_output([sys.executable, SAMPLES / sample, *arguments], text=True)


@pytest.mark.parametrize("sample", ["paged_attention.py", "mla_prefill.py", "mla_decode.py", "packed_qkv.py"])
def test_an_op_in_a_graph(sample):
    assert float(run(sample).split()[-1]) < 1e-5


def test_own_loop(llama):
    (expected,) = kvplug.LLM(llama).generate([[5, 6, 7]], max_new_tokens=20, stop_tokens=[])
    assert run("own_loop.py", llama, "5", "6", "7").split() == list(map(str, expected.tokens))


def test_from_c_with_no_python(llama, tmp_path):
    if not (root := os.environ.get("ONNXRUNTIME")):
        pytest.skip("no wheel has the C header: set ONNXRUNTIME to the folder of a release for C")
    (header,) = Path(root).rglob("onnxruntime_c_api.h")
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    program = tmp_path / "decode"
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{header.parent}", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["cc", SAMPLES / "decode.c", library, "-o", program, *flags], check=True)

    ours = kvplug.ort.library_path()
    printed = subprocess.check_output([program, ours, llama / "model.onnx", "5", "6", "7"], text=True)
    (expected,) = kvplug.LLM(llama).generate([[5, 6, 7]], max_new_tokens=20, stop_tokens=[])
    assert printed.split() == list(map(str, expected.tokens))
    assert "libpython" not in subprocess.check_output(["ldd", program, ours], text=True)


def test_continuous_batching(llama):
    first, last = run("continuous_batching.py", llama).splitlines()
    assert first.startswith("Request 0, with 0 tokens cached")
    assert last.startswith("Request 2, with 80 tokens cached")


def test_one_op_in_an_engine(with_tensorrt):
    assert float(run("trt_one_op.py").split()[-1]) < 2e-3


@pytest.mark.exhaustive
def test_export_build_compare(with_tensorrt, llama_source):
    printed = subprocess.check_output([SAMPLES / "export_build_compare.sh", llama_source, "out", "200"], text=True)
    assert "PASSED on cpu" in printed
    assert "PASSED on trt" in printed


@pytest.mark.exhaustive
def test_the_polygraphy_command_lines(with_tensorrt, llama):
    printed = subprocess.check_output([SAMPLES / "polygraphy.sh", llama], text=True)
    assert printed.count("Passed: 3/3 iterations") == 3
    assert printed.count("Building an engine") == 3
    assert "block_table" in Engine(Path("m.engine").read_bytes()).inputs
    assert "KvplugTrtRunner" in Path("compare.py").read_text()

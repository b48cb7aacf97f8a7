import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import kvplug
from kvplug import KvplugError
from kvplug.ort.binding import run_bound
from kvplug.ort.library import available_kernels, selected_kernels
from kvplug.testing.backends import one_node_model, reference
from kvplug.testing.inputs import attention_inputs, write_inputs
from kvplug.testing.judge import assert_close
from support.backends import described, make_model

INPUTS = attention_inputs([300, 40], [1, 40])
MODEL = one_node_model("XQAAttention", INPUTS).SerializeToString()
EXPECTED = reference("XQAAttention", INPUTS)


def test_a_runtime_without_the_library_fails():
    with pytest.raises(Exception, match="XQAAttention"):
        onnxruntime.InferenceSession(MODEL)


def test_a_misspelt_attribute_is_refused():
    model = one_node_model("XQAAttention", INPUTS, sliding_window=4)
    with pytest.raises(KvplugError, match="XQAAttention: there is no attribute sliding_window"):
        kvplug.ort.create_session(model.SerializeToString())


def test_the_best_kernels_are_the_default_and_each_can_be_forced(monkeypatch):
    monkeypatch.delenv("KVPLUG_CPU_ISA", raising=False)
    assert selected_kernels() == available_kernels()[0]
    for name in available_kernels():
        monkeypatch.setenv("KVPLUG_CPU_ISA", name)
        assert selected_kernels() == name


def test_unknown_kernels_are_refused_with_or_without_python(monkeypatch):
    monkeypatch.setenv("KVPLUG_CPU_ISA", "sse9")
    with pytest.raises(KvplugError, match=r"KVPLUG_CPU_ISA is 'sse9'.*portable"):
        kvplug.ort.create_session(MODEL)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(kvplug.ort.library_path()))
    with pytest.raises(Exception, match=r"KVPLUG_CPU_ISA is 'sse9'.*portable"):
        onnxruntime.InferenceSession(MODEL, options)


def test_an_unbound_cache_is_copied_with_one_warning(tmp_path):
    inputs = write_inputs()
    (tmp_path / "model.onnx").write_bytes(one_node_model("ReshapeAndCache", inputs).SerializeToString())
    np.savez(tmp_path / "inputs.npz", **inputs)
    script = (
        "import kvplug, numpy; session = kvplug.ort.create_session('model.onnx')\n"
        "for _ in range(3): session.run(None, dict(numpy.load('inputs.npz')))"
    )
    log = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert log.stderr.count("copies the whole cache") == 1

    outputs = kvplug.ort.create_session(tmp_path / "model.onnx").run(None, inputs)
    assert_close(outputs, reference("ReshapeAndCache", inputs))
    assert (inputs["key_cache"] == 7).all()


@pytest.mark.parametrize("outputs, return_lse", [(["output"], 1), (["output", "lse"], 0)])
def test_outputs_must_agree_with_the_attributes(outputs, return_lse):
    node = helper.make_node("XQAAttention", list(INPUTS), outputs, domain="kvplug", return_lse=return_lse)
    model = make_model([node], [described(*item) for item in INPUTS.items()], outputs)
    with pytest.raises(Exception, match=f"XQAAttention: output lse is .*, but return_lse is {return_lse}"):
        kvplug.ort.create_session(model.SerializeToString()).run(None, INPUTS)


def test_an_array_that_is_not_dense_is_refused():
    halves = np.stack([INPUTS["key_cache"]] * 2, axis=1)
    with pytest.raises(KvplugError, match=r"key_cache has strides .* dense"):
        run_bound(kvplug.ort.create_session(MODEL), INPUTS | {"key_cache": halves[:, 0]}, {})


def test_a_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(KvplugError, match=r"no ONNX file at .*absent"):
        kvplug.ort.create_session(tmp_path / "absent.onnx")
    (tmp_path / "text.onnx").write_text("not a model")
    with pytest.raises(KvplugError, match=r"cannot load .*text"):
        kvplug.ort.create_session(tmp_path / "text.onnx")


def test_importing_kvplug_loads_nothing_heavy():
    script = "import sys, kvplug; print(*{'onnxruntime', 'torch', 'tokenizers', 'jinja2'} & set(sys.modules), end='')"
    assert subprocess.check_output([sys.executable, "-c", script]) == b""


@pytest.mark.parametrize("given, expected", [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnx_runtime_is_imported_unless_the_user_chose(given, expected, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    # It stops at the import, so that ONNX Runtime never starts with its telemetry on.
    script = (
        "import os, sys\n"
        "def stop(event, arguments):\n"
        "    if event == 'import' and arguments[0].startswith('onnxruntime'):\n"
        "        print(os.environ.get('ORT_DISABLE_TELEMETRY'), end='', flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(stop)\n"
        "import kvplug\n"
        "kvplug.LLM(sys.argv[1])\n"
    )
    command = [sys.executable, "-c", script, Path(__file__).parent.parent / "stored/format1"]
    assert subprocess.check_output(command, env=os.environ | given, text=True) == expected

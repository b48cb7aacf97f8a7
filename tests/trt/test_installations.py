"""What happens with no GPU, no TensorRT, an old one, or TensorRT-RTX alone. Each needs a process of its own."""

import platform

import pytest

from support.device import ROOT, finished, python
from support.packages import install_aside
from support.rtx import check_rtx_build

MAIN = "from kvplug_cli.main import main; main()"
RTX = {"KVPLUG_TENSORRT_RTX": "1", "driver": False}
needs_rtx = pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorRT-RTX is only installed on x86-64")


@needs_rtx
def test_what_is_missing_is_named_with_its_remedy(llama):
    old = "import tensorrt; tensorrt.__version__ = '10.7.0'; " + MAIN
    no_gpu = {"driver": False, "CUDA_VISIBLE_DEVICES": ""}
    processes = {
        "Install tensorrt, or kvplug with its 'tensorrt' extra": python(
            MAIN, "build", llama, without=("tensorrt", "tensorrt_rtx")
        ),
        "TensorRT is 10.7.0, but kvplug needs 10.8 or later": python(old, "build", llama),
        "TensorRT-RTX has no plugins. Install tensorrt, or build without": python(MAIN, "build", llama, **RTX),
        "needs an NVIDIA GPU": python(MAIN, "generate", llama, "Hi", "--backend", "trt", **no_gpu),
    }
    for words, process in processes.items():
        printed, error = finished(process, status=1)
        assert (printed, error.count("\n")) == ("", 1)
        assert words in error


def test_tensorrt_rtx_builds_a_real_engine(llama, tmp_path):
    check_rtx_build(llama, tmp_path / "model.engine")


UNTYPED = """
import onnx
from kvplug.trt.builder import build_engine
graph = "g (float[2] x) => (float[2] z) { marked = Relu(x)  z = Neg(marked) }"
model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
model.graph.output.append(onnx.helper.make_empty_tensor_value_info("marked"))
assert b"marked" in build_engine(model.SerializeToString(), [])
"""


@needs_rtx
def test_the_real_parser_takes_an_output_that_was_marked_without_a_type():
    finished(python(UNTYPED, **RTX))


@pytest.mark.slow
def test_the_oldest_tensorrt(stand_in, tmp_path):
    """Its bindings have other signatures, and misread every list of numbers."""
    install_aside("tensorrt-cu12-bindings==10.8.0.43", tmp_path)
    code = "import pytest, tensorrt; assert tensorrt.__version__ < '10.9'; sys.exit(pytest.main(sys.argv[1:]))"
    chosen = "own_attributes or own_shapes or aliases or (test_case and packed and int8)"
    process = python(code, ROOT / "tests/trt/test_plugins.py", "-k", chosen, KVPLUG_TEST_BINDINGS=str(tmp_path))
    assert " passed" in finished(process)[0]

"""The errors for what is too old or would run on the CPU. What `on_null_device` calls runs in its process."""

import json
import platform
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import onnx
import onnxruntime
import pytest
from packaging.requirements import Requirement

import null_device
import tensorrt_host
from kvplug import KvplugError
from kvplug.model.folder import MODEL
from kvplug.ort.cuda_session import OLDEST, create_cuda_session
from kvplug.ort.placement import ALLOW_SWITCH
from kvplug.ort.session import quiet_options
from kvplug.testing.doctor import diagnose
from support.device import ROOT, finished, python

pytestmark = pytest.mark.slow
STORED = sorted(path.parent for path in (ROOT / "tests/stored").glob(f"*/{MODEL}"))
HEADER = '<ir_version: 10, opset_import: ["": 21]>'
# The provider has no Asinh. With Gather, an input joins the shapes on the CPU, on purpose.
SHAPE_ARITHMETIC = """g (float[n, 4] x, int64[m] ids) => (float[a, b] y, int64[m] z) {
    shape = Shape(x)  two = Constant<value = int64[1] {2}>()  doubled = Mul(shape, two)
    real = Cast<to = 1>(doubled)  smaller = Asinh(real)  sizes = Cast<to = 7>(smaller)
    y = Expand(x, sizes)  z = Gather(doubled, ids)
}"""
ON_AN_INPUT = "g (float[n] x) => (float[n] y) { y = Asinh(x) }"
ON_A_RESULT_AND_A_SHAPE = """g (float[n] x) => (float[n] y) {
    negated = Neg(x)  shape = Shape(x)  expanded = Expand(negated, shape)  y = Asinh(expanded)
}"""


def model_of(text, named=True):
    model = onnx.parser.parse_model(HEADER + text)
    for node in model.graph.node:
        node.name = node.output[0] if named else ""
    return model.SerializeToString()


def ops_on_the_cpu(model, **variables):
    with patch.dict("os.environ", variables):
        parts = create_cuda_session(model, quiet_options()).get_provider_graph_assignment_info()
    return {node.op_type for part in parts if part.ep_name == "CPUExecutionProvider" for node in part.get_nodes()}


def checks(model=None):
    return diagnose(model).data["checks"]


def as_version(version, model):
    with patch.object(onnxruntime, "__version__", version):
        found = checks()["onnxruntime-gpu"]
        with pytest.raises(KvplugError) as caught:
            create_cuda_session(model)
    return str(caught.value), found


@pytest.mark.parametrize("named", [True, False])
def test_shape_arithmetic_may_stay_on_the_cpu(on_null_device, named):
    assert on_null_device(ops_on_the_cpu, model_of(SHAPE_ARITHMETIC, named)) >= {"Mul", "Asinh", "Gather"}


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_folder_is_not_refused(on_null_device, folder):
    assert on_null_device(ops_on_the_cpu, folder / MODEL) <= {"Squeeze"}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("text", [ON_AN_INPUT, ON_A_RESULT_AND_A_SHAPE], ids=["input", "result"])
def test_a_node_without_a_kernel_is_refused_unless_it_is_allowed(on_null_device, text, named):
    with pytest.raises(KvplugError, match=rf"no kernel .*\(1 Asinh; .*{ALLOW_SWITCH}=1"):
        on_null_device(ops_on_the_cpu, model_of(text, named))
    assert "Asinh" in on_null_device(ops_on_the_cpu, model_of(text, named), **{ALLOW_SWITCH: "1"})


def test_a_node_that_no_provider_has_is_named(on_null_device):
    with pytest.raises(KvplugError, match=r"no provider has a kernel for Less .* float16 or float32"):
        on_null_device(ops_on_the_cpu, model_of("g (bfloat16[n] x, bfloat16[n] y) => (bool[n] z) { z = Less(x, y) }"))


def test_doctor_agrees_about_a_model(on_null_device, llama_copy):
    found = on_null_device(checks, llama_copy)
    assert found["cuda"]["ok"] and found["onnxruntime-gpu"]["ok"] and found["model-on-cuda"]["ok"]
    model = onnx.load(llama_copy / MODEL, load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Asinh"
    (llama_copy / MODEL).write_bytes(model.SerializeToString())
    with pytest.raises(KvplugError, match="1 Asinh") as caught:
        on_null_device(ops_on_the_cpu, llama_copy / MODEL)
    assert on_null_device(checks, llama_copy)["model-on-cuda"] == {"ok": False, "detail": str(caught.value)}


def test_an_old_onnxruntime_gpu_is_refused_and_doctor_agrees(on_null_device):
    error, found = on_null_device(as_version, "1.23.2", STORED[0] / MODEL)
    assert "onnxruntime-gpu is 1.23.2" in error and f"needs {OLDEST} or later" in error
    assert found == {"ok": False, "detail": error}


@pytest.mark.exhaustive
def test_the_oldest_onnxruntime_gpu_places_every_stored_folder(on_null_device):
    with null_device.Process(OLDEST) as on_the_oldest:
        for folder in STORED:
            assert on_the_oldest(ops_on_the_cpu, folder / MODEL) <= {"Squeeze", "ConstantOfShape"}  # both of a shape


OLD_DRIVER = """
import json, sys
sys.path.append(sys.argv[1])
from support.commands import run_json
folder = sys.argv[2]
commands = [["build", folder], ["selftest", "--device", "cuda"]]
commands += [["generate", folder, "Hi", "--backend", backend] for backend in ("trt", "cuda")]
errors = [run_json(*command, status=1)["error"] for command in commands]
print(json.dumps([errors, run_json("doctor")["checks"]]))
"""


def test_an_old_driver_is_refused_by_every_command_and_doctor_agrees(on_null_device, llama_copy):
    command = [sys.executable, "-c", OLD_DRIVER, tensorrt_host.SHIM, llama_copy]
    environment = null_device.environment() | {"NULL_DEVICE_DRIVER": "12080"}
    errors, found = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
    words = "The NVIDIA driver supports CUDA 12.8, but kvplug needs 13.0. Install driver 580 or later."
    assert errors == [words] * 4
    for name in ("cuda", "onnxruntime-gpu", "tensorrt"):
        assert not found[name]["ok"] and found[name]["detail"].endswith(words)


ON_A_JETSON = """
import platform
platform.release = lambda: "5.15.148-tegra"
if sys.argv[1]:
    import tensorrt
    tensorrt.__version__ = sys.argv[1]
from kvplug.trt.library import tensorrt
tensorrt()
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorRT's bindings are only installed on x86-64")
def test_on_a_jetson_the_remedy_is_jetpack():
    old = python(ON_A_JETSON, "10.3.0")
    absent = python(ON_A_JETSON, "", without=("tensorrt", "tensorrt_rtx"))
    assert "10.3.0, but kvplug needs 10.8 or later. Install JetPack 7" in finished(old, status=1)[1]
    assert "--system-site-packages" in finished(absent, status=1)[1]


@pytest.mark.parametrize("kernel, is_installed", [("6.8.12-tegra", False), ("6.8.0-45-generic", True)])
def test_the_tensorrt_extra_leaves_a_jetsons_own_tensorrt_alone(kernel, is_installed):
    extras = tomllib.loads(Path(ROOT, "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (wanted,) = (each for each in map(Requirement, extras["tensorrt"]) if each.name == "tensorrt")
    assert wanted.marker.evaluate({"platform_release": kernel}) == is_installed

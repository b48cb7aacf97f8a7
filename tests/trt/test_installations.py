"""What happens with no GPU, no TensorRT, an old one, or TensorRT-RTX alone. Each needs a process of its own."""

import json
import platform

import pytest

from support.device import finished, python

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


def real_engine(folder, path, *options):
    arguments = ("build", folder, "--no-plugins", "-o", path, "--json", *options)
    report, engine = json.loads(finished(python(MAIN, *arguments, **RTX))[0]), path.read_bytes()
    assert report["builder"].startswith("TensorRT-RTX")
    assert report["bytes"] == len(engine)
    assert b'{"kvplug": {"sizes": {"max_batch": 4' in engine
    assert b"key_cache.1.out" in engine
    return engine


@needs_rtx
@pytest.mark.slow
def test_tensorrt_rtx_builds_a_real_engine_of_smollm2(smollm2, tmp_path):
    engine = real_engine(smollm2, tmp_path / "smol.engine")
    assert len(engine) > 135e6 * 4  # its weights

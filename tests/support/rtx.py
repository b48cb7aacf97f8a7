"""A real engine from TensorRT-RTX, which builds without a GPU."""

import json
import platform

import pytest

from kvplug.model.folder import WEIGHTS, read_manifest
from kvplug.model.spec import cache_output
from support.device import finished, python


def check_rtx_build(folder, path):
    if platform.machine() != "x86_64":
        pytest.skip("TensorRT-RTX is only installed on x86-64")
    arguments = ("build", folder, "--no-plugins", "-o", path, "--json")
    main, rtx = "from kvplug_cli.main import main; main()", {"KVPLUG_TENSORRT_RTX": "1"}
    report = json.loads(finished(python(main, *arguments, driver=False, **rtx))[0])
    engine = path.read_bytes()
    path.unlink()
    assert report["builder"].startswith("TensorRT-RTX")
    assert len(engine) > (folder / WEIGHTS).stat().st_size
    assert b'{"kvplug": {"sizes": {"max_batch": 4' in engine
    assert cache_output(read_manifest(folder).caches[-1].name).encode() in engine

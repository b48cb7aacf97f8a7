"""Real engines from TensorRT-RTX, which builds without a GPU."""

import json
import platform
from pathlib import Path

import onnx
import pytest
from onnx.helper import make_empty_tensor_value_info

from kvplug.model.folder import MODEL, WEIGHTS, read_manifest
from kvplug.model.spec import cache_output
from kvplug.ops.schema import FUSED_DOMAIN
from kvplug.trt.builder import build_engine
from kvplug.trt.parsing import check_model
from kvplug.trt.profiles import choose_sizes, profiles
from kvplug.trt.shapes import ShapeRange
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


def build_around_plugins(folder):
    """Build the graph that `kvplug build` gives to TensorRT, with its profiles, but with each plugin node cut out.

    A node's computed inputs become outputs of the graph, and its results become inputs. Return the number of nodes.
    """
    folder = Path(folder)
    model = onnx.load_from_string(check_model(folder / MODEL, fuse=True).serialised)
    onnx.load_external_data_for_model(model, str(folder))
    graph = model.graph
    plugins = [node for node in graph.node if node.domain == FUSED_DOMAIN]
    for node in plugins:
        graph.node.remove(node)
    made = {name for node in graph.node for name in node.output}
    read = {name for node in graph.node for name in node.input}
    results = [info for info in graph.value_info if info.name in read and any(info.name in n.output for n in plugins)]
    operands = dict.fromkeys(name for node in plugins for name in node.input if name in made)
    graph.input.extend(results)
    outputs = [info for info in graph.output if info.name in made]
    graph.ClearField("output")
    known = {info.name: info for info in graph.value_info}
    graph.output.extend([*outputs, *(known.get(name) or make_empty_tensor_value_info(name) for name in operands)])

    manifest = read_manifest(folder)
    ranges = [dict(profile) for profile in profiles(manifest.spec, choose_sizes(manifest, True))]
    for profile in ranges:
        for info in results:
            first, *others = info.type.tensor_type.shape.dim
            rows = profile["logit_rows" if first.dim_param == "rows" else "input_ids"]
            profile[info.name] = ShapeRange(*((*count, *(dim.dim_value for dim in others)) for count in rows))
    engine = build_engine(model.SerializeToString(), ranges)
    assert all(name.encode() in engine for name in operands)
    return len(plugins)

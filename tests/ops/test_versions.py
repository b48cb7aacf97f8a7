"""Ops are keyed by name and version: a second version of an op can sit beside the first."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import generate
import kvplug
from kvplug import KvplugError, ops
from kvplug.cuda.device import Device
from kvplug.cuda.plans import planned
from kvplug.ops import DOMAIN, OPS, OPSET, REGISTRY, find_op
from kvplug.ops.node_checks import check_nodes, walk
from kvplug.ops.onnx_schema import register_with_onnx
from kvplug.ops.schema import TensorSpec, flag
from kvplug.testing.inputs import merge_inputs
from support.backends import described, make_model

OP = "MergeAttention"
FIRST = REGISTRY[OP, 1]
# It adds one of each thing that a version can add.
SECOND = replace(
    FIRST,
    since_version=2,
    inputs=(*FIRST.inputs, replace(FIRST.inputs[1], name="bias", optional=True)),
    outputs=(*FIRST.outputs, replace(FIRST.outputs[1], name="weight", present_if="return_weight")),
    attributes=(flag("return_weight", 1, ""),),
)
INPUTS = merge_inputs()
WITH_BIAS = INPUTS | {"bias": INPUTS["lse_a"]}
TWO_OUTPUTS = ["output", "lse"]
THREE_OUTPUTS = [*TWO_OUTPUTS, "weight"]


def model_of(opset, inputs=INPUTS, outputs=TWO_OUTPUTS, **attributes):
    node = helper.make_node(OP, list(inputs), outputs, domain=DOMAIN, **attributes)
    model = make_model([node], [described(*item) for item in inputs.items()], outputs)
    model.opset_import[1].version = opset
    return model


def second_model():
    return model_of(2, WITH_BIAS, THREE_OUTPUTS, return_weight=1, **SECOND.version_attributes)


@pytest.fixture
def later_release(monkeypatch):
    monkeypatch.setattr(ops, "OPSET", 3)
    monkeypatch.setitem(REGISTRY, (OP, 2), SECOND)
    monkeypatch.setitem(REGISTRY, ("Later", 3), replace(FIRST, name="Later", since_version=3))


@pytest.mark.fast
def test_the_opset_is_that_of_the_newest_op():
    assert max(version for _, version in REGISTRY) == OPSET
    assert all(OPS[name].since_version >= version for name, version in REGISTRY)


@pytest.mark.fast
def test_an_opset_selects_the_newest_version_that_it_has(later_release):
    assert [find_op(OP, opset) for opset in (1, 2, 3)] == [FIRST, SECOND, SECOND]
    assert find_op("XQAAttention", 3) is REGISTRY["XQAAttention", 1]
    with pytest.raises(
        KvplugError, match=r"no op Later in opset 2\. It has: ReshapeAndCache, .*, GatedLinearAttention\.$"
    ):
        find_op("Later", 2)


@pytest.mark.fast
def test_a_node_is_checked_against_the_version_of_its_opset(later_release):
    check_nodes(walk(model_of(1)))
    check_nodes(walk(second_model()))
    for model, words in [
        (model_of(1, return_weight=0), "there is no attribute return_weight"),
        (model_of(2, plugin_version="2"), "output weight is missing"),
        (model_of(2, return_weight=0), "plugin_version is '1', but in opset 2 of kvplug it must be '2'"),
        (model_of(1, plugin_version="2"), "plugin_version is '2', but in opset 1 of kvplug it must be '1'"),
    ]:
        with pytest.raises(KvplugError, match=f"{OP}: {words}"):
            check_nodes(walk(model))


@pytest.mark.fast
def test_a_function_has_its_own_opset(later_release):
    model, inner = model_of(1), second_model()
    model.functions.append(helper.make_function("local", "Merge", [], [], inner.graph.node, inner.opset_import))
    assert [opset for _, opset in walk(model)] == [1, 2]


@pytest.mark.fast
def test_onnx_infers_each_version(request):
    register_with_onnx(SECOND)
    request.addfinalizer(lambda: onnx.defs.deregister_schema(OP, 2, DOMAIN))
    for model in (model_of(1), second_model()):
        onnx.checker.check_model(onnx.shape_inference.infer_shapes(model, strict_mode=True), full_check=True)
    assert [onnx.defs.get_schema(OP, opset, DOMAIN).since_version for opset in (1, 2, 3)] == [1, 2, 2]


@pytest.mark.fast
def test_each_version_is_planned_by_its_own_schema(later_release):
    specs = tuple(TensorSpec(array.dtype, array.shape) for array in INPUTS.values())
    calls = [planned.__wrapped__(OP, specs, (), Device(90), opset)[0] for opset in (1, 2)]
    assert [len(call.outputs) for call in calls] == [2, 3]


@pytest.mark.fast
def test_a_newer_opset_is_refused():
    with pytest.raises(KvplugError, match=f"uses opset 99 of kvplug, but this release has opset {OPSET}. Upgrade"):
        kvplug.ort.create_session(model_of(99).SerializeToString())


@pytest.mark.fast
def test_the_native_library_alone_refuses_a_newer_version():
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(kvplug.ort.library_path()))
    with pytest.raises(Exception, match=f"{OP}: plugin_version is '99', but this release has version 1"):
        onnxruntime.InferenceSession(model_of(99, plugin_version="99").SerializeToString(), options)


@pytest.mark.skipif("KVPLUG_TEST_SANITIZED" in os.environ, reason="it builds a library of its own")
def test_the_native_library_runs_each_node_in_its_own_version(later_release, tmp_path):
    (tmp_path / "ort").mkdir()
    (tmp_path / "ort/schemas.gen.h").write_text(generate.header())
    library = tmp_path / "two_versions.so"
    source = Path(__file__).with_name("two_versions.cpp")
    includes = [f"-I{tmp_path}", f"-I{generate.ROOT / 'plugins'}"]
    subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", *includes, source, "-o", library], check=True)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))

    def run(model, inputs):
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        outputs = session.run(None, inputs)
        assert [inferred.shape for inferred in session.get_outputs()] == [list(array.shape) for array in outputs]
        return [np.unique(array).item() for array in outputs]

    assert run(model_of(1), INPUTS) == [1, 1]
    assert run(model_of(1, plugin_version="1"), INPUTS) == [1, 1]
    assert run(second_model(), WITH_BIAS) == [2, 2, 2]
    with pytest.raises(Exception, match="there are 5 inputs, but the op takes at most 4"):
        run(model_of(1, WITH_BIAS), WITH_BIAS)
    with pytest.raises(Exception, match="plugin_version is '3', but this release has version 1 or 2"):
        run(model_of(3, plugin_version="3"), INPUTS)

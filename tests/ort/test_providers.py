"""What holds on the CPU provider and on the CUDA one alike."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import kvplug
from kvplug.dtypes import FLOAT16, FLOAT32, INT8
from kvplug.ops import DOMAIN
from kvplug.ort.binding import run_in_place
from kvplug.ort.cuda_session import PROVIDER, run_on_device
from kvplug.ort.library import cache_copies
from kvplug.ort.session import quiet_options
from kvplug.testing.backends import one_node_model, reference
from kvplug.testing.inputs import attention_inputs, ints
from kvplug.testing.judge import assert_close
from support.backends import described, make_model
from support.cuda_provider import cuda_provider

OP, RUNS = "XQAAttention", {"cpu": run_in_place, "cuda": run_on_device}


@pytest.fixture(params=RUNS)
def device(request, monkeypatch):
    if request.param == "cpu":
        yield "cpu"
    else:
        with cuda_provider(monkeypatch):
            yield "cuda"


def session_of(model, device, options=None):
    return kvplug.ort.create_session(model.SerializeToString(), options, device=device)


def test_registering_twice_is_harmless_and_the_session_outlives_its_options(device):
    inputs, options = attention_inputs([300, 40], [1, 40]), onnxruntime.SessionOptions()
    kvplug.ort.register(options)
    kvplug.ort.register(options)
    providers = [PROVIDER if device == "cuda" else "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(one_node_model(OP, inputs).SerializeToString(), options, providers)
    del options
    assert_close(session.run(None, inputs), reference(OP, inputs))


def test_a_float16_cache_between_matmuls_is_never_cast_and_stays_in_place(device, tmp_path):
    inputs = {"x": np.ones((1, 2, 8), FLOAT16), "w": np.eye(8, dtype=FLOAT16)}
    inputs |= {name: np.zeros((2, 4, 2, 8), FLOAT16) for name in "kv"}
    inputs |= {"slots": ints([4]), "table": ints([[1]]), "lengths": ints([1]), "bounds": ints([0, 1])}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("ReshapeAndCache", ["y", "k", "slots", "y", "v"], ["k.out", "v.out"], domain=DOMAIN),
        helper.make_node(OP, ["y", "k.out", "v.out", "table", "lengths", "bounds"], ["o"], domain=DOMAIN),
        helper.make_node("MatMul", ["o", "w"], ["z"]),
    ]
    model = make_model(nodes, [described(*item) for item in inputs.items()], ["z", "k.out", "v.out"])
    copies, options = cache_copies(), quiet_options(1)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    outputs = RUNS[device](session_of(model, device, options), inputs)
    assert cache_copies() == copies
    assert (outputs["z"] == 1).all() and (inputs["k"][1, 0] == 1).all()
    optimised = onnx.load(tmp_path / "optimised.onnx").graph.node
    touching = [node for node in optimised if {"k", "v", "k.out", "v.out"} & {*node.input, *node.output}]
    assert [node.op_type for node in touching] == ["ReshapeAndCache", OP]


@pytest.mark.parametrize("reader", ["Add", "MatMul"])
def test_an_output_with_no_annotation_has_the_querys_type_and_not_the_last_inputs(device, reader):
    inputs, identity = attention_inputs([9, 20], cache=INT8), np.eye(32, dtype=FLOAT32)
    fed = inputs | {"neutral": identity if reader == "MatMul" else np.zeros(32, FLOAT32)}
    nodes = [
        helper.make_node(OP, list(inputs), ["output"], domain=DOMAIN),
        helper.make_node(reader, ["output", "neutral"], ["result"]),
    ]
    model = make_model(nodes, [described(name, array, None) for name, array in fed.items()], ["result"])
    (result,) = session_of(model, device).run(None, fed)
    assert result.dtype == FLOAT32
    assert_close([result], reference(OP, inputs))


def test_lengths_changed_in_the_same_host_array_are_read_again(device):
    inputs = attention_inputs([40, 30])
    session = session_of(one_node_model(OP, inputs), device)
    for run in (lambda: session.run(None, inputs), lambda: [*RUNS[device](session, inputs).values()]):
        for lengths in ([40, 30], [1, 17], [33, 2]):
            inputs["seq_lens"][:] = lengths
            assert_close(run(), reference(OP, inputs))

"""Single ops on the CUDA provider: the real one where there is a GPU, and otherwise its stand-in."""

import itertools
import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import emulator
import kvplug
from kvplug import KvplugError
from kvplug.cuda import driver
from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.dtypes import FLOAT16, INT8
from kvplug.ops import DOMAIN
from kvplug.ort import library, planner_callback
from kvplug.ort.binding import bind
from kvplug.ort.cuda_session import PROVIDER, bind_views, create_cuda_session, run_on_device
from kvplug.ort.session import quiet_options, translate_errors
from kvplug.testing.backends import OnGpu, one_node_model, reference
from kvplug.testing.cases import CASES
from kvplug.testing.inputs import attention_inputs, ints, merge_inputs, write_inputs
from kvplug.testing.judge import assert_close, assert_same
from kvplug.testing.on_provider import run_on_provider
from support.backends import described, make_model
from support.cuda_provider import emulated_cuda_provider
from support.device import finished, python

# Plans outlast sessions, so a test that must reach the planner takes a scale that no other has had.
new_scale = (0.25 + count / 1024 for count in itertools.count()).__next__


@pytest.fixture
def stand_in(emulated, monkeypatch):
    with emulated_cuda_provider(monkeypatch):
        yield


@pytest.fixture
def questions(monkeypatch):
    asked, answer = [], planner_callback._answer
    monkeypatch.setattr(planner_callback, "_answer", lambda question: asked.append(question) or answer(question))
    return asked


def attention_model(inputs, layers=1, **attributes):
    """Its shapes are free. Each layer's query is the output of the one before."""
    names = ["query", *(f"output_{layer}" for layer in range(layers))]
    nodes = [
        helper.make_node("XQAAttention", [query, *list(inputs)[1:]], [output], domain=DOMAIN, **attributes)
        for query, output in itertools.pairwise(names)
    ]
    free = [described(name, array, [None] * array.ndim) for name, array in inputs.items()]
    return make_model(nodes, free, names[-1:]).SerializeToString()


def attention_session(inputs, layers=1, ordinal=0, **attributes):
    return create_cuda_session(attention_model(inputs, layers, **attributes), quiet_options(1), ordinal)


def attend(session, inputs):
    with translate_errors("The run failed"):
        return list(run_on_device(session, inputs).values())


@pytest.mark.parametrize(
    "name",
    [
        "XQAAttention: decode, float16",
        "XQAAttention: decode, float32",
        "XQAAttention: decode, size 128 over fp8",
        "XQAAttention: sizes 40 and 72 over int8",
        "XQAAttention: small trees, float16",
        "XQAAttention: softcap, float16",
        "XQAAttention: window 33, float16",
        "XQAAttention: padding, float16",
        "XQAAttention: no tokens, float16",
        "XQAAttention: an unaligned query, float16",
        "MLAPrefill: a chunk of the context, float16",
        "MLAPrefill: ragged, with padding, float32",
        "MLAPrefill: all float8_e4m3fn",
        "MLADecode: decode, float16",
        "MLADecode: trees in a window, float32",
        "ReshapeAndCache: aligned, bfloat16",
        "ReshapeAndCache: packed, float16 over int8",
        "ReshapeAndCache: packed and unaligned, float32 over float8_e4m3fn",
        "ReshapeAndCache: offsets past 32 bits",
        "MergeAttention: size 21, bfloat16",
    ],
)
def test_case(provider, name):
    CASES[name](OnGpu(execute=run_on_provider))


def test_absent_inputs_and_outputs(provider):
    inputs = dict(list(write_inputs().items())[:3])
    expected = reference("ReshapeAndCache", inputs, has_value=0)
    assert_same(OnGpu(execute=run_on_provider)("ReshapeAndCache", inputs, has_value=0), expected)


def test_python_is_asked_once_a_shape_whatever_the_layers_sessions_and_lengths(provider, questions):
    small, other_lengths, large = attention_inputs([20, 3]), attention_inputs([17, 9]), attention_inputs([20, 3, 5])
    scale = new_scale()
    first, second = (attention_session(small, layers, scale=scale) for layers in (3, 1))
    counts = []
    for session, inputs in [(first, small), (first, small), (second, other_lengths), (first, large), (first, small)]:
        attend(session, inputs)
        counts.append(len(questions))
    assert counts == [1, 1, 1, 2, 2]


def test_nodes_that_differ_in_an_attribute_share_no_plan(provider):
    inputs = attention_inputs([20, 3])
    for attributes in ({"scale": 0.5}, {"scale": 0.501}, {"scale": 0.5, "window": 2}):
        outputs = attend(attention_session(inputs, **attributes), inputs)
        assert_close(outputs, reference("XQAAttention", inputs, **attributes))


def test_each_device_has_its_own_plans(stand_in, questions):
    inputs, scale = attention_inputs([20, 3]), new_scale()
    for architecture in (90, 80, 90):
        session = attention_session(inputs, ordinal=emulator.CARDS[architecture], scale=scale)
        assert_close(attend(session, inputs), reference("XQAAttention", inputs, scale=scale))
    assert len(questions) == 2


def test_plans_are_bounded_and_those_in_use_stay(provider, questions):
    def run(heads):
        shapes = {"output_a": (0, heads, 3), "lse_a": (0, heads), "output_b": (0, heads, 3), "lse_b": (0, heads)}
        session.run(None, {name: np.empty(shape, np.float32) for name, shape in shapes.items()})

    inputs = merge_inputs()
    node = helper.make_node("MergeAttention", list(inputs), ["output", "lse"], domain=DOMAIN)
    model = make_model([node], [described(name, array, None) for name, array in inputs.items()], ["output", "lse"])
    session = create_cuda_session(model.SerializeToString())
    for heads in range(1, 2101):
        run(heads)
        run(1)
    assert len(questions) == 2100
    run(2)
    assert len(questions) == 2101


def test_a_known_shape_runs_while_another_thread_holds_the_gil(stand_in):
    inputs = attention_inputs([20, 3])
    session = attention_session(inputs, layers=30, scale=new_scale())
    attend(session, inputs)
    output = np.full_like(inputs["query"], np.nan)
    elements = memoryview(output.reshape(-1))
    binding = session.io_binding()
    bind(binding, inputs, {"output_29": output})
    started = threading.Event()

    def run():
        # The stand-in's own method would release the GIL before the run, to choose the stream.
        with session._on(session.stream):
            started.set()
            super(type(session), session).run_with_iobinding(binding)

    runner = threading.Thread(target=run)
    interval = sys.getswitchinterval()
    # This thread gets the GIL when the run releases it, and keeps it until the last layer has written.
    sys.setswitchinterval(1000)
    try:
        runner.start()
        started.wait(60)
        give_up = time.monotonic() + 60
        while math.isnan(elements[0]) and time.monotonic() < give_up:
            pass
        written = not math.isnan(elements[0])
    finally:
        sys.setswitchinterval(interval)
        runner.join()
    assert written


def test_threads_with_no_context_share_a_session(provider):
    steps = [attention_inputs([40 + index, 3], [1 + index % 2, 1]) for index in range(8)]
    scale = new_scale()
    session = attention_session(steps[0], scale=scale)

    def run(inputs):
        outputs = session.run(None, inputs)
        assert emulator.real_gpu() or driver.current_device() is None
        return outputs

    with ThreadPoolExecutor(2) as pool:
        for inputs, outputs in zip(steps, pool.map(run, steps), strict=True):
            assert_close(outputs, reference("XQAAttention", inputs, scale=scale))


def test_the_providers_graph_replays_with_other_lengths(provider):
    inputs, options = attention_inputs([40, 30]), quiet_options(1)
    kvplug.ort.register(options)
    session = onnxruntime.InferenceSession(attention_model(inputs), options, [(PROVIDER, {"enable_cuda_graph": 1})])
    views, output = {name: uploaded(array) for name, array in inputs.items()}, uploaded(inputs["query"])
    binding = session.io_binding()
    bind_views(binding, 0, views, {"output_0": output})
    for lengths in ([40, 30], [1, 17], [33, 2]):
        views["seq_lens"].upload(ints(lengths))
        driver.call("cuStreamSynchronize", 0)
        session.run_with_iobinding(binding)
        assert_close([output.download()], reference("XQAAttention", inputs | {"seq_lens": ints(lengths)}))


def test_a_cache_that_is_not_bound_in_place_is_copied_and_counted(provider):
    inputs, before = write_inputs(), library.cache_copies()
    session = create_cuda_session(one_node_model("ReshapeAndCache", inputs).SerializeToString())
    assert_same(list(run_on_device(session, inputs).values()), reference("ReshapeAndCache", inputs))
    assert library.cache_copies() == before + 2


def test_run_on_device_writes_a_cache_back_into_its_input(provider):
    inputs, before = write_inputs(cache=FLOAT16), library.cache_copies()
    expected = reference("ReshapeAndCache", inputs)
    names = ["key_cache.out", "value_cache.out"]
    node = helper.make_node("ReshapeAndCache", list(inputs), names, domain=DOMAIN)
    model = make_model([node], [described(name, array) for name, array in inputs.items()], names)
    outputs = run_on_device(create_cuda_session(model.SerializeToString()), inputs)
    assert_same([inputs["key_cache"], inputs["value_cache"]], expected)
    assert outputs["key_cache.out"] is inputs["key_cache"]
    assert library.cache_copies() == before


@pytest.mark.parametrize("name, shift, needed", [("key_cache", 2, 16), ("seq_lens", 2, 4)])
def test_a_misaligned_tensor_is_refused(provider, name, shift, needed):
    inputs = attention_inputs([20], dtype=FLOAT16, sizes=(64, 64))
    session, views = attention_session(inputs), {name: uploaded(array) for name, array in inputs.items()}
    room = empty((views[name].nbytes + shift,), INT8)
    views[name] = DeviceView(room.address + shift, views[name].dtype, views[name].shape, room)
    binding = session.io_binding()
    binding.bind_output("output_0")
    bind_views(binding, 0, views, {})
    with pytest.raises(Exception, match=f"XQAAttention: {name} is at 0x.*must be aligned to {needed} bytes"):
        session.run_with_iobinding(binding)


def test_the_planners_refusal_names_the_op_once(provider):
    inputs = attention_inputs([20], heads=(3, 2))
    with pytest.raises(KvplugError, match=r"^The run failed: XQAAttention: query has 3 heads, which is not a multiple"):
        attend(attention_session(inputs), inputs)


@pytest.mark.parametrize("error", [ZeroDivisionError("déjà"), KeyboardInterrupt()])
def test_any_failure_of_the_planner_is_reported_and_not_remembered(provider, monkeypatch, error):
    def fail(*_):
        raise error

    inputs, scale = attention_inputs([20]), new_scale()
    session = attention_session(inputs, scale=scale)
    with monkeypatch.context() as patch, pytest.raises(KvplugError) as caught:
        patch.setattr(planner_callback, "planned", fail)
        attend(session, inputs)
    assert f"XQAAttention: the planner failed with {error!r}" in str(caught.value)
    assert_close(attend(session, inputs), reference("XQAAttention", inputs, scale=scale))


def test_a_failure_of_the_driver_is_reported(stand_in, monkeypatch):
    inputs = attention_inputs([20])
    monkeypatch.setattr(planner_callback, "loaded_function", lambda _: 8)
    with pytest.raises(KvplugError, match=r"XQAAttention: cuLaunchKernelEx failed with CUDA_ERROR_INVALID_HANDLE: \w"):
        attend(attention_session(inputs, scale=new_scale()), inputs)


def test_the_checking_mode_names_a_bad_index_even_in_a_known_shape(provider, monkeypatch):
    inputs = attention_inputs([20])
    bad = inputs | {"block_table": ints([[0, 99, 0]])}
    assert np.isnan(attend(attention_session(inputs), bad)).all()
    monkeypatch.setenv("KVPLUG_CUDA_CHECK", "1")
    session = attention_session(inputs)
    assert_close(attend(session, inputs), reference("XQAAttention", inputs))
    with pytest.raises(KvplugError, match=r"XQAAttention: block_table.*99"):
        attend(session, bad)


def test_without_the_planner_a_session_neither_loads_nor_plans(provider):
    inputs, options = attention_inputs([20]), quiet_options(1)
    session = attention_session(inputs, scale=new_scale())
    options.register_custom_ops_library(str(kvplug.ort.library_path()))
    library.set_planner(None)
    try:
        with pytest.raises(Exception, match=r"XQAAttention: .*kvplug\.ort\.register"):
            onnxruntime.InferenceSession(attention_model(inputs), options, [PROVIDER], enable_fallback=False)
        with pytest.raises(KvplugError, match=r"kvplug\.ort\.register"):
            attend(session, inputs)
    finally:
        planner_callback.install_planner()


def test_the_planner_is_withdrawn_as_the_interpreter_ends(provider):
    code = """
import atexit, numpy as np, pytest
from kvplug.ort.cuda_session import create_cuda_session
from kvplug.testing.backends import one_node_model
from kvplug.testing.inputs import merge_inputs
from support.cuda_provider import cuda_provider
inputs = merge_inputs()
atexit.register(lambda: session.run(None, inputs))  # first in, so last out
entered = cuda_provider(pytest.MonkeyPatch())
entered.__enter__()
session = create_cuda_session(one_node_model("MergeAttention", inputs).SerializeToString())
"""
    assert "an interpreter that outlives the session's runs" in finished(python(code, driver=False))[1]


def test_a_session_on_the_cpu_is_unchanged_beside_one_on_cuda(stand_in):
    inputs = attention_inputs([20])
    sessions = kvplug.ort.create_session(attention_model(inputs)), attention_session(inputs)
    for session, count in zip(sessions, (0, 2), strict=True):
        with emulator.profile() as launches:
            assert_close(session.run(None, inputs), reference("XQAAttention", inputs))
        assert len(launches) == count
    with pytest.raises(KvplugError, match="not on the CUDA provider"):
        run_on_device(sessions[0], inputs)


def test_a_runtime_with_no_cuda_provider_is_an_error(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(KvplugError, match=r"no CUDA provider.*pip install 'onnxruntime-gpu"):
        attention_session(attention_inputs([20]))


def test_no_driver_is_an_error_but_installing_the_planner_needs_none():
    code = """
import onnxruntime, sys
from kvplug.ort import cuda_session
from kvplug.ort import planner_callback
planner_callback.install_planner()
assert "cuda.bindings" not in sys.modules
onnxruntime.get_available_providers = lambda: [cuda_session.PROVIDER]
cuda_session.create_cuda_session(b"")
"""
    errors = finished(python(code, driver=False, CUDA_VISIBLE_DEVICES=""), status=1)[1]
    assert "use the cpu back end" in errors


@pytest.mark.parametrize("listed, words", [([], "provider did not load"), ([PROVIDER], "gave 2 of the model's")])
def test_falling_back_to_the_cpu_is_an_error(stand_in, monkeypatch, listed, words):
    class FallsBack(onnxruntime.InferenceSession):
        def __init__(self, model, options, _, **keywords):
            super().__init__(model, options, ["CPUExecutionProvider"], **keywords)

        def get_providers(self):
            return [*listed, "CPUExecutionProvider"]

    # Undone here. At the test's end it would put the stand-in back, after that had been removed.
    with monkeypatch.context() as patch, pytest.raises(KvplugError, match=words):
        patch.setattr(onnxruntime, "InferenceSession", FallsBack)
        attention_session(attention_inputs([20]), layers=2)


def test_float32_is_not_tf32(provider):
    assert attention_session(attention_inputs([20])).get_provider_options()[PROVIDER]["use_tf32"] == "0"

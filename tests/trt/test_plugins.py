"""Each plugin through its whole life: on TensorRT where there is a GPU, and otherwise in tensorrt_host."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper

import emulator
import kvplug.cuda
import kvplug.trt
import tensorrt_host
from kvplug import KvplugError
from kvplug.cuda import compiler, cubins, driver
from kvplug.cuda.launch import CacheCopyWarning
from kvplug.cuda.memory import empty, uploaded
from kvplug.dtypes import FLOAT16, INT8
from kvplug.ops import DOMAIN, OPS, REGISTRY
from kvplug.ops.checks import read_attributes
from kvplug.testing import on_engine
from kvplug.testing.backends import one_node_model, reference
from kvplug.testing.cases import CASES
from kvplug.testing.inputs import attention_inputs, merge_inputs, mla_decode_inputs, mla_prefill_inputs, write_inputs
from kvplug.testing.judge import assert_close, assert_same
from kvplug.testing.layer_cases import layer_inputs, run_layer
from kvplug.trt import plugin_state
from kvplug.trt.builder import build_engine
from kvplug.trt.engine import Context, Engine
from kvplug.trt.shapes import ShapeRange
from support.backends import described, make_model
from support.device import finished, python

OP = "XQAAttention"
STEP_DIMS = {
    "query": "T..",
    "block_table": "BM",
    "seq_lens": "B",
    "cu_seqlens_q": "C",
    "key_cache": "N...",
    "value_cache": "N...",
}


def attention_model(inputs, *attribute_sets, dims=None, op=OP):
    """One node for each set of attributes, all on the same inputs."""
    shapes = {
        name: [size if symbol == "." else symbol for size, symbol in zip(array.shape, dims[name], strict=True)]
        for name, array in inputs.items()
        if dims
    }
    nodes = [
        helper.make_node(op, list(inputs), [f"output{index}"], domain=DOMAIN, **attributes)
        for index, attributes in enumerate(attribute_sets or [{}])
    ]
    outputs = [described(node.output[0], next(iter(inputs.values())), None) for node in nodes]
    described_inputs = [described(name, array, shapes.get(name, ...)) for name, array in inputs.items()]
    return make_model(nodes, described_inputs, outputs).SerializeToString()


def step(lengths, counts=None):
    return attention_inputs(lengths, counts, heads=(8, 2), sizes=(64, 64), dtype=FLOAT16)


def wide_profile():
    ranges = {
        "query": [(1, 8, 64), (300, 8, 64)],
        "block_table": [(1, 1), (9, 300)],
        "seq_lens": [(1,), (9,)],
        "cu_seqlens_q": [(2,), (10,)],
    } | {name: [(1, 16, 2, 64), (400, 16, 2, 64)] for name in ("key_cache", "value_cache")}
    return {name: ShapeRange(low, low, high) for name, (low, high) in ranges.items()}


def is_one_of_many(name):
    """It differs from others only in what the kernel makes of its sizes, which tests/ops covers."""
    if name.startswith(("CausalConv1d", "GatedLinearAttention")):
        return "mixed step" not in name
    return any(word in name for word in (", group ", ": blocks of ", ", size ", ": sizes ")) and "Merge" not in name


@pytest.mark.parametrize(
    "name, serialised",
    [pytest.param(name, True, marks=[pytest.mark.exhaustive] if is_one_of_many(name) else []) for name in CASES]
    + [
        pytest.param(name, False, marks=[pytest.mark.exhaustive] if index % 12 else [])
        for index, name in enumerate(CASES)
    ],
)
def test_case(stand_in, name, serialised, request):
    if not serialised:
        request.getfixturevalue("unserialised")
    CASES[name](replace(stand_in, execute=on_engine.run_on_engine))


@pytest.fixture
def unserialised():
    with tensorrt_host.unserialised():
        yield


@pytest.mark.parametrize("name", [*on_engine.CHOSEN, "a step does not copy the cache pool"])
def test_real_engines(real_tensorrt, name):
    if not (case := on_engine.engine_cases(real_tensorrt).get(f"TensorRT: {name}")):
        pytest.skip("TensorRT has no fp8 on this card")
    case()


def test_the_check_for_copies_passes_and_can_fail(stand_in, monkeypatch):
    on_engine.step_in_place(stand_in)
    on_engine.step_in_place(stand_in, alias_caches=True)
    bind = Context.bind

    def bind_elsewhere(context, views):
        bind(context, views | {"key_cache.out": empty(views["key_cache"].shape, FLOAT16)})

    monkeypatch.setattr(Context, "bind", bind_elsewhere)
    with pytest.raises(KvplugError, match="copies a whole cache"), pytest.warns(CacheCopyWarning):
        on_engine.step_in_place(stand_in)


def test_a_copy_that_hides_behind_an_alias_is_found(stand_in, monkeypatch):
    """With an alias declared, TensorRT may give a plugin one copy of the cache as both its input and its output."""
    from kvplug.trt.plugin import Plugin

    enqueue = Plugin.enqueue

    def enqueue_on_a_copy(plugin, input_desc, output_desc, inputs, outputs, workspace, stream):
        if plugin.plugin_name == "AttentionSchedule":
            return enqueue(plugin, input_desc, output_desc, inputs, outputs, workspace, stream)
        pool, copy = inputs[3], empty(tuple(input_desc[3].dims), FLOAT16)
        inputs, outputs = ([copy.address if each == pool else each for each in side] for side in (inputs, outputs))
        driver.call("cuMemcpyDtoDAsync", copy.address, pool, copy.nbytes, stream)
        enqueue(plugin, input_desc, output_desc, inputs, outputs, workspace, stream)
        driver.call("cuMemcpyDtoDAsync", pool, copy.address, copy.nbytes, stream)

    monkeypatch.setattr(Plugin, "enqueue", enqueue_on_a_copy)
    with pytest.raises(KvplugError, match="not given the pool's own addresses"):
        on_engine.step_in_place(stand_in, alias_caches=True)


@pytest.mark.parametrize("name", [name for name in on_engine.CHOSEN if "Layer" in name])
def test_fused_case(stand_in, name):
    on_engine.CHOSEN_CASES[name](replace(stand_in, execute=on_engine.run_on_engine))


def test_a_fused_layer_launches_nothing_while_the_builder_times_it(stand_in, unserialised):
    """Its schedule is then meaningless, like every input."""
    with emulator.profile() as launches:
        run_layer(replace(stand_in, execute=on_engine.run_on_engine), *layer_inputs([30, 9]))
    assert not launches


def test_an_engine_does_not_run_on_the_default_stream(tensorrt, monkeypatch):
    streams, enqueue = [], Context.enqueue
    monkeypatch.setattr(Context, "enqueue", lambda context, stream: streams.append(stream) or enqueue(context, stream))
    inputs = attention_inputs([30, 9])
    outputs = Engine(build_engine(attention_model(inputs), [])).run(inputs)
    assert_close([*outputs.values()], reference(OP, inputs))
    assert len(streams) == 1 and streams[0] != 0


def test_registering_twice_is_harmless(tensorrt):
    import tensorrt as trt

    kvplug.trt.register()
    before = len(trt.get_plugin_registry().all_creators)
    kvplug.trt.register()
    assert len(trt.get_plugin_registry().all_creators) == before
    assert trt.get_plugin_registry().get_creator(OP, "1", "kvplug")


def test_nodes_keep_their_own_attributes_in_either_namespace(tensorrt):
    inputs = attention_inputs([30, 9])
    sets = [{"sinks": [float(node)] * 4, "window": node} for node in range(3)]
    model = attention_model(inputs, sets[0], sets[1] | {"plugin_namespace": DOMAIN}, sets[2] | {"plugin_version": "1"})
    outputs = Engine(build_engine(model, [])).run(inputs)
    assert_close(list(outputs.values()), [reference(OP, inputs, **attributes)[0] for attributes in sets])


def created(**attributes):
    from tensorrt_host.life_cycle import create, real

    kvplug.trt.register()
    fields = [(name, np.float32(values), "FLOAT32") for name, values in attributes.items()]
    return create((OP, "1", ""), fields, real.TensorRTPhase.BUILD)


def test_plugins_made_in_a_loop_serialise_their_own_values_after_a_collection(stand_in):
    from tensorrt_host.life_cycle import Layer, serialise

    sinks = [[node, -node, 0.5, 7] for node in range(1, 4)]
    layers, plugins = [Layer((OP, "1", "")) for _ in sinks], [created(sinks=values) for values in sinks]
    gc.collect()
    serialise(layers, plugins)
    assert [data.tolist() for layer in layers for name, data, _ in layer.fields if name == "sinks"] == sinks


def test_a_clone_runs_after_its_original_is_destroyed(stand_in):
    from tensorrt_host.life_cycle import descriptor

    inputs, sinks = attention_inputs([30, 9]), [1.0, -2.0, 0.5, 3.0]
    original = created(sinks=sinks)
    clone = original.clone()
    original.destroy()
    del original
    gc.collect()
    attached = clone.attach_to_context(None)
    clone.destroy()
    views, output = [*map(uploaded, inputs.values())], uploaded(0 * inputs["query"])
    workspace = empty((kvplug.cuda.xqa_workspace_bytes(*views),), INT8)
    attached.on_shape_change([descriptor(view.dtype, view.shape) for view in views], [])
    attached.enqueue([], [], [view.address for view in views], [output.address], workspace.address, 0)
    assert_same([output.download()], stand_in(OP, inputs, sinks=sinks))


SERVE = """
import pathlib, numpy
from kvplug.trt.engine import Engine
engine = Engine(pathlib.Path(sys.argv[1]).read_bytes())
for path in sys.argv[2:]:
    numpy.savez(path, **engine.run(dict(numpy.load(path))))
"""


def served_without_a_compiler(engine, steps):
    paths = [engine.with_name(f"{index}.npz") for index in range(len(steps))]
    for path, inputs in zip(paths, steps, strict=True):
        np.savez(path, **inputs)
    finished(
        python(SERVE, engine, *paths, without=("cuda.bindings.nvrtc",), KVPLUG_CACHE=str(engine.with_name("empty")))
    )
    return [np.load(path).values() for path in paths]


def test_an_engine_serves_its_whole_profile_in_a_process_with_no_compiler(tensorrt, tmp_path):
    steps = [step([4000]), step([300, 7], [7, 7]), step([99], [15]), step([290], [290]), step([90, 700, 5], [90, 1, 0])]
    (tmp_path / "engine").write_bytes(build_engine(attention_model(steps[0], dims=STEP_DIMS), [wide_profile()]))
    for inputs, (output,) in zip(steps, served_without_a_compiler(tmp_path / "engine", steps), strict=True):
        assert_same([output], tensorrt(OP, inputs))


@pytest.mark.parametrize("op", ["MLAPrefill", "MLADecode"])
def test_an_mla_engine_carries_the_kernels_of_its_whole_profile(tensorrt, op, tmp_path):
    if op == "MLAPrefill":
        attributes, make = {}, partial(mla_prefill_inputs, heads=(2, 2), sizes=(128, 64, 128, 512), dtype=FLOAT16)
    else:
        attributes, make = {"latent_size": 512, "scale": 0.1}, partial(mla_decode_inputs, size=576, dtype=FLOAT16)
    steps = [make([1], [1]), make([400, 7], [1, 7]), make([90, 500, 5], [90, 1, 0])]
    dims = STEP_DIMS | {"q": "T..", "k_nope": "K..", "v": "K..", "latent_cache": "N...", "cu_seqlens_k": "C"}
    profile = {name: ShapeRange(first.shape, first.shape, steps[-1][name].shape) for name, first in steps[0].items()}
    (tmp_path / "engine").write_bytes(build_engine(attention_model(steps[0], attributes, dims=dims, op=op), [profile]))
    for inputs, (output,) in zip(steps, served_without_a_compiler(tmp_path / "engine", steps), strict=True):
        assert_same([output], tensorrt(op, inputs, **attributes))


def test_contexts_of_one_engine_keep_their_own_shapes(tensorrt):
    steps = [step([300, 7]), step([50], [20])]
    engine = Engine(build_engine(attention_model(steps[0], dims=STEP_DIMS), [wide_profile()]))
    contexts, outputs = [Context(engine, 0) for _ in steps], [empty(each["query"].shape, FLOAT16) for each in steps]
    for context, inputs, output in zip(contexts, steps, outputs, strict=True):
        context.bind({name: uploaded(array) for name, array in inputs.items()} | {"output0": output})
    for index in (0, 1, 0):
        outputs[index].upload(0 * steps[index]["query"])
        contexts[index].enqueue(0)
        assert_same([outputs[index].download()], tensorrt(OP, steps[index]))


def test_threads_share_an_engine(tensorrt):
    steps = [step([40 + 30 * index, 7], [1 + index % 3, 1]) for index in range(6)]
    engine = Engine(build_engine(attention_model(steps[0], dims=STEP_DIMS), [wide_profile()]))
    with ThreadPoolExecutor(3) as pool:
        for inputs, outputs in zip(steps, pool.map(engine.run, steps), strict=True):
            assert_same([*outputs.values()], tensorrt(OP, inputs))


@pytest.mark.parametrize("alias", [False, True])
def test_caches_are_declared_as_aliases_only_on_request(stand_in, alias):
    inputs = write_inputs()
    node = helper.make_node("ReshapeAndCache", list(inputs), ["key_cache.out", "value_cache.out"], domain=DOMAIN)
    outputs = [described(name, inputs[name.removesuffix(".out")]) for name in node.output]
    model = make_model([node], [described(*item) for item in inputs.items()], outputs)
    engine = Engine(build_engine(model.SerializeToString(), [], alias_caches=alias))
    assert engine.native._layers[0].aliases == ([1, 4] if alias else [-1, -1])
    with pytest.warns(CacheCopyWarning):
        assert_same(list(engine.run(inputs, in_place=False).values()), reference("ReshapeAndCache", inputs))


@pytest.mark.parametrize(
    "changes, attributes, words",
    [
        ({}, {"windw": 3}, "XQAAttention: there is no attribute windw"),
        ({}, {"window": -1}, "XQAAttention: attribute window holds -1"),
        ({}, {"window": 4.0}, "XQAAttention: attribute window is 4.0, but must be of type int"),
        ({}, {"scale": "large"}, "XQAAttention: attribute scale is of type CHAR"),
        ({}, {"sinks": [1.0]}, r"sinks has 1 values, but needs 4 \(num_heads\)"),
        ({}, {"plugin_version": "2"}, "XQAAttention: plugin_version is '2', but in opset 1 of kvplug it must be '1'"),
        ({"seq_lens": np.array([30, 9])}, {}, "seq_lens is int64, but must be int32"),
        ({"query": np.zeros((2, 128), np.float32)}, {}, "query has 2 dimensions, but must be"),
        ({"query": np.zeros((2, 5, 32), np.float32)}, {}, "query has 5 heads, which is not a multiple"),
    ],
)
def test_a_bad_node_fails_the_build_with_its_cause(tensorrt, changes, attributes, words):
    with pytest.raises(KvplugError, match=words):
        build_engine(attention_model(attention_inputs([30, 9]) | changes, attributes), [])


def test_the_parser_alone_refuses_an_unknown_version(tensorrt, monkeypatch):
    monkeypatch.setattr("kvplug.trt.parsing.check_nodes", lambda nodes: None)
    with pytest.raises(KvplugError, match="Plugin not found"):
        build_engine(attention_model(attention_inputs([30, 9]), {"plugin_version": "2"}), [])


def test_a_node_without_a_required_attribute_fails_the_build(tensorrt):
    with pytest.raises(KvplugError, match="MLADecode: attribute scale is missing"):
        build_engine(attention_model(mla_decode_inputs([9]), {"latent_size": 32}, op="MLADecode"), [])


def test_a_profile_must_fix_the_heads(tensorrt):
    profile = wide_profile() | {"query": ShapeRange((1, 2, 64), (1, 2, 64), (9, 8, 64))}
    with pytest.raises(KvplugError, match="num_heads ranges from 2 to 8, but a profile must fix it"):
        build_engine(attention_model(step([9]), dims=STEP_DIMS | {"query": "TH."}), [profile])


def test_a_node_that_only_onnx_runtime_has_is_named(tensorrt):
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy")
    model = make_model([helper.make_node("FastGelu", ["x"], ["y"], "act", domain="com.microsoft")], x, y)
    with pytest.raises(KvplugError, match=r"Node 'act' is com\.microsoft's FastGelu, which only ONNX Runtime has"):
        build_engine(model.SerializeToString(), [])


def test_a_shape_outside_the_profile_is_named(tensorrt):
    engine = Engine(build_engine(attention_model(step([9]), dims=STEP_DIMS), [wide_profile()]))
    with pytest.raises(KvplugError, match=r"query has shape \[301, 8, 64\], but the engine takes .* \[300, 8, 64\]"):
        engine.run(step([301], [301]))


def test_the_checking_mode_works_inside_an_engine(tensorrt, monkeypatch):
    inputs = attention_inputs([30, 9])
    engine = Engine(build_engine(attention_model(inputs), []))
    inputs["seq_lens"][1] = 99
    assert np.isnan(engine.run(inputs)["output0"][1]).all()
    monkeypatch.setenv("KVPLUG_CUDA_CHECK", "1")
    with pytest.raises(KvplugError, match=r"The engine failed\. XQAAttention: seq_lens\[1\] is 99"):
        engine.run(inputs)


def test_a_plugin_outlives_its_last_reference_and_never_runs_a_stale_plan(stand_in):
    from kvplug.trt.plugin import Node, Plugin
    from tensorrt_host.life_cycle import descriptor

    inputs, op = step([9]), OPS[OP]
    plugin = weakref.ref(Plugin(Node(op, read_attributes(op, {}), "", "1")))()  # TensorRT will delete it
    plugin.on_shape_change([descriptor(array.dtype, array.shape) for array in inputs.values()], [])
    with pytest.raises(KvplugError, match="key_cache is missing"):
        plugin.on_shape_change([descriptor(FLOAT16, (1, 8, 64))], [])
    with pytest.raises(KvplugError, match="its shapes were refused"):
        plugin.enqueue([], [], [256] * 6, [256], 256, 0)


def test_an_engine_of_another_plan_abi_or_card_is_refused(stand_in, monkeypatch):
    inputs = attention_inputs([30, 9])
    serialised = build_engine(attention_model(inputs), [])
    with (
        driver.on_device(emulator.CARDS[80]),
        pytest.raises(KvplugError, match="built for sm_90, but the card is sm_80"),
    ):
        Engine(serialised).run(inputs)
    plugin_state.unpack.cache_clear()
    monkeypatch.setattr(plugin_state, "PLAN_ABI_VERSION", plugin_state.PLAN_ABI_VERSION + 1)
    with pytest.raises(KvplugError, match=r"built by another release of kvplug\. Build it again"):
        Engine(serialised)


def test_an_engine_of_other_sources_loads_and_keeps_its_kernels_to_itself(stand_in, monkeypatch):
    """The other release's kernel doubles its output, so each result shows whose kernel ran."""
    from kvplug.trt import plugin

    inputs = merge_inputs()
    model = one_node_model("MergeAttention", inputs).SerializeToString()
    with monkeypatch.context() as other_release:
        source = compiler.sources()["merge_attention.cu"]
        doubled = source.replace(b"sum = weight_a + weight_b", b"sum = (weight_a + weight_b) / 2")
        other_release.setitem(compiler.sources(), "merge_attention.cu", doubled)
        other_release.setattr(plugin, "cubin", cubins.cubin.__wrapped__)
        theirs = build_engine(model, [])

    expected = reference("MergeAttention", inputs)[0]
    for _ in range(2):  # before this release's kernel is in use, and after
        assert_close([Engine(theirs).run(inputs)["output"]], [2 * expected])
        assert_close([stand_in("MergeAttention", inputs)[0]], [expected])
        assert_close([Engine(build_engine(model, [])).run(inputs)["output"]], [expected])


def test_each_version_of_an_op_has_a_creator(tensorrt, monkeypatch):
    import tensorrt as trt

    # TensorRT's registry lasts as long as the process, so the version is one that no other test names.
    monkeypatch.setitem(REGISTRY, (OP, 99), replace(OPS[OP], since_version=99, attributes=OPS[OP].attributes[:1]))
    kvplug.trt.register()
    first, later = (trt.get_plugin_registry().get_creator(OP, version, "") for version in ("1", "99"))
    assert len(first.field_names) == len(OPS[OP].attributes)
    assert len(later.field_names) == 1

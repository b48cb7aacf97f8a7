"""What `create_session` fuses on the CPU. Each model family is checked where it is exported, in tests/export."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from kvplug import KvplugError
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.step import pack_step
from kvplug.ort import create_session
from kvplug.ort.passes import is_fusable
from kvplug.ort.session import quiet_options
from kvplug.ort.weight_files import WEIGHTS_FOLDER
from support.fusion import STEPS, assert_fusing_changes_nothing, fusions, session_nodes

LLAMA, DEEPSEEK = (Path(__file__).parent.parent / "stored" / name for name in ("format1", "format2"))
CACHES = read_manifest(LLAMA).caches
ALL = {"norms": 5, "rotations": 2, "packed": 2, "picks": 2}
NO_QUERY_ROTATION = {"packed": 1}  # the first layer's keys still have one


class Edited:
    """The stored Llama, in which a node goes by the name of its output."""

    def __init__(self, folder):
        self.folder, self.model = folder, onnx.load(LLAMA / MODEL, load_external_data=False)
        self.graph = self.model.graph
        self.nodes = {node.output[0]: node for node in self.graph.node}

    def set_input(self, node, index, value):
        if not isinstance(value, str):
            array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
            self.graph.initializer.append(numpy_helper.from_array(array, value := f"{node}.{index}"))
        self.nodes[node].input[index] = value

    def set_op(self, node, op_type):
        self.nodes[node].op_type = op_type

    def expose(self, value):
        self.graph.output.extend(info for info in self.graph.value_info if info.name == value)

    def put_after(self, value, op_type, *constants, **attributes):
        """A node that keeps the shape."""
        maker, source = self.nodes[value], f"{value}.source"
        maker.output[0] = source
        (info,) = (info for info in self.graph.value_info if info.name == value)
        self.graph.value_info.append(helper.make_value_info(source, info.type))
        self.nodes[value] = helper.make_node(op_type, [source, *[""] * len(constants)], [value], **attributes)
        for index, constant in enumerate(constants, 1):
            self.set_input(value, index, constant)
        self.graph.node.insert(list(self.graph.node).index(maker) + 1, self.nodes[value])

    def save(self):
        shutil.copytree(LLAMA, self.folder, dirs_exist_ok=True)
        (self.folder / MODEL).write_bytes(self.model.SerializeToString())
        return self.folder


@pytest.mark.parametrize(
    "folder, expected",
    # DeepSeek has nine norms. Its router's product repeats the one whose result the experts read.
    [(LLAMA, ALL), (DEEPSEEK, {"norms": 10, "rotations": 0, "packed": 0, "picks": 3})],
    ids=["1", "2"],
)
@pytest.mark.fast
def test_a_stored_format_is_fused_and_gives_the_same(folder, expected):
    assert fusions(folder) == expected
    assert_fusing_changes_nothing(folder)


@pytest.mark.parametrize("level, is_fused", [("ALL", True), ("EXTENDED", True), ("BASIC", False)])
def test_a_lower_optimisation_level_runs_the_file_as_it_is(tmp_path, level, is_fused):
    options = quiet_options(threads=1)
    options.graph_optimization_level = getattr(type(options.graph_optimization_level), f"ORT_ENABLE_{level}")
    options.optimized_model_filepath = str(tmp_path / MODEL)
    create_session(LLAMA / MODEL, options)
    kinds = [node.op_type for node in onnx.load(tmp_path / MODEL, load_external_data=False).graph.node]
    assert ("RotaryEmbedding" in kinds) == is_fused
    assert kinds.count("MatMul") == 15  # a saved model could not hold packed matrices


NEAR_MISSES = {
    "a fourth power": (lambda m: m.set_input("pow_1", 1, 4.0), {"norms": 4}),
    "another tensor's mean": (lambda m: m.set_input("pow_2", 0, "embedding"), {"norms": 4}),
    "a sum of squares": (lambda m: m.set_op("mean", "ReduceSum"), {"norms": 4}),
    "no root": (lambda m: m.set_op("val_18", "Abs"), {"norms": 4}),
    "a weight that varies": (lambda m: m.set_input("mul_45", 0, "embedding"), {"norms": 4}),
    "one weight for all": (lambda m: m.set_input("mul_45", 0, 0.5), {"norms": 4}),
    "a residual that is subtracted": (lambda m: m.set_op("add_184", "Sub"), {}),
    "a residual that is broadcast": (lambda m: m.set_input("add_184", 0, 0.5), {}),
    "no negation": (lambda m: m.set_op("neg", "Abs"), NO_QUERY_ROTATION),
    "the first half twice": (lambda m: m.set_input("neg", 0, "slice_1"), NO_QUERY_ROTATION),
    "a difference of the two terms": (lambda m: m.set_op("add_106", "Sub"), NO_QUERY_ROTATION),
    "halves with angles of their own": (lambda m: m.put_after("cat", "CumSum", -1), {"rotations": 0, "packed": 0}),
    "queries with other angles than keys": (
        lambda m: m.set_input("mul_84", 1, "unsqueeze_4"),
        {"rotations": 3, "packed": 1},
    ),
    "values from another state": (lambda m: m.set_input("linear_2", 0, "embedding"), {"rotations": 3, "packed": 1}),
    "keys with an activation": (lambda m: m.put_after("linear_1", "Relu"), {"rotations": 3, "packed": 1}),
    "a last layer that mixes tokens": (lambda m: m.put_after("mul_384", "CumSum", 1), {}),
    "a last layer that reverses tokens": (
        lambda m: m.put_after("linear_13", "Slice", [-1], [-(2**31)], [1], [-1]),
        {},
    ),
    "a last state that is an output": (lambda m: m.expose("mul_407"), {"picks": 1}),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.fast
def test_a_near_miss_is_left_alone(tmp_path, name):
    edit, changes = NEAR_MISSES[name]
    edit(model := Edited(tmp_path))
    assert fusions(model.save()) == ALL | changes
    assert_fusing_changes_nothing(tmp_path)


@pytest.mark.parametrize("residual, count", [("add_222", 1), ("embedding", 0)])
def test_the_last_layer_is_one_node_only_if_its_residual_is_its_own_input(tmp_path, residual, count):
    model = Edited(tmp_path)
    model.set_input("add_379", 0, residual)
    assert [node.op_type for node in session_nodes(model.save())].count("LastDecoderLayer") == count
    assert_fusing_changes_nothing(tmp_path)


def test_a_rotation_that_the_file_has_fused_keeps_its_attributes(tmp_path):
    model = Edited(tmp_path)
    model.graph.initializer.append(numpy_helper.from_array(np.array([3]), "start"))
    for rows in ("linear", "linear_1"):
        model.put_after(rows, "RotaryEmbedding", "start", "table", "table", domain="com.microsoft", interleaved=1)
    for node, source in {"squeeze": "view", "squeeze_1": "view_1"}.items():
        model.set_input(node, 0, source)
    table = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    model.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_fusing_changes_nothing(model.save())


@settings(max_examples=25)
@given(st.data())
def test_any_rewiring_or_extra_output_gives_the_same_fused(tmp_path_factory, data):
    model = Edited(tmp_path_factory.getbasetemp() / "rewired")
    types, names = {info.name: info.type for info in model.graph.value_info}, list(model.nodes)
    for _ in range(3):
        name = data.draw(st.sampled_from(names))
        if all(output.name != name for output in model.graph.output):
            model.expose(name)
        place = data.draw(st.integers(0, len(names) - 1))
        index = data.draw(st.integers(0, len(inputs := model.nodes[names[place]].input) - 1))
        if alike := [other for other in names[:place] if other in types and types[other] == types.get(inputs[index])]:
            inputs[index] = data.draw(st.sampled_from(alike))
    assert_fusing_changes_nothing(model.save(), tolerance=2e-4)


@pytest.mark.parametrize("node", ["mul_45", "_to_copy", "transpose_3", "view", "add_184", "pow_1"])
def test_a_node_without_its_inputs_is_refused_in_words(tmp_path, node):
    model = Edited(tmp_path)
    model.nodes[node].ClearField("input")
    with pytest.raises(KvplugError, match=r"cannot load.*input size 0"):
        create_session(model.save() / MODEL, quiet_options())


def test_a_model_that_holds_its_weights_is_not_fused():
    """A session keeps the bytes that it was made from."""
    assert is_fusable(onnx.load(LLAMA / MODEL, load_external_data=False))
    assert not is_fusable(onnx.load(LLAMA / MODEL))


def logits_of(session):
    caches = {cache.name: np.zeros((3, 16, cache.kv_heads, cache.head_size), np.float32) for cache in CACHES}
    return session.run(["logits"], pack_step(STEPS[0], 16).inputs() | caches)[0]


def test_an_initializer_that_an_input_can_override_is_no_constant(tmp_path):
    edited = Edited(tmp_path)
    edited.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in edited.graph.initializer
    )
    assert fusions(edited.save()) | {"picks": 0} == dict.fromkeys(ALL, 0)


@pytest.mark.parametrize("make_options", [quiet_options, lambda: None])
@pytest.mark.fast
def test_a_fused_session_can_set_its_providers(make_options):
    expected = logits_of(session := create_session(LLAMA / MODEL, make_options()))
    session.set_providers(["CPUExecutionProvider"])
    np.testing.assert_allclose(logits_of(session), expected, atol=1e-5)


def test_options_never_lend_a_model_the_weights_of_another(tmp_path):
    other = shutil.copytree(LLAMA, tmp_path / "other")
    (weights := other / "model.onnx.data").write_bytes(bytes(weights.stat().st_size))
    (options := quiet_options(1)).add_session_config_entry(WEIGHTS_FOLDER, str(other))
    with ThreadPoolExecutor(2) as pool:
        sessions = list(pool.map(lambda folder: create_session(folder / MODEL, options), [LLAMA, other] * 3))
    assert [logits_of(session).any() for session in sessions] == [True, False] * 3
    assert options.get_session_config_entry(WEIGHTS_FOLDER) == str(other)

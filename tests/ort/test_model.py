import json

import numpy as np
import onnx
import pytest

from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel, CpuRunner
from kvplug.model.step import Segment, pack_step
from kvplug.testing.inputs import ints

STEP = pack_step([Segment([5, 6, 7], 3, [2, 0], logits=2), Segment([8], 0, [1])], block_size=4)


def test_a_step_is_packed_as_the_ops_define_it():
    assert {name: array.tolist() for name, array in STEP.inputs().items()} == {
        "input_ids": [5, 6, 7, 8],
        "position_ids": [3, 4, 5, 0],
        "slot_mapping": [11, 0, 1, 4],
        "block_table": [[2, 0], [1, -1]],
        "seq_lens": [6, 1],
        "cu_seqlens_q": [0, 3, 4],
        "logit_rows": [1, 2, 3],
    }


def test_a_step_writes_its_slots_of_every_cache_in_place(llama):
    runner = CpuRunner(CpuModel(llama), 3, 4)
    assert runner.run(STEP).shape == (3, 259)
    assert len(runner.caches) == 4
    for cache in runner.caches.values():
        assert np.flatnonzero(cache.any(axis=(2, 3))).tolist() == [0, 1, 4, 11]


@pytest.mark.parametrize(
    "name, wrong, words",
    [
        ("input_ids", np.array([5, 6, 7, 259]), "holds 259"),
        ("input_ids", np.array([5, 6, 7, -1]), "holds -1"),
        ("position_ids", np.array([3, 4, 200, 0]), "holds 200"),
        ("position_ids", np.array([3, 4, 5]), r"must be int64 \[4\]"),
        ("slot_mapping", ints([11, 0, 1, 12]), "12 slots"),
        ("slot_mapping", ints([11, 0, 1, 1]), "twice"),
        ("block_table", ints([[2, 3], [1, -1]]), "3 blocks"),
        ("block_table", np.array([[2, 0], [1, -1]]), "must be int32"),
        ("seq_lens", ints([9, 1]), "from 0 to 8"),
        ("cu_seqlens_q", ints([0, 3, 5]), "is 5"),
        ("logit_rows", np.array([4]), "holds 4"),
        ("logit_rows", np.array([], np.int64), "not empty"),
    ],
)
def test_a_bad_step_changes_no_cache(llama, name, wrong, words):
    runner = CpuRunner(CpuModel(llama), 3, 4)
    with pytest.raises(KvplugError, match=f"{name}.*{words}"):
        runner.run(STEP._replace(**{name: wrong}))
    assert not any(cache.any() for cache in runner.caches.values())


def test_a_model_that_copies_its_cache_is_an_error(llama_copy):
    model = onnx.load(llama_copy / "model.onnx", load_external_data=False)
    next(node for node in model.graph.node if node.op_type == "ReshapeAndCache").input[1] = "detour"
    model.graph.node.insert(0, onnx.helper.make_node("Relu", ["key_cache.0"], ["detour"]))
    (llama_copy / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(KvplugError, match="copies a whole cache"):
        CpuRunner(CpuModel(llama_copy), 3, 4).run(STEP)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"format_version": 5}, "in format 5.*Upgrade"),
        ({"speculative": "no"}, "must be true or false"),
        ({"optional_inputs": ["images"]}, "has the input images.*Upgrade"),
        ({"vocab_size": "many"}, "vocab_size is 'many'"),
        ({"caches": [{}]}, "it has no 'dtype'"),
        ({"caches": []}, "disagree about the input key_cache.0"),
        ({"stop_tokens": None}, "cannot be read"),
    ],
)
def test_a_wrong_manifest_is_explained(llama_copy, changes, words):
    path = llama_copy / "kvplug.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(KvplugError, match=words):
        CpuModel(llama_copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_an_editor_is_read(llama, llama_copy, encoding):
    path = llama_copy / "kvplug.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert CpuModel(llama_copy).manifest == CpuModel(llama).manifest


@pytest.mark.parametrize("name", ["kvplug.json", "model.onnx", "model.onnx.data"])
def test_a_file_cut_short_is_refused(llama_copy, name):
    path = llama_copy / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(KvplugError, match="cannot"):
        CpuModel(llama_copy)

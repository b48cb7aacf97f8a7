"""What derives from ModelSpec agrees with the graphs that users have stored."""

from pathlib import Path

import pytest

from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.spec import ModelSpec
from kvplug.model.step import Segment, completed, pack_step, padded, step_sizes
from kvplug.trt.profiles import choose_sizes, profiles
from kvplug_export.io.onnx_files import load_model

pytestmark = pytest.mark.fast

STORED = sorted((Path(__file__).parent / "stored").glob("format*"))
STEP = pack_step([Segment([5, 6], 3, [2, 0]), Segment([8], 0, [1])], block_size=4)


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_it_describes_the_stored_graph(folder):
    spec = read_manifest(folder).spec
    graph = load_model(folder / MODEL).graph
    expected = [(name, each.dtype, len(each.dims)) for name, each in spec.inputs.items()]
    expected += [(state.name, state.element_type, len(state.symbols)) for state in spec.all_states]
    assert [(value.name, value.dtype.numpy(), len(value.shape)) for value in graph.inputs] == expected
    assert [value.name for value in graph.outputs] == spec.output_names


def test_padding_adds_tokens_that_write_nothing_and_empty_sequences():
    step = padded(completed(STEP, ModelSpec(optional_inputs=["tree_mask"])), tokens=4, batch=3, rows=3)
    assert {name: array.tolist() for name, array in step.inputs().items()} == {
        "input_ids": [5, 6, 8, 0],
        "position_ids": [3, 4, 0, 0],
        "slot_mapping": [11, 0, 4, -1],
        "block_table": [[2, 0], [1, -1], [-1, -1]],
        "seq_lens": [5, 1, 0],
        "cu_seqlens_q": [0, 2, 3, 3],
        "logit_rows": [1, 2, 0],
        "tree_mask": [[-1]] * 4,
    }
    assert step_sizes(step) == {"tokens": 4, "batch": 3, "table_width": 2, "rows": 3, "words": 1}


def test_a_profile_has_the_optional_inputs_of_its_model_and_no_others():
    sizes = choose_sizes(read_manifest(STORED[0]), True, max_tokens=100, max_batch=3)
    plain, _ = profiles(ModelSpec(), sizes)
    prefill, decode = profiles(ModelSpec(optional_inputs=["tree_mask"]), sizes)
    assert prefill.keys() - plain.keys() == {"tree_mask"}
    assert prefill["tree_mask"] == ((1, 1), (100, 1), (100, 8))
    assert decode["cu_seqlens_q"] == ((2,), (4,), (4,))

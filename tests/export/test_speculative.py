"""Models that take a tree mask."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.backends.registry import open_model
from kvplug.model.folder import MANIFEST, MODEL
from kvplug.model.step import Segment, pack_step, padded
from kvplug.runtime.engine import Engine
from kvplug_export import export, lower
from kvplug_export.io.onnx_files import load_model, our_nodes, save_in_folder
from support.commands import run_json
from support.cuda_provider import cuda_provider
from support.models import DEEPSEEK, GROUPED, YARN, all_logits, greedy, load_source, logit_error, save_model
from support.toy_model import Greedy, Oracle, run_to_the_end

MODELS = {
    "XQAAttention": ("mistral", GROUPED | {"sliding_window": 4}),
    "MLADecode": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN, "rope_interleave": False}),
}
PROMPT, OTHER = list(range(10, 21)), list(range(100, 170))
# More than one word of the mask.
DRAFTS = list(range(50, 85))
PARENTS = [int(np.random.default_rng(index).integers(max(-1, index - 4), index)) for index in range(len(DRAFTS))]
ENGINE = ["--max-batch", 2, "--max-tokens", 105, "--max-context", 80]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    root, (model_type, settings) = tmp_path_factory.mktemp("speculative"), MODELS[request.param]
    source = save_model(root / "source", model_type, **settings, num_hidden_layers=1)
    run_json("export", source, "-o", root / "model", "--speculative")
    loaded, sequences = load_source(source), [*(PROMPT + branch(index) for index in range(len(DRAFTS))), OTHER]
    return SimpleNamespace(
        op=request.param,
        folder=root / "model",
        logits=[all_logits(loaded, sequence)[-1] for sequence in sequences],
        answers=[greedy(loaded, prompt, 8)[0] for prompt in (PROMPT, [7])],
    )


def branch(index):
    return [] if index < 0 else [*branch(PARENTS[index]), DRAFTS[index]]


def assert_verifies_a_tree_and_generates(model, folder, backend):
    """The tree shares its step with a prefill that is too long for the mask."""
    runner = (opened := open_model(folder, backend)).runner(8)
    runner.run(pack_step([Segment(PROMPT, 0, [5])], 16))
    tree = Segment(DRAFTS, len(PROMPT), [5, 0, 7], len(DRAFTS), PARENTS)
    found = runner.run(pack_step([tree, Segment(OTHER, 0, [1, 2, 3, 4, 6])], 16))
    np.testing.assert_allclose(found, model.logits, rtol=0, atol=1e-4)
    llm = kvplug.LLM(folder, backend=backend, draft=folder)
    answers = llm.generate([PROMPT, [7]], max_new_tokens=4, stop_tokens=[])
    assert [answer.tokens for answer in answers] == [tokens[:4] for tokens in model.answers]
    assert all(answer.stats.accepted for answer in answers)
    # The accepted rows move across the end of a block, and the last steps read them.
    whole = PROMPT + model.answers[0]
    oracle = Oracle(lambda tokens, count: whole[len(tokens) :][:count])
    (request,) = run_to_the_end(Engine(opened, 32, oracle, draft_tokens=5), Greedy(PROMPT, 8))
    assert (request.tokens, request.accepted, request.error) == (whole, 4, None)


def test_one_op_attends_and_it_takes_the_mask(model):
    write, attention = our_nodes(load_model(model.folder / MODEL))
    assert (write.op_type, attention.op_type) == ("ReshapeAndCache", model.op)
    mask = attention.inputs[-1]
    assert (mask.name, mask.dtype.name, [*map(str, mask.shape)]) == ("tree_mask", "INT32", ["tokens", "words"])
    assert json.loads((model.folder / MANIFEST).read_text())["speculative"] is True


def test_on_the_cpu_and_lowered(model, tmp_path):
    assert_verifies_a_tree_and_generates(model, model.folder, "cpu")
    assert run_json("compare", model.folder, "--backend", "cpu")["source_checked"]
    lower(model.folder, tmp_path / "plain")
    assert_verifies_a_tree_and_generates(model, tmp_path / "plain", "cpu")


def test_on_the_cuda_provider(model, cuda, monkeypatch):
    with cuda_provider(monkeypatch):
        assert_verifies_a_tree_and_generates(model, model.folder, "cuda")


def test_on_tensorrt(model, tensorrt, tmp_path):
    run_json("build", copy := shutil.copytree(model.folder, tmp_path / "copy"), *ENGINE)
    assert_verifies_a_tree_and_generates(model, copy, "trt")
    assert run_json("compare", copy, "--backend", "trt")["passed"]
    wide = pack_step([Segment([1], 0, [0])], 16)._replace(tree_mask=np.ones((1, 9), np.int32))
    with pytest.raises(KvplugError, match="9 words, but an engine takes 8"):
        open_model(copy, "trt").runner(1).run(wide)


def test_the_self_check_fails_a_model_that_ignores_the_mask(model, tmp_path):
    loaded = load_model(model.folder / MODEL)
    attention = our_nodes(loaded)[-1]
    attention.resize_inputs(len(attention.inputs) - 1)
    save_in_folder(loaded, tmp_path)
    shutil.copy(model.folder / MANIFEST, tmp_path)
    error = logit_error(model.folder, CpuModel(tmp_path))
    assert error.value > 100 * error.limit


@pytest.mark.parametrize(
    "mask", [np.ones((3, 1), np.int32), np.ones((2, 0), np.int32), np.ones((2, 1)), np.ones(2, np.int32)]
)
def test_a_bad_mask_changes_no_cache(model, mask):
    runner = CpuModel(model.folder).runner(1)
    with pytest.raises(KvplugError, match=r"tree_mask is .*must be int32 \[2, 1\]"):
        runner.run(pack_step([Segment([1, 2], 0, [0])], 16)._replace(tree_mask=mask))
    assert not any(cache.any() for cache in runner.caches.values())


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::kvplug.ort.UpcastWarning")
@pytest.mark.parametrize("op, dtype", [("MLADecode", "float16"), ("XQAAttention", "bfloat16")])
def test_in_16_bits(tmp_path, op, dtype):
    model_type, settings = MODELS[op]
    export(save_model(tmp_path / "source", model_type, **settings), tmp_path / "out", dtype=dtype, speculative=True)
    assert run_json("compare", tmp_path / "out", "--backend", "cpu")["passed"]


def test_a_plain_model_refuses_a_tree(llama):
    with pytest.raises(KvplugError, match="--speculative"):
        CpuModel(llama).runner(1).run(pack_step([Segment([1, 2], 0, [0], parents=[-1, -1])], 16))


def test_a_draft_is_stored_in_its_turn_at_the_position_of_its_depth():
    step = pack_step([Segment([9], 0, [1]), Segment([1, 2, 3, 4], 5, [0], parents=[-1, 0, 0, 1])], 16)
    assert step.slot_mapping.tolist() == [16, 5, 6, 7, 8]
    assert step.position_ids.tolist() == [0, 5, 6, 6, 7]
    assert padded(step, tokens=6, batch=2, table_width=1, rows=2).tree_mask.ravel().tolist() == [-1, 1, 3, 5, 11, -1]


@pytest.mark.parametrize("parents, words", [([-1, 1], "draft 1 is 1"), ([-2, 0], "draft 0 is -2"), ([-1], "1 parents")])
def test_what_is_no_tree_is_refused(parents, words):
    with pytest.raises(KvplugError, match=words):
        pack_step([Segment([1, 2], 0, [0], parents=parents)], 16)

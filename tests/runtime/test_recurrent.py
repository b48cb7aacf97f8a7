"""Recurrent layers: their slots, their snapshots, and chains of drafts."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import kvplug
from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import MANIFEST, read_manifest
from kvplug.model.spec import SLOTS, PoolSpec
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.engine import Engine
from kvplug.runtime.speculative.draft_model import DraftModel
from support.commands import run_json
from support.cuda_provider import cuda_provider
from support.toy_model import VOCAB_SIZE, BlindModel, Greedy, Oracle, ToyModel, run_step, run_to_the_end

TEXT, OTHER, THIRD = np.random.default_rng(3).integers(VOCAB_SIZE, size=(3, 4000)).tolist()
OTHER[0], THIRD[0] = (TEXT[1024] + 1) % 3, (TEXT[1024] + 2) % 3
LAYERS = pytest.mark.parametrize("full", [True, False], ids=["hybrid", "no paged cache"])


def large(full=True, **limits):
    """Its state takes 20 MiB, as Qwen3.5-0.8B's does, so the default budget holds 51 snapshots."""
    model = BlindModel(full=full, block_size=16, max_context=4000, **limits)
    model.manifest = replace(model.manifest, pools=[PoolSpec("recurrent", 0, (5 * 2**20,))])
    return model


def hits(engine, *prompts):
    return [run_to_the_end(engine, Greedy(prompt, 1))[0].prefix_hits for prompt in prompts]


def counts(model):
    return [np.diff(step.cu_seqlens_q).tolist() for step in model.steps]


@LAYERS
def test_the_second_prompt_with_a_prefix_goes_on_from_a_periodic_snapshot_and_the_third_from_where_they_part(full):
    assert hits(Engine(large(full)), TEXT[:1100], TEXT[:1024] + OTHER[:40]) == [0, 1024]
    prompts = [[*TEXT[:1000], token, *OTHER[:200]] for token in range(3)]
    assert hits(Engine(large(full)), *prompts) == [0, 896, 992]


@LAYERS
def test_the_next_turn_goes_on_from_the_end_of_the_answer_or_if_that_was_edited_of_the_prompt(full):
    engine = Engine(large(full))
    (first,) = run_to_the_end(engine, Greedy(TEXT[:98], 200))
    assert engine.scheduler.cache.managers[SLOTS].pool.num_cached == 2
    # A template may also drop the prompt's last tokens, here across the end of a block.
    assert hits(engine, first.tokens + OTHER[:30], TEXT[:94] + [2] * 99) == [288, 80]


def test_samples_wait_one_step_for_their_prompts_snapshot():
    engine = Engine(model := large())
    run_to_the_end(engine, *(Greedy(TEXT[:300], 2) for _ in range(3)))
    assert counts(model) == [[300], [1, 12, 12], [1, 1]]


def test_a_preempted_sequence_resumes_from_its_last_block():
    engine = Engine(model := large())
    engine.add(sequence := Greedy(TEXT[:20], 60))
    for _ in range(50):
        run_step(engine)
    engine.scheduler.preempt(sequence)
    run_step(engine)
    assert model.steps[-1].position_ids.tolist() == list(range(64, 70))


@pytest.mark.parametrize("snapshot_mib, snapshots", [(0, 0), (19, 0), (20, 1), (100, 5)])
def test_snapshots_keep_to_their_budget(snapshot_mib, snapshots):
    engine = Engine(model := large(), snapshot_mib=snapshot_mib)
    prompts = [text[at : at + 700] for text in (TEXT, OTHER) for at in range(0, 2800, 700)]
    assert hits(engine, *prompts, prompts[-1])[-1] == (688 if snapshots else 0)
    written = {slot for step in model.steps for slot in step.state_slot_mapping.tolist()} - {-1}
    assert len(written) == snapshots + 1


def test_a_long_prompts_periodic_snapshots_do_not_push_out_the_ends_of_the_others():
    engine = Engine(large(), snapshot_mib=240)
    short = [THIRD[at : at + 50] for at in (0, 100, 200)]
    assert hits(engine, *short, TEXT[:3000], OTHER[:3000], *short)[-3:] == [32] * 3


def test_sequences_wait_for_a_slot():
    engine = Engine(model := ToyModel(recurrent=True, max_slots=2))
    sequences = run_to_the_end(engine, *(Greedy(TEXT[at : at + 3], 9) for at in range(5)))
    assert max(len(step.seq_lens) for step in model.steps) == 2
    assert all(sequence.answer == model.alone(sequence.prompt, 9) for sequence in sequences)


def test_a_chain_of_drafts_is_accepted_without_computing_anything_again():
    class Chain(Oracle):
        def propose(self, step, budgets):
            return {sequence: branches[::-1] for sequence, branches in super().propose(step, budgets).items()}

    model = ToyModel(recurrent=True)
    (sequence,) = run_to_the_end(Engine(model, drafter=Chain(model.alone), draft_tokens=5), Greedy(TEXT[:6], 13))
    assert counts(model) == [[6], [6], [6]]
    assert sequence.answer == model.alone(sequence.prompt, 13)


@pytest.mark.parametrize("step_tokens", [40, 3, 2])
@pytest.mark.parametrize("layers", [{"recurrent": True}, {"recurrent": True, "full": False, "window": 5}], ids=str)
def test_a_recurrent_draft_model_that_equals_the_model_is_never_wrong(step_tokens, layers):
    """So its own states are right, through chunks, snapshots, pre-emption and accepted drafts."""
    model, small = ToyModel(max_tokens=20, **layers), ToyModel(max_tokens=step_tokens, **layers)
    engine = Engine(model, 60, DraftModel(small, VOCAB_SIZE), draft_tokens=3)
    sequences = run_to_the_end(engine, *(Greedy(prompt, 30) for prompt in (TEXT[:23], TEXT[:25], OTHER[:5], THIRD[:1])))
    assert sequences[1].prefix_hits
    assert all(sequence.accepted == sequence.drafted > 5 for sequence in sequences)
    assert all(sequence.answer == model.alone(sequence.prompt, 30) for sequence in sequences)


@pytest.fixture(scope="module", params=["Qwen3.5", pytest.param("Mamba-2", marks=pytest.mark.exhaustive)])
def folder(request, exported_family):
    return exported_family(request.param)[1]


@pytest.mark.parametrize(
    "segments, words",
    [
        ([Segment([1], 3, [0])], "Sequence 0 goes on from position 3, but reads no recurrent state"),
        ([Segment([1], 0, [0], slot=0), Segment([1], 3, [1])], "Sequence 1 goes on from position 3"),
        ([Segment([1], 0, [0], slot=2)], r"state_slot_mapping\[0\] is 2, but the pool has 2 slots"),
        ([Segment([1], 0, [block], slot=1) for block in (0, 1)], "holds slot 1 twice"),
        ([Segment([1], 0, [0], slot=0), Segment([1], 3, [1], slot=1, initial_slot=0)], "sequence 1 reads that slot"),
    ],
)
def test_a_step_with_bad_slots_changes_nothing(folder, segments, words):
    runner = CpuModel(folder, 1).runner(2, 2)
    with pytest.raises(KvplugError, match=words):
        runner.run(pack_step(segments, 16))
    assert not any(buffer.any() for buffer in runner.states.buffers.values())


@pytest.mark.parametrize("pool", [{"name": "state.0"}, {"slot_shape": [3, 0]}, {"slot_shape": 3}], ids=str)
def test_a_damaged_pool_in_the_manifest_is_named(folder, tmp_path, pool):
    fields = json.loads((folder / MANIFEST).read_text())
    fields["pools"][0] |= pool
    (tmp_path / MANIFEST).write_text(json.dumps(fields))
    with pytest.raises(KvplugError, match=r"kvplug\.json cannot be read"):
        read_manifest(tmp_path)


def two_requests(llm):
    """The second has two samples, hits a snapshot, and repeats itself, so that lookup has drafts."""
    prompt = [5, 6, 7, 8, 9] * 6
    options = {"max_new_tokens": 4, "stop_tokens": []}
    return llm.generate([prompt], **options) + llm.generate([[*prompt, 5]], samples=2, **options)


@pytest.mark.parametrize("backend", ["cuda", "trt"])
def test_both_gpu_back_ends_keep_snapshots_verify_drafts_and_grow(tensorrt, folder, backend, tmp_path, monkeypatch):
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_POOL_BYTES", 1)
    expected = [answer.tokens for answer in two_requests(kvplug.LLM(folder, threads=1))]
    folder = shutil.copytree(folder, tmp_path / "model")
    if backend == "trt":
        run_json("build", folder, "--max-batch", 2, "--max-tokens", 40)
    with cuda_provider(monkeypatch):
        answers = two_requests(kvplug.LLM(folder, backend=backend, cache_tokens=96, draft=folder, draft_tokens=2))
    assert [answer.tokens for answer in answers] == expected
    assert [(answer.stats.cached_tokens, answer.stats.accepted > 0) for answer in answers[1:]] == [(16, True)] * 2


def test_a_capture_that_fails_does_not_advance_the_states_twice(cuda, folder, monkeypatch):
    (expected,) = kvplug.LLM(folder, threads=1).generate([[5, 6, 7]], max_new_tokens=3, logprobs=0)
    with cuda_provider(monkeypatch):
        llm = kvplug.LLM(folder, backend="cuda", cache_tokens=16)
        chunks = llm.stream([[5, 6, 7]], max_new_tokens=3, logprobs=0)
        first = next(chunks)
        monkeypatch.setattr("kvplug.cuda.graphs.Graph.uses_host", lambda _: True)
        with pytest.warns(UserWarning, match="cannot be captured"):
            found = [chunk.logprob.logprob for chunk in (first, *chunks)]
    np.testing.assert_allclose(found, [entry.logprob for entry in expected.logprobs], atol=1e-4)

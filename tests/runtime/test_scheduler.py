"""What is computed, and when."""

from unittest.mock import Mock

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.runtime.cache.block_manager import BlockManager
from kvplug.runtime.engine import Engine
from kvplug.runtime.speculative.draft_model import DraftModel
from kvplug.runtime.speculative.drafts import Tree
from kvplug.runtime.speculative.lookup import PromptLookup
from support.toy_model import VOCAB_SIZE, Greedy, Oracle, ToyModel, ToyRunner, run_step, run_to_the_end

pytestmark = pytest.mark.fast
TEXT, OTHER, THIRD = np.random.default_rng(1).integers(VOCAB_SIZE, size=(3, 64)).tolist()


def counts(model):
    return [np.diff(step.cu_seqlens_q).tolist() for step in model.steps]


def assert_right(model, *sequences):
    for sequence in sequences:
        assert sequence.answer == model.alone(sequence.prompt, sequence.count)


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    manager = BlockManager(4)
    for keys in ([b"a", b"ab"], [b"c", b"cd"]):
        blocks = [manager.allocate(), manager.allocate()]
        for block, key in zip(blocks, keys, strict=True):
            manager.register(block, key)
        manager.release(blocks)
    manager.share(found := manager.match_prefix([b"a", b"ab"]))
    manager.release(found)
    left = []
    for _ in range(4):
        manager.allocate()
        left.append([len(manager.match_prefix(keys)) for keys in ([b"a", b"ab"], [b"c", b"cd"])])
    assert left == [[2, 1], [2, 0], [1, 0], [0, 0]]


def test_a_prompt_of_whole_blocks_sent_twice_leaves_them_all_to_a_longer_one():
    engine = Engine(model := ToyModel(block_size=16))
    sequences = [run_to_the_end(engine, Greedy(TEXT[:length], 3))[0] for length in (32, 32, 40)]
    assert [sequence.prefix_hits for sequence in sequences] == [0, 16, 32]
    assert [first for first, *_ in counts(model)][::3] == [32, 16, 8]
    assert_right(model, *sequences)


def test_the_same_tokens_after_another_start_are_no_hit():
    engine = Engine(model := ToyModel())
    run_to_the_end(engine, Greedy([0] * 4 + [1] * 4 + [0], 1), Greedy([2] * 5, 1))
    (sequence,) = run_to_the_end(engine, Greedy([2] * 4 + [1] * 4 + [0], 2))
    assert sequence.prefix_hits == 4
    assert_right(model, sequence)


@pytest.mark.parametrize("how", ["cancelled", "pre-empted"])
def test_a_prompt_that_was_stopped_after_one_chunk_left_only_that_chunk(how):
    engine = Engine(model := ToyModel(block_size=16, max_tokens=16, max_context=70))
    engine.add(first := Greedy(TEXT, 3))
    run_step(engine)
    if how == "pre-empted":
        engine.scheduler.preempt(first)
    first.finished = True
    (again,) = run_to_the_end(engine, Greedy(TEXT, 3))
    assert again.prefix_hits == 16
    assert_right(model, again)


def test_a_prompt_that_was_preempted_after_one_chunk_resumes_behind_it():
    engine = Engine(model := ToyModel(block_size=16, max_tokens=16, max_context=70))
    engine.add(sequence := Greedy(TEXT, 3))
    run_step(engine)
    engine.scheduler.preempt(sequence)
    while not sequence.finished:
        run_step(engine)
    assert [step.position_ids[0] for step in model.steps] == [0, 16, 32, 48, 64, 65]
    assert_right(model, sequence)


def test_samples_share_their_prompts_blocks_from_the_first_step():
    engine, samples = Engine(model := ToyModel()), [Greedy(TEXT[:18], 2) for _ in range(3)]
    run_to_the_end(engine, *samples)
    assert counts(model) == [[18, 2, 2], [1, 1, 1]]
    assert len(np.unique(model.steps[-1].block_table)) == 4 + 3
    assert_right(model, *samples)


def test_a_long_prompt_runs_in_chunks_beside_a_sequence_that_decodes():
    engine = Engine(model := ToyModel(max_tokens=8))
    engine.add(first := Greedy(OTHER[:3], 6))
    run_step(engine)
    run_to_the_end(engine, second := Greedy(TEXT[:17], 2))
    assert counts(model) == [[3], [1, 7], [1, 7], [1, 3], [1, 1]]
    assert [len(step.logit_rows) for step in model.steps] == [1, 1, 1, 2, 2]
    assert second.answer == model.alone(second.prompt, 2)
    assert first.answer == model.alone(first.prompt, 5)


def test_a_full_pool_preempts_the_youngest_which_resumes_from_what_was_kept():
    engine = Engine(model := ToyModel(), cache_tokens=28)
    old, young = run_to_the_end(engine, Greedy(TEXT[:8], 9), Greedy(OTHER[:8], 9))
    # At 13 tokens the old one takes the last free block. The young one then waits with its three whole blocks kept.
    assert counts(model) == [[8, 8], *[[1, 1]] * 4, *[[1]] * 8]
    assert_right(model, old, young)


def test_the_pool_doubles_with_demand_up_to_its_usual_size_or_one_sequences_need(monkeypatch):
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_CACHE_BYTES", 2 * 4 * 12)
    engine = Engine(model := ToyModel(usual_blocks=10))
    for lengths in ([5], [8], [9], [16, 8], [16, 16, 16], [4], [50]):
        prompts = [text[:length] for text, length in zip((TEXT, OTHER, THIRD), lengths, strict=False)]
        assert_right(model, *run_to_the_end(engine, *map(Greedy, prompts, [1] * 3)))
    assert [size.num_blocks for size in model.sizes] == [2, 4, 8, 10, 13]


@pytest.mark.parametrize("error", [KvplugError("No."), KeyboardInterrupt()], ids=repr)
def test_after_a_step_that_did_not_end_nothing_unwritten_is_a_hit(monkeypatch, error):
    engine = Engine(model := ToyModel(max_batch=1))
    engine.add(first := Greedy(TEXT[:20], 2))
    engine.add(second := Greedy(TEXT[:21], 2))

    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(ToyRunner, "run", fail)
        try:
            run_step(engine)
        except KeyboardInterrupt:
            assert not first.finished
        else:
            assert first.error is error
    while not second.finished:
        run_step(engine)
    assert_right(model, second, *[first] * (not first.error))
    assert len(model.runners) == 1  # the error's traceback holds it, so another would double the memory


def test_a_step_returns_its_outputs_and_those_of_a_step_that_was_interrupted(monkeypatch):
    engine = Engine(model := ToyModel())
    engine.add(first := Greedy(TEXT[:5], 1))
    engine.add(second := Greedy(OTHER[:5], 1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(second.sampler, "sample", Mock(side_effect=KeyboardInterrupt))
        engine.step()
    outputs = [(sequence, [chunk.token]) for sequence, chunk in engine.step()]
    assert outputs == [(sequence, model.alone(sequence.prompt, 1)) for sequence in (first, second)]
    assert engine.step() == []


def test_a_pool_that_cannot_grow_fails_its_requests_and_not_the_later_ones(monkeypatch):
    monkeypatch.setattr("kvplug.runtime.cache.sizing.MIN_CACHE_BYTES", 2 * 4 * 12)
    engine = Engine(model := ToyModel())
    run_to_the_end(engine, Greedy(TEXT[:5], 1))
    with monkeypatch.context() as patch:
        patch.setattr(ToyRunner, "resize", Mock(side_effect=MemoryError))
        (large,) = run_to_the_end(engine, Greedy(TEXT[:40], 1))
    (small,) = run_to_the_end(engine, Greedy(TEXT[:5], 2))
    assert (type(large.error), small.prefix_hits) == (MemoryError, 0)
    assert_right(model, small)


def test_the_accepted_branch_is_moved_into_place_and_the_rest_rewound():
    model = ToyModel()
    engine = Engine(model, drafter=Oracle(model.alone), draft_tokens=5)
    (sequence,) = run_to_the_end(engine, Greedy(TEXT[:6], 13))
    assert counts(model) == [[6], [6], [6], [2], [1]]
    assert model.moves[:4] == [(8, 7), (9, 8), (10, 9), (11, 10)]
    assert (sequence.drafted, sequence.accepted) == (11, 8)
    assert_right(model, sequence)


def test_nothing_follows_a_stop_among_accepted_drafts():
    model = ToyModel()
    engine = Engine(model, drafter=Oracle(model.alone), draft_tokens=6)
    (sequence,) = run_to_the_end(engine, Greedy(TEXT[:6], 20, stop_after=3))
    assert (sequence.answer, sequence.error) == (model.alone(sequence.prompt, 3), None)


def test_with_no_free_block_a_sequence_drafts_less():
    model = ToyModel(block_size=16)
    engine = Engine(model, 48, Oracle(model.alone), draft_tokens=5)
    sequences = run_to_the_end(engine, Greedy(TEXT[:13], 12), Greedy(OTHER[:13], 12))
    assert counts(model)[:2] == [[13, 13], [6, 3]]
    assert_right(model, *sequences)


def test_a_crowded_step_has_no_drafts():
    model = ToyModel()
    run_to_the_end(
        Engine(model, drafter=Oracle(model.alone), draft_tokens=8), *(Greedy(TEXT[:2], 9) for _ in range(33))
    )
    assert counts(model)[1] == [1] * 33


@pytest.mark.parametrize("step_tokens", [9, 2])
def test_a_draft_model_that_equals_the_model_is_never_wrong(step_tokens):
    """So its own cache is right, through chunks, hits, pre-emption and accepted drafts."""
    model, small = ToyModel(trees=False, max_tokens=9), ToyModel(max_tokens=step_tokens)
    engine = Engine(model, 60, DraftModel(small, VOCAB_SIZE), draft_tokens=3)
    sequences = run_to_the_end(engine, *(Greedy(prompt, 30) for prompt in (TEXT[:11], TEXT[:14], OTHER[:5], THIRD[:1])))
    assert all(sequence.accepted == sequence.drafted > 12 for sequence in sequences)
    assert_right(model, *sequences)


def test_a_draft_model_may_take_shorter_steps_than_long_rope_needs():
    model, small = ToyModel(long_rope_after=20, max_tokens=30), ToyModel(max_tokens=8)
    engine = Engine(model, drafter=DraftModel(small, VOCAB_SIZE), draft_tokens=3)
    (sequence,) = run_to_the_end(engine, Greedy(TEXT[:25], 12))
    assert sequence.drafted
    assert_right(model, sequence)


def test_a_step_after_an_arrival_does_not_go_through_the_backlog():
    engine = Engine(ToyModel(max_batch=2))
    for _ in range(9):
        engine.add(last := Greedy(TEXT[:5], 9))
    run_step(engine)
    del last.finished, last.max_cached  # so that looking at it fails the step
    engine.add(Greedy(TEXT[:5], 9))
    run_step(engine)
    assert [len(sequence.answer) for sequence in engine.scheduler.running] == [2, 2]


def test_a_draft_model_with_other_blocks_is_refused():
    with pytest.raises(KvplugError, match="same --block-size"):
        Engine(ToyModel(), drafter=DraftModel(ToyModel(block_size=8), VOCAB_SIZE))


@pytest.mark.parametrize(
    "tokens, branches",
    [
        ([1], []),
        ([1, 2, 3, 4, 2], []),
        ([9, 1, 2, 3, 4, 5, 6, 1, 2], [[3]]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3], [[4, 5, 6]]),
        ([1, 2, 3, 7, 8, 9, 0, 2, 3, 5, 1, 2, 3], [[7, 8, 9], [5]]),
        ([1, 2, 1, 2, 1, 2, 1], [[2, 1, 2, 1], [2, 1, 2]]),
    ],
)
def test_lookup_drafts_what_followed_the_longest_match(tokens, branches):
    sequence = Greedy(tokens, 9)
    assert PromptLookup().propose({}, {sequence: 4}) == {sequence: branches}


def test_a_tree_joins_its_branches_within_its_budget():
    assert Tree(7, [[1, 2]], budget=4).is_chain
    tree = Tree(7, [[1, 2], [1, 3, 4, 5]], budget=4)
    assert (tree.tokens, tree.parents, tree.is_chain) == ([7, 1, 2, 3, 4], [-1, 0, 1, 1, 3], False)

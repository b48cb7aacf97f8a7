"""The engine's side of sampling on a device, on a model without rounding, and the sizes that steps are padded to."""

from itertools import product

import numpy as np
import pytest

from kvplug.backends.base import Limits
from kvplug.backends.buckets import bucket_size, table_width_for
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.engine import Engine
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.scheduler import Scheduler
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.draft_model import DraftModel
from support.sampling import reference_sample
from support.toy_model import VOCAB_SIZE, Greedy, Oracle, ToyModel, run_to_the_end

pytestmark = pytest.mark.fast
PROMPTS = [[0, 1, 2], [2] * 9, [1], [0, 1, 2, 0]]
NEW_TOKENS = 14
PARAMS = SamplingParams(temperature=4.0, top_p=0.9, seed=3)
LIMITS = Limits(8192, 0, 0, "")


def seeded(prompt):
    return Sequence(list(prompt), len(prompt), len(prompt) + NEW_TOKENS - 1, Sampler(PARAMS, prompt))


def without_an_engine(model, prompt):
    tokens, sampler = list(prompt), Sampler(PARAMS, prompt)
    for _ in range(NEW_TOKENS):
        tokens.append(reference_sample(model.logits(tokens), sampler.settings(len(tokens))).token)
    return tokens


@pytest.mark.parametrize("disturbance", ["chunks", "pre-emption", "trees", "a draft model"])
def test_a_seed_gives_the_same_tokens_whatever_shares_its_steps(disturbance, monkeypatch):
    model = ToyModel(on_device=True, max_tokens=5 if disturbance == "chunks" else 64)
    drafters = {"trees": Oracle(model.alone), "a draft model": DraftModel(ToyModel(on_device=True), VOCAB_SIZE)}
    engine = Engine(model, 32 if disturbance == "pre-emption" else 256, drafters.get(disturbance), 4)
    preempted, preempt = [], Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda *given: preempted.append(preempt(*given)))
    sequences = run_to_the_end(engine, *map(seeded, PROMPTS))
    assert [sequence.tokens for sequence in sequences] == [without_an_engine(model, prompt) for prompt in PROMPTS]
    assert bool(preempted) == (disturbance == "pre-emption")
    assert any(0 < sequence.accepted < sequence.drafted for sequence in sequences) == (disturbance in drafters)


def test_each_seed_prompt_and_repeat_has_a_key_of_its_own():
    def key(seed, prompt, repeat):
        return Sampler(SamplingParams(temperature=1, seed=seed), prompt, repeat).settings(5).key

    cases = list(product([0, 1, 2**64], [[1], [2], [1, 0]], [0, 1]))
    assert len({key(*case) for case in cases + cases}) == len(cases)
    assert key(None, [1], 0) != key(None, [1], 0)


def test_a_draft_model_proposes_the_same_from_a_device_as_from_logits():
    steps = []
    for on_device in (False, True):
        model, drafter = ToyModel(), DraftModel(ToyModel(noise=2, on_device=on_device), VOCAB_SIZE)
        run_to_the_end(Engine(model, 256, drafter, 4), *(Greedy(prompt, NEW_TOKENS) for prompt in PROMPTS))
        steps.append([(step.input_ids.tolist(), step.position_ids.tolist()) for step in model.steps])
        assert any((step.tree_mask != -1).any() for step in model.steps)  # second choices were drafted
    assert steps[0] == steps[1]


def test_a_sequence_that_needs_its_logits_samples_on_the_host_beside_others():
    model = ToyModel(on_device=True)
    on_host, on_device = seeded(PROMPTS[0]), seeded(PROMPTS[1])
    on_host.sampler.needs_logits = True
    run_to_the_end(Engine(model, 256, Oracle(model.alone), 4), on_device, on_host)
    assert on_host.tokens == run_to_the_end(Engine(ToyModel()), seeded(PROMPTS[0]))[0].tokens
    assert on_host.tokens != without_an_engine(model, PROMPTS[0])
    assert on_device.tokens == without_an_engine(model, PROMPTS[1])


def test_a_model_and_its_draft_model_share_the_cards_memory():
    """The free memory holds 300 of the model's blocks, or 600 of the draft model's, and so 200 of both."""
    drafter = DraftModel(ToyModel(max_blocks=600, usual_blocks=300, device_blocks=600), VOCAB_SIZE)
    limits = Engine(ToyModel(max_blocks=300, usual_blocks=150, device_blocks=300), drafter=drafter).limits
    assert (limits.max_blocks, limits.usual_blocks) == (200, 100)


def step_of(batch, tokens):
    counts = np.diff(np.linspace(0, tokens, batch + 1).astype(int))
    return pack_step([Segment([0] * count, 0, [0], count) for count in counts], 128)


@pytest.mark.parametrize("limits, count", [(LIMITS, 22), (LIMITS._replace(max_batch=3, max_tokens=24), 9)])
def test_a_few_buckets_hold_every_decode_step_and_every_step_with_drafts(limits, count):
    most_tokens, sizes = min(limits.max_tokens, 64), set()
    for batch in range(1, limits.max_batch + 1):
        # The scheduler gives drafts to no more sequences than half the tokens.
        for tokens in range(batch, most_tokens + 1) if 2 * batch <= most_tokens else [batch]:
            sizes.add(size := bucket_size(step_of(batch, tokens), limits, 512))
            assert tokens <= size.tokens <= limits.max_tokens
            assert batch <= size.batch <= limits.max_batch
            assert (size.tokens == size.batch) == (tokens == batch)
    assert len(sizes) == count


def test_a_step_that_no_bucket_holds_runs_as_it_is():
    wide_tree = pack_step([Segment([0] * 33, 0, [0], 33, parents=[-1] * 33)], 128)
    wide_table = pack_step([Segment([0], 0, range(513))], 16)
    for step in (step_of(1, 65), step_of(65, 65), step_of(33, 34), wide_tree, wide_table):
        assert bucket_size(step, LIMITS, 512) is None
    assert [table_width_for(wide_table, limit) for limit in (100, 8192)] == [100, 1024]

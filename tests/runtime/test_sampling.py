from collections import Counter
from itertools import product

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.runtime.batch import Batch
from kvplug.runtime.engine import Engine
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.shared_engine import SharedEngine
from kvplug.runtime.speculative.draft_model import DraftModel
from support.toy_model import VOCAB_SIZE, Oracle, ToyModel

pytestmark = pytest.mark.fast
PROBABILITIES = np.float32([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    "options, weights",
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1.0}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1.0, "top_k": 2}, [0, 2, 0, 1]),
        ({"temperature": 1.0, "top_k": 99}, PROBABILITIES),
        ({"temperature": 1.0, "top_p": 0.8}, [0, 50, 15, 25]),
        ({"temperature": 1.0, "top_p": 0.0}, [0, 1, 0, 0]),
        ({"temperature": 1.0, "top_k": 3, "top_p": 0.8}, [0, 2, 0, 1]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, weights):
    sampler = Sampler(SamplingParams(**options), [])
    sampler.generator = np.random.default_rng(0)
    expected = np.divide(weights, np.sum(weights))
    shares = np.bincount([sampler.sample(np.log(PROBABILITIES)) for _ in range(5000)], minlength=4) / 5000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("seed", [0, np.int64(7), 2**32 - 1, 2**32, 2**64 + 5])
def test_a_seed_draws_the_numbers_that_it_always_has(seed):
    sampler = Sampler(SamplingParams(seed=seed), [5, 0, 9], repeat=2)
    assert sampler.generator.random() == np.random.default_rng([seed, 2, 3, 5, 0, 9]).random()


def test_nan_logits_are_an_error():
    with pytest.raises(KvplugError, match="logit of nan"):
        Sampler(SamplingParams(), []).sample(np.float32([1, np.nan]))


@pytest.mark.parametrize("draft", ["the greedy answer", "another model"])
def test_answers_sampled_with_drafts_have_the_models_own_distribution(tmp_path, draft):
    """Pearson's test of whole answers, against probabilities that are worked out with no cache and no sampler."""
    model, prompt, length, temperature, samples = ToyModel(max_batch=12), [0, 1, 2], 4, 4.0, 1000
    drafter = DraftModel(ToyModel(noise=2), VOCAB_SIZE) if draft == "another model" else Oracle(model.alone)
    engine = Engine(model, 256, drafter, 4)
    batch = Batch(SharedEngine(engine), InputProcessor(tmp_path, model.manifest, engine.limits))
    batch.add(prompt, max_new_tokens=length, temperature=temperature, seed=0, samples=samples)
    answers, drafts = [()] * samples, Counter()
    while batch:
        for chunk in batch.step():
            answers[chunk.sample] += (chunk.token,)
            if stats := chunk.stats:
                drafts.update(accepted=stats.accepted, refused=stats.drafted - stats.accepted)

    def probability(answer):
        weights = np.exp([model.logits([*prompt, *answer[:at]]) / temperature for at in range(length)])
        return np.prod(weights[range(length), answer] / weights.sum(axis=1))

    counts, possible = Counter(answers), list(product(range(VOCAB_SIZE), repeat=length))
    expected = samples * np.array([probability(answer) for answer in possible])
    chi_squared = np.sum(([counts[answer] for answer in possible] - expected) ** 2 / expected)
    assert chi_squared < 125  # the 99.9th percentile for 80 degrees of freedom
    assert min(drafts["accepted"], drafts["refused"]) > 100
    assert model.moves or draft == "another model"

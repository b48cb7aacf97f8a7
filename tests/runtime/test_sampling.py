from collections import Counter
from itertools import product

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.model.sampling import RowSettings
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.speculative.draft_model import DraftModel
from support.sampling import kept_weights
from support.toy_model import VOCAB_SIZE, Oracle, ToyModel, batch_of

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
        ({"temperature": 1.0, "min_p": 0.25}, [0, 50, 15, 25]),
        ({"temperature": 0.5, "min_p": 0.2}, [0, 4, 0, 1]),
        ({"temperature": 1.0, "min_p": 0.25, "top_p": 0.78}, [0, 50, 15, 25]),
        ({"temperature": 1e300, "top_k": 2}, [0, 1, 0, 1]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, weights):
    sampler = Sampler(SamplingParams(**options), [])
    sampler.generator = np.random.default_rng(0)
    expected = np.divide(weights, np.sum(weights))
    shares = np.bincount([sampler.sample(np.log(PROBABILITIES)) for _ in range(5000)], minlength=4) / 5000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("top_k, top_p", [(0, 1), (0, 0.9), (0, 0.2), (30, 1), (30, 0.6), (300, 0.9)])
def test_a_large_vocabulary_with_ties_and_masks_is_drawn_from_as_if_it_were_sorted(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=1000).round(1).astype(np.float32)
    logits[256:512] = logits[::3] = -np.inf
    logits[-1] = logits.max()
    weights = kept_weights(logits, RowSettings(0.8, top_k, top_p))
    sampler, draws = Sampler(SamplingParams(temperature=0.8, top_k=top_k, top_p=top_p, seed=0), []), 3000
    counts = np.bincount([sampler.sample(logits) for _ in range(draws)], minlength=len(logits))
    assert not counts[weights == 0].any()
    # Pearson's test, by place and by logit, to four standard deviations.
    for bins in (np.arange(len(logits)) // 50, np.unique(logits.clip(-1), return_inverse=True)[1]):
        expected = np.bincount(bins, draws * weights / weights.sum())
        errors = (np.bincount(bins, counts) - expected)[expected > 0] ** 2 / expected[expected > 0]
        assert errors.sum() < len(errors) + 4 * np.sqrt(2 * len(errors))


@pytest.mark.parametrize("top_k", [0, 200])
def test_another_batchs_rounding_seldom_changes_a_token_even_of_a_flat_distribution(top_k):
    logits, noise = np.random.default_rng(0).standard_normal((2, 20_000), np.float32)
    params = SamplingParams(temperature=2, top_k=top_k, top_p=0.9, seed=0)
    first, second = Sampler(params, []), Sampler(params, [])
    assert all(first.sample(logits) == second.sample(logits + 1e-5 * noise) for _ in range(200))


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
    batch = batch_of(model, tmp_path, cache_tokens=256, drafter=drafter, draft_tokens=4)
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

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.runtime.sampling import Sampling

PROBABILITIES = np.float32([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    "sampling, weights",
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1e-320), [0, 1, 0, 0]),
        (Sampling(1.0), PROBABILITIES),
        (Sampling(0.5), PROBABILITIES**2),
        (Sampling(1.0, top_k=2), [0, 2, 0, 1]),
        (Sampling(1.0, top_k=99), PROBABILITIES),
        (Sampling(1.0, top_p=0.8), [0, 50, 15, 25]),
        (Sampling(1.0, top_p=0.0), [0, 1, 0, 0]),
        (Sampling(1.0, top_k=3, top_p=0.8), [0, 2, 0, 1]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(sampling, weights):
    generator, expected = np.random.default_rng(0), np.divide(weights, np.sum(weights))
    shares = np.bincount([sampling.pick(np.log(PROBABILITIES), generator) for _ in range(5000)], minlength=4) / 5000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


def test_nan_logits_are_an_error():
    with pytest.raises(KvplugError, match="logit of nan"):
        Sampling().pick(np.float32([1, np.nan]), np.random.default_rng(0))

"""What each measure catches, and when a check is not conclusive."""

from dataclasses import replace

import numpy as np
import pytest

from kvplug_export.verify.outputs import ExpectedOutput, judge_step
from kvplug_export.verify.policy import judge_logits
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import Row
from kvplug_export.verify.sequences import Passage

pytestmark = pytest.mark.fast

ROWS, NOISE = 400, 0.01
LOGITS = 2 * np.random.default_rng(0).standard_normal((ROWS, 100), np.float32)


def rows_of(logits):
    return [Row(0, position, row) for position, row in enumerate(logits)]


def noisy(size, seed):
    return LOGITS + np.random.default_rng(seed).normal(0, size, LOGITS.shape).astype(np.float32)


def reference_of(logits=LOGITS, noise=None, rerouted=None):
    reference = Reference.of([Passage(np.zeros(ROWS, int), 0)], rows_of(logits))
    if noise:
        reference = replace(reference, noise={"float16": reference.distances(rows_of(noisy(noise, 1)))})
    if rerouted:
        reference = replace(reference, rerouted=reference.distances(rows_of(noisy(rerouted, 2))))
    return reference


def judged(reference, logits):
    return judge_logits(reference.distances(rows_of(logits)), reference, "float16")


def failing(reference, logits):
    return [measure.name.split()[0] for measure in judged(reference, logits).failed]


@pytest.mark.parametrize("scale, bound", [(1, 1e-3), (1e-2, 1e-5 * np.abs(LOGITS).max())])
def test_an_exact_model_is_held_to_a_thousandth_or_less(scale, bound):
    logits = LOGITS * scale
    reference = reference_of(logits)
    assert judged(reference, logits).largest_error.limit == pytest.approx(bound)
    logits[7, :2] += [1.1 * bound, -1.1 * bound]
    assert failing(reference, logits) == ["largest"]


def test_other_runs_with_the_same_noise_pass_and_three_times_as_much_fails():
    reference = reference_of(noise=NOISE)
    assert {judged(reference, noisy(NOISE, seed)).result for seed in range(3, 23)} == {"passed"}
    assert failing(reference, noisy(3 * NOISE, 3)) == ["rows", "mean"]


def test_a_small_fault_in_a_twentieth_of_the_rows_fails():
    logits = noisy(NOISE, 3)
    logits[::20, 0] += 12 * NOISE
    assert failing(reference_of(noise=NOISE), logits) == ["rows"]


@pytest.mark.parametrize("error, expected", [(1, []), (10, ["largest", "mean"])])
def test_a_rerouted_row_is_bounded_by_what_another_expert_can_do(error, expected):
    logits = noisy(NOISE, 3)
    logits[5, 0] += error
    assert failing(reference_of(noise=NOISE, rerouted=0.3), logits) == expected
    assert "largest" in failing(reference_of(noise=NOISE), logits)


def test_with_experts_the_small_errors_after_a_rerouted_token_pass_unless_they_are_in_most_rows():
    reference, logits = reference_of(noise=NOISE, rerouted=0.3), noisy(NOISE, 3)
    logits[:100, 0] += 12 * NOISE
    assert failing(reference, logits) == []
    logits[100:300, 0] += 12 * NOISE
    assert failing(reference, logits) == ["median"]
    logits = noisy(NOISE, 3)
    logits[::20, 0] += 0.5
    assert failing(reference, logits) == ["rows"]


def test_other_likeliest_tokens_fail_top_1_agreement():
    assert "top-1" in failing(reference_of(noise=NOISE), np.roll(LOGITS, 1, axis=1))


def test_no_noise_excuses_a_nan():
    logits = LOGITS.copy()
    logits[5, 5] = np.nan
    assert judged(reference_of(noise=NOISE, rerouted=0.3), logits).result == "failed"


def test_limits_that_would_pass_a_broken_model_pass_nothing():
    verdict = judged(reference_of(noise=1.0), LOGITS)
    assert (verdict.result, "a broken model could pass" in verdict.doubt) == ("not checked", True)
    assert judged(reference_of(0 * LOGITS), 0 * LOGITS).result == "not checked"


@pytest.mark.parametrize(
    "expected, found, result",
    [
        ([0, 1, -np.inf], [0, 1.0009, -np.inf], "passed"),
        ([0, 1], [0, 1.0012], "failed"),
        ([0, 1000, 1000], [0, 1000.005, 999.995], "passed"),  # by rtol
        ([-100, -90], [-100.005, -90.005], "passed"),  # a shift of the whole row
        ([0, 1, -np.inf], [0, 1, -5], "failed"),
        ([0, 1], [0, np.nan], "failed"),
        ([0, 1], [0, 1, 1], "failed"),
        ([0, 0], [0, 0], "not checked"),
    ],
)
def test_an_output_of_a_step(expected, found, result):
    output = ExpectedOutput("logits", [np.array([expected], np.float32)], [None], atol=1e-3, rtol=1e-5)
    assert judge_step([output], 0, {"logits": np.array([found], np.float32)}).result == result

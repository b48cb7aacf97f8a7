"""The tolerance policy: which measures judge a model, and their limits.

A float32 model is held to a fixed bound. One that rounds may also be off by a multiple of its noise, which is how far
other correct runs were measured to be from the same reference.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from kvplug.dtypes import Array
from kvplug_export.verify.reference import MASKED, Distances, Reference, joined

FLOAT32_BOUND = 1e-3
MARGIN = 2  # times the noise
USUAL_QUANTILE = 0.9
# Even on text, rounding moves a trained model's logits several times as far as usual at a rare position.
# One run of the noise may have none of those.
TAIL_FACTOR = 5
# A check is conclusive if it would catch errors of this share of the range of the expected values.
WIDEST_SHARE = 1 / 4
PERPLEXITY_CHANGE = 0.02


class Result(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    limit: float
    unit: str  # "share" is a fraction of 1
    output: str = "logits"
    is_minimum: bool = False  # the value must reach the limit

    @property
    def holds(self) -> bool:
        """NaN holds no limit."""
        return self.value >= self.limit if self.is_minimum else self.value <= self.limit

    def formatted(self, number: float) -> str:
        return f"{number:.1%}" if self.unit == "share" else f"{number:.3g} {self.unit}".rstrip()

    def __str__(self) -> str:
        bound = "at least" if self.is_minimum else "limit"
        return f"{self.name} {self.formatted(self.value)} ({bound} {self.formatted(self.limit)})"


@dataclass(frozen=True)
class Verdict:
    measures: Sequence[Measure]
    doubt: str = ""  # why they cannot tell a good model from a bad one, if they cannot

    @property
    def failed(self) -> list[Measure]:
        return [measure for measure in self.measures if not measure.holds]

    @property
    def largest_error(self) -> Measure:
        return self.measures[0]

    @property
    def result(self) -> Result:
        if self.failed:
            return Result.FAILED
        return Result.NOT_CHECKED if self.doubt else Result.PASSED


def overall(results: Sequence[Result]) -> Result:
    return next((result for result in (Result.FAILED, Result.NOT_CHECKED) if result in results), Result.PASSED)


def float32_bound(reference: Reference) -> float:
    """Small logits, as in an untrained model, get a bound as small."""
    return FLOAT32_BOUND * min(1.0, reference.largest_logit)


def judge_logits(found: Distances, reference: Reference, arithmetic: str) -> Verdict:
    """Judge a run that computed in the type `arithmetic`."""
    bound = float32_bound(reference)
    noise = reference.noise.get(arithmetic)
    is_exact = noise is None
    noise = noise or Distances(*np.zeros((3, 1)))
    largest = max(noise.error.max(), TAIL_FACTOR * _usual(noise.error), reference.rerouted.error.max(initial=0))
    chance = _chance_share(len(found.error))
    # Errors within the float32 bound give a divergence of at most half its square, which grows with the square.
    kl = bound**2 / 2 + MARGIN**2 * noise.kl.mean() + chance * _mean(reference.rerouted.kl)
    disagreement = MARGIN * (1 - top_1_agreement(noise, reference)) + chance
    measures = [
        Measure("largest error", float(found.error.max()), float(bound + MARGIN * largest), "logits"),
        Measure("mean KL divergence", float(found.kl.mean()), float(kl), "nats"),
        Measure("top-1 agreement", top_1_agreement(found, reference), 1 - disagreement, "share", is_minimum=True),
    ]
    threshold = usual_limit(noise.error, bound)
    if not is_exact:
        measures.append(_outliers(found.error, noise.error, threshold, "logits"))
    return Verdict(measures, doubt_about(threshold, typical_range(reference)))


def top_1_agreement(distances: Distances, reference: Reference) -> float:
    """Return the share of rows with the reference's likeliest token. Two within float32's rounding are a tie."""
    return float(np.mean(distances.shortfall <= 2 * float32_bound(reference)))


def unstable_rows(reference: Reference) -> int:
    """Count the rows whose own noise, and not the usual noise, sets the limit on the largest error."""
    errors = joined(reference.noise.values()).error
    return int(np.sum(errors > TAIL_FACTOR * _usual(errors)))


def judge_output(name: str, errors: Array, noise: Array, rerouted: Array, atol: float) -> list[Measure]:
    """Judge one output of a step. Each array has the largest error in each token's row; `noise` may be empty."""
    limit = atol + MARGIN * max(noise.max(initial=0), rerouted.max(initial=0))
    measures = [Measure("largest error", float(errors.max(initial=0)), float(limit), _unit(name), name)]
    if len(rerouted) and len(noise):
        measures.append(_outliers(errors, noise, usual_limit(noise, atol), name))
    return measures


def usual_limit(noise: Array, bound: float) -> float:
    """Return the error that all but a few rows must stay within."""
    return bound + MARGIN * _usual(noise)


def judge_perplexity(found: float, stored: float) -> Measure:
    return Measure(f"change from {stored:.2f}", abs(found / stored - 1), PERPLEXITY_CHANGE, "share", "perplexity")


def doubt_about(allowed_error: float, expected_range: float) -> str:
    """Say why a check with this limit is not conclusive, or return "" if it is."""
    if allowed_error < WIDEST_SHARE * expected_range:
        return ""
    return (
        f"Errors of {allowed_error:.3g} are allowed and the expected values span only {expected_range:.3g}, "
        "so a broken model could pass."
    )


def typical_range(reference: Reference) -> float:
    return float(np.median(value_range(reference.logits, axis=1)))


def value_range(values: Array, axis: int | None = None) -> Array:
    """Return the largest value less the smallest, leaving out those that stand for a mask."""
    real = np.abs(values) < MASKED
    return np.asarray(values.max(axis, where=real, initial=-MASKED) - values.min(axis, where=real, initial=MASKED))


def _unit(output: str) -> str:
    """Errors of other outputs are in those outputs' own terms."""
    return "logits" if output == "logits" else ""


def _outliers(errors: Array, noise: Array, threshold: float, output: str) -> Measure:
    """Measure the share of rows that are further off than rounding usually takes them."""
    limit = MARGIN * np.mean(noise > threshold) + _chance_share(len(errors))
    share = np.mean(~(errors <= threshold))  # NaN is off too
    return Measure(f"rows off by over {threshold:.3g}", float(share), float(limit), "share", output)


def _chance_share(rows: int) -> float:
    """Return the share of rows by which a count of rare events may exceed what the noise showed."""
    return math.ceil(math.sqrt(rows) / 2) / rows


def _usual(errors: Array) -> float:
    return float(np.quantile(errors, USUAL_QUANTILE)) if len(errors) else 0.0


def _mean(values: Array) -> float:
    return float(values.mean()) if len(values) else 0.0

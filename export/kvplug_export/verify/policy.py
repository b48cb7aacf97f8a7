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
REROUTED_SHARE = 1 / 4  # of what another expert usually does to its own token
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
        """Whether the value is within its limit, which NaN never is."""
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
    """Return the largest error that float32 explains. It shrinks with small logits, as in an untrained model."""
    return FLOAT32_BOUND * min(1.0, reference.largest_logit)


def judge_logits(found: Distances, reference: Reference, arithmetic: str) -> Verdict:
    """Judge a run that computed in the type `arithmetic`."""
    bound = float32_bound(reference)
    noise = reference.noise.get(arithmetic, joined([]))
    measures = judge_errors("logits", found.error, noise.error, reference.rerouted.error, bound)

    chance = _chance_share(len(found.error))
    # The divergence grows with the square of the errors. Within the float32 bound it is at most half of that.
    kl = bound**2 / 2 + MARGIN**2 * _mean(noise.kl) + chance * _mean(reference.rerouted.kl)
    measures.append(Measure("mean KL divergence", _mean(found.kl), kl, "nats"))
    agreement = 1 - MARGIN * (1 - top_1_agreement(noise, reference)) - chance
    measures.append(Measure("top-1 agreement", top_1_agreement(found, reference), agreement, "share", is_minimum=True))
    return Verdict(measures, doubt_about(usual_limit(noise.error, bound), typical_range(reference)))


def judge_errors(output: str, errors: Array, noise: Array, rerouted: Array, bound: float) -> list[Measure]:
    """Judge one output by the largest error in each token's row.

    `noise` has those of other correct runs, and `rerouted` those of a run with other experts. Either may be empty.
    """
    unit = "logits" if output == "logits" else ""  # any other error is in its output's own terms
    largest = max(noise.max(initial=0), TAIL_FACTOR * _usual(noise), rerouted.max(initial=0))
    limit = bound + MARGIN * float(largest)
    measures = [Measure("largest error", float(errors.max(initial=0)), limit, unit, output)]
    if not len(noise):
        return measures

    threshold = usual_limit(noise, bound)
    if len(rerouted):
        measures.append(Measure("median error", float(np.median(errors)), threshold, unit, output))
        # One token's other expert also moves the many later tokens that attend to it. They move less, and do not count.
        threshold = max(threshold, REROUTED_SHARE * float(np.median(rerouted)))
    share = _mean(~(errors <= threshold))  # NaN is off too
    limit = MARGIN * _mean(noise > threshold) + _chance_share(len(errors))
    return [*measures, Measure(f"rows off by over {threshold:.3g}", share, limit, "share", output)]


def top_1_agreement(distances: Distances, reference: Reference) -> float:
    """Return the share of rows with the reference's likeliest token. Two within float32's rounding are a tie."""
    return 1 - _mean(~(distances.shortfall <= 2 * float32_bound(reference)))


def unstable_rows(reference: Reference) -> int:
    """Count the rows whose own noise, and not the usual noise, sets the limit on the largest error."""
    return outliers(joined(reference.noise.values()).error)


def outliers(noise: Array) -> int:
    """Count the rows at which the model magnifies rounding far more than usual."""
    return int(np.sum(noise > TAIL_FACTOR * _usual(noise)))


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


def _chance_share(rows: int) -> float:
    """Return the share of rows by which a count of rare events may exceed what the noise showed."""
    return math.ceil(math.sqrt(rows) / 2) / max(rows, 1)


def _usual(errors: Array) -> float:
    return float(np.quantile(errors, USUAL_QUANTILE)) if len(errors) else 0.0


def _mean(values: Array) -> float:
    return float(values.mean()) if len(values) else 0.0
